"""The result stream of a wave: from the cores through the memtiles to DDR.

Every core of an active column ends a wave with a result slot, if need be one that goes to a dump.
So the token of a column's last write proves that all its descriptors and locks are free again.
"""

from collections.abc import Sequence
from itertools import groupby

from npuc.dialect.skeleton import COLLECT_CHANNELS, DRAIN_CHANNEL, WRITE_CHANNEL, Ring
from npuc.dialect.target import CORE_ROWS, WORD, Direction
from npuc.dialect.waves import DUMP, DUMP_BYTES, Descriptor, Dimension
from npuc.passes.schedule.waves.patterns import Walk, tile_patterns, walk, words
from npuc.passes.schedule.waves.transfers import (
    Flow,
    Region,
    ShimBlock,
    Use,
    WaveBuilder,
    memtile_task,
    shim,
)

DOUBLE_BUFFERED_STRIPS = 4  # A larger tile takes long enough to compute to be drained meanwhile.
ONE_WORD = Walk(1, ())


def add_result_stream(wave: WaveBuilder, flows: Sequence[Flow]) -> None:
    for number, flow in enumerate(flows, 1):
        wave.resources.take("result_tasks")
        _add_flow(wave, flow, token=number == len(flows))


def _add_flow(wave: WaveBuilder, flow: Flow, token: bool) -> None:
    resources, runs, groups = wave.resources, flow.times * wave.wave.rounds, wave.column_runs()
    collects: list[list[Descriptor]] = [[] for _ in COLLECT_CHANNELS]
    drains: list[list[Descriptor]] = [[] for _ in groups]
    targets: list[list[ShimBlock]] = [[] for _ in groups]
    for use in flow.uses:
        strips = 1 if use.operand == DUMP else wave.tiling.images[use.operand].strips
        depth = 2 if runs > 1 and strips <= DOUBLE_BUFFERED_STRIPS else 1
        size = strips * wave.tiling.slot_bytes(Ring.RESULT)
        rings = [wave.ring(size, depth, results=True) for _ in COLLECT_CHANNELS]
        for chain, ring, channel in zip(collects, rings, COLLECT_CHANNELS, strict=True):
            id = resources.memtile_descriptor(channel)
            chain.append(ring.descriptor(id, Walk(ring.words, ()), fills=True))
        ids = [resources.memtile_descriptor(DRAIN_CHANNEL) for _ in rings]
        for number, (column, *_) in enumerate(groups):
            rows = range(CORE_ROWS)
            regions = [None if use.operand == DUMP else wave.region(column, row) for row in rows]
            for id, ring, region in zip(ids, rings, regions, strict=True):
                valid = ONE_WORD if region is None else _drain_walk(wave, use, region)
                drains[number].append(ring.descriptor(id, valid, fills=False))
            targets[number] += _targets(wave, use, flow.times, column, regions)
    shim_ids = [resources.take("shim_descriptors") for _ in range(max(map(len, targets)))]
    collecting = [
        memtile_task(Direction.S2MM, channel, chain, runs)
        for chain, channel in zip(collects, COLLECT_CHANNELS, strict=True)
    ]
    for columns, chain, places in zip(groups, drains, targets, strict=True):
        drain = memtile_task(Direction.MM2S, DRAIN_CHANNEL, chain, runs)
        write = shim(Direction.S2MM, WRITE_CHANNEL, shim_ids, places)._replace(token=token)
        wave.add(columns, *collecting, drain, write, results=True)


def _drain_walk(wave: WaveBuilder, use: Use, region: Region) -> Walk:
    """One core's valid words. The length ends the last strip after its valid rows."""
    image = wave.tiling.images[use.operand]
    _, (run, rows) = tile_patterns(wave.tiling, use.operand, wave.valid(use, region))
    if rows.size <= image.rows:
        return walk([run, rows])
    strips = Dimension(image.strips, image.slot_bytes // WORD)
    pattern = [run, Dimension(image.rows, rows.stride), strips]
    return walk(pattern)._replace(length=words([run, rows]))


def _targets(
    wave: WaveBuilder, use: Use, count: int, column: int, regions: Sequence[Region | None]
) -> list[ShimBlock]:
    """Where a column's four results go: one descriptor for each run of cores that are alike."""
    tiling, targets = wave.tiling, []
    joined = use.operand != DUMP and tiling.images[use.operand].share == "rows"
    for alike, group in groupby(regions, key=lambda r: r and (joined or r.valid)):
        cores = list(group)
        if not alike:
            block, runs = [Dimension(len(cores), 1)], [Dimension(count * wave.wave.rounds, 0)]
            targets.append(ShimBlock(DUMP, column * DUMP_BYTES, DUMP_BYTES, block, runs))
            continue
        region = wave.region(column) if joined else cores[0]
        assert region is not None
        block, _ = tile_patterns(tiling, use.operand, wave.valid(use, region))
        if not joined:
            stride = tiling.nest.strides[use.operand][tiling.down] * tiling.tiles[tiling.down]
            block.append(Dimension(len(cores), stride // WORD))
        targets.append(wave.target(use, region, block, count))
    return targets
