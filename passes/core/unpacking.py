"""The tile functions that read simple block formats. They follow from a format's fields alone.

A vector holds one column of a micro-tile: the codes of 32 rows, as exact integers in bf16.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from npuc.dialect.blocks import TILE, BlockFormat
from npuc.dialect.isa import BLOCK, LANES, VECTOR_BYTES
from npuc.dialect.mlir import arith, vector
from npuc.dialect.target import AIE2, WORD
from npuc.passes.core import block_floats
from npuc.passes.core.columns import (
    EACH_BYTE,
    LEADING_BYTE,
    LEADING_VALUE,
    Factors,
    Totals,
    add_columns,
    constant,
    difference,
    fold,
    parts_of_f16,
    raised,
    widened_f16,
)
from npuc.passes.core.emitter import integer, vector_of
from npuc.passes.core.lanes import FRACTION_BITS, Floats, Ints, Lanes
from npuc.passes.core.memory import Index

_BF16_BYTES = 2
_PANELS = TILE // BLOCK  # Of a micro-tile.


class _Block(NamedTuple):
    """Columns that share their scales: `panels` of 8, from the matrix's `first` on."""

    codes: Index
    scales: Index
    first: Index
    panels: Index


def unpack(
    format_: BlockFormat, dst: Index, src: Index, groups: Index, depth: Index, src_group: Index
) -> None:
    """A code has at most 8 bits and a scale 11, so its two parts give the exact product."""
    row_bytes = groups * (TILE * WORD)
    for group in groups.each():
        for block in _blocks(format_, src + group * src_group, depth):
            scales = _scales(format_, block)
            rests = [scale - scale.head() for scale in scales]
            high, low = (first.odds(second, 16) for first, second in (scales, rests))
            start = dst + group * (TILE * WORD) + block.first * row_bytes * BLOCK
            for column in (block.panels * BLOCK).each(step=_columns_in_vector(format_)):
                place = start + column * row_bytes
                for codes in _codes(format_, block.codes + column * _column_bytes(format_)):
                    place.store(*Totals.zeros(dst.code).plus((codes, high), (codes, low)).halves)
                    place += row_bytes


def decode(
    format_: BlockFormat, dst: Index, src: Index, groups: Index, depth: Index, src_group: Index
) -> None:
    """A scale is rounded to bf16, so that one product makes each value."""
    code, block_bytes = dst.code, BLOCK * BLOCK * _BF16_BYTES
    panel_bytes = groups * (_PANELS * block_bytes)
    for group in groups.each():
        for block in _blocks(format_, src + group * src_group, depth):
            start = dst + group * (_PANELS * block_bytes) + block.first * panel_bytes
            if format_.block == BLOCK and format_.scale == "exponent":
                _copy_blocks(start, _rows(format_, block.codes), block.scales)
                continue
            narrow = [scale.narrow() for scale in _scales(format_, block)]
            scales = [Lanes(code, vector.shuffle(*narrow, list(range(TILE))))]
            for bits in (16, 32, 64):  # Each vector comes to hold the scales of four rows, by 8.
                scales = [half for each in scales for half in _zipped(each, each, bits)]
            for panel in block.panels.each():
                rows = _rows(format_, block.codes + panel * (BLOCK * _column_bytes(format_)))
                for number, codes in enumerate(rows):
                    pairs = zip(_terms(format_, codes), scales[2 * number :], strict=False)
                    sums = [
                        Totals.zeros(code).plus((a, s), (b, s)).values[0] for (a, b), s in pairs
                    ]
                    place = start + panel * panel_bytes + number * block_bytes
                    block_floats.store(place, block_floats.from_sums(code, sums))


def _copy_blocks(dst: Index, rows: list[Ints], scales: Index) -> None:
    """Codes are mantissas already. An exponent is that of the largest value, not of its unit."""
    words = [(scales + n).load_scalar(integer(32)) for n in range(0, TILE, WORD)]
    above = dst.code.constant(integer(32), block_floats.UNIT_BELOW * EACH_BYTE)
    places = [dst + n * BLOCK * BLOCK * _BF16_BYTES for n in range(_PANELS)]
    for place, mantissas in zip(places, rows, strict=True):
        place.store(mantissas)
    for n, word in enumerate(words):
        (places[n // 2] + BLOCK * BLOCK + n % 2 * WORD).store_scalar(arith.addi(word, above))


def _zipped(first: Lanes, second: Lanes, bits: int) -> list[Ints]:
    return [first.zip_low(second, bits).bits, first.zip_high(second, bits).bits]


def _rows(format_: BlockFormat, at: Index) -> list[Ints]:
    """A panel's codes as four row-major blocks of bytes."""
    stored = at.load_lanes(BLOCK * _column_bytes(format_) // VECTOR_BYTES)
    if format_.bits == 8:
        (c04, c15), (c26, c37) = (_zipped(stored[n], stored[n + 2], 8) for n in (0, 1))
        halves = zip(_zipped(c04, c26, 8), _zipped(c15, c37, 8), strict=True)
        return [block for even, odd in halves for block in _zipped(even, odd, 8)]
    even, odd = _zipped(stored[0], stored[1], 8)
    return [block for half in _zipped(even, odd, 8) for block in _zipped(*_nibbles(half), 16)]


def _nibbles(stored: Ints) -> tuple[Ints, Ints]:
    return stored & 0x0F * EACH_BYTE, (stored & 0xF0 * EACH_BYTE).shifted(0, 4)


def _terms(format_: BlockFormat, codes: Ints) -> list[Factors]:
    """For each half of 64 codes, two vectors of bf16 numbers whose sums they are."""
    if format_.bits == 4:
        bias = constant(codes.code, -(LEADING_VALUE + format_.bias))
        return [(half, bias) for half in raised(codes)]
    negative = Ints.of(codes.code, (LEADING_BYTE | 0x80) * EACH_BYTE)
    values = raised(codes & 0x7F * EACH_BYTE)
    return list(zip(values, _zipped(codes & 0x80 * EACH_BYTE, negative, 8), strict=True))


def gemv(
    format_: BlockFormat,
    c: Index,
    a: Index,
    b: Index,
    m: Index,
    n: Index,
    k: Index,
    c_stride: Index,
    a_k: Index,
    b_n: Index,
    width: int = 1,
) -> None:
    """Sums codes times activations over a block, and scales only that sum.

    `width` rows share each column of codes. Rows past `m` are computed too, from stale bytes.
    """
    for row in m.each(step=width):
        for group in n.each():
            for block in _blocks(format_, b + group * b_n, k):
                activations = a + row * (BLOCK * _BF16_BYTES) + block.first * a_k
                sums = _block_sums(format_, block, activations, a_k, width)
                upper = c + row * VECTOR_BYTES + group * c_stride * (TILE // LANES)
                scales = _scale_parts(format_, block)
                places = [(at, at + c_stride) for at in upper.strided(VECTOR_BYTES, width)]
                before = [Totals.of([at.load().floats for at in pair]) for pair in places]
                totals = c.code.in_step(partial(_add_scaled, scales), before, sums)
                for pair, halves in zip(places, totals, strict=True):
                    for place, half in zip(pair, halves, strict=True):
                        place.store(half)


def _scale_parts(format_: BlockFormat, block: _Block) -> list[Lanes]:
    """A power of two is one bf16 part, and an f16 two."""
    if format_.scale == "f16":
        return parts_of_f16(block.scales)
    return [Totals.of([half.term for half in _scales(format_, block)]).rounded()]


def _add_scaled(scales: list[Lanes], total: Totals, value: Totals) -> list[Floats]:
    """The smallest of six products is left out."""
    values = value.parts(3)
    pairs = [(x, y) for i, x in enumerate(values) for j, y in enumerate(scales) if i + j < 3]
    return total.plus(*reversed(pairs)).halves


def _block_sums(
    format_: BlockFormat, block: _Block, a: Index, a_k: Index, rows: int
) -> list[Totals]:
    def step(panel: Index, sums: list[Totals]) -> list[Totals]:
        start = block.codes + panel * (BLOCK * _column_bytes(format_))
        columns = [
            codes
            for offset in range(0, BLOCK * _column_bytes(format_), VECTOR_BYTES)
            for codes in _codes(format_, start + offset)
        ]
        return add_columns(sums, [[column] for column in columns], a + panel * a_k)

    return fold(block.panels, [Totals.zeros(a.code)] * rows, step)


def _blocks(format_: BlockFormat, start: Index, depth: Index) -> Iterator[_Block]:
    """A loop over the blocks in `depth` panels, from the micro-tile at `start` on."""
    size = format_.block // BLOCK
    for first in depth.each(step=_PANELS):
        tile = start + first * (format_.tile_bytes // _PANELS)
        scales, panels = tile + format_.code_bytes, _up_to(_PANELS, depth - first)
        if size == _PANELS:
            yield _Block(tile, scales, first, panels)
            continue
        for inner in panels.each(step=size):
            codes = tile + inner * (BLOCK * _column_bytes(format_))
            rest = _up_to(size, panels - inner)
            yield _Block(codes, scales + inner * (TILE // size), first + inner, rest)


def _up_to(most: int, left: Index) -> Index:
    """Inside a loop over `left`, some of it always remains."""
    return replace(left.minimum(most), is_positive=True)


def _column_bytes(format_: BlockFormat) -> int:
    return format_.code_bytes // TILE


def _columns_in_vector(format_: BlockFormat) -> int:
    return VECTOR_BYTES // _column_bytes(format_)


def _codes(format_: BlockFormat, at: Index) -> list[Lanes]:
    """The columns in 64 stored bytes. Each is a difference of two bf16 numbers from 128 up."""
    stored = at.load()
    if format_.bits == 8:  # The sign bit is worth -128.
        values, biases = raised(stored & 0x7F * EACH_BYTE), raised(stored & 0x80 * EACH_BYTE)
    else:
        values = [lanes for half in _nibbles(stored) for lanes in raised(half)]
        biases = [constant(at.code, LEADING_VALUE + format_.bias)] * len(values)
        if at.code.target.architecture != AIE2:  # Its multiplier is less busy than its mover.
            start, one = Totals.zeros(at.code, -LEADING_VALUE - format_.bias), constant(at.code, 1)
            return [start.plus((value, one)).rounded() for value in values]
    return list(map(difference, values, biases))


def _scales(format_: BlockFormat, block: _Block) -> list[Floats]:
    """Those of the upper and of the lower 16 rows."""
    code = block.scales.code
    if format_.scale == "f16":
        return widened_f16(block.scales)
    (stored,) = block.scales.load_vectors(vector_of(TILE, integer(8)), 1)
    exponents = Totals(code, [arith.extsi(vector_of(TILE, integer(32)), stored)]).halves
    return [((half.bits & 0xFF) << FRACTION_BITS).floats for half in exponents]
