"""Chooses tile sizes and a placement.

A quick estimate ranks all candidates. Those that fit are then built in that order, and for a long
product the cost function picks among the first few.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import count, islice, product, takewhile
from typing import NamedTuple

from npuc.dialect.configurations import Configuration
from npuc.dialect.errors import NpuError
from npuc.dialect.isa import BLOCK, GROUP, LANES
from npuc.dialect.plans import INDEXED, Part
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.routine import NO_LOOP
from npuc.dialect.schedule import DEPTHS, Schedule
from npuc.dialect.skeleton import Ring
from npuc.dialect.target import CORE_ROWS, WORD
from npuc.passes.schedule.code.emitter import emit
from npuc.passes.schedule.code.workspace import WorkAreaFull
from npuc.passes.schedule.search.estimate import Estimate, estimate
from npuc.passes.schedule.tiling.nest import Nest
from npuc.passes.schedule.tiling.phases import phases_of
from npuc.passes.schedule.tiling.schedules import is_plain_copy, tiling_for
from npuc.passes.schedule.tiling.tiling import DoesNotFit, Tiling
from npuc.passes.schedule.waves.direct import ROWS_AT_ONCE, TILE_BYTES
from npuc.passes.schedule.waves.rounds import Rounds, rounds_of

ROW_TILES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128)
COLUMN_TILES = (32, 64, 96, 128, 256, 512, 1024, 2048)
LONGEST_SLAB = 2048  # Of the sequential loop.
BATCH_CHOICES = 2  # How many of the longest batch loops are tried on the array's axes.
WORTH_MODELLING = 3_000_000  # Cycles. For less, modelling takes longer than it can save.
RIVALS, DOUBT = 3, 1.5  # So many more are modelled, if their estimates are within this factor.
SHORT, NARROWED = 100_000, 12  # Below so many cycles, so many are tried on fewer columns too.
CLEAR_GAIN = 0.05  # Less is within the model's error.
TALL_TILES_RESULT_STRIPS = 8  # With more, a deep ring would take a wave over half a memtile.


class Choice(NamedTuple):
    schedule: Schedule
    cycles: float
    warning: str = ""


def pinned(nest: Nest, configuration: Configuration, schedule: Schedule) -> Choice:
    """The schedule at these sizes. Raises DoesNotFit."""
    tiling = _built(tiling_for(nest, configuration, schedule)).tiling
    return Choice(tiling.schedule(), estimate(tiling).cycles)


@lru_cache(maxsize=1024)
def search(
    nest: Nest, configuration: Configuration, cost: Callable[[Part, Configuration], float] | None
) -> Choice:
    if is_plain_copy(nest) and not nest.routine.hint:
        for tiling in sorted(_direct_candidates(nest, configuration), key=estimate):
            with suppress(DoesNotFit):
                return Choice(_built(tiling).tiling.schedule(), estimate(tiling).cycles)
    fitting = _fitting(_candidates(nest, configuration))
    best = next(fitting, None)
    if best is None:
        raise NpuError(f"no tiling fits this step on the array, at the sizes {nest.extents}")
    cycles, cores = best[1]
    if cost is not None and nest.routine.contracts and cycles > WORTH_MODELLING:
        rivals = takewhile(lambda other: other[1].cycles < DOUBT * cycles, islice(fitting, RIVALS))
        if close := [other for other in rivals if other[1].cores >= cores]:
            seconds = {each: cost(_as_part(each), configuration) for each, _ in (best, *close)}
            seconds[best[0]] *= 1 - CLEAR_GAIN
            best = min(best, *close, key=lambda choice: seconds[choice[0]])
    tiling, warning = best[0].tiling, ""
    try:
        tiling = _hinted(tiling) if nest.routine.hint else tiling
    except DoesNotFit as reason:
        warning = f"the tile_hint {list(nest.routine.hint)} is dropped: {reason}"
    return Choice(tiling.schedule(), estimate(tiling).cycles, warning)


def _as_part(rounds: Rounds) -> Part:
    """Enough of it for the cost function. Integers count as 0."""
    nest = rounds.tiling.nest
    waves, sweeps = rounds.placed(rounds.mask and rounds.mask.spans(defaultdict(int), None))
    waves = tuple(wave._replace(transfers=rounds.transfers(wave)) for wave in waves)
    return Part(nest.routine.name, (), (), (), strides=nest.strides, waves=waves, sweeps=sweeps)


def _fitting(candidates: Iterator[Tiling]) -> Iterator[tuple[Rounds, Estimate]]:
    """The candidates that can be built, the best by estimate first."""
    order = count()
    queue = [(estimate(tiling), next(order), tiling) for tiling in candidates]
    for cost, _, tiling in heapq.nsmallest(NARROWED, queue):
        for columns in (
            n
            for n in (1, 2, tiling.width // 2)
            if cost.cycles < SHORT and n < tiling.tile_count(tiling.across)
        ):
            narrow = replace(tiling, columns=columns)
            queue.append((estimate(narrow), next(order), narrow))
    heapq.heapify(queue)
    too_large: list[tuple[int, ...]] = []
    while queue:
        cost, _, tiling = heapq.heappop(queue)
        try:
            if any(all(a >= b for a, b in zip(tiling.tiles, t, strict=True)) for t in too_large):
                raise DoesNotFit
            yield _built(_buffered(tiling)), cost
        except DoesNotFit as reason:
            if isinstance(reason, WorkAreaFull):
                too_large.append(tiling.tiles)
            shorter = _shorter_slab(tiling)
            if shorter is not None:
                heapq.heappush(queue, (estimate(shorter), next(order), shorter))


def _buffered(tiling: Tiling) -> Tiling:
    """With the ring depths that suit it, and leave to keep on the chip whatever can stay.

    Four row streams bring half the bytes of a product with tall tiles, and a deep ring keeps them
    busy. One with small results reads weights for long, and can begin while the step before it
    runs.
    """
    strips = [image.strips for image in tiling.images]
    tall = any(image.strips > 1 for image in tiling.images if image.ring is Ring.ROW)
    return replace(
        tiling,
        row_depth=DEPTHS[1 if tall and max(strips) <= TALL_TILES_RESULT_STRIPS else 0],
        column_depth=DEPTHS[-1 if tiling.nest.routine.contracts and max(strips) == 1 else 0],
        resident=True,
        keep=True,
    )


def _built(tiling: Tiling) -> Rounds:
    """Raises DoesNotFit. The result's tiling has `keep` and `resident` only where they are used."""
    if tiling.direct:
        return rounds_of(tiling, emit(tiling)).checked()
    _ = tiling.images
    tiling = replace(tiling, keep=tiling.keep and bool(phases_of(tiling.nest.routine, True)[1]))
    try:
        code = emit(tiling)
    except DoesNotFit:
        if not tiling.keep:
            raise
        code = emit(tiling := replace(tiling, keep=False))
    if tiling.resident and (rounds := rounds_of(tiling, code)).resident:
        with suppress(DoesNotFit):
            return rounds.checked()
    return rounds_of(replace(tiling, resident=False), code).checked()


def _hinted(best: Tiling) -> Tiling:
    """The user's tile, with the same slabs: those fix the order of every sum."""
    nest, tiles = best.nest, list(best.tiles)
    for role, size, multiple in zip("nm", reversed(nest.routine.hint), (GROUP, 1), strict=False):
        tiles[nest.axis(role)] = min(round_up(size, multiple), nest.extents[nest.axis(role)])
    options = [Tiling(best.configuration, nest, tuple(tiles), *each) for each in _placements(nest)]
    reasons = []
    for tiling in sorted((each for each in options if each.writes_once), key=estimate):
        try:
            return _built(_buffered(tiling)).tiling
        except DoesNotFit as reason:
            reasons.append(reason)
    raise reasons[0]


def _placements(nest: Nest) -> list[tuple[int, int]]:
    batch = sorted(set(nest.parallel) - set(nest.axes), key=lambda loop: -nest.extents[loop])
    loops = {role: [nest.axis(role)] for role in "mn"} | {"b": batch[:BATCH_CHOICES]}
    pairs = [
        pair
        for placement in nest.routine.placements
        for pair in product(loops[placement[0]], loops[placement[1]])
        if set(pair) <= set(nest.parallel) and pair[1] not in nest.indexed
    ]
    alone = [loop for loop in nest.parallel if any(loop in each for each in loops.values())]
    return list(dict.fromkeys([*pairs, *((loop, nest.nowhere) for loop in (*alone, nest.nowhere))]))


def _candidates(nest: Nest, configuration: Configuration) -> Iterator[Tiling]:
    m, n, d = (nest.axis(role) for role in "mnd")
    accumulators = sum(node.accumulates for node in nest.routine.of_kind("contract"))
    placements = _placements(nest)
    for rows, columns in product(
        _sizes(_with_halo(ROW_TILES, nest, m, 1), nest.extents[m]),
        _sizes(_with_halo(COLUMN_TILES, nest, n, GROUP), nest.extents[n]),
    ):
        if max(accumulators, 1) * rows * columns * WORD > configuration.skeleton.work_bytes:
            continue
        tiles = [1] * len(nest.extents)
        tiles[m], tiles[n], tiles[d] = rows, columns, nest.extents[d]
        for placement in placements:
            tiling = Tiling(configuration, nest, tuple(tiles), *placement)
            longest = _longest_slab(tiling) if tiling.writes_once else 0
            if longest:
                yield _with_slab(tiling, 1 if nest.routine.is_ordered else longest)


def _direct_candidates(nest: Nest, configuration: Configuration) -> Iterator[Tiling]:
    m, n = nest.axis("m"), nest.axis("n")
    element, most = nest.routine.stores[0].dtype.size, configuration.target.columns
    for across in [*nest.indexed] or [*nest.parallel, nest.nowhere]:
        for columns in {most, most // 2, 2, 1} if across in (m, n) else [1]:
            tiles, room = [1] * len(nest.extents), TILE_BYTES // element
            if across in nest.indexed:
                both = all(
                    strides[across] >= INDEXED or not strides[across] for strides in nest.strides
                )
                tiles[across] = min(ROWS_AT_ONCE // (1 + both), nest.extents[across])
            for loop, multiple in ((n, GROUP), (m, 1)):
                share = ceil_div(nest.extents[loop], columns if loop == across else 1)
                even = ceil_div(share, ceil_div(share, max(room, 1)))
                tiles[loop] = min(round_up(even, multiple), nest.extents[loop])
                room //= tiles[loop]
            direct = tiles[across] if across in nest.indexed else 1
            yield Tiling(configuration, nest, tuple(tiles), across, nest.nowhere, direct=direct)


def _sizes(options: tuple[int, ...], extent: int) -> list[int]:
    return sorted({min(size, extent) for size in options})


def _with_halo(sizes: tuple[int, ...], nest: Nest, loop: int, multiple: int) -> tuple[int, ...]:
    """And those that fill a slot as well when a halo or a skew is added."""
    skew = any(nest.skews) and loop == nest.axis("n")
    halo = round_up(
        max(nest.halo(index, loop) for index in range(len(nest.strides))) + skew, multiple
    )
    return (*sizes, *(size - halo for size in sizes if size > 2 * halo))


def _longest_slab(tiling: Tiling) -> int:
    """An upper bound, from the sizes of the slots, on the tile of the sequential loop. Or 0."""
    nest, k, longest = tiling.nest, tiling.nest.axis("k"), LONGEST_SLAB
    for index, node in enumerate(nest.routine.transfers):
        layout, ring = nest.layouts[index], tiling.ring(index)
        if (node.op == "store" and nest.routine.has_large_tiles) or tiling.follows_in_strips(index):
            continue
        size = node.dtype.size if layout.dense else WORD
        if ring is Ring.COLUMN and tiling.share(index) != "whole":
            size *= CORE_ROWS
        strips = tiling.most_strips(index)
        for loop in {layout.run, layout.rows} - {k, NO_LOOP}:
            extent = ceil_div(tiling.tiles[loop], strips if loop == layout.rows else 1)
            size *= round_up(extent, BLOCK if node.side else layout.granule)
        if layout.granule > 1:
            size = size if NO_LOOP in layout[:2] else size // layout.granule
        if k in layout[:2]:
            slab = tiling.slot_bytes(ring) // (
                size * (BLOCK if node.side and NO_LOOP in layout[:2] else 1)
            )
            if layout.rows == k:
                slab = max(slab, slab // GROUP * GROUP * strips)
            longest = min(longest, slab)
        elif size > tiling.slot_bytes(ring):
            return 0
    return longest


def _with_slab(tiling: Tiling, longest: int) -> Tiling:
    """A tile of the sequential loop of at most `longest`. One that divides it saves a wave."""
    k = tiling.nest.axis("k")
    tiles = list(tiling.tiles)
    granule, contracts = tiling.nest.granule(k), tiling.nest.routine.contracts
    tiles[k] = _slab(tiling.nest.extents[k], longest, contracts, granule)
    if tiling.nest.page and tiling.nest.extents[k] > 1:
        tiles[k] = _slab_of_page(tiling.nest.page, min(longest, tiling.nest.extents[k]))
    return replace(tiling, tiles=tuple(tiles))


@lru_cache(maxsize=4096)
def _slab(extent: int, longest: int, in_blocks: bool, granule: int) -> int:
    longest = max(longest, granule)
    if round_up(extent, max(BLOCK if in_blocks else 1, granule)) <= longest:
        return extent
    multiples = [m for m in (GROUP, LANES, BLOCK, WORD, 2, 1) if granule <= m <= longest]
    for multiple in multiples[: 2 if in_blocks else 4]:
        sizes = range(longest // multiple * multiple, longest // 2, -multiple)
        if even := next((size for size in sizes if extent % size == 0), 0):
            return even
    return min(extent, longest // multiples[0] * multiples[0])


@lru_cache(maxsize=4096)
def _slab_of_page(page: int, longest: int) -> int:
    """Whole blocks and whole words are worth a shorter slab."""
    divisors = (size for size in range(1, longest + 1) if page % size == 0)
    return max(
        divisors,
        key=lambda size: size * min(size & -size, GROUP) ** 0.25 * (1 + (size % WORD == 0)),
    )


def _shorter_slab(tiling: Tiling) -> Tiling | None:
    k = tiling.nest.axis("k")
    slab, least = tiling.tiles[k], tiling.nest.granule(k)
    return _with_slab(tiling, 1 << (slab - 1).bit_length() - 1) if slab > least else None
