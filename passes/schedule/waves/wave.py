"""One wave's transfers: the flows that its slices need on each stream, and its assembled code."""

from collections.abc import Sequence

from npuc.dialect.core_code import (
    ROUND_COUNTER,
    SLAB_COUNTER,
    Acquire,
    AddToRegister,
    Code,
    Release,
    Repeat,
    SetRegister,
    TileCode,
)
from npuc.dialect.skeleton import Ring, row_stream_column
from npuc.dialect.target import CORE_ROWS, MAX_RUNS
from npuc.dialect.waves import DUMP, Load, Middle, Origin, Transfers, Wave
from npuc.passes.schedule.code.assembler import Assembler, ending_with, only_requests
from npuc.passes.schedule.tiling.tiling import DoesNotFit, Tiling
from npuc.passes.schedule.waves.inputs import add_column_stream, add_row_stream
from npuc.passes.schedule.waves.residents import Resident
from npuc.passes.schedule.waves.resources import Resources
from npuc.passes.schedule.waves.results import add_result_stream
from npuc.passes.schedule.waves.transfers import Flow, Use, WaveBuilder, use_of


def transfers_of(
    tiling: Tiling, code: TileCode, resident: Resident | None, wave: Wave
) -> Transfers:
    """Raises DoesNotFit."""
    resources = Resources(resident.middle if resident else Middle())
    builder = WaveBuilder(tiling, wave, resources)
    row, column, result = (_flows(tiling, code, wave, ring) for ring in Ring)
    order = [index for piece in wave.slices for index in code.segments[piece.segment].transfers]
    needs_dump = not order or tiling.ring(order[-1]) is not Ring.RESULT
    if needs_dump:
        result = _joined(result, Flow((Use(DUMP),), 1))
    column = [part for flow in column for part in _around_tail(flow, resident)]
    for flows in (row, column, result):
        if wave.rounds > 1 and len(flows) > 1:
            raise DoesNotFit("only one task on a stream can repeat")
        if any(flow.times * wave.rounds > MAX_RUNS for flow in flows):
            raise DoesNotFit("a task has too many runs")
    slots = sum(f.times * tiling.images[use.operand].strips for f in row for use in f.uses)
    add_result_stream(
        builder, result
    )  # First, so that most waves have the same descriptors for it.
    load = _assembled(builder, code, needs_dump, wave.rounds * slots)
    kept = resident and Flow((resident.use,), resident.slots)
    add_row_stream(builder, load.memory, row, kept)
    add_column_stream(builder, column, kept)
    groups = sorted(builder.groups, key=lambda group: group.results)
    usage = resources.usage(builder.columns)
    return Transfers(usage, tuple(resources.buffers), load, tuple(groups))


def _flows(tiling: Tiling, code: TileCode, wave: Wave, ring: Ring) -> list[Flow]:
    flows: list[Flow] = []
    for number, first, count in wave.slices:
        segment = code.segments[number]
        if indices := [index for index in segment.transfers if tiling.ring(index) is ring]:
            uses = tuple(use_of(tiling, segment, index, first) for index in indices)
            flows = _joined(flows, Flow(uses, count // (segment.turns if ring is Ring.ROW else 1)))
    return flows


def _joined(flows: Sequence[Flow], flow: Flow) -> list[Flow]:
    """Transfers that happen once can share a chain."""
    if flows and flows[-1].times == flow.times == 1:
        return [*flows[:-1], Flow(flows[-1].uses + flow.uses, 1)]
    return [*flows, flow]


def _around_tail(flow: Flow, resident: Resident | None) -> list[Flow]:
    """A flow that ends in the resident tail becomes two."""
    if resident is None:
        return [flow]
    tail, slots, _ = resident
    if flow != Flow((tail._replace(first=0),), tail.first + slots):
        return [flow]
    return [Flow(flow.uses, tail.first), Flow((tail,), slots)]


def _assembled(builder: WaveBuilder, code: TileCode, needs_dump: bool, row_slots: int) -> Load:
    """The code of the cores with tiles, of those that only keep step, and of those in idle
    columns.
    """
    tiling, wave = builder.tiling, builder.wave
    assembler, target = Assembler(tiling.configuration.functions), tiling.target
    idle = (
        assembler.branch_from(column=builder.columns) if builder.columns < target.columns else None
    )
    spare = assembler.branch_from(row=builder.rows) if builder.rows < CORE_ROWS else None
    body: Code = []
    for number, first, count in wave.slices:
        segment = code.segments[number]
        body += [SetRegister(register, first * stride) for register, stride in segment.counters]
        advance: Code = [AddToRegister(*counter) for counter in segment.counters if count > 1]
        body.append(
            Repeat(SLAB_COUNTER, count // segment.turns, ending_with(segment.code, advance))
        )
    if needs_dump:
        body += (Acquire(Ring.RESULT), Release(Ring.RESULT))
    origins = []
    for register, loop in code.positions:
        base, scale = tiling.nest.ramp(loop)
        tile = tiling.tiles[loop] * scale
        per_row = tile if loop == tiling.down else 0
        per_column = (per_row * CORE_ROWS or tile) if loop == tiling.across else 0
        at = assembler.set(SetRegister(register, 0, per_column, per_row))
        origins.append(Origin(at, loop, scale, base))
        if loop == wave.loop and wave.rounds > 1:
            body.append(AddToRegister(register, tile * tiling.spread(loop)))
    rounds = [Repeat(ROUND_COUNTER, wave.rounds, tuple(body))]
    assembler.add(rounds)
    assembler.end()
    if spare is not None:
        assembler.land(spare)
        assembler.add(only_requests(rounds))
        assembler.end()
    if idle is not None:  # They still get their row's slots.
        assembler.land(idle)
        assembler.add([Repeat(SLAB_COUNTER, row_slots, (Acquire(Ring.ROW), Release(Ring.ROW)))])
        assembler.end()
    if assembler.position > (room := tiling.configuration.skeleton.code_bytes):
        raise DoesNotFit(f"a wave's code takes {assembler.position:,} bytes, of {room:,}")
    return Load(
        builder.resources.memory(tiling.slot_bytes(Ring.ROW)),
        tuple(row_stream_column(target, row) for row in range(CORE_ROWS)),
        assembler.finish(),
        tuple(origins),
        tuple(assembler.scalars),
    )
