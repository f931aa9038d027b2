"""The tile functions of matrix products: operands into blocks, the product, and blocks into rows.

A piece of the accumulator, 8 rows by 16 columns, is kept as row-major strips as wide as the
target's product, so that each product's accumulator is a run of adjacent bytes.
"""

from collections.abc import Callable, Sequence

from npuc.dialect.isa import BLOCK, GROUP, LANES, VECTOR_BYTES
from npuc.dialect.mlir import ir, vector
from npuc.dialect.vector_unit import PRODUCT_SHAPES, ProductShape
from npuc.passes.core import conversions
from npuc.passes.core.emitter import integer, vector_of
from npuc.passes.core.lanes import HIGH_HALF, Floats, Ints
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


def _split_columns(upper: Ints, lower: Ints) -> Sequence[Ints]:
    """8 by 8 elements of 16 bits become the left and the right 8 by 4."""
    return upper.evens(lower, 64), upper.odds(lower, 64)


def _transpose_halves(upper: Ints, lower: Ints) -> tuple[Ints, Ints]:
    """The transpose of 8 by 8 elements of 16 bits, as its left and its right 8 by 4."""
    return upper.transpose(16, 4, 8), lower.transpose(16, 4, 8)


def _transpose_words(upper: Ints, lower: Ints) -> Sequence[Ints]:
    left, right = _transpose_halves(upper, lower)
    return left.zip_low(right, 64), left.zip_high(right, 64)


def _transpose_bytes(block: Ints) -> Sequence[Ints]:
    return (block.transpose(8, 8, 8),)


# The vectors of a block, and their reordering. Operands that are not listed are in order already.
ARRANGEMENTS: dict[str, tuple[int, Callable[..., Sequence[Ints]]]] = {
    "at_bf16": (2, _transpose_words),
    "b_bf16": (2, _split_columns),
    "bt_bf16": (2, _transpose_halves),
    "at_bfp16": (2, _transpose_words),
    "bt_bfp16": (2, _transpose_words),
    "at_i8": (1, _transpose_bytes),
    "bt_i8": (1, _transpose_bytes),
}


def arrange(variant: str, dst: Index, outer: Index, inner: Index, outer_stride: Index) -> None:
    vectors, reorder = ARRANGEMENTS[variant]
    for run in outer.each():
        start = dst + run * outer_stride
        for n in inner.each():
            block = start + n * (vectors * VECTOR_BYTES)
            block.store(*reorder(*block.load_lanes(vectors)))


def mma(
    variant: str,
    c: Index,
    a: Index,
    b: Index,
    m: Index,
    n: Index,
    k: Index,
    a_m: Index,
    a_k: Index,
    b_n: Index,
    b_k: Index,
) -> None:
    """A whole piece of the accumulator stays in registers while k runs."""
    code = c.code
    shape = PRODUCT_SHAPES[code.target.name][variant]
    narrow, wide = (
        (integer(8), integer(32)) if variant == "i8" else (ir.BF16Type.get(), ir.F32Type.get())
    )
    left_type = vector_of(shape.rows * BLOCK, narrow)
    right_type = vector_of(BLOCK * shape.columns, narrow)
    sum_type = vector_of(shape.rows * shape.columns, wide)

    def accumulate(piece: Index, a_start: Index, b_start: Index) -> None:
        def step(counter: ir.Value, sums: list[ir.Value]) -> list[ir.Value]:
            depth = Index(code, counter)
            lefts = (a_start + depth * a_k).load_vectors(left_type, BLOCK // shape.rows)
            first = b_start + depth * b_k
            rights = [
                right
                for block in (first, first + b_n)
                for right in block.load_vectors(right_type, BLOCK // shape.columns)
            ]
            pairs = [(left, right) for right in rights for left in lefts]
            return [_contract(shape, *pair, total) for pair, total in zip(pairs, sums, strict=True)]

        initial = piece.load_vectors(sum_type, BLOCK * LANES // (shape.rows * shape.columns))
        piece.store_vectors(code.fold(k.value, initial, step))

    for column in n.each(step=2):
        pieces, b_start = c + column * m * (_PIECE_BYTES // 2), b + column * b_n
        for row in m.each():
            accumulate(pieces + row * _PIECE_BYTES, a + row * a_m, b_start)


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
