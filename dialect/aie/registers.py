"""Where the DMA registers lie, and the records of an instruction stream that write them.

The numbers are those of mlir-aie's TxnEncoding.h and of aie-rt's register tables.
"""

from enum import IntEnum

from npuc.dialect.target import AIE2, AIE2P, MEMTILE_ROW, SHIM_ROW, Direction


class Record(IntEnum):
    """The first word of each record."""

    WRITE = 0
    BLOCK_WRITE = 1
    MASKED_WRITE = 3
    SYNC = 0x80
    PATCH = 0x81


COLUMN_SHIFT, ROW_SHIFT = 25, 20
DESCRIPTOR_BYTES = 0x20
DESCRIPTOR_BASE = {SHIM_ROW: 0x1D000, MEMTILE_ROW: 0xA0000}
CONTROL_BYTES, QUEUE_OFFSET = 8, 4
CONTROL_BASE = {
    (SHIM_ROW, Direction.S2MM): 0x1D200,
    (SHIM_ROW, Direction.MM2S): 0x1D210,
    (MEMTILE_ROW, Direction.S2MM): 0xA0600,
    (MEMTILE_ROW, Direction.MM2S): 0xA0630,
}

# A memtile's DMA sees its west neighbour first, then its own memory (in words) and its own locks.
OWN_MEMORY, OWN_LOCKS = 0x20000, 64

SHIM_CONTROLLER = 15  # The packet id of a shim's task tokens.
CONTROLLER_MASK = 0x1F00
AXI_CACHE = 2
LONGEST_BURST = {AIE2: 2, AIE2P: 3}


def tile_address(column: int, row: int, offset: int) -> int:
    return column << COLUMN_SHIFT | row << ROW_SHIFT | offset


def descriptor_address(column: int, row: int, descriptor: int) -> int:
    return tile_address(column, row, DESCRIPTOR_BASE[row] + DESCRIPTOR_BYTES * descriptor)


def control_address(column: int, row: int, direction: Direction, channel: int) -> int:
    return tile_address(column, row, CONTROL_BASE[row, direction] + CONTROL_BYTES * channel)
