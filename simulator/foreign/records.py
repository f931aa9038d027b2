"""Writes the records of an instruction stream, for designs that come without one."""

import struct
from collections.abc import Sequence

from npuc.dialect.target import MAX_HOST_BUFFERS, MAX_RUNS, ROWS, WORD, Direction, Target, Tile
from npuc.simulator.design import Port
from npuc.simulator.registers import (
    CHANNEL_PITCH,
    COLUMN_SHIFT,
    DESCRIPTOR_PITCH,
    HEADER_BYTES,
    LAYOUTS,
    RESET,
    ROW_SHIFT,
    TRANSLATED_OFFSET,
    Opcode,
)


def address_in(tile: Tile, offset: int) -> int:
    return tile.column << COLUMN_SHIFT | tile.row << ROW_SHIFT | offset % (1 << ROW_SHIFT)


def descriptor_address(tile: Tile, number: int) -> int:
    if not 0 <= number < tile.kind.descriptors:
        raise ValueError(f"{tile} has no descriptor {number}")
    return address_in(tile, LAYOUTS[tile.kind].descriptors + number * DESCRIPTOR_PITCH)


def control_address(port: Port) -> int:
    if not 0 <= port.channel < port.tile.kind.channels:
        raise ValueError(f"there is no {port}")
    first = LAYOUTS[port.tile.kind].channels[port.direction]
    return address_in(port.tile, first + port.channel * CHANNEL_PITCH)


class Records:
    def __init__(self) -> None:
        self._words: list[int] = []
        self._count = 0

    def _add(self, *words: int) -> None:
        self._words += (word % 2**32 for word in words)
        self._count += 1

    @property
    def offset(self) -> int:
        """That of the next record."""
        return HEADER_BYTES + WORD * len(self._words)

    def write(self, address: int, value: int, mask: int | None = None) -> None:
        if mask is None:
            self._add(Opcode.WRITE, 0, address, 0, value, 24)
        else:
            self._add(Opcode.MASKED_WRITE, 0, address, 0, value, mask, 28)

    def write_block(self, address: int, values: Sequence[int]) -> None:
        self._add(Opcode.BLOCK_WRITE, 0, address, 16 + WORD * len(values), *values)

    def patch(self, address: int, buffer: int, offset: int) -> None:
        offset += TRANSLATED_OFFSET if buffer >= MAX_HOST_BUFFERS else 0
        self._add(Opcode.ADDRESS_PATCH, 48, 0, 0, 0, 0, address, 0, buffer, 0, offset, 0)

    def push(self, port: Port, descriptor: int, runs: int, token: bool) -> None:
        if not 1 <= runs <= MAX_RUNS:
            raise ValueError(f"a task cannot have {runs} runs")
        self.write(control_address(port) + WORD, descriptor | runs - 1 << 16 | token << 31)

    def pulse_reset(self, address: int) -> None:
        self.write(address, RESET, RESET)
        self.write(address, 0, RESET)

    def sync(self, port: Port, columns: int = 1, rows: int = 1) -> None:
        place = Direction(port.direction) | port.tile.row << 8 | port.tile.column << 16
        self._add(Opcode.SYNC, 16, place, rows << 8 | columns << 16 | port.channel << 24)

    def load(self, number: int) -> None:
        self._add(Opcode.LOAD_PDI | number << 16, 0, 0, 0)

    def finish(self, target: Target, columns: int) -> bytes:
        header = (ROWS << 24 | target.generation << 16 | 0x100, 0x100 | columns, self._count)
        return struct.pack(f"<{4 + len(self._words)}I", *header, self.offset, *self._words)
