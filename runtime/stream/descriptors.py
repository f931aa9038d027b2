"""The fields of a buffer descriptor as the hardware stores them, each checked to fit."""

import math
from typing import NamedTuple

from npuc.dialect.aie.registers import OWN_LOCKS, OWN_MEMORY
from npuc.dialect.errors import NpuError
from npuc.dialect.target import (
    MAX_ITERATIONS,
    MAX_LOCK_VALUE,
    MEMTILE,
    MEMTILE_ROW,
    SHIM,
    SHIM_ROW,
    STREAM_DIMENSIONS,
    WORD,
    Target,
    TileKind,
)
from npuc.runtime.stream.commands import Command, Dimension, LockUse, WriteDescriptor


class Fields(NamedTuple):
    """Named as the attributes of `aiex.npu.writebd`. Strides and iterations are stored less 1."""

    buffer_length: int
    buffer_offset: int
    d0_size: int
    d0_stride: int
    d1_size: int
    d1_stride: int
    d2_stride: int
    iteration_size: int
    iteration_stride: int
    next_bd: int
    use_next_bd: int
    lock_acq_enable: int
    lock_acq_id: int
    lock_acq_val: int
    lock_rel_id: int
    lock_rel_val: int


def fit(command: Command, field: str, value: int, low: int, high: int) -> int:
    """`value`, if it lies from `low` to `high`."""
    if not low <= value <= high:
        raise NpuError(f"{field} is {value} but must be from {low} to {high}, in {brief(command)}")
    return value


def brief(command: Command) -> str:
    text = repr(command)
    return text if len(text) <= 300 else f"{text[:300]}...)"


def stream_tile(command: Command, column: int, row: int, target: Target) -> TileKind:
    """The kind of the tile, which must be one that the stream programs."""
    fit(command, "the column", column, 0, target.columns - 1)
    return SHIM if fit(command, "the row", row, SHIM_ROW, MEMTILE_ROW) == SHIM_ROW else MEMTILE


def fields_of(command: WriteDescriptor, target: Target) -> Fields:
    kind = stream_tile(command, command.column, command.row, target)
    fit(command, "the descriptor", command.id, 0, kind.descriptors - 1)
    fit(command, "the length", command.length, 1, kind.max_length)
    if kind is SHIM:
        address = fit(command, "a shim's address", command.address, 0, 0)
    else:
        last_word = kind.memory_bytes // WORD - 1
        address = OWN_MEMORY + fit(command, "the address", command.address, 0, last_word)

    fit(command, "the number of dimensions", len(command.dimensions), 0, STREAM_DIMENSIONS)
    wraps, strides = [0] * STREAM_DIMENSIONS, [0] * STREAM_DIMENSIONS
    for axis, dimension in enumerate(command.dimensions):
        if axis + 1 < len(command.dimensions):
            wraps[axis] = fit(command, "a size", dimension.size, 1, kind.max_wrap)
        elif command.length > math.prod(wraps[:axis]):  # The length says how often it steps.
            dimension = dimension._replace(size=0)
        strides[axis] = _stride(command, kind, dimension)

    iterations = iteration_stride = 0
    if command.iteration is not None:
        iterations = fit(command, "the iteration size", command.iteration.size, 1, MAX_ITERATIONS)
        iterations -= 1
        iteration_stride = _stride(command, kind, command.iteration)

    following = fit(command, "the next descriptor", command.next or 0, 0, kind.descriptors - 1)
    acquired, taken = _lock(command, kind, command.acquire)
    released, added = _lock(command, kind, command.release)
    return Fields(
        command.length,
        address,
        wraps[0],
        strides[0],
        wraps[1],
        strides[1],
        strides[2],
        iterations,
        iteration_stride,
        following,
        int(command.next is not None),
        int(command.acquire is not None),
        acquired,
        -taken,
        released,
        added,
    )


def _stride(command: WriteDescriptor, kind: TileKind, dimension: Dimension) -> int:
    if dimension == (1, 0):  # A single step goes nowhere, so it needs no stride.
        return 0
    return fit(command, "a stride", dimension.stride, 1, kind.max_stride) - 1


def _lock(command: WriteDescriptor, kind: TileKind, use: LockUse | None) -> tuple[int, int]:
    if use is None:
        return 0, 0
    lock = fit(command, "a lock", use.lock, 0, kind.locks - 1)
    amount = fit(command, "a lock's amount", use.amount, 1, MAX_LOCK_VALUE)
    return lock + (OWN_LOCKS if kind is MEMTILE else 0), amount
