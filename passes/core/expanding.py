"""The tile functions that serve all block formats with f16 scales, and so let them share code.

`expand` is told a format's fields by the call, and has no branch that depends on them.
"""

from functools import partial

from npuc.dialect.blocks import PAIR_BYTES, TILE
from npuc.dialect.isa import BLOCK, LANES, VECTOR_BYTES
from npuc.dialect.mlir import arith, ir
from npuc.dialect.target import WORD
from npuc.passes.core.columns import (
    EACH_BYTE,
    LEADING_BYTE,
    Totals,
    add_columns,
    constant,
    fold,
    parts_of_f16,
    raised,
)
from npuc.passes.core.emitter import integer
from npuc.passes.core.lanes import Ints, Lanes
from npuc.passes.core.memory import Index

_PANELS, _PAIRS = TILE // BLOCK, BLOCK // 2  # Of a micro-tile, and of columns in a panel.
_COLUMN_BYTES = TILE * WORD
_BIT_BYTES = VECTOR_BYTES // 8  # Of a plane, for each bit of its fields.
# The scratch block has two columns of scales in f32, and two of minimums.
_MINIMUMS = 2 * _COLUMN_BYTES


class _Plane:
    """`mask` picks a code's bits from its field of `bits`, and they move `up`.

    In a plane that may have one bit, two panels share a vector.
    """

    def __init__(self, start: Index, bits: Index, mask: Index, up: Index | None = None) -> None:
        places = Index.of(bits.code, 0).strided(bits, _PAIRS)
        self._fields = [
            (start + (bit & -8) * _BIT_BYTES, mask << (bit & 7), bit & 7) for bit in places
        ]
        self._panel_bits, self._up = bits * _PAIRS, up

    def pairs(self, tile: Index, panel: Index) -> list[Ints]:
        first = panel * self._panel_bits
        at = tile + (first & -8) * _BIT_BYTES
        if self._up is None:
            return [_field((at + n).load(), mask, bit) for n, mask, bit in self._fields]
        odd = first & 7
        return [
            _field((at + n).load(), mask << odd, bit + odd, self._up)
            for n, mask, bit in self._fields
        ]


def _field(stored: Ints, mask: Index, bit: Index, up: Index | int = 0) -> Ints:
    def amount(count: Index | int) -> ir.Value | int:
        return count if isinstance(count, int) else arith.index_cast(integer(32), count.value)

    return (stored & mask.broadcast()).shifted(amount(up), amount(bit))


def _low_bits(count: Index) -> Index:
    """In each byte."""
    return ((Index.of(count.code, 1) << count) - 1) * EACH_BYTE


def expand(
    dst: Index,
    src: Index,
    scratch: Index,
    groups: Index,
    depth: Index,
    src_group: Index,
    src_tile: Index,
    low: Index,
    high: Index,
    panels: Index,
    factors: Index,
    fine: Index,
    start: Index,
) -> None:
    """Every product is exact, and so are their sums, unless a minimum is far from its scale.

    The second plane of 8-bit codes is their top bit, which counts as negative.
    """
    code, row_bytes, whole = dst.code, groups * _COLUMN_BYTES, low & 8
    top = whole * (0x80 // 8)
    lower = _Plane(Index.of(code, 0), low, _low_bits(low.minimum(7)))
    second = (low & 7) * high.minimum(1) * (TILE * TILE // 8)
    upper = _Plane(second, high + whole, _low_bits(high) + top * EACH_BYTE, low & 7)
    leading, raised_by = (top + LEADING_BYTE) * EACH_BYTE, start * 0x1_0001
    (scratch + _MINIMUMS).store(*[Ints.of(code, 0)] * (2 * _COLUMN_BYTES // VECTOR_BYTES))
    for group in groups.each():
        for number in depth.each():
            tile = src + group * src_group + number * src_tile
            scales = tile + (low + high) * (TILE * TILE // 8)
            _factors(scratch, scales, tile + src_tile - PAIR_BYTES, factors, fine)
            first_row = dst + group * _COLUMN_BYTES + number * row_bytes * TILE
            for first in Index.of(code, _PANELS).each(step=panels):
                scale = scratch + first * (_COLUMN_BYTES // 2)
                parts = Totals.load(scale).parts(3)[::-1]
                minimum = scale + _MINIMUMS + (panels & _PANELS) * (_COLUMN_BYTES // _PANELS)
                for inner in panels.each():
                    panel, sign = first + inner, leading.broadcast()
                    offset = Totals.zeros(code).plus((raised_by.broadcast(), constant(code, 1)))
                    pairs = zip(lower.pairs(tile, panel), upper.pairs(tile, panel), strict=True)
                    columns = [x for pair in pairs for x in _integers(*pair, sign, offset)]
                    places = (first_row + panel * row_bytes * BLOCK).strided(row_bytes, BLOCK)
                    base = Totals.load(minimum)
                    for place, column in zip(places, columns, strict=True):
                        place.store_vectors(base.plus(*((column, part) for part in parts)).values)


def _factors(scratch: Index, coarse: Index, stored: Index, count: Index, bits: Index) -> None:
    """Each f16 times both columns of the fine numbers, which are 1 in a format without them."""
    code, zeros = scratch.code, Totals.zeros(scratch.code)
    for number in count.each():
        parts = parts_of_f16(coarse + number * PAIR_BYTES)
        ones = ((bits.minimum(1) - 1) * -EACH_BYTE).broadcast()
        bit = number * (bits & 4)
        fine = _field(stored.load(), _low_bits(bits) << bit, bit) | ones
        negative = Ints.of(code, (LEADING_BYTE | 0x80) * EACH_BYTE)
        columns = _integers(fine & 0x7F * EACH_BYTE, fine & 0x80 * EACH_BYTE, negative, zeros)
        totals = (zeros.plus(*((part, column) for part in parts)) for column in columns)
        (scratch + number * _MINIMUMS).store_vectors([x for each in totals for x in each.values])


def _integers(low: Ints, high: Ints, leading: Ints, offset: Totals) -> list[Lanes]:
    """Two columns of offset + (128 + low) ± (128 + high), with the sign that `leading` has."""
    one, highs = constant(low.code, 1), (high.zip_low(leading, 8), high.zip_high(leading, 8))
    pairs = zip(raised(low), highs, strict=True)
    return [offset.plus((a, one), (b, one)).rounded() for a, b in pairs]


def gemv(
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
    """Each weight is two bf16 parts, whose products have a sum each. `width` rows share those."""
    row_bytes = n * b_n

    def step(weights: Index, activations: Index, panel: Index, sums: list[Totals]) -> list[Totals]:
        columns = (weights + panel * row_bytes * BLOCK).strided(row_bytes, BLOCK)
        parts = (Totals.load(at).parts(2) for at in columns)
        return add_columns(sums, parts, activations + panel * a_k)

    for row in m.each(step=width):
        for group in n.each():
            upper = c + row * VECTOR_BYTES + group * c_stride * (TILE // LANES)
            zeros = [Totals.zeros(c.code)] * (2 * width)
            sums = fold(k, zeros, partial(step, b + group * b_n, a + row * (2 * BLOCK)))
            for number, at in enumerate(upper.strided(VECTOR_BYTES, width)):
                heads, tails = (each.terms for each in sums[2 * number : 2 * number + 2])
                for place, head, tail in zip((at, at + c_stride), heads, tails, strict=True):
                    place.store(place.load().floats + (head + tail))
