"""The tile functions of matrix products: operands into blocks, the product, and blocks into rows.

A piece of the accumulator, 8 rows by 16 columns, is kept as row-major strips as wide as the
target's product, so that each product's accumulator is a run of adjacent bytes.
"""

from collections.abc import Callable, Sequence

from npuc.dialect.isa import BLOCK, GROUP, LANES, VECTOR_BYTES
from npuc.dialect.mlir import ir, vector
from npuc.dialect.vector_unit import PRODUCT_SHAPES, ProductShape
from npuc.passes.core import block_floats, conversions
from npuc.passes.core.emitter import Code, integer, vector_of
from npuc.passes.core.lanes import HIGH_HALF, Floats, Ints, Lanes
from npuc.passes.core.memory import Index

_PIECE_BYTES = BLOCK * VECTOR_BYTES
_PANEL_ROW_BYTES = 2 * BLOCK

PANEL_PARTS: dict[str, Callable[[Floats], Floats]] = {
    "round": lambda x: x,
    "high": conversions.high_part,
    "middle": conversions.middle_part,
    "low": conversions.low_part,
    "finite": conversions.finite_part,
    "head": lambda x: (x.bits & HIGH_HALF).floats,
    "tail": lambda x: x - x.head(),
}


def panels(
    part: Callable[[Floats], Floats],
    dst: Index,
    src: Index,
    rows: Index,
    groups: Index,
    src_row: Index,
    src_step: Index,
) -> None:
    """Four rows of a vector's 16 columns fill one vector in each of two strips."""
    strip_bytes = rows * _PANEL_ROW_BYTES
    for column in (groups * (GROUP // LANES)).each():
        source, strip = src + column * src_step, dst + column * strip_bytes * 2
        for row in rows.each(step=4):
            wide = (source + row * src_row).load_strided(src_row, 4)
            narrow = [part(x.floats).narrow() for x in wide]
            upper, lower = (
                Ints(dst.code, vector.shuffle(*pair, list(range(2 * LANES))))
                for pair in (narrow[:2], narrow[2:])
            )
            place = strip + row * _PANEL_ROW_BYTES
            place.store(upper.evens(lower, 128))
            (place + strip_bytes).store(upper.odds(lower, 128))


def _split_columns(upper: Ints, lower: Ints) -> Sequence[Lanes]:
    """8 by 8 elements of 16 bits become the left and the right 8 by 4."""
    return upper.evens(lower, 64), upper.odds(lower, 64)


def _transpose_halves(upper: Ints, lower: Ints) -> Sequence[Lanes]:
    """The transpose of 8 by 8 elements of 16 bits, as its left and its right 8 by 4."""
    return upper.transpose(16, 4, 8), lower.transpose(16, 4, 8)


def _transpose_words(upper: Ints, lower: Ints) -> Sequence[Lanes]:
    left, right = _transpose_halves(upper, lower)
    return left.zip_low(right, 64), left.zip_high(right, 64)


def _transpose_bytes(block: Ints) -> Sequence[Lanes]:
    return (block.transpose(8, 8, 8),)


def _unchanged(*vectors: Ints) -> Sequence[Lanes]:
    return vectors


# The vectors of a block, and their reordering. Operands that are not listed are in order already.
# The BFP16 multiplier takes its right operand as [n, k].
ARRANGEMENTS: dict[str, tuple[int, Callable[..., Sequence[Lanes]]]] = {
    "at_bf16": (2, _transpose_words),
    "b_bf16": (2, _split_columns),
    "bt_bf16": (2, _transpose_halves),
    "at_bfp16": (2, _transpose_words),
    "b_bfp16": (2, _transpose_words),
    "bt_bfp16": (2, _unchanged),
    "at_i8": (1, _transpose_bytes),
    "bt_i8": (1, _transpose_bytes),
}


def arrange(variant: str, dst: Index, outer: Index, inner: Index, outer_stride: Index) -> None:
    """Two blocks at a time, to share the wait for the loads. An odd last one pairs with itself."""
    vectors, reorder = ARRANGEMENTS[variant]
    size = vectors * VECTOR_BYTES
    for run in outer.each():
        start = dst + run * outer_stride
        last = start + (inner - 1) * size
        for n in inner.each(step=2):
            first = start + n * size
            places = first, (first + size).minimum(last)
            blocks = [reorder(*place.load_lanes(vectors)) for place in places]
            for place, block in zip(places, blocks, strict=True):
                if variant in ("b_bfp16", "bt_bfp16"):
                    block_floats.store(place, block_floats.convert(*block))
                else:
                    place.store(*block)


class _Multiplier:
    """Multiplies blocks with the target's `vector.contract`."""

    def __init__(self, variant: str, code: Code) -> None:
        self._shape = shape = PRODUCT_SHAPES[code.target.name][variant]
        floats = ir.BF16Type.get(), ir.F32Type.get()
        self._narrow, wide = (integer(8), integer(32)) if variant == "i8" else floats
        self.sum_type = vector_of(shape.rows * shape.columns, wide)

    def add(self, sums: list[ir.Value], a: Index, b: Sequence[Index]) -> list[ir.Value]:
        """The sums plus the product of the block at `a` with each of those at `b`."""
        shape = self._shape
        lefts = self._load(a, shape.rows)
        rights = [right for block in b for right in self._load(block, shape.columns)]
        pairs = [(left, right) for right in rights for left in lefts]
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


def mma(
    variant: str,
    c: Index,
    a: Index,
    b: Index,
    m: Index,
    n: Index,
    k: Index,
    c_step: Index,
    a_m: Index,
    a_k: Index,
    b_n: Index,
    b_k: Index,
) -> None:
    """Two pieces of the accumulator, side by side, stay in registers while k runs.

    That is four independent products for each left block, enough to hide the multiplier's latency,
    and no work is wasted on a single row of blocks.
    """
    code = c.code
    multiplier = (_BlockFloatMultiplier if variant == "bfp16" else _Multiplier)(variant, code)
    count = BLOCK * LANES // multiplier.sum_type.shape[0]

    def accumulate(pieces: Sequence[Index], left: Index, rights: Sequence[Index]) -> None:
        def step(counter: ir.Value, sums: list[ir.Value]) -> list[ir.Value]:
            depth = Index(code, counter)
            offset = depth * b_k
            return multiplier.add(sums, left + depth * a_k, [right + offset for right in rights])

        initial = [x for piece in pieces for x in piece.load_vectors(multiplier.sum_type, count)]
        sums = code.fold(k.value, initial, step)
        pieces[0].store_vectors(sums[:count])
        pieces[1].store_vectors(sums[count:])

    pair = b_n * 2
    for column in n.each(step=2):
        first, second = b + column * pair, b + (column + 1).minimum(n - 1) * pair
        rights, top = (first, first + b_n, second, second + b_n), c + column * c_step
        for row in m.each():
            piece = top + row * _PIECE_BYTES
            accumulate((piece, piece + c_step), a + row * a_m, rights)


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


def unblock(variant: str, dst: Index, count: Index) -> None:
    """Zips neighbouring strips, row by row, until one strip is left."""
    columns = PRODUCT_SHAPES[dst.code.target.name][variant].columns
    for n in count.each():
        piece = dst + n * _PIECE_BYTES
        vectors, width = piece.load_lanes(BLOCK), columns
        while width < LANES:
            vectors, width = _zip_strips(vectors, width), 2 * width
        piece.store(*vectors)


def _zip_strips(vectors: list[Ints], width: int) -> list[Ints]:
    strip, row_bits = BLOCK * width // LANES, 32 * width
    zipped = []
    for first in range(0, len(vectors), 2 * strip):
        for n in range(first, first + strip):
            left, right = vectors[n], vectors[n + strip]
            zipped += [left.zip_low(right, row_bits), left.zip_high(right, row_bits)]
    return zipped
