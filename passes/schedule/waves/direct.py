"""A copy that needs no core: shim read > memtile fill, and memtile drain > shim write.

It takes a third of the commands of any other wave. Where a table says where the rows lie, each has
a descriptor of its own.
"""

from npuc.dialect.rounding import ceil_div
from npuc.dialect.routine import NO_LOOP
from npuc.dialect.schedule import DEPTHS
from npuc.dialect.skeleton import COLUMN_CHANNEL, DRAIN_CHANNEL, WRITE_CHANNEL
from npuc.dialect.target import MAX_RUNS, SHIM, WORD, Direction
from npuc.dialect.waves import Dimension, Load, Middle, Transfers, Wave
from npuc.passes.schedule.tiling.tiling import DoesNotFit, Tiling
from npuc.passes.schedule.waves.patterns import Walk, words
from npuc.passes.schedule.waves.resources import Resources
from npuc.passes.schedule.waves.transfers import (
    Region,
    ShimBlock,
    Use,
    WaveBuilder,
    memtile_task,
    shim,
)

TILE_BYTES = 16 * 1024  # The most that the search gives one.
ROWS_AT_ONCE = SHIM.descriptors // 2 - 1  # With one for the other side, two waves can overlap.


def direct_transfers(tiling: Tiling, wave: Wave) -> Transfers:
    """Raises DoesNotFit."""
    if wave.rounds > MAX_RUNS:
        raise DoesNotFit("a task has too many runs")
    resources = Resources(Middle())
    builder = WaveBuilder(tiling, wave, resources)
    resources.take("column_tasks")
    resources.take("result_tasks")
    sides = [
        [_targets(builder, operand, builder.region(run[0])) for operand in range(2)]
        for run in builder.column_runs()
    ]
    lengths = [sum(words(target.block) for target in reads) for reads, _ in sides]
    ring = builder.ring(lengths[0] * WORD, min(DEPTHS[0], 1 << (wave.rounds - 1).bit_length()))
    read_ids, write_ids = ([resources.take("shim_descriptors") for _ in each] for each in sides[0])
    fill_id, drain_id = map(resources.memtile_descriptor, (COLUMN_CHANNEL, DRAIN_CHANNEL))
    for columns, (reads, writes), length in zip(builder.column_runs(), sides, lengths, strict=True):
        fill = ring.descriptor(fill_id, Walk(length, ()), fills=True)
        drain = ring.descriptor(drain_id, Walk(length, ()), fills=False)
        builder.add(
            columns,
            shim(Direction.MM2S, COLUMN_CHANNEL, read_ids, reads),
            memtile_task(Direction.S2MM, COLUMN_CHANNEL, [fill], wave.rounds),
            memtile_task(Direction.MM2S, DRAIN_CHANNEL, [drain], wave.rounds),
            shim(Direction.S2MM, WRITE_CHANNEL, write_ids, writes)._replace(token=True),
        )
    usage = resources.usage(builder.columns)
    return Transfers(
        usage, tuple(resources.buffers), Load(ring.buffer, (), b""), tuple(builder.groups)
    )


def _targets(builder: WaveBuilder, operand: int, region: Region | None) -> list[ShimBlock]:
    assert region is not None
    nest, across = builder.tiling.nest, builder.tiling.across
    layout, strides = nest.layouts[operand], nest.strides[operand]
    length, rows = (1 if loop == NO_LOOP else region.valid[loop] for loop in layout[:2])
    run = ceil_div(length * nest.routine.transfers[operand].dtype.size, WORD)
    block = [
        Dimension(run, 1),
        Dimension(rows, 0 if layout.rows == NO_LOOP else strides[layout.rows] // WORD),
    ]
    tiles = 1 if across in layout[:2] else region.valid[across]
    whole = builder.target(Use(operand), region, block, 1)
    if 0 < strides[across] <= SHIM.max_stride * WORD:
        return [whole._replace(block=[*block, Dimension(tiles, strides[across] // WORD)])]
    return [whole._replace(offset=whole.offset + n * strides[across]) for n in range(tiles)]
