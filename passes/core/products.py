"""The tile functions around a matrix product: operands into blocks, and blocks into rows.

A piece of the accumulator, 8 rows by 16 columns, is kept as row-major strips as wide as the
target's product, so that each product's accumulator is a run of adjacent bytes.
"""

from collections.abc import Callable, Sequence

from npuc.dialect.isa import BLOCK, GROUP, LANES, PIECE_BYTES, VECTOR_BYTES
from npuc.dialect.mlir import vector
from npuc.dialect.vector_unit import PRODUCT_SHAPES
from npuc.passes.core import block_floats, conversions
from npuc.passes.core.lanes import HIGH_HALF, Floats, Ints, Lanes
from npuc.passes.core.memory import Index
from npuc.passes.core.variants import Variants, each_of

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
    src_stride: Index,
    width: int = 1,
) -> None:
    """Four rows of a vector's 16 columns fill one vector in each of two strips."""
    height = BLOCK if width > 1 else BLOCK // 2
    strip_bytes = rows * _PANEL_ROW_BYTES
    for column in (groups * (GROUP // LANES)).each():
        source, strip = src + column * src_stride, dst + column * strip_bytes * 2
        for row in rows.each(step=height):
            wide = (source + row * src_row).load_strided(src_row, height)
            narrow = [part(x.floats).narrow() for x in wide]
            pairs = [
                Ints(dst.code, vector.shuffle(*narrow[n : n + 2], list(range(2 * LANES))))
                for n in range(0, height, 2)
            ]
            fours = list(zip(pairs[::2], pairs[1::2], strict=True))
            place = strip + row * _PANEL_ROW_BYTES
            place.store(*(upper.evens(lower, 128) for upper, lower in fours))
            (place + strip_bytes).store(*(upper.odds(lower, 128) for upper, lower in fours))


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


def arrange(
    variant: str | Variants[str],
    dst: Index,
    outer: Index,
    inner: Index,
    outer_stride: Index,
    width: int = 1,
) -> None:
    """A wide version takes `width` pairs of vectors. A short group repeats its last block."""
    group = 2 * width // ARRANGEMENTS[variant][0] if width > 1 and isinstance(variant, str) else 1
    for run in outer.each():
        start = dst + run * outer_stride
        for n in inner.each(step=group):
            for name in each_of(variant):
                vectors, reorder = ARRANGEMENTS[name]
                size = vectors * VECTOR_BYTES
                first = start + n * size
                places = [first]
                if group > 1:
                    last = start + (inner - 1) * size
                    places += [(first + i * size).minimum(last) for i in range(1, group)]
                blocks = [reorder(*place.load_lanes(vectors)) for place in places]
                for place, block in zip(places, blocks, strict=True):
                    if name in ("b_bfp16", "bt_bfp16"):
                        block_floats.store(place, block_floats.convert(*block))
                    else:
                        place.store(*block)


def unblock(variant: str, dst: Index, count: Index) -> None:
    """Zips neighbouring strips, row by row, until one strip is left."""
    columns = PRODUCT_SHAPES[dst.code.target.name][variant].columns
    for n in count.each():
        piece = dst + n * PIECE_BYTES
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
