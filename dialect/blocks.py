"""What a block format means, and how its bytes lie in memory. `formats` lists the formats.

Each `block` of values along the last axis is small integer *codes* times one *scale*, and perhaps
plus one *minimum*. In a format of two levels, each of those is an f16 times a small *fine* integer.
The host's packing and the cores' vector unpacking both follow from a format's fields.

A matrix is stored as *micro-tiles* of 32 rows by 32 columns, padded with zeros, those of the same
rows one after the other. A micro-tile holds all that its values need, so it repeats the f16 numbers
that a longer run of columns shares. Within one, the 32 rows always lie side by side, as a vector's
lanes do, and so a vector of 64 bytes holds two columns:

    8-bit codes   16 vectors, in two's complement
    other codes   plus the bias, as one or two *planes* of 4, 2 or 1 bits, the low bits first. A
                  plane packs adjacent vectors into one, the first into the low bits of its bytes
    scales        an f16 for each row, or for each block the exponent byte of a power of two
    minimums      an f16 for each row
    fine          one vector: the blocks' scales, then their minimums. Four are a 4-bit plane
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from npuc.dialect.dtypes import Array, DType
from npuc.dialect.errors import NpuError
from npuc.dialect.rounding import ceil_div

LAYOUT_VERSION = 1  # Of the bytes. Whatever keeps packed weights includes it in its key.
TILE = 32
PAIR_BYTES = 2 * TILE  # Two columns of bytes, or one of f16.
EXPONENT_SHIFT = 23

_CHUNK = 1 << 18  # Values that are packed at once, which keeps the temporaries in cache.


class Blocks(NamedTuple):
    """Each has the axes [..., blocks]. Then come a block's codes, or its scale and minimum."""

    codes: Array
    scales: Array
    fine: Array | None = None

    def values(self) -> Array:
        """In f32. Only the sum with a minimum can round."""
        factors = self.scales.astype(np.float32)
        factors = factors if self.fine is None else factors * self.fine
        scaled = self.codes * factors[..., :1]
        return scaled if factors.shape[-1] == 1 else scaled + factors[..., 1:]


@dataclass(frozen=True, repr=False)
class BlockFormat(DType):
    """An element type whose values share scales. To the host they are f32, which holds them all.

    `choose` takes f32 blocks, along the last axis, and gives the fields of `Blocks`.
    """

    block: int
    bits: int
    scale: Literal["f16", "exponent"]
    choose: Callable[[Array], tuple[Array, ...]]
    has_minimum: bool = False
    has_fine: bool = False

    __hash__ = DType.__hash__

    @property
    def planes(self) -> tuple[int, ...]:
        low = 1 << self.bits.bit_length() - 1
        return (low,) if low == self.bits else (low, self.bits - low)

    @property
    def bias(self) -> int:
        """What makes a stored code unsigned."""
        return 0 if self.has_minimum or self.bits == 8 else 1 << self.bits - 1

    @property
    def is_simple(self) -> bool:
        """Whether it has one plane and one scale, which products can read with no step between."""
        return self.bits in (4, 8) and not self.has_minimum and not self.has_fine

    @property
    def fine_bits(self) -> int:
        return 16 // (TILE // self.block * self._factors)

    @property
    def code_bytes(self) -> int:
        return TILE * TILE * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        return PAIR_BYTES * self._factors if self.scale == "f16" else TILE * TILE // self.block

    @property
    def tile_bytes(self) -> int:
        return self.code_bytes + self.scale_bytes + PAIR_BYTES * self.has_fine

    @property
    def size(self) -> int:
        """Bytes for each column of a micro-tile: the stride of the last axis."""
        return self.tile_bytes // TILE

    @property
    def _factors(self) -> int:
        return 1 + self.has_minimum

    def tiled_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a tensor's bytes. A vector counts as a matrix of one row."""
        *batch, rows, columns = shape if len(shape) > 1 else (1, *shape)
        return (*batch, ceil_div(rows, TILE), ceil_div(columns, TILE), self.tile_bytes)

    def encode(self, values: Array) -> Blocks:
        """Of whole rows of whole micro-tiles. The codes are i8, and the scales f32."""
        with np.errstate(all="ignore"):
            blocks = values.astype(np.float32, copy=False).reshape(
                *values.shape[:-1], -1, self.block
            )
            if not np.isfinite(blocks).all():
                found = blocks[~np.isfinite(blocks)][0]
                raise NpuError(f"{self} cannot hold non-finite weights, and one is {found} in f32")
            codes, scales, *fine = self.choose(blocks)
            if self.scale == "f16":
                scales = scales.astype(np.float16).astype(np.float32)
            if not np.isfinite(scales).all():
                raise NpuError(
                    f"a weight of magnitude {np.abs(blocks).max():g} is too large for {self}: its "
                    "scale is not finite in f16"
                )
            return Blocks(codes.astype(np.int8), scales, *(each.astype(np.int8) for each in fine))

    def pack(self, values: Array) -> Array:
        """The bytes of a tensor, in the shape `tiled_shape` gives."""

        def encode(rows: Array) -> Blocks:
            padded = np.zeros((len(rows), rows.shape[1] + -rows.shape[1] % TILE), np.float32)
            with np.errstate(over="ignore"):
                padded[:, : rows.shape[1]] = rows
            return self.encode(padded)

        return self.pack_rows(np.atleast_2d(values), values.shape, encode)

    def pack_rows(
        self, rows: Array, shape: Sequence[int], blocks_of: Callable[[Array], Blocks]
    ) -> Array:
        """The bytes of a tensor of this shape, whose rows are in a form that `blocks_of` reads."""
        data = np.empty(self.tiled_shape(shape), np.uint8)
        if not data.size:
            return data
        *batch, strips, across, _ = data.shape
        step = max(1, _CHUNK // (across * TILE * TILE))
        for index in np.ndindex(*batch):
            for first in range(0, strips, step):
                part = rows[index][first * TILE : (first + step) * TILE]
                data[index][first : first + step] = self._stored(blocks_of(part), across)
        return data

    def unpack(self, data: Array, shape: Sequence[int]) -> Array:
        """The f32 values, in this shape, that the bytes from `pack` stand for."""
        *batch, strips, across, _ = data.shape
        ends = np.cumsum([*(TILE * TILE * bits // 8 for bits in self.planes), self.scale_bytes])
        *planes, scales, fine = np.split(data, ends, -1)
        codes = _spread(planes[0], self.planes[0])
        if planes[1:]:
            codes = codes | _spread(planes[1], self.planes[1]) << self.planes[0]
        if self.scale == "f16":
            scales = scales.view(np.float16)
        else:
            scales = (scales.astype(np.uint32) << EXPONENT_SHIFT).view(np.float32)

        def by_row(field: Array, size: int) -> Array:
            blocks = field.shape[-1] // (size * TILE)
            return np.moveaxis(field.reshape(*data.shape[:-1], blocks, size, TILE), -1, -4)

        def fine_by_row(field: Array) -> Array:
            return by_row(field, TILE // self.block).swapaxes(-1, -2)

        values = Blocks(
            by_row((codes - np.uint8(self.bias)).view(np.int8), self.block),
            by_row(scales, self._factors),
            fine_by_row(_spread(fine, self.fine_bits).view(np.int8)) if self.has_fine else None,
        ).values()
        matrices, rows = (
            values.reshape(*batch, strips * TILE, across * TILE),
            math.prod(shape[-2:-1]),
        )
        return np.ascontiguousarray(matrices[..., :rows, : shape[-1]]).reshape(shape)

    def _stored(self, blocks: Blocks, across: int) -> Array:
        def rows_last(field: Array) -> Array:
            whole = np.pad(field, [(0, -len(field) % TILE), (0, 0), (0, 0)])
            parts = whole.reshape(len(whole) // TILE, TILE, across, -1).transpose(0, 2, 3, 1)
            return np.ascontiguousarray(parts).reshape(len(parts), across, -1).view(np.uint8)

        codes, low = rows_last(blocks.codes) + np.uint8(self.bias), self.planes[0]
        fields = [_squeezed(codes, low), *(_squeezed(codes >> low, n) for n in self.planes[1:])]
        if self.scale == "f16":
            fields.append(rows_last(blocks.scales[:, :: TILE // self.block].astype(np.float16)))
        else:
            fields.append(
                rows_last((blocks.scales.view(np.uint32) >> EXPONENT_SHIFT).astype(np.uint8))
            )
        if blocks.fine is not None:
            fine = blocks.fine.reshape(len(blocks.fine), across, -1, self._factors).swapaxes(2, 3)
            fields.append(_squeezed(rows_last(fine.reshape(len(fine), across, -1)), self.fine_bits))
        return np.concatenate(fields, -1)


def _squeezed(columns: Array, bits: int) -> Array:
    """The plane of the low bits of these bytes."""
    vectors = columns.reshape(*columns.shape[:-1], -1, 8 // bits, PAIR_BYTES) & (1 << bits) - 1
    plane = vectors[..., 0, :]
    for number in range(1, 8 // bits):
        plane = plane | vectors[..., number, :] << number * bits
    return plane.reshape(*columns.shape[:-1], -1)


def _spread(plane: Array, bits: int) -> Array:
    *outer, size = plane.shape
    vectors = plane.reshape(*outer, size // PAIR_BYTES, 1, PAIR_BYTES)
    fields = vectors >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & (1 << bits) - 1
    return np.reshape(fields, (*outer, size * 8 // bits))
