"""Vector registers as Python values, so that mathematics reads as mathematics.

Only what lowers correctly on both targets has an operator. Hence there is no xor, no unsigned or
floating-point comparison, and no product of f32: products are of `Bf16s`, and add into `Floats`.

A sum of `Floats` is not IEEE's. The smaller term is first rounded to the larger one's last place,
so a difference across a power of two loses a bit, and a sum that carries is rounded twice. `less`
and `nearest_sum` are for where that matters. A zero sum is +0, and a NaN that a sum gives has the
`head` of an infinity.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from ml_dtypes import bfloat16

from npuc.dialect.aie.ops import producer
from npuc.dialect.isa import LANES
from npuc.dialect.mlir import arith, ir, vector
from npuc.dialect.target import AIE2
from npuc.dialect.vector_unit import (
    ELEMENTWISE_BF16,
    TRANSPOSE_MODES,
    UNCHANGED_MODE,
    UNZIP_MODES,
    ZIP_MODES,
)
from npuc.passes.core.emitter import Code, integer, vector_of

# Bit patterns of f32.
SIGN = 0x8000_0000
MAGNITUDE = 0x7FFF_FFFF
EXPONENT = INFINITY = 0x7F80_0000
FRACTION = 0x007F_FFFF
MIN_NORMAL = 0x0080_0000
NAN = 0x7FC0_0000
HIGH_HALF = 0xFFFF_0000
FRACTION_BITS = 23


def bits_of(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


def bf16_parts(value: float, count: int) -> list[float]:
    """Falling bf16 numbers whose sum approaches `value`."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(bfloat16(value - sum(parts))))
    return parts


@dataclass(frozen=True)
class Lanes:
    """512 bits. The IR value keeps whatever type it was made with, and is cast where it is used."""

    code: Code
    value: ir.Value

    def view(self, lanes: int, element: ir.Type) -> ir.Value:
        return self.code.bitcast(self.value, vector_of(lanes, element))

    @property
    def words(self) -> ir.Value:
        return self.view(LANES, integer(32))

    @property
    def bits(self) -> "Ints":
        return Ints(self.code, self.value)

    @property
    def floats(self) -> "Floats":
        return Floats(self.code, self.value)

    def zip_low(self, other: "Lanes", bits: int) -> Self:
        """Elements of `bits` bits from the low halves of the two vectors in turn."""
        return self._shuffle(other, ZIP_MODES[bits])

    def zip_high(self, other: "Lanes", bits: int) -> Self:
        return self._shuffle(other, ZIP_MODES[bits] + 1)

    def evens(self, other: "Lanes", bits: int) -> Self:
        """The even elements of this vector, then those of the other."""
        return self._shuffle(other, UNZIP_MODES[bits])

    def odds(self, other: "Lanes", bits: int) -> Self:
        return self._shuffle(other, UNZIP_MODES[bits] + 1)

    def transpose(self, bits: int, rows: int, columns: int) -> Self:
        return self._shuffle(self, TRANSPOSE_MODES[bits, rows, columns])

    def opaque(self) -> Self:
        """The same bits, by a way that LLVM cannot follow."""
        return self._shuffle(self, UNCHANGED_MODE)

    def low_half(self) -> ir.Value:
        return vector.shuffle(self.words, self.words, list(range(LANES // 2)))

    def _shuffle(self, other: "Lanes", mode: int) -> Self:
        words = self.words
        result = self.code.intrinsic("vshuffle", words.type, words, other.words, mode)
        return type(self)(self.code, result)


@dataclass(frozen=True)
class Mask:
    """The outcome of a comparison. All that it can do is choose."""

    code: Code
    value: ir.Value

    def choose(self, if_true: Lanes | int, if_false: Lanes | int) -> "Ints":
        """Chooses bits: a Python integer stands for a bit pattern."""
        a, b = (Ints.of(self.code, x).words for x in (if_true, if_false))
        return Ints(self.code, arith.select(self.value, a, b))


class Ints(Lanes):
    """16 signed integers of 32 bits. Sums wrap."""

    @staticmethod
    def of(code: Code, value: Lanes | int) -> "Ints":
        if isinstance(value, Lanes):
            return value.bits
        signed = (value + SIGN) % 2**32 - SIGN
        return Ints(code, code.constant(vector_of(LANES, integer(32)), signed))

    @staticmethod
    def broadcast(code: Code, scalar: ir.Value) -> "Ints":
        return Ints(code, vector.broadcast(vector_of(LANES, integer(32)), scalar))

    def hidden(self, constant: int) -> "Ints":
        """A constant that LLVM cannot see, and so cannot turn a sum with it into a xor or a shift.

        aiecc optimises before it runs Peano's code generator, which has no rule for those.
        """
        return Ints.of(self.code, constant).opaque()

    def doubled(self) -> "Ints":
        """LLVM would make a shift of `x + x`."""
        return self + (self & self.hidden(-1))

    def __add__(self, other: "Ints | int") -> "Ints":
        return self._apply(arith.addi, other)

    def __sub__(self, other: "Ints | int") -> "Ints":
        return self._apply(arith.subi, other)

    def __rsub__(self, other: int) -> "Ints":
        return Ints.of(self.code, other) - self

    def __neg__(self) -> "Ints":
        return 0 - self

    def __and__(self, other: "Ints | int") -> "Ints":
        return self._apply(arith.andi, other)

    def __or__(self, other: "Ints | int") -> "Ints":
        return self._apply(arith.ori, other)

    def maximum(self, other: "Ints | int") -> "Ints":
        return self._apply(arith.maxsi, other)

    def minimum(self, other: "Ints | int") -> "Ints":
        return self._apply(arith.minsi, other)

    def __lshift__(self, count: int) -> "Ints":
        """The result must fit: whether a shift saturates or wraps depends on the core's state."""
        return self._shift(count, 0)

    def __rshift__(self, count: int) -> "Ints":
        """Divides by a power of two and rounds to nearest even, unlike Python's shift."""
        return self._shift(0, count)

    def shifted(self, up: int | ir.Value, down: int | ir.Value) -> "Ints":
        """The bits, as unsigned, so many places up and then down. None that is set may fall off."""
        return self._shift(up, down, signed=0)

    def __lt__(self, other: "Ints | int") -> Mask:
        return self._compare(arith.CmpIPredicate.slt, other)

    def __gt__(self, other: "Ints | int") -> Mask:
        return Ints.of(self.code, other) < self

    def equals(self, other: "Ints | int") -> Mask:
        return self._compare(arith.CmpIPredicate.eq, other)

    def _apply(self, op: Callable[..., ir.Value], other: "Ints | int") -> "Ints":
        return Ints(self.code, op(self.words, Ints.of(self.code, other).words))

    def _compare(self, predicate: int, other: "Ints | int") -> Mask:
        return Mask(self.code, arith.cmpi(predicate, self.words, Ints.of(self.code, other).words))

    def _shift(self, left: int | ir.Value, right: int | ir.Value, signed: int = 1) -> "Ints":
        """Only the way into a 64-bit accumulator, and the way out, can shift."""
        code, words = self.code, self.words
        wide_type = vector_of(LANES, integer(64))
        wide = code.intrinsic("acc64.v16.I512.ups", wide_type, words, left, signed)
        return Ints(code, code.intrinsic("I512.v16.acc64.srs", words.type, wide, right, signed))


def _name_of(value: ir.Value) -> str:
    op = producer(value)
    return "" if op is None else str(op.name)


def _uncast(value: ir.Value) -> ir.Value:
    return _uncast(value.owner.operands[0]) if _name_of(value) == "vector.bitcast" else value


def _is_logic(value: ir.Value) -> bool:
    """Whether LLVM has it as an `and` or an `or`. It makes one of a sum in which no bits meet."""
    if _name_of(value) == "arith.addi":
        return any(_is_logic(_uncast(operand)) for operand in value.owner.operands)
    return _name_of(value) in ("arith.andi", "arith.ori")


class Floats(Lanes):
    """16 numbers in f32."""

    @staticmethod
    def of(code: Code, value: "Floats | float") -> "Floats":
        if isinstance(value, Floats):
            return value
        return Floats(code, code.constant(vector_of(LANES, ir.F32Type.get()), float(value)))

    @property
    def f32(self) -> ir.Value:
        return self.view(LANES, ir.F32Type.get())

    @property
    def term(self) -> "Floats":
        """The value, fit to enter an accumulator.

        That is typed as 64-bit lanes. LLVM moves the cast up through `and` and `or`, and on npu1
        into constants, and Peano has no rule for those on such lanes.
        """
        source = _uncast(self.value)
        is_constant = _name_of(source) == "arith.constant" and not self.code.is_zero(source)
        moves = _is_logic(source) or (is_constant and self.code.target.architecture == AIE2)
        return self.opaque() if moves else self

    @property
    def magnitude(self) -> Ints:
        """The bits without the sign. They are ordered like the magnitudes, with NaNs on top."""
        op = producer(self.value)
        is_f32 = isinstance(self.value.type.element_type, ir.F32Type)
        if op is not None and op.name in ("func.call", "vector.shuffle") and is_f32:
            return self.bits & self.bits.hidden(MAGNITUDE)  # LLVM would make `fabs` of it.
        return self.bits & MAGNITUDE

    @property
    def sign(self) -> Ints:
        return self.bits & SIGN

    def __neg__(self) -> "Floats":
        return (self.bits + self.bits.hidden(SIGN)).floats

    def __add__(self, other: "Floats | Product | float") -> "Floats":
        if isinstance(other, Product):
            return other.added_to(self)
        return Floats(self.code, arith.addf(self.term.f32, Floats.of(self.code, other).term.f32))

    def __sub__(self, other: "Floats | Bf16s | float") -> "Floats":
        if isinstance(other, Bf16s):
            return self + other * -1.0
        return Floats(self.code, arith.subf(self.term.f32, Floats.of(self.code, other).term.f32))

    def __rsub__(self, other: float) -> "Floats":
        return Floats.of(self.code, other) - self

    def shortened(self) -> "Floats":
        """Without its last bit, so that it stays whole beside a term of the next binade."""
        return (self.bits & -2).floats

    def less(self, coarse: "Floats | float") -> "Floats":
        """The exact difference from a nearby number that is short of its last bit."""
        top = (self.bits & HIGH_HALF).floats
        return (top - coarse) + (self - top)

    def nearest_sum(self, small: "Floats") -> "Floats":
        """The sum, rounded once. This value is the larger, and is short of its last bit."""
        first = self + small
        return first + ((self - first) + small)

    def head(self) -> "Bf16s":
        """The leading 8 significant bits: the value cut to bf16, towards zero."""
        return Bf16s(self.code, self.odds(Ints.of(self.code, 0), 16).value)

    def nearest(self) -> "Bf16s":
        """A value that is finite and below 2^127, rounded to bf16. Ties go away from zero."""
        return (self.bits + 0x8000).floats.head()

    def parts(self, count: int) -> list["Bf16s"]:
        """The leading 8, next 8 and last 8 significant bits of a finite value."""
        head = self.head()
        return [head] if count == 1 else [head, *(self - head).parts(count - 1)]

    def narrow(self) -> ir.Value:
        """The 256 bits of the value in bf16, rounded to nearest even."""
        return arith.truncf(vector_of(LANES, ir.BF16Type.get()), self.term.f32)


class Bf16s(Lanes):
    """16 numbers in bf16, followed by 16 zeros, as the multiplier takes them."""

    def __mul__(self, other: "Bf16s | float") -> "Product":
        bf16 = ir.BF16Type.get()
        if isinstance(other, Bf16s):
            factor = other.view(2 * LANES, bf16)
        else:
            factor = self.code.constant(vector_of(2 * LANES, bf16), float(bfloat16(other)))
        return Product(self.code, self.view(2 * LANES, bf16), factor)


@dataclass(frozen=True)
class Product:
    """An exact product of bf16 numbers. Adding it to something is one instruction."""

    code: Code
    left: ir.Value
    right: ir.Value

    @property
    def floats(self) -> Floats:
        return 0.0 + self

    def __radd__(self, other: float) -> Floats:
        return self.added_to(Floats.of(self.code, other))

    def __add__(self, other: "Product") -> Floats:
        return self.floats + other

    def added_to(self, total: Floats) -> Floats:
        # mlir-aie lowers `vector.fma` to these same intrinsics, but not with a constant operand,
        # and on npu1 with several more instructions. There, lane i also gains the product of the
        # lanes i + 16, which is why `Bf16s` ends in zeros.
        if self.code.target.architecture == AIE2:
            name, accumulator = "bf.mac16.conf", total.term.view(LANES // 2, integer(64))
        else:
            name, accumulator = "I512.I512.ACC512.bf.mac.conf", total.f32
        operands = (self.left, self.right, accumulator, ELEMENTWISE_BF16)
        return Floats(self.code, self.code.intrinsic(name, accumulator.type, *operands))


def repeat(count: int, step: Callable[..., Sequence[Lanes]], *initial: Lanes) -> list[Lanes]:
    """A loop that applies `step` to the values `count` times. Each keeps its class."""
    code = initial[0].code

    def wrap(values: Sequence[ir.Value]) -> list[Lanes]:
        return [type(old)(code, value) for old, value in zip(initial, values, strict=True)]

    def body(_: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
        return [lanes.words for lanes in step(*wrap(values))]

    return wrap(code.fold(code.index(count), [lanes.words for lanes in initial], body))


def subroutine(function: Callable[..., Floats]) -> Callable[..., Floats]:
    """Emit a function of `Floats` once, and a call at each use. Numbers may stand for operands."""
    name = f"shared.{function.__name__.lstrip('_')}"

    def body(code: Code) -> list[ir.Value]:
        return [function(*(Floats(code, value) for value in code.arguments)).words]

    @functools.wraps(function)
    def call(*operands: Floats | float) -> Floats:
        code = next(x.code for x in operands if isinstance(x, Floats))
        values = [Ints.of(code, x if isinstance(x, Floats) else bits_of(x)).words for x in operands]
        if code.inlines:
            given = zip(operands, (Floats(code, value) for value in values), strict=True)
            return function(*(each if isinstance(x, Floats) else each.term for x, each in given))
        public = len(values) > 1 and code.target.architecture == AIE2  # See `Floats.term`.
        code.library.define(name, [x.type for x in values], [values[0].type], body, public)
        return Floats(code, code.library.call(name, values))

    return call
