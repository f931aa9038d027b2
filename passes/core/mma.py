"""The tile function that multiplies matrices, in its three versions.

The plain one keeps a piece of the accumulator in registers while k runs. `x2` keeps two pieces
side by side: four independent products for each left block hide the multiplier's latency, and no
work is wasted on a single row of blocks. `x4` spells out eight and four steps of k, and npu2's
`x2` four, so that the accumulator's loads and stores go alongside the products (npu2's bf16
has no such steps). All add in the same
order, and so give the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from npuc.dialect.isa import BLOCK, LANES, PIECE_BYTES, WIDEST
from npuc.dialect.mlir import ir, vector
from npuc.dialect.target import AIE2
from npuc.dialect.vector_unit import PRODUCT_SHAPES, ProductShape
from npuc.passes.core import block_floats
from npuc.passes.core.emitter import Code, integer, vector_of
from npuc.passes.core.memory import Index


def mma(variant: str, k: Index, width: int = 1, **parameters: Index) -> None:
    code = k.code
    older = code.target.architecture == AIE2
    multiplier = (_BlockFloatMultiplier if variant == "bfp16" else _Multiplier)(variant, code)
    product = _Product(multiplier, **parameters)
    if width == 1 or (width < WIDEST if older else variant == "bf16"):
        product.add(k, pieces=min(width, 2))
        return
    depths, pieces = (2 * WIDEST, WIDEST)[width < WIDEST :], 1 if older else 2
    for depth in depths:
        whole = k & -depth
        for first in whole.each(step=depth):
            product.from_block(first).add(depth, pieces)
        product, k = product.from_block(whole), k - whole
    for _ in k.minimum(1).each():
        product.add(k, pieces=1)


class _Multiplier:
    """Multiplies blocks with the target's `vector.contract`."""

    def __init__(self, variant: str, code: Code) -> None:
        self._shape = shape = PRODUCT_SHAPES[code.target.name][variant]
        floats = ir.BF16Type.get(), ir.F32Type.get()
        self._narrow, wide = (integer(8), integer(32)) if variant == "i8" else floats
        self.sum_type = vector_of(shape.rows * shape.columns, wide)
        self.sums_in_piece = BLOCK * LANES // (shape.rows * shape.columns)

    def add(self, sums: list[ir.Value], a: Index, b: Sequence[Index]) -> list[ir.Value]:
        """The sums plus the product of the block at `a` with each of those at `b`."""
        shape = self._shape
        lefts = self._load(a, shape.rows)
        rights = (right for block in b for right in self._load(block, shape.columns))
        pairs = ((left, right) for right in rights for left in lefts)
        return [_contract(shape, *pair, total) for pair, total in zip(pairs, sums, strict=True)]

    def _load(self, block: Index, size: int) -> list[ir.Value]:
        return block.load_vectors(vector_of(size * BLOCK, self._narrow), BLOCK // size)


class _BlockFloatMultiplier(_Multiplier):
    """`arrange` has converted the right operand. The left is converted on the way."""

    def add(self, sums: list[ir.Value], a: Index, b: Sequence[Index]) -> list[ir.Value]:
        left = block_floats.convert(*a.load_lanes(2))
        return [
            block_floats.add_product(a.code, total, left, block_floats.load(block))
            for total, block in zip(sums, b, strict=True)
        ]


@dataclass(frozen=True)
class _Product:
    """The parameters of `mma`, but for `k`."""

    multiplier: _Multiplier
    c: Index
    a: Index
    b: Index
    m: Index
    n: Index
    c_stride: Index
    a_m: Index
    a_k: Index
    b_n: Index
    b_k: Index

    def from_block(self, k: Index) -> "_Product":
        return replace(self, a=self.a + k * self.a_k, b=self.b + k * self.b_k)

    def add(self, depth: Index | int, pieces: int) -> None:
        """Adds `depth` blocks of k to the whole accumulator. A constant depth is spelt out."""
        pair = self.b_n * 2
        for column in self.n.each(step=pieces):
            # Beyond an odd n, the last columns of `b` are read again.
            columns = [column, *((column + i).minimum(self.n - 1) for i in range(1, pieces))]
            firsts = [self.b + number * pair for number in columns]
            rights = [block for first in firsts for block in (first, first + self.b_n)]
            top = self.c + column * self.c_stride
            for row in self.m.each():
                places = (top + row * PIECE_BYTES).strided(self.c_stride, pieces)
                self._accumulate(places, self.a + row * self.a_m, rights, depth)

    def _accumulate(
        self, pieces: Sequence[Index], left: Index, rights: Sequence[Index], depth: Index | int
    ) -> None:
        multiplier, count = self.multiplier, self.multiplier.sums_in_piece
        sums = [x for piece in pieces for x in piece.load_vectors(multiplier.sum_type, count)]

        def step(counter: ir.Value, sums: list[ir.Value]) -> list[ir.Value]:
            k = Index(left.code, counter)
            offset = k * self.b_k
            return multiplier.add(sums, left + k * self.a_k, [right + offset for right in rights])

        if isinstance(depth, Index):
            sums = left.code.fold(depth.bound(), sums, step)
        else:
            lines = [left.strided(self.a_k, depth), *(x.strided(self.b_k, depth) for x in rights)]
            for a, *b in zip(*lines, strict=True):
                sums = multiplier.add(sums, a, b)
        for number, piece in enumerate(pieces):
            piece.store_vectors(sums[number * count : (number + 1) * count])


def _contract(shape: ProductShape, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
    """total + left @ right. Outside the product the vectors are flat, or loops would shuffle."""

    def matrix(value: ir.Value, rows: int, columns: int) -> ir.Value:
        return vector.shape_cast(ir.VectorType.get([rows, columns], value.type.element_type), value)

    m, n, k = (ir.AffineDimExpr.get(position) for position in range(3))
    maps = [ir.AffineMapAttr.get(ir.AffineMap.get(3, 0, axes)) for axes in ([m, k], [k, n], [m, n])]
    iterators = [
        ir.Attribute.parse(f"#vector.iterator_type<{kind}>")
        for kind in ("parallel", "parallel", "reduction")
    ]
    operands = matrix(left, shape.rows, BLOCK), matrix(right, BLOCK, shape.columns)
    before = matrix(total, shape.rows, shape.columns)
    after = vector.contract(before.type, *operands, before, maps, ir.ArrayAttr.get(iterators))
    return vector.shape_cast(total.type, after)
