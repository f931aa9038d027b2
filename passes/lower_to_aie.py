"""Puts each configuration's tile functions on the array's skeleton.

Four things in the text are there for the sake of the tools:

- A bf16 `vector.contract` that never runs: mlir-aie sets nearest-even rounding only for a core that
  holds one, and LLVM then deletes it.
- `dlti.dl_spec` with a 32-bit `index`: a product of the default 64 bits is a library call on a
  core.
- `allocation_scheme = "basic-sequential"`: the default warns about a buffer that spans banks.
- `deferred.call`: MLIR cannot look up a symbol from inside an unregistered op. `aie.mlir` has
  `func.call`.
"""

from collections.abc import Sequence

from npuc.dialect.aie import ops
from npuc.dialect.configurations import configurations_of, functions_of, skeleton_of
from npuc.dialect.errors import NpuError
from npuc.dialect.isa import FAMILIES, parameters_of
from npuc.dialect.mlir import ir
from npuc.dialect.skeleton import (
    COLLECT_CHANNELS,
    COLUMN_CHANNEL,
    DRAIN_CHANNEL,
    ROOM,
    ROW_CHANNEL,
    WRITE_CHANNEL,
    Ring,
    Skeleton,
    row_stream_column,
)
from npuc.dialect.target import (
    CORE_ROWS,
    FIRST_CORE_ROW,
    MEMTILE,
    MEMTILE_ROW,
    ROWS,
    SHIM_ROW,
    Direction,
    Target,
)
from npuc.passes.base import Pass, target_of
from npuc.passes.core.sequencer import RingLocks, TileFunction, emit_core_body, emit_sequencer

Tiles = dict[tuple[int, int], ir.Value]


class LowerToAie(Pass):
    """Turns each configuration into an `aie.device` with routes, locks and core programs."""

    name = "npu-lower-to-aie"

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for op in configurations_of(module):
            if not _is_lowered(op):
                with op.location:
                    lower_configuration(op, functions_of(op), target)


def _is_lowered(configuration: ir.Operation) -> bool:
    return any(op.name == "aie.device" for op in ops.children(configuration))


def lower_configuration(holder: ir.Operation, names: Sequence[str], target: Target) -> None:
    """Replaces the functions in `holder` by a device whose routines can call the named ones."""
    library, skeleton = ops.children(holder), skeleton_of(holder)
    by_name = {ops.symbol(op): op for op in library}
    functions = [_tile_function(name, by_name) for name in names]
    with ir.InsertionPoint(holder.regions[0].blocks[0]):
        device = ops.device(target)
    terminator = ops.children(device)[0]
    for op in library:
        op.move_before(terminator)
    ops.defer_symbols(device)
    with ops.inside(device):
        emit_sequencer(functions, skeleton)
        rows = range(ROWS)
        tiles = {(c, r): ops.tile(c, r) for c in range(target.columns) for r in rows}
        _routes(tiles, target)
        for column in range(target.columns):
            for lock in range(MEMTILE.locks):
                ops.lock(tiles[column, MEMTILE_ROW], lock, 0 if lock % 2 else ROOM)
            for row in range(CORE_ROWS):
                _core(tiles[column, FIRST_CORE_ROW + row], column, row, skeleton)


def _tile_function(name: str, library: dict[str, ir.Operation]) -> TileFunction:
    if name not in library or name.partition(".")[0] not in FAMILIES:
        raise NpuError(f"the configuration lists {name!r}, but holds no such tile function")
    parameters = tuple(library[name].attributes["function_type"].value.inputs[1:])
    expected = parameters_of(name)
    if len(parameters) != len(expected):
        raise NpuError(f"{name} must take the core's memory and then {', '.join(expected)}")
    return TileFunction(name, parameters)


def _routes(tiles: Tiles, target: Target) -> None:
    for column in range(target.columns):
        shim, memtile = tiles[column, SHIM_ROW], tiles[column, MEMTILE_ROW]
        ops.flow(shim, COLUMN_CHANNEL, memtile, COLUMN_CHANNEL)
        ops.flow(memtile, DRAIN_CHANNEL, shim, WRITE_CHANNEL)
        for row, collect in enumerate(COLLECT_CHANNELS):
            core = tiles[column, FIRST_CORE_ROW + row]
            ops.flow(memtile, COLUMN_CHANNEL, core, Ring.COLUMN.channel)
            ops.flow(core, Ring.RESULT.channel, memtile, collect)
    for row in range(CORE_ROWS):
        entry = row_stream_column(target, row)
        memtile = tiles[entry, MEMTILE_ROW]
        ops.flow(tiles[entry, SHIM_ROW], ROW_CHANNEL, memtile, ROW_CHANNEL)
        for column in range(target.columns):
            ops.flow(memtile, ROW_CHANNEL, tiles[column, FIRST_CORE_ROW + row], Ring.ROW.channel)


def _core(tile: ir.Value, column: int, row: int, skeleton: Skeleton) -> None:
    place = f"{column}_{FIRST_CORE_ROW + row}"
    memory = ops.buffer(tile, f"memory_{place}", skeleton.stack_bytes, skeleton.memory_bytes)
    channels, locks = [], []
    for ring in Ring:
        slots, name = skeleton.slots(ring), ring.name.lower()
        empty = ops.lock(tile, 2 * ring, len(slots), f"{name}_empty_{place}")
        full = ops.lock(tile, 2 * ring + 1, 0, f"{name}_full_{place}")
        outgoing = ring is Ring.RESULT
        takes, gives = (full, empty) if outgoing else (empty, full)  # As the DMA sees them.
        transfers = [ops.Transfer(memory, slot, slots.step, takes, gives) for slot in slots]
        direction = Direction.MM2S if outgoing else Direction.S2MM
        channels.append(ops.Channel(direction, ring.channel, transfers))
        locks.append(RingLocks(acquire=gives, release=takes))
    ops.core_dma(tile, channels)
    with ops.core(tile, skeleton.stack_bytes):
        emit_core_body(memory, locks, column, row, skeleton)
