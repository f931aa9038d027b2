"""The routes and memory plan that every configuration has, and every stream relies on.

Each core has two inputs and one output. The row stream carries the same bytes to every core of a
row, the column stream the same bytes to a column's four cores, and results join in the memtile.
A core's descriptors are static rings of two slots. The stream writes all other descriptors.
"""

from dataclasses import dataclass

from npuc.dialect.target import CORE, CORE_ROWS, Target


@dataclass(frozen=True)
class Ring:
    """Two slots in a core, one after the other, and the core's DMA channel that serves them."""

    name: str
    address: int
    slot_bytes: int
    channel: int

    @property
    def end(self) -> int:
        return self.address + 2 * self.slot_bytes


# Core memory. Addresses are bytes from the start of the one buffer that lies above the stack.
STACK_BYTES = 1024  # The least. A larger stack is taken from the end of the work area.
STACK_STEP, LARGEST_STACK = 256, 8192
DATA_BYTES = 256  # Left free at the top, where the linker puts the program's jump tables.
MEMORY_BYTES = CORE.memory_bytes - STACK_BYTES - DATA_BYTES
ROW_RING = Ring("row", 0, 4096, channel=0)
COLUMN_RING = Ring("column", ROW_RING.end, 8192, channel=1)
RESULT_RING = Ring("result", COLUMN_RING.end, 2048, channel=0)
STATE_ADDRESS, STATE_BYTES = RESULT_RING.end, 128  # The sequencer's registers and ring positions.
ROUTINE_ADDRESS, ROUTINE_BYTES = STATE_ADDRESS + STATE_BYTES, 2432
WORK_ADDRESS = ROUTINE_ADDRESS + ROUTINE_BYTES
WORK_BYTES = MEMORY_BYTES - WORK_ADDRESS
RINGS = (ROW_RING, COLUMN_RING, RESULT_RING)

# A stream keeps its channel number through the shim (MM2S) and the memtile (S2MM and MM2S).
COLUMN_CHANNEL, ROW_CHANNEL = 0, 1
COLLECT_CHANNELS = (2, 3, 4, 5)  # Memtile S2MM, one for each core of the column.
DRAIN_CHANNEL = 3  # Memtile MM2S.
WRITE_CHANNEL = 0  # Shim S2MM.

# Memtile locks come in pairs: the even one starts with this much room, the odd one at 0. A ring of
# n buffers counts in units of ROOM / n, so the stream never has to set a lock.
ROOM = 32


def stack_for(needed: int) -> int:
    return max(STACK_BYTES, -(-needed // STACK_STEP) * STACK_STEP)


def memory_bytes(stack_bytes: int) -> int:
    """The size of the buffer above such a stack."""
    return MEMORY_BYTES + STACK_BYTES - stack_bytes


def row_stream_column(target: Target, row: int) -> int:
    """The column through which the stream of core row `row` (0 to 3) enters the array."""
    return row * target.columns // CORE_ROWS
