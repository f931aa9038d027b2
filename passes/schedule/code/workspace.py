"""A core's work area while a routine is written: its tiles, and the code so far."""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from npuc.dialect.core_code import Call, Code, Pointer
from npuc.dialect.dtypes import DType
from npuc.dialect.isa import VECTOR_BYTES, WIDEST
from npuc.dialect.rounding import round_up
from npuc.dialect.routine import Node
from npuc.dialect.skeleton import STANDARD, Skeleton
from npuc.passes.schedule.code.assembler import halves
from npuc.passes.schedule.tiling.tiling import DoesNotFit

FILL = "fill.word"


class WorkAreaFull(DoesNotFit):
    """Smaller tiles may fit."""


class WorkTile(NamedTuple):
    """A work tile (see `isa`). A stride is 0 along an axis that the value does not vary on."""

    at: Pointer
    rows: int
    vectors: int
    row: int
    stride: int


@dataclass(frozen=True)
class _Axis:
    """An axis of an elementwise call, and a stride for the result and each operand."""

    count: int
    strides: tuple[int, ...]

    @property
    def merit(self) -> float:
        """As the inner axis. One along which the result accumulates can never be that."""
        if self.count > 1 and not self.strides[0]:
            return 0
        return self.count if self.count % WIDEST == 0 else min(self.count, WIDEST - 0.5)


def in_groups(count: int) -> list[tuple[int, int]]:
    """Starts and counts that a function of any width can take."""
    whole = count // WIDEST * WIDEST
    paired = count // 2 * 2  # Of three vectors, a function that is two wide would write four.
    return [
        (start, end - start) for start, end in pairwise((0, whole, paired, count)) if end > start
    ]


def bits_of(value: float, dtype: DType) -> int:
    """The 32-bit lane that holds `value` in a tile of this type."""
    if dtype.kind != "float":
        return int(value) & 0xFFFFFFFF
    return int(struct.unpack("<I", struct.pack("<f", value))[0])


def identity(fold: Node) -> float:
    """The value that a fold starts from."""
    if fold.fn in ("add", "mul"):
        return float(fold.fn == "mul")
    limit = math.inf if fold.dtype.kind == "float" else 2**31 - 1
    return limit if fold.fn == "minimum" else -limit - 1


class Workspace:
    """First-fit memory, and the calls that every kind of node needs."""

    def __init__(self, skeleton: Skeleton = STANDARD) -> None:
        self.code: Code = []
        self._start, self._end = skeleton.work_address, skeleton.memory_bytes
        self.peak = 0  # The most bytes that have been in use, gaps included.
        self._used: dict[int, int] = {}

    def allocate(self, size: int, overrun: int = 0) -> Pointer:
        """`overrun` bytes after the block may be read, so they must lie in the work area too."""
        size = round_up(size, VECTOR_BYTES)
        address = self._start
        for start in sorted(self._used):
            if start - address >= size:
                break
            address = start + self._used[start]
        self.reach(Pointer(address), size + overrun)
        self.peak = max(self.peak, address + size - self._start)
        self._used[address] = size
        return Pointer(address)

    def reach(self, at: Pointer, size: int) -> None:
        """So many bytes from there on may be read."""
        if at.address + size > self._end:
            raise WorkAreaFull(
                f"the tiles need more than a core's {self._end - self._start:,} bytes"
            )

    def free(self, block: Pointer) -> None:
        del self._used[block.address]

    def call(self, function: str, *arguments: Pointer | int) -> None:
        self.code.append(Call(function, arguments))

    def apply(self, function: str, result: WorkTile, *operands: WorkTile) -> None:
        """An elementwise function over the extents of `result`, which may repeat along one axis."""
        tiles = (result, *operands)
        outer = _Axis(result.rows, tuple(tile.row for tile in tiles))
        inner = _Axis(result.vectors, tuple(tile.stride for tile in tiles))
        if outer.merit > inner.merit:
            outer, inner = inner, outer
        for first, second in ((inner, outer), (outer, inner)):
            if first.strides[0] and second.strides == tuple(s * first.count for s in first.strides):
                outer, inner = (
                    _Axis(1, second.strides),
                    _Axis(first.count * second.count, first.strides),
                )
                break
        strides = [s for pair in zip(outer.strides, inner.strides, strict=True) for s in pair]
        for start, count in in_groups(inner.count):
            pointers = (t.at.moved(start * s) for t, s in zip(tiles, inner.strides, strict=True))
            self.call(function, *pointers, outer.count, count, *strides)

    def across(self, function: str, tile: WorkTile) -> None:
        """Reduces the one vector of each row over its lanes."""
        for start, count in in_groups(tile.rows):
            self.call(function, tile.at.moved(start * VECTOR_BYTES), count)

    def fill(self, at: Pointer, vectors: int, bits: int) -> None:
        self.call(FILL, at, vectors, *halves(bits))

    def overwrite(
        self, at: Pointer, size: int, bits: int, rows: int, row: int, columns: int
    ) -> None:
        """Sets `columns` adjacent elements of `size` bytes in each of `rows` rows."""
        if rows and columns:
            source = self.allocate(VECTOR_BYTES)
            self.fill(source, 1, bits)
            self.call(f"move.{size}", at, source, rows, columns, row, size, 0, 0)
            self.free(source)
