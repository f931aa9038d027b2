"""Chooses tile sizes and a placement.

A quick estimate ranks all candidates. Those that fit are then built in that order, and for a long
launch the timing model picks among the first few.
"""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import count, islice, product, takewhile

from npuc.dialect.errors import NpuError
from npuc.dialect.isa import BLOCK, GROUP, LANES
from npuc.dialect.routine import NO_LOOP, Routine
from npuc.dialect.skeleton import COLUMN_RING, WORK_ADDRESS, memory_bytes
from npuc.dialect.target import CORE_ROWS, WORD, Target
from npuc.runtime.device import Configuration
from npuc.runtime.plan.code.emitter import emit
from npuc.runtime.plan.code.segments import TileCode
from npuc.runtime.plan.code.workspace import WorkAreaFull
from npuc.runtime.plan.search.estimate import Estimate, estimate
from npuc.runtime.plan.search.tuning import modelled_seconds
from npuc.runtime.plan.tiles.nest import Nest
from npuc.runtime.plan.tiles.phases import phases_of
from npuc.runtime.plan.tiles.tiling import DoesNotFit, Tiling
from npuc.runtime.plan.trace.views import ceil_div, round_up
from npuc.runtime.plan.waves.rounds import Schedule

ROW_TILES = (1, 2, 4, 8, 16, 32, 48, 64, 128)
COLUMN_TILES = (32, 64, 96, 128, 256, 512, 1024, 2048)
LONGEST_STEP = 2048  # Of the sequential loop.
BATCH_CHOICES = 2  # How many of the longest batch loops are tried on the array's axes.
WORTH_MODELLING = 3_000_000  # Cycles. For less, modelling takes longer than it can save.
RIVALS, DOUBT = 3, 1.5  # So many more are modelled, if their estimates are within this factor.
CLEAR_GAIN = 0.05  # Less is within the model's error.


@lru_cache(maxsize=1024)
def schedule_for(nest: Nest, configuration: Configuration) -> tuple[Schedule, Estimate]:
    nest = replace(nest, routine=_placed(nest.routine, configuration))
    fitting = _fitting(_candidates(nest, configuration.target), configuration.functions)
    best = next(fitting, None)
    if best is None:
        raise NpuError(f"no tiling fits this step on the array, at the sizes {nest.extents}")
    cycles, cores = best[1]
    if cycles > WORTH_MODELLING:
        rivals = takewhile(lambda other: other[1].cycles < DOUBT * cycles, islice(fitting, RIVALS))
        if close := [other for other in rivals if other[1].cores >= cores]:
            seconds = {s: modelled_seconds(s, configuration) for s, _ in (best, *close)}
            seconds[best[0]] *= 1 - CLEAR_GAIN
            best = min(best, *close, key=lambda choice: seconds[choice[0]])
    return _hinted(best[0].tiling, configuration.functions) or best


@lru_cache(maxsize=1024)
def _placed(routine: Routine, configuration: Configuration) -> Routine:
    work_bytes = memory_bytes(configuration.stack_bytes) - WORK_ADDRESS
    return replace(routine, work_bytes=work_bytes, costs=configuration.costs)


def _fitting(
    candidates: Iterator[Tiling], functions: tuple[str, ...]
) -> Iterator[tuple[Schedule, Estimate]]:
    """The candidates that can be built, the best by estimate first."""
    order = count()
    queue = [(estimate(tiling), next(order), tiling) for tiling in candidates]
    heapq.heapify(queue)
    too_large: list[tuple[int, ...]] = []
    while queue:
        cost, _, tiling = heapq.heappop(queue)
        try:
            if any(all(a >= b for a, b in zip(tiling.tiles, t, strict=True)) for t in too_large):
                raise WorkAreaFull
            try:
                code = _emit(tiling)
            except WorkAreaFull:
                too_large.append(tiling.tiles)
                raise
            yield _schedule(tiling, code, functions), cost
        except DoesNotFit:
            shorter = _shorter_step(tiling)
            if shorter is not None:
                heapq.heappush(queue, (estimate(shorter), next(order), shorter))


def _emit(tiling: Tiling) -> TileCode:
    _ = tiling.images
    if phases_of(tiling.nest.routine, True)[1]:
        try:
            return emit(tiling, keep=True)
        except DoesNotFit:
            pass
    return emit(tiling, keep=False)


def _schedule(tiling: Tiling, code: TileCode, functions: tuple[str, ...]) -> Schedule:
    try:
        return Schedule(tiling, code, functions, replay=True)
    except DoesNotFit:
        return Schedule(tiling, code, functions, replay=False)


def _hinted(best: Tiling, functions: tuple[str, ...]) -> tuple[Schedule, Estimate] | None:
    """The user's tile, if it fits with the same steps: those fix the order of every sum."""
    nest = best.nest
    if not nest.routine.hint:
        return None
    tiles = list(best.tiles)
    for role, size, multiple in zip("nm", reversed(nest.routine.hint), (GROUP, 1), strict=False):
        tiles[nest.axis(role)] = min(round_up(size, multiple), nest.extents[nest.axis(role)])
    options = [
        Tiling(best.target, nest, tuple(tiles), *placement) for placement in _placements(nest)
    ]
    for tiling in sorted(filter(_writes_once, options), key=estimate):
        try:
            return _schedule(tiling, _emit(tiling), functions), estimate(tiling)
        except DoesNotFit:
            continue
    return None


def _placements(nest: Nest) -> list[tuple[int, int]]:
    nothing = len(nest.extents) - 1  # A spare loop.
    batch = sorted(set(nest.parallel) - set(nest.axes), key=lambda loop: -nest.extents[loop])
    loops = {role: [nest.axis(role)] for role in "mn"} | {"b": batch[:BATCH_CHOICES]}
    pairs = [
        pair
        for placement in nest.routine.placements
        for pair in product(loops[placement[0]], loops[placement[1]])
        if set(pair) <= set(nest.parallel)
    ]
    alone = [(loop, nothing) for loop in nest.parallel if any(loop in ls for ls in loops.values())]
    return list(dict.fromkeys([*pairs, *alone, (nothing, nothing)]))


def _candidates(nest: Nest, target: Target) -> Iterator[Tiling]:
    m, n, d = (nest.axis(role) for role in "mnd")
    accumulators = sum(node.accumulates for node in nest.routine.of_kind("contract"))
    placements = _placements(nest)
    for rows, columns in product(
        _sizes(ROW_TILES, nest.extents[m]), _sizes(COLUMN_TILES, nest.extents[n])
    ):
        if max(accumulators, 1) * rows * columns * WORD > nest.routine.work_bytes:
            continue
        tiles = [1] * len(nest.extents)
        tiles[m], tiles[n], tiles[d] = rows, columns, nest.extents[d]
        for placement in placements:
            tiling = Tiling(target, nest, tuple(tiles), *placement)
            longest = _longest_step(tiling) if _writes_once(tiling) else 0
            if longest:
                yield _with_step(tiling, longest)


def _sizes(options: tuple[int, ...], extent: int) -> list[int]:
    return sorted({min(size, extent) for size in options})


def _writes_once(tiling: Tiling) -> bool:
    """No two cores may write the same element, as they would along a loop that a result lacks."""
    nest = tiling.nest
    results = nest.strides[-len(nest.routine.stores) :]
    spread = [loop for loop in (tiling.across, tiling.down) if tiling.tile_count(loop) > 1]
    return all(strides[loop] for strides in results for loop in spread)


def _longest_step(tiling: Tiling) -> int:
    """An upper bound, from the sizes of the slots, on the tile of the sequential loop. Or 0."""
    nest, k, longest = tiling.nest, tiling.nest.axis("k"), LONGEST_STEP
    for index, node in enumerate(nest.routine.transfers):
        layout, ring = nest.layouts[index], tiling.ring(index)
        if node.op == "store" and nest.routine.has_large_tiles:
            continue
        size = node.dtype.size if layout.dense else WORD
        if ring is COLUMN_RING and tiling.share(index) != "whole":
            size *= CORE_ROWS
        strips = tiling.most_strips(index)
        for loop in {layout.run, layout.rows} - {k, NO_LOOP}:
            extent = ceil_div(tiling.tiles[loop], strips if loop == layout.rows else 1)
            size *= round_up(extent, BLOCK if node.side else layout.granule)
        if layout.granule > 1:
            size = size if NO_LOOP in layout[:2] else size // layout.granule
        if k in layout[:2]:
            step = ring.slot_bytes // (size * (BLOCK if node.side and NO_LOOP in layout[:2] else 1))
            if layout.rows == k:
                step = max(step, step // GROUP * GROUP * strips)
            longest = min(longest, step)
        elif size > ring.slot_bytes:
            return 0
    return longest


def _with_step(tiling: Tiling, longest: int) -> Tiling:
    """A tile of the sequential loop of at most `longest`. One that divides it saves a wave."""
    k = tiling.nest.axis("k")
    tiles = list(tiling.tiles)
    granule, contracts = tiling.nest.granule(k), tiling.nest.routine.contracts
    tiles[k] = _step(tiling.nest.extents[k], longest, contracts, granule)
    return replace(tiling, tiles=tuple(tiles))


@lru_cache(maxsize=4096)
def _step(extent: int, longest: int, in_blocks: bool, granule: int) -> int:
    longest = max(longest, granule)
    if round_up(extent, max(BLOCK if in_blocks else 1, granule)) <= longest:
        return extent
    multiples = [m for m in (GROUP, LANES, BLOCK, WORD, 2, 1) if granule <= m <= longest]
    for multiple in multiples[: 2 if in_blocks else 4]:
        sizes = range(longest // multiple * multiple, longest // 2, -multiple)
        if even := next((size for size in sizes if extent % size == 0), 0):
            return even
    return min(extent, longest // multiples[0] * multiples[0])


def _shorter_step(tiling: Tiling) -> Tiling | None:
    k = tiling.nest.axis("k")
    step, least = tiling.tiles[k], tiling.nest.granule(k)
    return _with_step(tiling, 1 << (step - 1).bit_length() - 1) if step > least else None
