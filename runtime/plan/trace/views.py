"""Where tensors lie in device memory: storages, and strided views of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from npuc.dialect.dtypes import DType, i8
from npuc.dialect.formats import TILE, BlockFormat
from npuc.dialect.machines import DDR_BURST_BYTES
from npuc.dialect.target import WORD
from npuc.runtime.device import Buffer

MANY_ROWS, LONG_ROW_BYTES = (
    64,
    2048,
)  # From here on, spacing the rows is worth an eighth more memory.

# How an offset moves with the call's integers: (variable, bytes for each unit of it).
Terms = tuple[tuple[int, int], ...]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


@dataclass(eq=False)
class Storage:
    """Rows of `row_bytes`, `pitch` apart. The pitch is whole words, since DMA moves no less.

    A storage with no `buffer` belongs to one call, and gets its `address` in the scratch buffer
    when the call's memory is planned. One with a `parent` lies `address` bytes into that.
    """

    size: int
    row_bytes: int
    pitch: int
    buffer: Buffer | None = None
    address: int = 0
    parent: "Storage | None" = None

    @property
    def root(self) -> "Storage":
        return self if self.parent is None else self.parent.root

    @property
    def start(self) -> int:
        """The first byte, counted in the buffer."""
        return self.address + (0 if self.parent is None else self.parent.start)


@dataclass(frozen=True)
class View:
    """A tensor in a storage. The offset and the strides are in bytes.

    In a block format, the last two strides lead only from one micro-tile to another.
    """

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    terms: Terms = ()

    @cached_property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        return self.dtype.size + sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )

    def stored_bytes(self) -> "View":
        """The micro-tiles of a tensor in a block format, with an axis for the bytes of each."""
        assert isinstance(self.dtype, BlockFormat)
        *outer, down, across = self.strides if len(self.shape) > 1 else (0, *self.strides)
        strides = (*outer, down * TILE, across * TILE, 1)
        return View(self.storage, self.offset, self.dtype.tiled_shape(self.shape), strides, i8)

    def sliced(
        self, offsets: Sequence[int], shape: Sequence[int], steps: Sequence[int], terms: Terms = ()
    ) -> "View":
        offset = sum(at * stride for at, stride in zip(offsets, self.strides, strict=True))
        strides = tuple(stride * step for stride, step in zip(self.strides, steps, strict=True))
        return View(
            self.storage,
            self.offset + offset,
            tuple(shape),
            strides,
            self.dtype,
            self.terms + terms,
        )

    def transposed(self, permutation: Sequence[int]) -> "View":
        shape = tuple(self.shape[axis] for axis in permutation)
        return replace(self, shape=shape, strides=tuple(self.strides[i] for i in permutation))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """The same elements in another shape, or None if no strides can say that."""
        if 0 in shape:
            return replace(self, shape=tuple(shape), strides=(0,) * len(shape))
        old = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        strides = []
        left, stride = 1, self.dtype.size  # What remains of the run of evenly spaced elements.
        for size in reversed(shape):
            while left % size:
                old_size, old_stride = old.pop()
                if left == 1:
                    stride = old_stride
                elif old_stride != left * stride:
                    return None
                left *= old_size
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))


def _pitch(row_bytes: int, rows: int) -> int:
    """Rows an even number of bursts apart would meet in the same few channels of the DDR."""
    collide = (
        rows >= MANY_ROWS and row_bytes >= LONG_ROW_BYTES and row_bytes % (2 * DDR_BURST_BYTES) == 0
    )
    return row_bytes + DDR_BURST_BYTES if collide else round_up(row_bytes, WORD)


def allocate(shape: Sequence[int], dtype: DType, padded: bool = True) -> View:
    """A new row-major tensor. Unless `padded`, its rows may start inside a word."""
    if isinstance(dtype, BlockFormat):
        *strips, across, tile_bytes = dtype.tiled_shape(shape)
        stored = allocate((*strips, across * tile_bytes), i8)
        *outer, down, _ = stored.strides
        steps = (*outer, down // TILE, dtype.size)[-len(shape) :]
        return View(stored.storage, 0, tuple(shape), steps, dtype)
    row_bytes = dtype.size * (shape[-1] if shape else 1)
    rows = math.prod(shape[:-1])
    pitch = _pitch(row_bytes, rows) if padded else row_bytes
    strides, stride = [dtype.size] * len(shape), pitch
    for axis in reversed(range(len(shape) - 1)):
        strides[axis], stride = stride, stride * shape[axis]
    size = round_up(rows * pitch, WORD)
    storage = Storage(size, row_bytes, pitch) if padded else Storage(size, rows * pitch, size)
    return View(storage, 0, tuple(shape), tuple(strides), dtype)
