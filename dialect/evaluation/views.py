"""Where tensors lie in device memory: storages, and strided views of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from npuc.dialect.blocks import TILE, BlockFormat
from npuc.dialect.dtypes import DType, i8
from npuc.dialect.machines import DDR_BURST_BYTES
from npuc.dialect.plans import Fold, Level, unfolded
from npuc.dialect.rounding import round_up
from npuc.dialect.target import WORD
from npuc.dialect.tensors import with_size

# From here on, spacing the rows is worth an eighth more memory.
MANY_ROWS, LONG_ROW_BYTES = 64, 2048

# How an offset moves: with each variable of the call's tape, or with the trip of each `npu.forall`
# by its depth. Each comes with the bytes for one unit of it.
Terms = tuple[tuple[int, int], ...]
# In place of the stride of an axis that stands for several. It is beyond any sum of real strides.
FOLDED = 2**60


@dataclass(eq=False, slots=True)
class Storage:
    """Rows of `row_bytes`, `pitch` apart. The pitch is whole words, since DMA moves no less.

    A storage with no `buffer` belongs to one call, and gets its `address` in the scratch buffer
    when the call's memory is planned. One with a `parent` lies `address` bytes into that.
    """

    size: int
    row_bytes: int
    pitch: int
    buffer: Any = None  # The device's.
    address: int = 0
    parent: "Storage | None" = None

    @property
    def root(self) -> "Storage":
        return self if self.parent is None else self.parent.root

    @property
    def start(self) -> int:
        """The first byte, counted in the buffer."""
        return self.address + (0 if self.parent is None else self.parent.start)


class View(NamedTuple):
    """A tensor in a storage. The offset and the strides are in bytes.

    In a block format, the last two strides lead only from one micro-tile to another. The offset
    counts a variable's present value, unless the variable is a table with a value for each trip.
    """

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    terms: Terms = ()
    moves: Terms = ()
    fold: Fold = ()  # For the axis whose stride is FOLDED: first its own stride, then its levels.

    @property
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

    def sliced(self, offsets: Sequence[int], shape: Sequence[int], steps: Sequence[int]) -> "View":
        offset, strides = self.offset, []
        for at, step, stride in zip(offsets, steps, self.strides, strict=True):
            offset += at * stride
            strides.append(stride * step)
        return View(self.storage, offset, tuple(shape), tuple(strides), *self[4:])

    def transposed(self, permutation: Sequence[int]) -> "View":
        shape = tuple([self.shape[axis] for axis in permutation])
        strides = tuple([self.strides[axis] for axis in permutation])
        return View(self.storage, self.offset, shape, strides, *self[4:])

    def windows(self, axis: int, count: int, taps: int, step: int, dilation: int) -> "View":
        stride = self.strides[axis]
        return self._replace(
            shape=(*with_size(self.shape, axis, count), taps),
            strides=(*with_size(self.strides, axis, stride * step), stride * dilation),
        )

    def folded(self, axis: int, shape: Sequence[int]) -> "View":
        """With the axes from `axis` on joined, as `shape` has them."""
        end = axis + 1 + len(self.shape) - len(shape)
        levels: list[Level] = []
        for size, stride in zip(
            self.shape[axis:end][::-1], self.strides[axis:end][::-1], strict=True
        ):
            if levels and stride == levels[-1].size * levels[-1].stride:
                levels[-1] = Level(levels[-1].size * size, levels[-1].stride)
            elif size != 1:
                levels.append(Level(size, stride))
        plain = len(levels) < 2 or 0 in shape
        stride = FOLDED if not plain else levels[0].stride if levels else 0
        fold = map(
            Level, (1, *(level.size for level in levels)), (level.stride for level in levels)
        )
        return self._replace(
            shape=tuple(shape),
            strides=(*self.strides[:axis], stride, *self.strides[end:]),
            fold=() if plain else tuple(fold),
        )

    def unfolded(self) -> "View":
        """With the axes that a folded one stands for. They may cover more than it does."""
        axis, ((_, stride), *fold) = self.strides.index(FOLDED), self.fold
        sizes, strides = zip(*unfolded(self.shape[axis], stride, tuple(fold))[::-1], strict=True)
        return self._replace(
            shape=(*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], *strides, *self.strides[axis + 1 :]),
            fold=(),
        )

    def keeps_fold_of(self, source: "View") -> bool:
        """Whether it has the start of the source's folded axis as one axis, if that has any."""
        far = [
            stride
            for stride, n in zip(self.strides, self.shape, strict=True)
            if stride >= FOLDED and n != 1
        ]
        return not source.fold or (far == [FOLDED] and self.offset < FOLDED)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """The same elements in another shape, or None if no strides can say that."""
        strides = _reshaped(self.shape, self.strides, self.dtype.size, shape := tuple(shape))
        if strides is None:
            return None
        if self.fold:
            strides = tuple(
                stride * (size != 1) for stride, size in zip(strides, shape, strict=True)
            )
        return View(self.storage, self.offset, shape, strides, *self[4:])


@lru_cache(maxsize=4096)
def _reshaped(
    before: tuple[int, ...], old_strides: tuple[int, ...], element: int, shape: tuple[int, ...]
) -> tuple[int, ...] | None:
    if 0 in shape:
        return (0,) * len(shape)
    old = [pair for pair in zip(before, old_strides, strict=True) if pair[0] != 1]
    strides = []
    left, stride = 1, element  # What remains of the run of evenly spaced elements.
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
    return tuple(reversed(strides))


def _pitch(row_bytes: int, rows: int) -> int:
    """Rows an even number of bursts apart would meet in the same few channels of the DDR."""
    collide = (
        rows >= MANY_ROWS and row_bytes >= LONG_ROW_BYTES and row_bytes % (2 * DDR_BURST_BYTES) == 0
    )
    return row_bytes + DDR_BURST_BYTES if collide else round_up(row_bytes, WORD)


def allocate(shape: Sequence[int], dtype: DType, padded: bool = True) -> View:
    """A new row-major tensor. Unless `padded`, its rows may start inside a word."""
    sizes, strides = _layout(shape := tuple(shape), dtype, padded)
    return View(Storage(*sizes), 0, shape, strides, dtype)


@lru_cache(maxsize=4096)
def _layout(
    shape: tuple[int, ...], dtype: DType, padded: bool
) -> tuple[tuple[int, int, int], tuple[int, ...]]:
    """A storage's size, the bytes and the pitch of its rows; and the tensor's strides."""
    if isinstance(dtype, BlockFormat):
        *strips, across, tile_bytes = dtype.tiled_shape(shape)
        sizes, (*outer, down, _) = _layout((*strips, across * tile_bytes), i8, True)
        return sizes, (*outer, down // TILE, dtype.size)[-len(shape) :]
    row_bytes = dtype.size * (shape[-1] if shape else 1)
    rows = math.prod(shape[:-1])
    pitch = _pitch(row_bytes, rows) if padded else row_bytes
    strides, stride = [dtype.size] * len(shape), pitch
    for axis in reversed(range(len(shape) - 1)):
        strides[axis], stride = stride, stride * shape[axis]
    size = round_up(rows * pitch, WORD)
    return (size, row_bytes, pitch) if padded else (size, rows * pitch, size), tuple(strides)
