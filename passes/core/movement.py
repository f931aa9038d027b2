"""The tile functions that make work tiles, and that convert them from and to stored elements."""

from collections.abc import Callable
from dataclasses import dataclass

from npuc.dialect.isa import GROUP, LANES, VECTOR_BYTES
from npuc.dialect.mlir import arith, ir, vector
from npuc.dialect.target import WORD
from npuc.passes.core.conversions import from_f16, to_f16, wrap_u8
from npuc.passes.core.emitter import integer, vector_of
from npuc.passes.core.lanes import Ints, repeat
from npuc.passes.core.memory import Index
from npuc.passes.core.variants import Variants, each_of

_STORED_BYTES = 32  # What a conversion moves at once: the shortest vector access.


def fill(dst: Index, count: Index, low: Index, high: Index) -> None:
    word = (low + high * 2**16).broadcast()
    for n in count.each():
        (dst + n * VECTOR_BYTES).store(word)


def iota_rows(dst: Index, start: Index, count: Index) -> None:
    for n in count.each():
        (dst + n * VECTOR_BYTES).store((start + n).broadcast())


def iota_lanes(dst: Index, start: Index, count: Index) -> None:
    # A constant vector could need a table in data memory, of which the buffers leave none.
    def add_low_bit(numbers: Ints) -> tuple[Ints]:
        doubled = numbers.doubled()
        return (doubled.zip_low(doubled + 1, 32),)

    (lanes,) = repeat(LANES.bit_length() - 1, add_low_bit, Ints.of(dst.code, 0))
    for n in count.each():
        (dst + n * VECTOR_BYTES).store((start + n * LANES).broadcast() + lanes.bits)


def splat(dst: Index, src: Index, count: Index) -> None:
    for n in count.each():
        word = (src + n * WORD).load_scalar(integer(32))
        (dst + n * VECTOR_BYTES).store(Ints.broadcast(dst.code, word))


def move(
    variant: int | Variants[int],
    dst: Index,
    src: Index,
    rows: Index,
    columns: Index,
    dst_row: Index,
    dst_column: Index,
    src_row: Index,
    src_column: Index,
) -> None:
    for row in rows.each():
        source, destination = src + row * src_row, dst + row * dst_row
        for column in columns.each():
            here, there = source + column * src_column, destination + column * dst_column
            for element_bytes in each_of(variant):
                there.store_scalar(here.load_scalar(integer(8 * element_bytes)))


def shift(
    dst: Index, src: Index, rows: Index, vectors: Index, dst_row: Index, src_row: Index
) -> None:
    for row in rows.each():
        source, destination = src + row * src_row, dst + row * dst_row
        for n in vectors.each():
            (destination + n * VECTOR_BYTES).store(*source.load_unaligned([n * VECTOR_BYTES]))


def transpose(
    dst: Index,
    src: Index,
    rows: Index,
    columns: Index,
    dst_row: Index,
    src_row: Index,
    src_stride: Index,
) -> None:
    """Each four rows are interleaved by words. Then, in place, the results are by quarters."""
    for row in rows.each():
        for column in columns.each():
            source = src + row * (src_row * LANES) + column * src_stride
            places = (dst + column * (dst_row * LANES) + row * VECTOR_BYTES).strided(dst_row, LANES)
            origins = source.strided(src_row, LANES)
            for first in range(0, LANES, 4):
                words = _interleaved([place.load() for place in origins[first : first + 4]], 32)
                for place, each in zip(places[first // 4 :: 4], words, strict=True):
                    place.store(each)
            for first in range(0, LANES, 4):
                four = places[first : first + 4]
                for place, each in zip(
                    four, _interleaved([p.load() for p in four], 128), strict=True
                ):
                    place.store(each)


def _interleaved(four: list[Ints], bits: int) -> list[Ints]:
    a, b, c, d = four
    pairs = (a.zip_low(c, bits), b.zip_low(d, bits)), (a.zip_high(c, bits), b.zip_high(d, bits))
    return [each for x, y in pairs for each in (x.zip_low(y, bits), x.zip_high(y, bits))]


@dataclass(frozen=True)
class Storage:
    """How 32 bytes of a stored type become vectors of a work tile, and back."""

    vectors: int
    widen: Callable[[Index], list[ir.Value]]
    narrow: Callable[..., ir.Value]

    @property
    def pieces(self) -> int:
        """How many times 32 bytes a group has."""
        return GROUP // (LANES * self.vectors)


def _widen_bf16(src: Index) -> ir.Value:
    (stored,) = src.load_vectors(vector_of(LANES, ir.BF16Type.get()), 1)
    return arith.extf(vector_of(LANES, ir.F32Type.get()), stored)


def _widen_half(src: Index) -> Ints:
    (stored,) = src.load_vectors(vector_of(LANES, integer(16)), 1)
    return Ints(src.code, arith.extsi(vector_of(LANES, integer(32)), stored))


def _widen_f16(src: Index) -> ir.Value:
    return from_f16(_widen_half(src)).words


def _widen_i8(src: Index) -> ir.Value:
    (stored,) = src.load_vectors(vector_of(GROUP, integer(8)), 1)
    return arith.extsi(vector_of(GROUP, integer(32)), stored)


def _widen_u8(src: Index) -> list[ir.Value]:
    signed = _widen_i8(src)
    halves = (vector.shuffle(signed, signed, list(range(n, n + LANES))) for n in (0, LANES))
    return [wrap_u8(Ints(src.code, half)).words for half in halves]


def _narrow_f16(x: Ints) -> ir.Value:
    bits = to_f16(x.floats)
    return bits.evens(bits, 16).low_half()


def _narrow_i8(first: Ints, second: Ints) -> ir.Value:
    """Shuffles pick the low bytes, where `trunci` would saturate."""
    halves = first.evens(second, 16)
    return halves.evens(halves, 8).low_half()


STORAGE = {
    "bf16": Storage(1, lambda src: [_widen_bf16(src)], lambda x: x.floats.narrow()),
    "f16": Storage(1, lambda src: [_widen_f16(src)], _narrow_f16),
    "i8": Storage(2, lambda src: [_widen_i8(src)], _narrow_i8),
    "half": Storage(1, lambda src: [_widen_half(src).words], lambda x: x.evens(x, 16).low_half()),
}
LOADED = STORAGE | {"u8": Storage(2, _widen_u8, _narrow_i8)}


def load(
    variant: Storage | Variants[Storage],
    dst: Index,
    src: Index,
    rows: Index,
    groups: Index,
    src_row: Index,
) -> None:
    for row in rows.each():
        source, first = src + row * src_row, row * groups
        for group in groups.each():
            place = dst + (first + group) * (GROUP * WORD)
            for storage in each_of(variant):
                start = source + group * (storage.pieces * _STORED_BYTES)
                offsets = range(0, storage.pieces * _STORED_BYTES, _STORED_BYTES)
                place.store_vectors(
                    [v for offset in offsets for v in storage.widen(start + offset)]
                )


def store(
    variant: Storage | Variants[Storage],
    dst: Index,
    src: Index,
    rows: Index,
    groups: Index,
    src_row: Index,
    src_stride: Index,
) -> None:
    count, stride = GROUP // LANES, src_stride * (GROUP // LANES)
    for row in rows.each():
        source, first = src + row * src_row, row * groups
        for group in groups.each():
            wide = (source + group * stride).load_strided(src_stride, count)
            for storage in each_of(variant):
                pieces = [wide[n : n + storage.vectors] for n in range(0, count, storage.vectors)]
                place = dst + (first + group) * (storage.pieces * _STORED_BYTES)
                place.store_vectors([storage.narrow(*piece) for piece in pieces])
