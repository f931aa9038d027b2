"""A tile function's parameters, and the loops and accesses that it makes from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from npuc.dialect.isa import LANES, VECTOR_BYTES
from npuc.dialect.mlir import arith, ir, memref, scf, vector
from npuc.passes.core.emitter import Code, integer, vector_of
from npuc.passes.core.lanes import Ints, Lanes


@dataclass(frozen=True)
class Index:
    """A count, a stride, or an address in the core's memory. Addresses and strides are in bytes."""

    code: Code
    value: ir.Value
    is_positive: bool = False  # For certain, so that a loop up to it needs no test on the way in.

    @staticmethod
    def of(code: Code, count: int) -> "Index":
        return Index(code, code.index(count))

    def __add__(self, other: "Index | int") -> "Index":
        return Index(self.code, arith.addi(self.value, self._operand(other)))

    def __sub__(self, other: "Index | int") -> "Index":
        return Index(self.code, arith.subi(self.value, self._operand(other)))

    def __mul__(self, other: "Index | int") -> "Index":
        stays = self.is_positive and isinstance(other, int) and other > 0
        return Index(self.code, arith.muli(self.value, self._operand(other)), stays)

    def __lshift__(self, other: "Index") -> "Index":
        return Index(self.code, arith.shli(self.value, other.value))

    def __and__(self, other: int) -> "Index":
        return Index(self.code, arith.andi(self.value, self._operand(other)))

    def __rshift__(self, count: int) -> "Index":
        return Index(self.code, arith.shrui(self.value, self._operand(count))) if count else self

    def chooser_if_zero(self) -> "Callable[[Index, Index], Index]":
        """What gives its first operand if this is 0, and otherwise its second."""
        is_zero = arith.cmpi(arith.CmpIPredicate.eq, self.value, self._operand(0))
        return lambda a, b: Index(self.code, arith.select(is_zero, a.value, b.value))

    def minimum(self, other: "Index | int") -> "Index":
        return Index(self.code, arith.minsi(self.value, self._operand(other)))

    def bound(self) -> ir.Value:
        """The value, as the end of a loop."""
        if self.is_positive:
            self.code.assume_positive(self.value)
        return self.value

    def each(self, step: "Index | int" = 1) -> Iterator["Index"]:
        """A loop up to this count. The body of the Python `for` runs once, and emits the loop's."""
        loop = scf.ForOp(self.code.index(0), self.bound(), self._operand(step))
        with ir.InsertionPoint(loop.body):
            yield Index(self.code, loop.induction_variable)
            scf.YieldOp([])

    def load_vectors(self, type_: ir.Type, count: int) -> list[ir.Value]:
        """Adjacent vectors of any type, from this address on."""
        view, starts = self._run_of(type_, count)
        return [vector.load(type_, view, [start]) for start in starts]

    def store_vectors(self, values: Sequence[ir.Value]) -> None:
        view, starts = self._run_of(values[0].type, len(values))
        for value, start in zip(values, starts, strict=True):
            vector.store(value, view, [start])

    def load_record(self, types: Sequence[ir.Type]) -> list[ir.Value]:
        """Adjacent vectors of one element type and any lengths."""
        *starts, end = accumulate((type_.shape[0] for type_ in types), initial=0)
        view = self._view(types[0].element_type, end)
        return [
            vector.load(t, view, [self.code.index(n)]) for t, n in zip(types, starts, strict=True)
        ]

    def load_lanes(self, count: int) -> list[Ints]:
        values = self.load_vectors(vector_of(LANES, integer(32)), count)
        return [Ints(self.code, value) for value in values]

    def load(self) -> Ints:
        return self.load_lanes(1)[0]

    def load_unaligned(self, offsets: "Sequence[Index | int]") -> list[Ints]:
        """The vectors at these multiples of 64 bytes from an address that may be any byte."""
        aligned, rest = (
            self & -VECTOR_BYTES,
            arith.index_cast(integer(32), (self & VECTOR_BYTES - 1).value),
        )
        pairs = [[each.words for each in (aligned + offset).load_lanes(2)] for offset in offsets]
        shifted = (self.code.intrinsic("vshift.I512.I512", a.type, a, b, 0, rest) for a, b in pairs)
        return [Ints(self.code, value) for value in shifted]

    def strided(self, stride: "Index | int", count: int) -> list["Index"]:
        return list(accumulate([stride] * (count - 1), Index.__add__, initial=self))

    def load_strided(self, stride: "Index", count: int) -> list[Ints]:
        return [place.load() for place in self.strided(stride, count)]

    def store(self, *vectors: Lanes) -> None:
        self.store_vectors([lanes.words for lanes in vectors])

    def load_scalar(self, type_: ir.Type) -> ir.Value:
        return memref.load(self._view(type_, 1), [self.code.index(0)])

    def store_scalar(self, value: ir.Value) -> None:
        memref.store(value, self._view(value.type, 1), [self.code.index(0)])

    def broadcast(self) -> Ints:
        """This number's low 32 bits in every lane."""
        return Ints.broadcast(self.code, arith.index_cast(integer(32), self.value))

    def broadcast_halves(self, count: int, first: int) -> list[Ints]:
        """Adjacent 16-bit elements from the `first` on, each in all 32 lanes of a vector."""
        view, type_ = self._view(integer(16), first + count), vector_of(2 * LANES, integer(16))
        halves = (memref.load(view, [self.code.index(first + n)]) for n in range(count))
        return [Ints(self.code, vector.broadcast(type_, half)) for half in halves]

    def _operand(self, other: "Index | int") -> ir.Value:
        return other.value if isinstance(other, Index) else self.code.index(other)

    def _run_of(self, type_: ir.Type, count: int) -> tuple[ir.Value, list[ir.Value]]:
        (lanes,) = type_.shape
        starts = [self.code.index(lanes * n) for n in range(count)]
        return self._view(type_.element_type, lanes * count), starts

    def _view(self, element: ir.Type, count: int) -> ir.Value:
        memory = self.code.arguments[0]
        return memref.view(ir.MemRefType.get([count], element), memory, self.value, [])
