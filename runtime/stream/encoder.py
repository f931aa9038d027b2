"""Encodes commands as an instruction stream, word for word as mlir-aie does."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from npuc.dialect.aie import registers
from npuc.dialect.aie.registers import Record
from npuc.dialect.errors import NpuError
from npuc.dialect.target import (
    FIRST_CORE_ROW,
    MAX_HOST_BUFFERS,
    MAX_HOST_OFFSET,
    MAX_RUNS,
    MEMTILE,
    MEMTILE_ROW,
    ROWS,
    SHIM,
    SHIM_ROW,
    WORD,
    Target,
)
from npuc.runtime.stream.commands import (
    Command,
    PatchAddress,
    PushTask,
    Sync,
    WriteDescriptor,
    WriteMemory,
)
from npuc.runtime.stream.descriptors import Fields, brief, fields_of, fit, stream_tile

Words = NDArray[np.uint32]

HEADER_WORDS = 4

# Where the parts that a caller may relocate lie, in words from the command's first.
PATCH_BUFFER_WORD = 8
PATCH_OFFSET_WORD = 10
MEMORY_DATA_WORD = 4

_WORDS = {count: struct.Struct(f"<{count}I").pack for count in (4, 6, 7, 12)}
_LOCK_VALUE = 0x7F  # Seven bits, in two's complement.
_ADDRESS_WORD, _MASKED_WRITE_WORDS, _NEXT_COLUMN = 2, 7, 1 << registers.COLUMN_SHIFT
_COLUMN_STEPS: dict[type, list[tuple[int, int]]] = {
    WriteDescriptor: [(_ADDRESS_WORD, _NEXT_COLUMN)],
    PushTask: [(_ADDRESS_WORD, _NEXT_COLUMN)],
    PatchAddress: [(6, _NEXT_COLUMN)],
    WriteMemory: [(1, 1), (_ADDRESS_WORD, _NEXT_COLUMN)],
    Sync: [(2, 1 << 16)],
}


@dataclass(frozen=True)
class Encoded:
    """A run of records with no header. Runs can be joined, and their counts add."""

    words: Words
    count: int  # Records. A task that gives a token takes two.
    positions: NDArray[np.int64]  # For each command, the index of its first word.


def encode(commands: Sequence[Command], target: Target) -> Encoded:
    """Raises an NpuError for any field that does not fit."""
    known: dict[Command, bytes] = {}  # Waves repeat most of their commands.
    pieces = []
    tokens = 0
    for command in commands:
        piece = known.get(command)
        if piece is None:
            piece = known[command] = _encode_one(command, target)
        pieces.append(piece)
        if type(command) is PushTask and command.token:
            tokens += 1
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces)) // WORD
    words = np.frombuffer(bytearray().join(pieces), np.uint32)
    return Encoded(words, len(pieces) + tokens, np.cumsum(lengths) - lengths)


def column_steps(commands: Sequence[Command], encoded: Encoded) -> Words:
    """What each of the words gains when its command moves one column on."""
    steps = np.zeros_like(encoded.words)
    for command, start in zip(commands, encoded.positions.tolist(), strict=True):
        for word, step in _COLUMN_STEPS[type(command)]:
            steps[start + word] = step
        if type(command) is PushTask and command.token:
            steps[start + _MASKED_WRITE_WORDS + _ADDRESS_WORD] = _NEXT_COLUMN
    return steps


def header(target: Target, count: int, words: int) -> Words:
    """What stands before `count` records that take `words` words, the header not included."""
    size = (HEADER_WORDS + words) * WORD
    if size >= 2**32:
        raise NpuError(f"an instruction stream of {size} bytes does not fit its size field")
    version, memtile_rows = 0x100, FIRST_CORE_ROW - MEMTILE_ROW
    first = ROWS << 24 | target.generation << 16 | version
    return np.array([first, memtile_rows << 8 | target.columns, count, size], np.uint32)


def stream_bytes(commands: Sequence[Command], target: Target) -> bytes:
    """A whole `insts.bin`."""
    encoded = encode(commands, target)
    return header(target, encoded.count, len(encoded.words)).tobytes() + encoded.words.tobytes()


def _encode_one(command: Command, target: Target) -> bytes:
    match command:
        case WriteDescriptor():
            return _descriptor(command, target)
        case PatchAddress():
            return _patch(command, target)
        case PushTask():
            return _task(command, target)
        case WriteMemory():
            return _memory(command, target)
        case Sync():
            return _sync(command, target)


def _descriptor(command: WriteDescriptor, target: Target) -> bytes:
    fields = fields_of(command, target)
    words = _shim_words(fields, target) if command.row == SHIM_ROW else _memtile_words(fields)
    address = registers.descriptor_address(command.column, command.row, command.id)
    return _WORDS[12](Record.BLOCK_WRITE, 0, address, 12 * WORD, *words)


def _shim_words(f: Fields, target: Target) -> tuple[int, ...]:
    chain = f.next_bd << 27 | f.use_next_bd << 26 | 1 << 25
    release = f.lock_rel_val << 18 | f.lock_rel_id << 13
    acquire = f.lock_acq_enable << 12 | (f.lock_acq_val & _LOCK_VALUE) << 5 | f.lock_acq_id
    return (
        f.buffer_length,
        f.buffer_offset,
        0,
        f.d0_size << 20 | f.d0_stride,
        registers.LONGEST_BURST[target.architecture] << 30 | f.d1_size << 20 | f.d1_stride,
        registers.AXI_CACHE << 24 | f.d2_stride,
        f.iteration_size << 20 | f.iteration_stride,
        chain | release | acquire,
    )


def _memtile_words(f: Fields) -> tuple[int, ...]:
    release = f.lock_rel_val << 24 | f.lock_rel_id << 16
    acquire = f.lock_acq_enable << 15 | (f.lock_acq_val & _LOCK_VALUE) << 8 | f.lock_acq_id
    return (
        f.buffer_length,
        f.next_bd << 20 | f.use_next_bd << 19 | f.buffer_offset,
        f.d0_size << 17 | f.d0_stride,
        f.d1_size << 17 | f.d1_stride,
        f.d2_stride,
        0,
        f.iteration_size << 17 | f.iteration_stride,
        1 << 31 | release | acquire,
    )


def _patch(command: PatchAddress, target: Target) -> bytes:
    stream_tile(command, command.column, SHIM_ROW, target)
    fit(command, "the descriptor", command.id, 0, SHIM.descriptors - 1)
    buffer = fit(command, "the buffer", command.buffer, 0, MAX_HOST_BUFFERS - 1)
    offset = fit(command, "the offset", command.offset, 0, MAX_HOST_OFFSET)
    _require_whole_words(command, "the offset", offset)
    address = registers.descriptor_address(command.column, SHIM_ROW, command.id) + WORD
    return _WORDS[12](Record.PATCH, 12 * WORD, 0, 0, 0, 0, address, 0, buffer, 0, offset, 0)


def _task(command: PushTask, target: Target) -> bytes:
    column, row, direction, channel, descriptor, runs, token = command
    kind = stream_tile(command, column, row, target)
    fit(command, "the channel", channel, 0, kind.channels - 1)
    fit(command, "the descriptor", descriptor, 0, kind.descriptors - 1)
    fit(command, "the number of runs", runs, 1, MAX_RUNS)
    control = registers.control_address(column, row, direction, channel)
    task = descriptor | (runs - 1) << 16 | token << 31
    push = _WORDS[6](Record.WRITE, 0, control + registers.QUEUE_OFFSET, 0, task, 6 * WORD)
    if not token:
        return push
    if kind is not SHIM:
        raise NpuError(f"only a shim's tokens have a route to the firmware, in {brief(command)}")
    controller, mask = registers.SHIM_CONTROLLER << 8, registers.CONTROLLER_MASK
    return _WORDS[7](Record.MASKED_WRITE, 0, control, 0, controller, mask, 7 * WORD) + push


def _memory(command: WriteMemory, target: Target) -> bytes:
    column, row, offset, data = command
    fit(command, "the row", row, MEMTILE_ROW, MEMTILE_ROW)
    stream_tile(command, column, row, target)
    size = fit(command, "the size", len(data), WORD, MEMTILE.memory_bytes)
    fit(command, "the address", offset, 0, MEMTILE.memory_bytes - size)
    _require_whole_words(command, "the size", size)
    _require_whole_words(command, "the address", offset)
    address = registers.tile_address(column, row, offset)
    return _WORDS[4](Record.BLOCK_WRITE, column | row << 8, address, 4 * WORD + size) + data


def _sync(command: Sync, target: Target) -> bytes:
    stream_tile(command, command.column, SHIM_ROW, target)
    channel = fit(command, "the channel", command.channel, 0, SHIM.channels - 1)
    place = command.direction | SHIM_ROW << 8 | command.column << 16
    one_tile = 1 << 8 | 1 << 16
    return _WORDS[4](Record.SYNC, 4 * WORD, place, one_tile | channel << 24)


def _require_whole_words(command: Command, field: str, size: int) -> None:
    if size % WORD:
        raise NpuError(f"{field} is {size} bytes but must be whole words, in {brief(command)}")
