"""A quick estimate of a tiling's cycles, to rank thousands of them. It is not the timing model."""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from npuc.dialect.blocks import TILE
from npuc.dialect.configurations import CALL, COST_VECTORS, DEPTHS, Configuration, Costs
from npuc.dialect.isa import BLOCK, COPY, GROUP, LANES, WIDEST
from npuc.dialect.machines import COLUMN_CYCLES, DDR_BURST_BYTES, WAVE_CYCLES, machine_like
from npuc.dialect.plans import INDEXED
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.routine import NO_LOOP, Node
from npuc.dialect.skeleton import Ring
from npuc.dialect.target import CORE_ROWS, MAX_ITERATIONS, MAX_RUNS, WORD
from npuc.passes.schedule.code.packing import gemv_of, stays_packed
from npuc.passes.schedule.tiling.nest import Nest
from npuc.passes.schedule.tiling.phases import phases_of
from npuc.passes.schedule.tiling.tiling import Tiling

AGAIN = 0.6  # Of a wave's set-up, for a later one, which finds the memtiles' descriptors written.
OVERLAP = 0.25  # Resources work side by side, but not perfectly: the others count this much.
_OWN_LOOPS = ("window", "gather", "scatter", "select")


class Estimate(NamedTuple):
    cycles: float
    cores: int


def estimate(tiling: Tiling) -> Estimate:
    nest, target = tiling.nest, tiling.target
    counts = [
        ceil_div(extent, tile) for extent, tile in zip(nest.extents, tiling.tiles, strict=True)
    ]
    rounds = math.prod(tiling.rounds(loop) for loop in nest.parallel)
    if tiling.direct:
        return _of_direct_copy(tiling, rounds)
    rows = min(counts[tiling.down], CORE_ROWS)
    shared = CORE_ROWS if tiling.across == tiling.down else 1
    columns = min(ceil_div(counts[tiling.across], shared), tiling.width)
    sequential = nest.routine.sequential
    slabs = 1.0 if sequential == NO_LOOP else counts[sequential] * _band_share(tiling)
    passes = _passes(tiling)

    streams = dict.fromkeys(Ring, 0.0)
    shapes: set[tuple[object, bool]] = set()
    ddr = 0.0
    for index, node in enumerate(nest.routine.transfers):
        ring, varies = tiling.ring(index), node in nest.routine.varying
        repeats = passes if varies and node.op == "load" else 1
        streams[ring] += (
            _slots(tiling, index) * tiling.slot_bytes(ring) * (slabs * repeats if varies else 1)
        )
        shapes.add((ring, varies))
        ddr += _traffic(tiling, index, counts) * repeats * (_band_share(tiling) if varies else 1)
    simple = (
        len(shapes) == len({ring for ring, _ in shapes}) and not tiling.slabs[1] and passes == 1
    )
    loads = Counter(tiling.ring(index) for index in range(len(nest.strides)))
    simple &= slabs <= 1 or max(loads.values()) == 1  # A chain cannot move along two loops.
    repeats = simple and not (nest.routine.bands or nest.indexed or nest.page)
    waves = _waves(tiling, min(MAX_ITERATIONS, MAX_RUNS / max(slabs, 1)) if repeats else 1) * max(
        1, slabs / MAX_RUNS * 2
    )
    if any(fold[-1].stride >= INDEXED for fold in nest.folds if fold):
        waves = max(waves, rounds * nest.extents[sequential] / nest.page / 2)
    machine = machine_like(target.architecture)
    busy = max(_core_cycles(tiling, slabs), max(streams.values()) / machine.generation.stream_bytes)
    issue = (1 + (waves - 1) * AGAIN) * (WAVE_CYCLES + COLUMN_CYCLES * columns)
    times = (rounds * busy, ddr * machine.clock_hertz / machine.ddr_bandwidth, issue)
    return Estimate(max(times) + OVERLAP * (sum(times) - max(times)), rows * columns)


def _waves(tiling: Tiling, at_once: float) -> int:
    """A wave takes so many rounds along the loop that has most, but none that is ragged."""
    loops = sorted(tiling.nest.parallel, key=tiling.rounds) or [tiling.nest.nowhere]
    reach = tiling.tiles[loops[-1]] * tiling.spread(loops[-1])
    whole, rest = divmod(tiling.nest.extents[loops[-1]], reach)
    lines = math.prod(map(tiling.rounds, loops[:-1]))
    return lines * (ceil_div(whole, max(int(at_once), 1)) + bool(rest))


def _of_direct_copy(tiling: Tiling, rounds: int) -> Estimate:
    nest, machine = tiling.nest, machine_like(tiling.target.architecture)
    size = math.prod(nest.extents) * nest.routine.stores[0].dtype.size
    columns = min(tiling.tile_count(tiling.across), tiling.width)
    waves = _waves(tiling, 1 if nest.indexed else MAX_ITERATIONS)
    times = (
        waves * (WAVE_CYCLES + COLUMN_CYCLES * columns * (1 + tiling.direct / 3)) / 3,
        2 * size * machine.clock_hertz / machine.ddr_combined_bandwidth,
        rounds * math.prod(tiling.tiles) * nest.routine.stores[0].dtype.size / WORD,
    )
    return Estimate(max(times) + OVERLAP * (sum(times) - max(times)), 0)


def _slots(tiling: Tiling, index: int) -> int:
    """How many slots an operand's tile takes."""
    if tiling.most_strips(index) == 1 and not tiling.follows_in_strips(index):
        return 1
    layout, element = tiling.nest.layouts[index], tiling.nest.routine.transfers[index].dtype.size
    size = math.prod(tiling.tiles[loop] for loop in layout[:2] if loop != NO_LOOP) * element
    shared = tiling.follows_in_strips(index) and tiling.share(index) != "whole"
    return ceil_div(size * (CORE_ROWS if shared else 1), tiling.slot_bytes(tiling.ring(index)))


def _passes(tiling: Tiling) -> int:
    """How often the operands of the sequential loop are read."""
    nest = tiling.nest
    phases, kept = phases_of(nest.routine, True)
    size = sum(
        math.prod(
            nest.extents[a] if a == nest.routine.sequential else tiling.tiles[a]
            for a in nest.frame(node)
        )
        for node in kept
    )
    return (
        sum(phase.looped for phase in phases)
        if size * WORD > 0.75 * tiling.configuration.skeleton.work_bytes
        else 1
    )


def _band_share(tiling: Tiling) -> float:
    """A band over a parallel loop halves the work, less what each round's edge takes back."""
    nest = tiling.nest
    reach = [
        tiling.tiles[loop] * tiling.spread(loop) / nest.extents[loop]
        for band in nest.routine.bands
        for loop in nest.parallel
        if loop < len(band.loops) and band.loops[loop] and nest.routine.loops[loop].kind != "split"
    ]
    return min(1.0, (1 + max(reach)) / 2) if reach else 1.0


def _traffic(tiling: Tiling, index: int, counts: list[int]) -> float:
    """An operand's bytes across DDR, counted more where its runs are short."""
    nest, ring = tiling.nest, tiling.ring(index)
    node, strides, layout = nest.routine.transfers[index], nest.strides[index], nest.layouts[index]
    element = node.dtype.size if layout.dense else WORD
    size = element / layout.granule
    for loop, extent in enumerate(nest.extents):
        if strides[loop]:
            size *= extent + nest.halo(index, loop) * tiling.rounds(loop)
        elif loop in nest.parallel:
            fetches = counts[loop]
            if ring is Ring.ROW and loop == tiling.across:
                fetches = tiling.rounds(loop) * (
                    min(fetches, CORE_ROWS) if loop == tiling.down else 1
                )
            elif ring is Ring.COLUMN and loop == tiling.down:
                fetches = ceil_div(fetches, CORE_ROWS)
            size *= fetches
    if layout.run == NO_LOOP or layout.rows == NO_LOOP or counts[layout.run] == 1:
        return size
    run = tiling.tiles[layout.run] * element
    run *= 4 if layout.run in (nest.routine.sequential, tiling.down) else 1
    return size * math.sqrt(max(1.0, DDR_BURST_BYTES / run))


def _core_cycles(tiling: Tiling, slabs: float) -> float:
    tiles, costs = tiling.tiles, tiling.configuration.costs
    (call,) = costs[CALL]
    total = 0.0
    for (rows, columns, looped), (calls, cycles) in _vector_work(
        tiling.nest, tiling.configuration
    ).items():
        vectors = (1 if rows == NO_LOOP else tiles[rows]) * (
            1 if columns == NO_LOOP else ceil_div(tiles[columns], LANES)
        )
        total += (calls * call + vectors * cycles / COST_VECTORS) * (slabs if looped else 1)
    for node in tiling.nest.routine.nodes:
        if node.op in _OWN_LOOPS or node.op in ("load", "store"):
            looped = node.accumulates or node in tiling.nest.routine.varying
            total += _further_cycles(tiling, node) * (slabs if looped else 1)
    for node in tiling.nest.routine.of_kind("contract"):
        rows, columns = tiling.nest.frame(node)
        (depth,) = set(tiling.nest.frame(node.operands[0])) - {rows}
        if gemv := gemv_of(tiling.nest, node):
            weights = round_up(tiles[columns], TILE) * tiles[depth] / LANES / COST_VECTORS
            each, at_once = costs[gemv]
            total += (
                (weights * each * ceil_div(tiles[rows], at_once) + call) * len(node.terms) * slabs
            )
            if expand := node.function("expand"):
                total += (weights * costs[expand][0] + call) * slabs
            continue
        pieces = ceil_div(tiles[rows], BLOCK) * round_up(tiles[columns], GROUP) // LANES
        each = _piece_cycles(costs[node.functions[0]], ceil_div(tiles[depth], BLOCK))
        total += (pieces * each + call) * len(node.terms) * slabs
        # An operand that is not in panels already is converted for each product.
        converting = sum(costs[f][0] for f in node.functions if f.startswith(("panels", "arrange")))
        for operand, loop in zip(node.operands, (rows, columns), strict=False):
            elements = 0 if operand.side else tiles[loop] * tiles[depth]
            decode = node.function("decode") if operand is node.operands[1] else None
            each = costs[decode][0] if decode else converting
            total += (elements / LANES * each / COST_VECTORS + call * bool(decode)) * slabs
    return total


def _further_cycles(tiling: Tiling, node: Node) -> float:
    """Of the work that does not go by the vectors of the node's own tile."""
    nest, costs = tiling.nest, tiling.configuration.costs
    m, n, k, d = (tiling.tiles[nest.axis(role)] for role in "mnkd")
    if node.op in ("load", "store"):
        layout = nest.layouts[nest.transfer_of[node]]
        if (
            node.side
            or node.tiled_loops
            or NO_LOOP in layout[:2]
            or (layout.dense and not layout.transposed)
        ):
            return 0
        run, rows = tiling.tiles[layout.run], tiling.tiles[layout.rows]
        fits = round_up(run, GROUP) * rows * node.dtype.size <= tiling.slot_bytes(Ring.RESULT)
        if (
            (function := node.function("transpose"))
            and layout.dense
            and fits
            and min(run, rows) >= BLOCK
        ):
            return round_up(run, LANES) * ceil_div(rows, LANES) * costs[function][0] / COST_VECTORS
        return run * rows / LANES * costs[f"move.{node.dtype.size}"][0] / COST_VECTORS
    lanes = round_up(n, GROUP) // LANES
    vectors = {
        "window": m * max(lanes, WIDEST) * (d + 4),
        "gather": m * round_up(n, 4) / LANES,
        "scatter": k * lanes,
        "select": m
        * node.argument
        * (ceil_div(k * (d if "d" in node.operands[0].frame else 1) + d, LANES) + 12),
    }[node.op]
    return vectors * costs[node.functions[0]][0] / COST_VECTORS


@lru_cache(maxsize=256)
def _vector_work(
    nest: Nest, configuration: Configuration
) -> dict[tuple[int, int, bool], tuple[int, int]]:
    """Calls and `Costs` for each shape of tile, in and outside the sequential loop."""
    calls: Counter[tuple[int, int, bool]] = Counter()
    cycles: Counter[tuple[int, int, bool]] = Counter()
    for node in nest.routine.nodes:
        shaped = node.operands[0] if node.op == "reduce" else node
        rows, columns = (
            loop if spans else NO_LOOP
            for loop, spans in zip(nest.frame(shaped), nest.spans[shaped], strict=True)
        )
        key = (rows, columns, shaped in nest.routine.varying)
        calls[key] += 3 if node.op in ("load", "store") else 1
        if not (node.tiled_loops and stays_packed(nest, node)):
            cycles[key] += _vector_cycles(node, configuration.costs)
    return {key: (calls[key], cycles[key]) for key in calls}


def _piece_cycles(by_depth: tuple[int, ...], blocks: int) -> int:
    """Past the end of the table, each further run of half its length adds the same."""
    half = DEPTHS // 2
    runs = max(0, ceil_div(blocks - DEPTHS, half))
    return by_depth[blocks - runs * half - 1] + runs * (by_depth[-1] - by_depth[half - 1])


def _vector_cycles(node: Node, costs: Costs) -> int:
    """For COST_VECTORS vectors."""
    if node.op == "contract" or node.op in _OWN_LOOPS:
        return 0
    apart = ("splat", "across", "transpose", "move")
    names = [name for name in node.functions if not name.startswith(apart)]
    if node.op == "store" and not names:
        names = [COPY]
    return sum(costs[name][0] for name in names)
