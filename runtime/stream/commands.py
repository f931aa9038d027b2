"""The commands that make up an instruction stream, before they are encoded or printed."""

from typing import NamedTuple

from npuc.dialect.target import Direction
from npuc.dialect.waves import Dimension as Dimension
from npuc.dialect.waves import LockUse as LockUse


class WriteDescriptor(NamedTuple):
    """Writes one buffer descriptor of a shim or a memtile.

    `address` counts words from the start of the memtile's own memory. A shim's comes from a
    `PatchAddress`. `dimensions` (at most three, innermost first; none for a linear transfer) give
    the order of the words, and `length` ends the outermost, whatever its size says. Each run of
    the descriptor starts one `iteration` step further, and wraps after `iteration.size` runs.
    """

    column: int
    row: int
    id: int
    length: int
    address: int = 0
    dimensions: tuple[Dimension, ...] = ()
    iteration: Dimension | None = None
    next: int | None = None
    acquire: LockUse | None = None
    release: LockUse | None = None


class PatchAddress(NamedTuple):
    """Points a shim descriptor `offset` bytes into the host buffer numbered `buffer`."""

    column: int
    id: int
    buffer: int
    offset: int


class PushTask(NamedTuple):
    """Queues the chain that starts at descriptor `id`, to run `runs` times."""

    column: int
    row: int
    direction: Direction
    channel: int
    id: int
    runs: int = 1
    token: bool = False


class WriteMemory(NamedTuple):
    """Writes whole words into a memtile, `address` bytes from the start of its memory."""

    column: int
    row: int
    address: int
    data: bytes


class Sync(NamedTuple):
    """Waits for the token of one shim task."""

    column: int
    direction: Direction
    channel: int


Command = WriteDescriptor | PatchAddress | PushTask | WriteMemory | Sync
