"""The result stream of a wave: from the cores through the memtiles to DDR.

Every core of an active column ends a wave with a result slot, if need be one that goes to a dump.
So the token of a column's last write proves that all its descriptors and locks are free again.
"""

from collections.abc import Sequence
from itertools import groupby

from npuc.dialect.skeleton import COLLECT_CHANNELS, DRAIN_CHANNEL, RESULT_RING, WRITE_CHANNEL
from npuc.dialect.target import CORE_ROWS, WORD, Direction
from npuc.runtime.plan.waves.patterns import Walk, tile_patterns, walk, words
from npuc.runtime.plan.waves.transfers import Link, Region, Target, Task, Use, WaveTransfers
from npuc.runtime.stream.commands import Dimension

DUMP = -1  # In place of a transfer's number.
DUMP_BYTES = CORE_ROWS * WORD  # For each column.
SLOT_WORDS = RESULT_RING.slot_bytes // WORD
DOUBLE_BUFFERED_STRIPS = 4  # A larger tile takes long enough to compute to be drained meanwhile.
ONE_WORD = Walk(1, ())


def add_result_stream(wave: WaveTransfers, tasks: Sequence[Task]) -> None:
    for task in tasks:
        wave.usage.take("result tasks")
        _add_task(wave, task, token=task is tasks[-1])


def _add_task(wave: WaveTransfers, task: Task, token: bool) -> None:
    usage, runs = wave.usage, task.count * wave.rounds.count
    collects: list[list[Link]] = [[] for _ in COLLECT_CHANNELS]
    drains: list[list[Link]] = [[] for _ in range(wave.columns)]
    targets: list[list[Target]] = [[] for _ in range(wave.columns)]
    for use in task.uses:
        strips = 1 if use.index == DUMP else wave.tiling.images[use.index].strips
        depth = 2 if runs > 1 and strips <= DOUBLE_BUFFERED_STRIPS else 1
        size = strips * RESULT_RING.slot_bytes
        rings = [wave.buffers(size, depth, results=True) for _ in COLLECT_CHANNELS]
        for chain, ring, channel in zip(collects, rings, COLLECT_CHANNELS, strict=True):
            chain.append(ring.link(usage.memtile_descriptor(channel), Walk(ring.words, ()), True))
        ids = [usage.memtile_descriptor(DRAIN_CHANNEL) for _ in rings]
        for column in range(wave.columns):
            regions = [
                None if use.index == DUMP else wave.region(column, row) for row in range(CORE_ROWS)
            ]
            for id, ring, region in zip(ids, rings, regions, strict=True):
                valid = ONE_WORD if region is None else _drain_walk(wave, use, region)
                drains[column].append(ring.link(id, valid, fills=False))
            targets[column] += _targets(wave, use, task.count, column, regions)
    shim_ids = [usage.take("shim descriptors") for _ in range(max(map(len, targets)))]
    for column in range(wave.columns):
        for chain, channel in zip(collects, COLLECT_CHANNELS, strict=True):
            wave.add_memtile_task(column, Direction.S2MM, channel, chain, runs)
        wave.add_memtile_task(column, Direction.MM2S, DRAIN_CHANNEL, drains[column], runs)
        wave.add_shim_task(column, Direction.S2MM, WRITE_CHANNEL, shim_ids, targets[column], token)


def _drain_walk(wave: WaveTransfers, use: Use, region: Region) -> Walk:
    """One core's valid words. The length ends the last strip after its valid rows."""
    image = wave.tiling.images[use.index]
    _, (run, rows) = tile_patterns(wave.tiling, use.index, wave.valid(use, region))
    if rows.size <= image.rows:
        return walk([run, rows])
    pattern = [run, Dimension(image.rows, rows.stride), Dimension(image.strips, SLOT_WORDS)]
    return walk(pattern)._replace(length=words([run, rows]))


def _targets(
    wave: WaveTransfers, use: Use, count: int, column: int, regions: Sequence[Region | None]
) -> list[Target]:
    """Where a column's four results go: one descriptor for each run of cores that are alike."""
    tiling, targets = wave.tiling, []
    joined = use.index != DUMP and tiling.images[use.index].share == "rows"
    for alike, group in groupby(regions, key=lambda r: r and (joined or r.valid)):
        cores = list(group)
        if not alike:
            runs = [Dimension(count * wave.rounds.count, 0)]
            targets.append(Target(DUMP, column * DUMP_BYTES, [Dimension(len(cores), 1)], runs))
            continue
        region = wave.region(column) if joined else cores[0]
        assert region is not None
        block, _ = tile_patterns(tiling, use.index, wave.valid(use, region))
        if not joined:
            stride = tiling.nest.strides[use.index][tiling.down] * tiling.tiles[tiling.down]
            block.append(Dimension(len(cores), stride // WORD))
        targets.append(wave.target(use, region, block, count))
    return targets
