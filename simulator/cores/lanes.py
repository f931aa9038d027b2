"""Lane-wise helpers over LLVM values, and the array's number formats.

Vectors are flat, and bf16 is held as 16-bit integers. Subnormals need no code in arithmetic: the
engine has the host's own unit flush them.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any

from llvmlite import ir

from npuc.simulator.native.primitives import I32, call_named

I16, F32, F64 = ir.IntType(16), ir.FloatType(), ir.DoubleType()
BFP_BLOCK = 8
_EXPONENT, _MAGNITUDE, _SIGN = 0x7F800000, 0x7FFFFFFF, 0x80000000


class Rounding(IntEnum):
    """The values of a core's rounding register that aiecc can write."""

    FLOOR = 0
    NEAREST_UP = 9
    NEAREST_EVEN = 12


def element_of(type_: Any) -> Any:
    return type_.element if isinstance(type_, ir.VectorType) else type_


def like(value: Any, element: Any) -> Any:
    """The type with the value's lanes and another element."""
    return (
        ir.VectorType(element, value.type.count)
        if isinstance(value.type, ir.VectorType)
        else element
    )


def literal(type_: Any, text: str) -> Any:
    """A constant as LLVM writes it."""
    constant = ir.FormattedConstant(I32, text)  # Given a vector's type, it would repeat the text.
    constant.type = type_
    return constant


def splat(type_: Any, number: float) -> Any:
    if not isinstance(type_, ir.VectorType):
        return type_(number)
    return literal(type_, f"splat ({type_.element(number)})")


def broadcast(builder: Any, scalar: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return pick(builder, single, [0] * count)


@lru_cache(maxsize=1024)
def _mask(lanes: tuple[int, ...]) -> Any:
    return ir.VectorType(I32, len(lanes))([I32(lane) for lane in lanes])


def pick(builder: Any, vector: Any, lanes: Iterable[int], second: Any = None) -> Any:
    """Those lanes of `vector`, and past its end, of `second`."""
    mask = _mask(tuple(map(int, lanes)))
    return builder.shuffle_vector(vector, vector if second is None else second, mask)


def join(builder: Any, parts: Sequence[Any]) -> Any:
    """The vectors one after the other."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    first, second = join(builder, parts[:half]), join(builder, parts[half:])
    sizes = first.type.count, second.type.count
    if sizes[0] != sizes[1]:
        first, second = (
            pick(builder, part, [i % part.type.count for i in range(max(sizes))])
            for part in (first, second)
        )
    lanes = [*range(sizes[0]), *range(max(sizes), max(sizes) + sizes[1])]
    return pick(builder, first, lanes, second)


def view(builder: Any, vector: Any, element: Any) -> Any:
    """The same bits as a vector of another element."""
    bits = vector.type.count * _width(vector.type.element)
    return builder.bitcast(vector, ir.VectorType(element, bits // _width(element)))


def _width(element: Any) -> int:
    return 32 if element == F32 else 64 if element == F64 else int(element.width)


def apply(builder: Any, name: str, *operands: Any) -> Any:
    """Calls an LLVM intrinsic whose result has the type of its first operand."""
    type_ = operands[0].type
    suffix = element_of(type_).intrinsic_name
    if isinstance(type_, ir.VectorType):
        suffix = f"v{type_.count}{suffix}"
    return call_named(builder, f"llvm.{name}.{suffix}", type_, operands)


def resize(builder: Any, value: Any, bits: int, signed: bool) -> Any:
    """Extends or truncates integers."""
    type_, width = like(value, ir.IntType(bits)), element_of(value.type).width
    if bits <= width:
        return builder.trunc(value, type_)
    return builder.sext(value, type_) if signed else builder.zext(value, type_)


def widen(builder: Any, bf16: Any) -> Any:
    words = builder.zext(bf16, like(bf16, I32))
    return builder.bitcast(builder.shl(words, splat(words.type, 16)), like(bf16, F32))


def narrow(builder: Any, f32: Any, rounding: Rounding) -> Any:
    """To bf16. Subnormals become zero, and a NaN stays one: 0x7F800001 gives 0x7F81."""
    bits = builder.bitcast(f32, like(f32, I32))

    def number(value: int) -> Any:
        return splat(bits.type, value)

    negative = builder.lshr(bits, number(31))
    if rounding == Rounding.NEAREST_EVEN:
        bias = builder.add(number(0x7FFF), builder.and_(builder.lshr(bits, number(16)), number(1)))
    elif rounding == Rounding.NEAREST_UP:
        bias = builder.sub(number(0x8000), negative)
    else:
        bias = builder.mul(negative, number(0xFFFF))
    magnitude = builder.and_(bits, number(_MAGNITUDE))
    is_nan = builder.icmp_signed(">", magnitude, number(_EXPONENT))
    is_tiny = builder.icmp_signed("<", magnitude, number(1 << 23))
    kept = apply(builder, "smax", magnitude, number(_EXPONENT + (1 << 16)))
    nan = builder.or_(builder.and_(bits, number(_SIGN)), kept)
    result = builder.select(is_nan, nan, builder.add(bits, bias))
    result = builder.select(is_tiny, builder.and_(bits, number(_SIGN)), result)
    return builder.trunc(builder.lshr(result, number(16)), like(f32, I16))


def shift_round(builder: Any, value: Any, shift: Any, rounding: Rounding) -> Any:
    """Shifts signed integers right, as the way out of an accumulator does."""
    kept = builder.ashr(value, shift)
    if rounding == Rounding.FLOOR:
        return kept
    one = splat(value.type, 1)
    unit = builder.shl(one, shift)
    dropped = builder.and_(value, builder.sub(unit, one))
    tie_up = builder.and_(kept, one) if rounding == Rounding.NEAREST_EVEN else one
    up = builder.icmp_signed(">", builder.add(builder.shl(dropped, one), tie_up), unit)
    return builder.add(kept, builder.zext(up, value.type))


def saturate(builder: Any, value: Any, bits: int, signed: bool) -> Any:
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
    raised = apply(builder, "smax", value, splat(value.type, low))
    return apply(builder, "smin", raised, splat(value.type, high))


def round_to_blocks(builder: Any, f32: Any, stride: int, rounding: Rounding) -> Any:
    """Rounds to BFP16, where 8 values, `stride` lanes apart, are 8-bit multiples of one unit.

    A block with an infinity or a NaN in it becomes all NaN.
    """
    whole, exponent = _split_blocks(builder, f32, stride, rounding)
    return builder.fmul(whole, _unit(builder, exponent))


def to_block_floats(builder: Any, f32: Any, rounding: Rounding) -> tuple[Any, Any]:
    """The same for adjacent values, as bytes: the mantissas, and each block's exponent."""
    whole, exponent = _split_blocks(builder, f32, 1, rounding)
    shared = pick(builder, exponent, range(0, f32.type.count, BFP_BLOCK))
    words = builder.fptosi(whole, exponent.type), builder.lshr(shared, splat(shared.type, 23))
    return resize(builder, words[0], 8, signed=True), resize(builder, words[1], 8, signed=False)


def block_units(builder: Any, exponents: Any) -> Any:
    """What a mantissa of 1 is worth in blocks with these exponent bytes."""
    wide = resize(builder, exponents, 32, signed=False)
    return _unit(builder, builder.shl(wide, splat(wide.type, 23)))


def _unit(builder: Any, exponent: Any) -> Any:
    """The highest exponent gives NaN."""
    unit = builder.fmul(view(builder, exponent, F32), splat(like(exponent, F32), 2.0**-6))
    return builder.fadd(unit, builder.fsub(unit, unit))


def _split_blocks(builder: Any, f32: Any, stride: int, rounding: Rounding) -> tuple[Any, Any]:
    """For each lane, its mantissa as a float, and its block's exponent in place in an f32.

    A value that would round to +128, which a byte does not hold, raises the exponent.
    """
    exponent = builder.and_(view(builder, f32, I32), splat(like(f32, I32), _EXPONENT))
    exponent = apply(builder, "umax", exponent, splat(exponent.type, 7 << 23))
    too_large = builder.fcmp_ordered(
        ">", _mantissas(builder, f32, exponent, rounding), splat(f32.type, 127.0)
    )
    raised = builder.add(exponent, splat(exponent.type, 1 << 23))
    exponent = builder.select(too_large, raised, exponent)
    for step in (1, 2, 4):
        partners = (
            i + ((i // stride % BFP_BLOCK ^ step) - i // stride % BFP_BLOCK) * stride
            for i in range(f32.type.count)
        )
        exponent = apply(builder, "umax", exponent, pick(builder, exponent, partners))
    exponent = apply(builder, "umin", exponent, splat(exponent.type, _EXPONENT))
    whole = _mantissas(builder, f32, exponent, rounding)
    is_number = builder.fcmp_ordered("<=", apply(builder, "fabs", whole), splat(f32.type, 128.0))
    return builder.select(is_number, whole, f32.type(None)), exponent


def _mantissas(builder: Any, f32: Any, exponent: Any, rounding: Rounding) -> Any:
    inverse = builder.sub(splat(exponent.type, 254 + 6 << 23), exponent)
    scaled = builder.fmul(f32, view(builder, inverse, F32))
    if rounding == Rounding.NEAREST_UP:
        scaled = builder.fadd(scaled, splat(f32.type, 0.5))
    return apply(builder, "roundeven" if rounding == Rounding.NEAREST_EVEN else "floor", scaled)
