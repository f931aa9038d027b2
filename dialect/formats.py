"""Block formats for weights: how each is made, what it means, and how it lies in memory.

Each `block` of values along the last axis is small integer *codes* times one *scale*. A format says
how to choose those and how they are stored. The host's packing and the cores' vector unpacking both
follow from that, so a new format is one entry here.

A matrix is stored as *micro-tiles* of 32 rows by 32 columns, padded with zeros, those of the same
rows one after the other. Within one, the 32 rows always lie side by side, as a vector's lanes do:

    8-bit codes   [32 columns][32 rows] bytes, in two's complement
    4-bit codes   [8][2][32 rows] bytes, plus 8: byte [g][j] has column 4 g + j in its low half and
                  column 4 g + j + 2 in its high half
    scales        after the codes, [blocks][32 rows]: an f16, or the exponent byte of a power of two
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from npuc.dialect.dtypes import DTYPES, Array, DType, bf16, f32
from npuc.dialect.errors import NpuError

LAYOUT_VERSION = 1  # Of the bytes. Whatever keeps packed weights includes it in its key.
TILE = 32
SCALE_BYTES = 64  # Of a micro-tile.
CODE_BIAS = 8  # Of 4-bit codes.

_EXPONENT_SHIFT = 23
_CHUNK = 1 << 18  # Values that are packed at once, which keeps the temporaries in cache.


@dataclass(frozen=True, repr=False)
class BlockFormat(DType):
    """An element type whose values share scales. To the host they are f32, which holds them all.

    `choose` takes f32 blocks, along the last axis, and gives their codes and their scales.
    """

    block: int
    bits: Literal[4, 8]
    scale: Literal["f16", "exponent"]
    choose: Callable[[Array], tuple[Array, Array]]

    __hash__ = DType.__hash__

    @property
    def code_bytes(self) -> int:
        return TILE * TILE * self.bits // 8

    @property
    def tile_bytes(self) -> int:
        return self.code_bytes + SCALE_BYTES

    @property
    def size(self) -> int:
        """Bytes for each column of a micro-tile: the stride of the last axis."""
        return self.tile_bytes // TILE

    def tiled_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a tensor's bytes. A vector counts as a matrix of one row."""
        *batch, rows, columns = shape if len(shape) > 1 else (1, *shape)
        return (*batch, -(-rows // TILE), -(-columns // TILE), self.tile_bytes)

    def encode(self, values: Array) -> tuple[Array, Array]:
        """The i8 codes [..., blocks, block] and the f32 scales [..., blocks, 1] of whole blocks."""
        with np.errstate(all="ignore"):
            blocks = values.astype(np.float32, copy=False).reshape(
                *values.shape[:-1], -1, self.block
            )
            if not np.isfinite(blocks).all():
                found = blocks[~np.isfinite(blocks)][0]
                raise NpuError(f"{self} cannot hold non-finite weights, and one is {found} in f32")
            codes, scales = self.choose(blocks)
            if self.scale == "f16":
                scales = scales.astype(np.float16).astype(np.float32)
            if not np.isfinite(scales).all():
                raise NpuError(
                    f"a weight of magnitude {np.abs(blocks).max():g} is too large for {self}: its "
                    "scale is not finite in f16"
                )
            return codes.astype(np.int8), scales

    def pack(self, values: Array) -> Array:
        """The bytes of a tensor, in the shape `tiled_shape` gives."""
        data = np.empty(self.tiled_shape(values.shape), np.uint8)
        if not data.size:
            return data
        matrices, (*batch, strips, across, _) = np.atleast_2d(values), data.shape
        step = max(1, _CHUNK // (across * TILE * TILE))
        for index in np.ndindex(*batch):
            for first in range(0, strips, step):
                tiles = data[index][first : first + step]
                part = matrices[index][first * TILE : (first + step) * TILE]
                padded = np.zeros((len(tiles) * TILE, across * TILE), np.float32)
                with np.errstate(over="ignore"):
                    padded[: part.shape[0], : part.shape[1]] = part
                self._store(*self.encode(padded), tiles)
        return data

    def pack_blocks(self, codes: Array, scales: Array) -> Array:
        """The bytes of a matrix with these codes and scales, as `encode` gives them."""
        rows, blocks, size = codes.shape
        data = np.empty(self.tiled_shape((rows, blocks * size)), np.uint8)
        step = max(1, _CHUNK // (blocks * size * TILE))
        for first in range(0, len(data), step):
            parts = (each[first * TILE : (first + step) * TILE] for each in (codes, scales))
            whole = (np.pad(each, [(0, -len(each) % TILE), (0, 0), (0, 0)]) for each in parts)
            self._store(next(whole), next(whole), data[first : first + step])
        return data

    def unpack(self, data: Array, shape: Sequence[int]) -> Array:
        """The f32 values, in this shape, that the bytes from `pack` stand for."""
        *batch, strips, across, _ = data.shape
        codes, stored = data[..., : self.code_bytes], data[..., self.code_bytes :]
        if self.bits == 4:
            pairs = codes.reshape(*batch, strips, across, TILE // 4, 2 * TILE)
            codes = np.concatenate([pairs & 0xF, pairs >> 4], -1) - np.uint8(CODE_BIAS)
        if self.scale == "f16":
            scales = stored.view(np.float16).astype(np.float32)
        else:
            scales = (stored.astype(np.uint32) << _EXPONENT_SHIFT).view(np.float32)
        blocks = (*batch, strips, across, TILE // self.block)
        tiles = codes.view(np.int8).reshape(*blocks, self.block, TILE)
        columns = (tiles * scales.reshape(*blocks, 1, TILE)).reshape(
            *batch, strips, across * TILE, TILE
        )
        matrices = columns.swapaxes(-1, -2).reshape(*batch, strips * TILE, across * TILE)
        rows = math.prod(shape[-2:-1])
        return np.ascontiguousarray(matrices[..., :rows, : shape[-1]]).reshape(shape)

    def _store(self, codes: Array, scales: Array, tiles: Array) -> None:
        strips, across, _ = tiles.shape

        def rows_last(matrix: Array) -> Array:
            parts = matrix.reshape(strips, TILE, across, -1).transpose(0, 2, 3, 1)
            return np.ascontiguousarray(parts).reshape(strips, across, -1).view(np.uint8)

        codes = rows_last(codes)
        if self.bits == 4:
            halves = (codes + np.uint8(CODE_BIAS)).reshape(strips, across, TILE // 4, 2, 2 * TILE)
            codes = (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(strips, across, -1)
        if self.scale == "f16":
            scales = scales.astype(np.float16)
        else:
            scales = (scales.view(np.uint32) >> _EXPONENT_SHIFT).astype(np.uint8)
        tiles[..., : self.code_bytes], tiles[..., self.code_bytes :] = codes, rows_last(scales)


def _reciprocal(scales: Array) -> Array:
    """0 where there is none in f32. Such a scale is 0 in f16 anyway."""
    return np.nan_to_num(1 / scales, posinf=0, neginf=0)


def _choose_q8_0(blocks: Array) -> tuple[Array, Array]:
    """The largest magnitude becomes 127. Ties round away from zero."""
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    scaled = blocks * _reciprocal(scales)
    return np.trunc(2 * scaled) - np.trunc(scaled), scales


def _choose_q4_0(blocks: Array) -> tuple[Array, Array]:
    """The first value of the largest magnitude becomes -8. Ties round up, and 7 is the most."""
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = peaks / np.float32(-8)
    biased = np.trunc(blocks * _reciprocal(scales) + np.float32(CODE_BIAS + 0.5))
    return np.minimum(biased, 15) - CODE_BIAS, scales


def _choose_bfloat8_b(blocks: Array) -> tuple[Array, Array]:
    """The largest exponent is shared, and each value keeps 7 bits, rounded to nearest even.

    A scale is never subnormal, since the cores would take that for zero.
    """
    exponents = np.abs(blocks).max(-1, keepdims=True).view(np.int32) >> _EXPONENT_SHIFT
    scales = (np.maximum(exponents - 6, 1) << _EXPONENT_SHIFT).view(np.float32)
    return np.clip(np.rint(blocks / scales), -127, 127), scales


def _element_type(name: str) -> tuple[str, str, np.dtype[np.float32], Literal["block"]]:
    return name, f'!npu.block<"{name}">', f32.numpy, "block"


bfloat8_b = BlockFormat(*_element_type("bfloat8_b"), 16, 8, "exponent", _choose_bfloat8_b)
q8_0 = BlockFormat(*_element_type("q8_0"), 32, 8, "f16", _choose_q8_0)
q4_0 = BlockFormat(*_element_type("q4_0"), 32, 4, "f16", _choose_q4_0)

FORMATS = {each.name: each for each in (bfloat8_b, q8_0, q4_0)}
ELEMENT_TYPES: dict[str, DType] = {**DTYPES, **FORMATS}


def weight_format(name: object) -> DType:
    """The block format, or plain bf16, that a user means."""
    choices: dict[str, DType] = {bf16.name: bf16, **FORMATS}
    key = name.name if isinstance(name, DType) else name
    if not isinstance(key, str) or key not in choices:
        raise NpuError(f"unknown weight format {name!r}; the formats are {', '.join(choices)}")
    return choices[key]
