"""The accumulators' floating-point adder, which every sum, MAC and matrix product goes through.

It has no guard bits. Each term is rounded, to nearest even, to a multiple of 2^-23 of the largest
term's binade. Those are summed exactly, and the sum is rounded to f32. A zero sum is +0.

npu2 adds two terms at a time, and reads subnormals as zero. npu1 adds a total and up to eight
products at once, aligns each product by the sum of its factors' exponents, and reads subnormals.

All values here are vectors of f32.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir

from npuc.simulator.cores.lanes import F32, F64, apply, like, pick, splat, view
from npuc.simulator.native.primitives import I32, I64, call_named

NAN = 0x7F800001  # Its upper half reads as infinity.
_EXPONENT, _MAGNITUDE, _SIGN = 0x7F800000, 0x7FFFFFFF, 0x80000000
_SMALLEST = 2.0**-126
_ORDINARY_FACTORS, _ORDINARY_TOTALS = 50, 100  # Binades on either side of 1.


class Factor(NamedTuple):
    """Those lanes of a vector. Products that share a vector prepare it once."""

    vector: Any
    lanes: Sequence[int]


Pairs = Sequence[tuple[Factor, Factor]]


def _masked(builder: Any, x: Any, mask: int) -> Any:
    words = view(builder, x, I32)
    return builder.and_(words, splat(words.type, mask))


def _larger(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def sum_of_two(builder: Any, x: Any, y: Any) -> Any:
    """npu2's sum, but for the bits of a NaN and the sign of a zero: see `settled`.

    The larger term is on the grid already. Adding its binade to the smaller one rounds that.
    """
    b = builder
    sizes = [_masked(b, term, _MAGNITUDE) for term in (x, y)]
    x_leads, least = b.icmp_signed(">", *sizes), apply(b, "smin", *sizes)
    large, small = b.select(x_leads, x, y), b.select(x_leads, y, x)
    binade = apply(b, "smin", _masked(b, large, _EXPONENT), splat(least.type, 254 << 23))
    offset = view(b, binade, F32)
    rounded = view(b, b.fsub(b.fadd(view(b, least, F32), offset), offset), I32)
    signed = b.or_(apply(b, "smin", rounded, binade), _masked(b, small, _SIGN))
    return b.fadd(large, b.select(b.icmp_signed("<", least, binade), view(b, signed, F32), small))


def settled(builder: Any, total: Any) -> Any:
    """The total with the adder's own NaN, and with +0 for a zero."""
    words = view(builder, total, I32)
    size = _masked(builder, total, _MAGNITUDE)
    is_nan = builder.icmp_signed(">", size, splat(size.type, _EXPONENT))
    words = builder.select(builder.icmp_signed("==", size, size.type(None)), size, words)
    return view(builder, builder.select(is_nan, splat(size.type, NAN), words), F32)


def sum_at_once(builder: Any, totals: Sequence[Any], pairs: Pairs = ()) -> Any:
    """npu1's sum of the totals and the products. Ordinary numbers take a quicker way."""
    b = builder
    vectors = list({id(f.vector): f.vector for pair in pairs for f in pair}.values())
    tests = [_is_ordinary(b, total, _ORDINARY_TOTALS) for total in totals]
    tests += [_is_ordinary(b, vector, _ORDINARY_FACTORS) for vector in vectors]
    results = []
    with b.if_else(reduce(b.and_, tests), likely=True) as branches:
        for branch, method in zip(branches, (_sum_in_integers, _sum_in_f64), strict=True):
            with branch:
                results.append((method(b, totals, pairs), b.block))
    result = b.phi(totals[0].type)
    for value, block in results:
        result.add_incoming(value, block)
    return result


def _is_ordinary(builder: Any, x: Any, binades: int) -> Any:
    """Whether each lane is zero, or within so many binades of 1."""
    size = _masked(builder, x, _MAGNITUDE)
    above_least = builder.sub(size, splat(size.type, 127 - binades << 23))
    within = builder.icmp_unsigned("<", above_least, splat(size.type, 2 * binades << 23))
    good = builder.or_(within, builder.icmp_signed("==", size, size.type(None)))
    flags = builder.bitcast(good, ir.IntType(good.type.count))
    return builder.icmp_signed("==", flags, flags.type(-1))


def _sum_in_integers(builder: Any, totals: Sequence[Any], pairs: Pairs) -> Any:
    """Counts each term in steps of the grid. For ordinary numbers, f32 holds all that it needs."""
    b, kind = builder, totals[0].type

    def binade(x: Any) -> Any:
        return view(b, _masked(b, x, _EXPONENT), F32)

    factors = [[pick(b, *factor) for factor in pair] for pair in pairs]
    binades = [*map(binade, totals), *(b.fmul(binade(x), binade(y)) for x, y in factors)]
    largest = reduce(lambda x, y: _larger(b, x, y), binades, splat(kind, 2.0**-_ORDINARY_TOTALS))
    words = view(b, largest, I32)
    scale = view(b, b.sub(splat(words.type, 254 + 23 << 23), words), F32)
    nearest = f"llvm.lrint.v{kind.count}i32.v{kind.count}f32"
    terms = [*totals, *(b.fmul(x, y) for x, y in factors)]
    steps = reduce(b.add, (call_named(b, nearest, words.type, [b.fmul(t, scale)]) for t in terms))
    return b.fmul(b.sitofp(steps, kind), b.fmul(largest, splat(kind, 2.0**-23)))


def _sum_in_f64(builder: Any, totals: Sequence[Any], pairs: Pairs) -> Any:
    """For any numbers. Every step but the last is exact."""
    b, wide = builder, like(totals[0], F64)
    terms = [_value_and_binade(b, total) for total in totals]
    prepared: dict[int, tuple[Any, Any]] = {}
    for pair in pairs:
        for factor in pair:
            if id(factor.vector) not in prepared:
                prepared[id(factor.vector)] = _value_and_binade(b, factor.vector)
        x, y = ([pick(b, part, f.lanes) for part in prepared[id(f.vector)]] for f in pair)
        terms.append((b.fmul(x[0], y[0]), b.fmul(x[1], y[1])))
    largest = reduce(lambda x, y: _larger(b, x, y), (binade for _, binade in terms))
    limit = splat(wide, 2.0**300)  # Stands in for the binade of an infinity or a NaN.
    largest = b.select(b.fcmp_ordered("<", largest, limit), largest, limit)
    # The last bit of `start` is worth 2^-23 of the binade, so adding it rounds to that grid.
    start = b.fmul(largest, splat(wide, 1.5 * 2.0**29))
    total = reduce(b.fadd, (b.fsub(b.fadd(value, start), start) for value, _ in terms))
    underflows = b.fcmp_ordered("<", apply(b, "fabs", total), splat(wide, _SMALLEST * (1 - 2**-25)))
    return settled(b, b.fptrunc(b.select(underflows, splat(wide, 0.0), total), totals[0].type))


def _value_and_binade(builder: Any, f32: Any) -> tuple[Any, Any]:
    """In f64. A subnormal lies in the lowest normal binade, and a zero's binade is zero."""
    b, wide, size = builder, like(f32, F64), _masked(builder, f32, _MAGNITUDE)
    # By way of an integer, since the host is set to read subnormals as zero.
    whole = b.select(b.icmp_signed("==", size, view(b, f32, I32)), size, b.neg(size))
    tiny = b.fmul(b.sitofp(whole, wide), splat(wide, 2.0**-149))
    value = b.select(b.icmp_signed("<", size, splat(size.type, 1 << 23)), tiny, b.fpext(f32, wide))
    words = view(b, value, I64)
    binade = view(b, b.and_(words, splat(words.type, 0x7FF << 52)), F64)
    is_zero = b.fcmp_ordered("==", value, splat(wide, 0.0))
    return value, b.select(is_zero, splat(wide, 0.0), _larger(b, binade, splat(wide, _SMALLEST)))
