"""Decodes an instruction stream into plain data, for reports and for the timing model.

The engine has a decoder of its own, in `engine.commands`, over the same tables.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from npuc.dialect.target import MAX_HOST_BUFFERS, WORD, Direction, Target, Tile
from npuc.simulator.design import Port
from npuc.simulator.errors import SimulatorFault
from npuc.simulator.registers import (
    CHANNEL_PITCH,
    COLUMN_SHIFT,
    DESCRIPTOR_PITCH,
    HEADER_BYTES,
    LAYOUTS,
    LOCK_PITCH,
    ROW_SHIFT,
    TRANSLATED_OFFSET,
    Opcode,
)

_SIZES = {
    Opcode.WRITE: 24,
    Opcode.MASKED_WRITE: 28,
    Opcode.SYNC: 16,
    Opcode.ADDRESS_PATCH: 48,
    Opcode.LOAD_PDI: 16,
    Opcode.PREEMPT: 4,
}


class Register(NamedTuple):
    """What an address means. `number` is a descriptor, a lock, a channel, or a byte of memory."""

    tile: Tile
    kind: Literal["memory", "descriptor", "lock", "control", "queue", "unknown"]
    number: int
    word: int = 0  # Of a descriptor. For a channel's registers, the direction.

    @property
    def port(self) -> Port:
        return Port(self.tile, Direction(self.word), self.number)


@dataclass(frozen=True, slots=True)
class Write:
    """A plain, masked or block write. Every command's `offset` is its first byte in the stream."""

    offset: int
    register: Register
    values: tuple[int, ...]
    mask: int = 0xFFFFFFFF


@dataclass(frozen=True, slots=True)
class Push:
    offset: int
    port: Port
    descriptor: int
    runs: int
    token: bool


@dataclass(frozen=True, slots=True)
class Patch:
    offset: int
    register: Register
    buffer: int
    byte: int


@dataclass(frozen=True, slots=True)
class Sync:
    offset: int
    ports: tuple[Port, ...]


@dataclass(frozen=True, slots=True)
class Load:
    """Loads the configuration with this number, counted from 1."""

    offset: int
    number: int


Command = Write | Push | Patch | Sync | Load


def register_at(address: int) -> Register:
    tile = Tile(address >> COLUMN_SHIFT, address % (1 << COLUMN_SHIFT) >> ROW_SHIFT)
    offset, kind = address % (1 << ROW_SHIFT), tile.kind
    layout = LAYOUTS[kind]
    if offset < kind.memory_bytes:
        return Register(tile, "memory", offset)
    number, rest = divmod(offset - layout.descriptors, DESCRIPTOR_PITCH)
    if 0 <= number < kind.descriptors:
        return Register(tile, "descriptor", number, rest // WORD)
    for direction in Direction:
        number, rest = divmod(offset - layout.channels[direction], CHANNEL_PITCH)
        if 0 <= number < kind.channels:
            return Register(tile, "queue" if rest else "control", number, direction)
    number, rest = divmod(offset - layout.locks, LOCK_PITCH)
    if 0 <= number < kind.locks and not rest:
        return Register(tile, "lock", number)
    return Register(tile, "unknown", offset)


def check_header(stream: bytes, target: Target) -> None:
    if len(stream) < HEADER_BYTES or len(stream) % WORD:
        raise SimulatorFault("malformed stream", f"{len(stream)} bytes are no stream", 0)
    version, _, _, size = struct.unpack_from("<4I", stream)
    if version >> 16 & 0xFF != target.generation:
        details = f"its header names generation {version >> 16 & 0xFF}, which is not {target.name}"
        raise SimulatorFault("malformed stream", details, 0)
    if size != len(stream):
        details = f"its header gives {size} bytes, but it has {len(stream)}"
        raise SimulatorFault("malformed stream", details, 0)


def decode(stream: bytes, offset: int = HEADER_BYTES) -> Iterator[Command]:
    """The commands from a byte offset on."""
    words = memoryview(stream).cast("I")
    while offset < len(stream):
        head = words[offset // WORD :]
        opcode = head[0] & 0xFF
        block = opcode == Opcode.BLOCK_WRITE
        size = head[3] if block and len(head) > 3 else _SIZES.get(opcode, 0)  # type: ignore[call-overload]
        if not block and not size:
            name = Opcode(opcode).name.lower() if opcode in list(Opcode) else f"opcode {opcode}"
            details = f"the simulator does not support the command at byte {offset}: {name}"
            raise SimulatorFault("unsupported", details, offset)
        if offset + size > len(stream) or size % WORD or (block and size < 16):
            raise SimulatorFault(
                "malformed stream", f"the command at byte {offset} is cut short", offset
            )
        if opcode != Opcode.PREEMPT:
            yield _command(offset, opcode, head[: size // WORD].tolist())
        offset += size


def _command(offset: int, opcode: int, words: list[int]) -> Command:
    if opcode == Opcode.LOAD_PDI:
        return Load(offset, words[0] >> 16)
    if opcode == Opcode.ADDRESS_PATCH:
        byte = words[10] | words[11] << 32
        if words[8] >= MAX_HOST_BUFFERS and byte >= TRANSLATED_OFFSET:
            byte -= TRANSLATED_OFFSET
        return Patch(offset, register_at(words[6]), words[8], byte)
    if opcode == Opcode.SYNC:
        direction, row, column, _ = words[2].to_bytes(WORD, "little")
        _, rows, columns, channel = words[3].to_bytes(WORD, "little")
        tiles = [Tile(column + i, row + j) for i in range(columns) for j in range(rows)]
        return Sync(offset, tuple(Port(tile, Direction(direction & 1), channel) for tile in tiles))
    register = register_at(words[2])
    if opcode == Opcode.BLOCK_WRITE:
        return Write(offset, register, tuple(words[4:]))
    value = words[4]
    if register.kind == "queue":
        first = value & (0x3F if LAYOUTS[register.tile.kind].own_memory else 0xF)
        return Push(offset, register.port, first, (value >> 16 & 0xFF) + 1, bool(value >> 31))
    if opcode == Opcode.MASKED_WRITE:
        return Write(offset, register, (value,), words[5])
    return Write(offset, register, (value,))
