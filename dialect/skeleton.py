"""The routes and the memory plan of a configuration, which its streams rely on.

Each core has two inputs and one output. The row stream carries the same bytes to every core of a
row, the column stream the same bytes to a column's four cores, and results join in the memtile.
A core's descriptors are static rings of two slots. The stream writes all other descriptors.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from npuc.dialect.isa import VECTOR_BYTES
from npuc.dialect.records import expect
from npuc.dialect.rounding import round_up
from npuc.dialect.target import CORE, CORE_ROWS, Target

LEAST_STACK, STACK_GRAIN, LARGEST_STACK = 1024, 256, 8192
DATA_BYTES = 256  # Left free at the top, where the linker puts the program's jump tables.
STATE_BYTES = 128  # The sequencer's registers and ring positions.
SLOTS = 2  # Of a ring.

# A stream keeps its channel number through the shim (MM2S) and the memtile (S2MM and MM2S).
COLUMN_CHANNEL, ROW_CHANNEL = 0, 1
COLLECT_CHANNELS = (2, 3, 4, 5)  # Memtile S2MM, one for each core of the column.
DRAIN_CHANNEL = 3  # Memtile MM2S.
WRITE_CHANNEL = 0  # Shim S2MM.

# Memtile locks come in pairs: the even one starts with this much room, the odd one at 0. A ring of
# n buffers counts in units of ROOM / n, so the stream never has to set a lock.
ROOM = 32


class Ring(IntEnum):
    """Two slots in a core, one after the other, for each stream."""

    ROW = 0
    COLUMN = 1
    RESULT = 2

    @property
    def channel(self) -> int:
        """Of the core's DMA."""
        return int(self is Ring.COLUMN)


@dataclass(frozen=True)
class Skeleton:
    """Sizes in bytes. Above its stack a core has the rings, the sequencer's state, the code of the
    wave at hand, and in all that is left the work area. Addresses count from the first ring.
    """

    slot_bytes: tuple[int, ...]  # For each ring.
    code_bytes: int
    stack_bytes: int

    @cached_property
    def ring_addresses(self) -> tuple[int, ...]:
        return tuple(SLOTS * sum(self.slot_bytes[:ring]) for ring in Ring)

    @property
    def state_address(self) -> int:
        return SLOTS * sum(self.slot_bytes)

    @property
    def code_address(self) -> int:
        return self.state_address + STATE_BYTES

    @property
    def work_address(self) -> int:
        return self.code_address + self.code_bytes

    @property
    def memory_bytes(self) -> int:
        return CORE.memory_bytes - self.stack_bytes - DATA_BYTES

    @cached_property
    def work_bytes(self) -> int:
        return self.memory_bytes - self.work_address

    def slots(self, ring: Ring) -> range:
        """Their addresses."""
        start, size = self.ring_addresses[ring], self.slot_bytes[ring]
        return range(start, start + SLOTS * size, size)

    def check(self) -> None:
        expect(len(self.slot_bytes) == len(Ring), f"needs the slot sizes of {len(Ring)} rings")
        sizes = (*self.slot_bytes, self.code_bytes, self.stack_bytes)
        whole = all(size > 0 and size % VECTOR_BYTES == 0 for size in sizes)
        expect(whole, f"needs sizes that are positive multiples of {VECTOR_BYTES}")
        expect(self.code_bytes <= self.slot_bytes[Ring.ROW], "has code that outgrows a row slot")
        expect(self.work_bytes > 0, "leaves a core no work area")


STANDARD = Skeleton(slot_bytes=(4096, 8192, 2048), code_bytes=2432, stack_bytes=LEAST_STACK)


def stack_for(needed: int) -> int:
    return max(LEAST_STACK, round_up(needed, STACK_GRAIN))


def row_stream_column(target: Target, row: int) -> int:
    """The column through which the stream of core row `row` (0 to 3) enters the array."""
    return row * target.columns // CORE_ROWS
