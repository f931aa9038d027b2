"""An instruction stream as plain data, for reports. `engine.decoding` says what its words mean."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from npuc.dialect.target import WORD, Direction, Target, Tile
from npuc.simulator.design import Port
from npuc.simulator.engine import decoding
from npuc.simulator.errors import SimulatorFault
from npuc.simulator.native.records import U32
from npuc.simulator.registers import (
    CHANNEL_PITCH,
    DESCRIPTOR_PITCH,
    HEADER_BYTES,
    LAYOUTS,
    LOCK_PITCH,
    Opcode,
)

_UNSUPPORTED = (Opcode.CREATE_SCRATCHPAD, Opcode.UPDATE_FROM_SCRATCHPAD)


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
    mask: int = decoding.WHOLE_WORD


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
    tile = Tile(decoding.column_of(address), decoding.row_of(address))
    offset, kind = decoding.offset_of(address), tile.kind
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
    first = U32(np.frombuffer(stream, np.uint32).ctypes.data)
    while offset < len(stream):
        words = first.at(offset // WORD)
        opcode, size = decoding.opcode_of(words), decoding.command_size(words, len(stream) - offset)
        if not size:
            raise _refusal(offset, opcode)
        if opcode != Opcode.PREEMPT:
            yield _command(offset, opcode, words)
        offset += size


def _refusal(offset: int, opcode: int) -> SimulatorFault:
    if opcode in list(Opcode) and opcode not in _UNSUPPORTED:
        details = f"the command at byte {offset} is cut short, or gives a wrong size"
        return SimulatorFault("malformed stream", details, offset)
    name = Opcode(opcode).name.lower() if opcode in _UNSUPPORTED else f"opcode {opcode}"
    details = f"the simulator does not support the command at byte {offset}: {name}"
    return SimulatorFault("unsupported", details, offset)


def _command(offset: int, opcode: int, words: U32) -> Command:
    if opcode == Opcode.LOAD_PDI:
        return Load(offset, decoding.loaded_number(words))
    if opcode == Opcode.SYNC:
        tiles = (
            Tile(decoding.sync_column(words, number), decoding.sync_row(words, number))
            for number in range(decoding.sync_tiles(words))
        )
        channel = Direction(decoding.sync_direction(words) & 1), decoding.sync_channel(words)
        return Sync(offset, tuple(Port(tile, *channel) for tile in tiles))
    register = register_at(decoding.address_of(words))
    if opcode == Opcode.ADDRESS_PATCH:
        return Patch(offset, register, decoding.patch_buffer(words), decoding.patch_offset(words))
    values = decoding.values_of(words)
    if register.kind == "queue" and opcode != Opcode.BLOCK_WRITE:
        task = values[0]
        first = decoding.task_descriptor(task, LAYOUTS[register.tile.kind].own_memory)
        token = bool(decoding.task_token(task))
        return Push(offset, register.port, first, decoding.task_runs(task), token)
    written = tuple(values[i] for i in range(decoding.value_count(words)))
    return Write(offset, register, written, decoding.mask_of(words))
