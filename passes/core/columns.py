"""Columns of a micro-tile as vectors: 32 bf16 numbers in one, and 32 sums in accumulators."""

from collections.abc import Sequence
from dataclasses import dataclass

from npuc.dialect.blocks import TILE
from npuc.dialect.isa import LANES
from npuc.dialect.mlir import arith, ir, vector
from npuc.dialect.target import AIE2
from npuc.dialect.vector_unit import ELEMENTWISE_BF16
from npuc.passes.core.emitter import Code, vector_of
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
    def zeros(code: Code) -> "Totals":
        lanes = LANES if code.target.architecture == AIE2 else TILE
        zero = code.constant(vector_of(lanes, ir.F32Type.get()), 0.0)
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
