"""A core's work area while a routine is written: its tiles, and the code so far."""

import struct
from typing import NamedTuple

from npuc.dialect.dtypes import DType
from npuc.dialect.isa import VECTOR_BYTES
from npuc.dialect.skeleton import WORK_ADDRESS, WORK_BYTES
from npuc.runtime.plan.code import Code, Pointer, call, halves
from npuc.runtime.plan.tiling import DoesNotFit
from npuc.runtime.plan.views import round_up

COPY = "unary.copy"
FILL = "fill.word"
WORK_END = WORK_ADDRESS + WORK_BYTES


class WorkAreaFull(DoesNotFit):
    """Smaller tiles may fit."""


class Tile(NamedTuple):
    """A work tile (see `isa`). A stride is 0 along an axis that the value does not vary on."""

    at: Pointer
    rows: int
    vectors: int
    row: int
    step: int


def bits_of(value: float, dtype: DType) -> int:
    """The 32-bit lane that holds `value` in a tile of this type."""
    if dtype.kind != "float":
        return int(value) & 0xFFFFFFFF
    return int(struct.unpack("<I", struct.pack("<f", value))[0])


class Workspace:
    """First-fit memory, and the calls that every kind of node needs."""

    def __init__(self) -> None:
        self.code: Code = []
        self._used: dict[int, int] = {}

    def allocate(self, size: int, overrun: int = 0) -> Pointer:
        """`overrun` bytes after the block may be read, so they must not be a DMA's."""
        size = round_up(size, VECTOR_BYTES)
        address = WORK_ADDRESS
        for start in sorted(self._used):
            if start - address >= size:
                break
            address = start + self._used[start]
        if address + size + overrun > WORK_END:
            raise WorkAreaFull("the tiles do not fit in a core")
        self._used[address] = size
        return Pointer(address)

    def free(self, block: Pointer) -> None:
        del self._used[block.address]

    def call(self, function: str, *arguments: Pointer | int) -> None:
        self.code.append(call(function, *arguments))

    def apply(self, function: str, result: Tile, *operands: Tile) -> None:
        """An elementwise function, over the extents of `result`."""
        strides = [stride for tile in (result, *operands) for stride in (tile.row, tile.step)]
        pointers = [tile.at for tile in (result, *operands)]
        self.call(function, *pointers, result.rows, result.vectors, *strides)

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
