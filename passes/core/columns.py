"""Columns of a micro-tile as vectors: 32 bf16 numbers in one, and 32 sums in accumulators."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from npuc.dialect.blocks import TILE
from npuc.dialect.isa import BLOCK, LANES
from npuc.dialect.mlir import arith, ir, vector
from npuc.dialect.target import AIE2
from npuc.dialect.vector_unit import ELEMENTWISE_BF16
from npuc.passes.core.conversions import from_finite_f16
from npuc.passes.core.emitter import Code, integer, vector_of
from npuc.passes.core.lanes import Floats, Ints, Lanes, Product
from npuc.passes.core.memory import Index

EACH_BYTE = 0x0101_0101
LEADING_BYTE, LEADING_VALUE = 0x43, 128  # The bf16 0x43nn is 128 + nn, for nn up to 128.

Factors = tuple[Lanes, Lanes]


def constant(code: Code, number: float) -> Lanes:
    return Lanes(code, code.constant(vector_of(TILE, ir.BF16Type.get()), float(number)))


def raised(bytes_: Ints) -> list[Lanes]:
    """Two columns of bytes up to 128, each plus 128."""
    leading = Ints.of(bytes_.code, LEADING_BYTE * EACH_BYTE)
    return [bytes_.zip_low(leading, 8), bytes_.zip_high(leading, 8)]


def difference(a: Lanes, b: Lanes) -> Lanes:
    return Lanes(a.code, arith.subf(*(x.view(TILE, ir.BF16Type.get()) for x in (a, b))))


@dataclass(frozen=True)
class Totals:
    """f32 numbers for 32 rows, in as many accumulators as the target's multiplier needs."""

    code: Code
    values: Sequence[ir.Value]

    @staticmethod
    def zeros(code: Code, start: float = 0) -> "Totals":
        lanes = LANES if code.target.architecture == AIE2 else TILE
        zero = code.constant(vector_of(lanes, ir.F32Type.get()), float(start))
        return Totals(code, [zero] * (TILE // lanes))

    @staticmethod
    def of(halves: Sequence[Floats]) -> "Totals":
        code, values = halves[0].code, [half.f32 for half in halves]
        if code.target.architecture == AIE2:
            return Totals(code, values)
        return Totals(code, [vector.shuffle(*values, list(range(TILE)))])

    @staticmethod
    def load(at: Index) -> "Totals":
        zeros = Totals.zeros(at.code).values
        return Totals(at.code, at.load_vectors(zeros[0].type, len(zeros)))

    @property
    def halves(self) -> list[Floats]:
        values = self.values
        if len(values) == 1:
            values = [vector.shuffle(*values, *values, [*range(n, n + LANES)]) for n in (0, LANES)]
        return [Floats(self.code, half) for half in values]

    @property
    def terms(self) -> list[Floats]:
        """The halves, for a sum. Peano has no shuffle that both takes the upper one and pads it."""
        lower, upper = self.halves
        return [lower, upper.opaque() if len(self.values) == 1 else upper]

    def plus(self, *products: Factors) -> "Totals":
        """npu2 adds one product to each of 32 totals at once, and npu1 two to each of 16."""
        code, bf16, values = self.code, ir.BF16Type.get(), list(self.values)
        if code.target.architecture != AIE2:
            for pair in products:
                operands = [*(factor.view(TILE, bf16) for factor in pair), *values]
                name = "I512.I512.ACC1024.bf.mac.conf"
                values = [code.intrinsic(name, values[0].type, *operands, ELEMENTWISE_BF16)]
            return Totals(code, values)
        even = [*products, *[(Ints.of(code, 0), Ints.of(code, 0))] * (len(products) % 2)]
        for first, second in zip(even[::2], even[1::2], strict=True):
            for n, half in enumerate((Lanes.zip_low, Lanes.zip_high)):
                factors = (
                    half(*xy, 256).view(TILE, bf16) for xy in zip(first, second, strict=True)
                )
                values[n] = (Floats(code, values[n]) + Product(code, *factors)).f32
        return Totals(code, values)

    def rounded(self) -> Lanes:
        if len(self.values) == 1:
            return Lanes(self.code, arith.truncf(vector_of(TILE, ir.BF16Type.get()), *self.values))
        narrow = [half.narrow() for half in self.halves]
        return Lanes(self.code, vector.shuffle(*narrow, list(range(TILE))))

    def parts(self, count: int) -> list[Lanes]:
        """Rounded bf16 parts, the largest first. Two hold 17 bits, and three all."""
        head = self.rounded()
        if count == 1:
            return [head]
        return [head, *self.plus((head, constant(self.code, -1))).parts(count - 1)]


def widened_f16(at: Index) -> list[Floats]:
    """A column of finite f16 numbers."""
    stored = at.load_vectors(vector_of(LANES, integer(16)), TILE // LANES)
    wide = (arith.extsi(vector_of(LANES, integer(32)), half) for half in stored)
    return [from_finite_f16(Ints(at.code, half)) for half in wide]


def parts_of_f16(at: Index) -> list[Lanes]:
    return Totals.of([half.term for half in widened_f16(at)]).parts(2)


def fold(
    count: Index, initial: list[Totals], step: Callable[[Index, list[Totals]], list[Totals]]
) -> list[Totals]:
    code, size = count.code, len(initial[0].values)

    def grouped(values: Sequence[ir.Value]) -> list[Totals]:
        return [Totals(code, values[n : n + size]) for n in range(0, len(values), size)]

    def body(counter: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
        return [x for each in step(Index(code, counter), grouped(values)) for x in each.values]

    return grouped(code.fold(count.bound(), [x for each in initial for x in each.values], body))


def add_columns(sums: list[Totals], columns: Iterable[Sequence[Lanes]], a: Index) -> list[Totals]:
    """Adds a panel's columns times each row of the block at `a`.

    A column has one part or several, and a row has a sum for each.
    """
    sums, pending = list(sums), iter(columns)
    for first, pair in enumerate(zip(pending, pending, strict=True)):
        count = len(pair[0])
        for row in range(len(sums) // count):
            factors = a.broadcast_halves(2, row * BLOCK + 2 * first)
            for n, parts in enumerate(zip(*pair, strict=True), row * count):
                sums[n] = sums[n].plus(*zip(parts, factors, strict=True))
    return sums
