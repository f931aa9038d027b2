"""The row and column streams of a wave: from DDR through the memtiles to the cores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from npuc.dialect.machines import DDR_BURST_BYTES
from npuc.dialect.skeleton import COLUMN_CHANNEL, ROW_CHANNEL, ROW_RING, row_stream_column
from npuc.dialect.target import CORE_ROWS, MEMTILE_ROW, WORD, Direction
from npuc.runtime.plan.tiles.tiling import Image, Tiling
from npuc.runtime.plan.trace.views import ceil_div
from npuc.runtime.plan.waves.patterns import Pattern, Walk, tile_patterns, walk
from npuc.runtime.plan.waves.transfers import Buffers, Link, Region, Task, Use, WaveTransfers
from npuc.runtime.stream.commands import Dimension, LockUse, WriteMemory

CHUNKS = (8, 4, 2)  # How many slots one fill may make.
RING_BYTES = 64 * 1024  # The most for one operand.
RING_SLOTS = 4  # The fewest.
PREFETCH_SLOTS = 16  # For a long task on the column stream, where small results leave the room.
TALL_TILES = 8  # In the ring of an operand that arrives in strips,
TALL_TILES_RESULT_STRIPS = 8  # unless a larger result would then take the wave over half a memtile.
DEEPEST_RING = max(2 * max(CHUNKS), PREFETCH_SLOTS, TALL_TILES)


class _Entry(NamedTuple):
    """A memtile that feeds a stream, and descriptors that go ahead of its next task."""

    column: int
    region: Region | None
    ahead: tuple[Link, ...] = ()


def add_row_stream(
    wave: WaveTransfers, routine: bytes, tasks: Sequence[Task], resident: Task | None, fill: bool
) -> None:
    """Sends the routine, then `tasks`. The `resident` one reads from DDR only to `fill`."""
    usage = wave.usage
    entries = [
        _Entry(row_stream_column(wave.tiling.target, row), wave.region(0, row))
        for row in range(CORE_ROWS)
    ]
    address = usage.memory(ROW_RING.slot_bytes)
    wave.setup += [WriteMemory(e.column, MEMTILE_ROW, address * WORD, routine) for e in entries]
    whole_slot = Walk(ROW_RING.slot_bytes // WORD, ())
    header = Link(usage.memtile_descriptor(ROW_CHANNEL), address, whole_slot)
    ready = None
    if fill and resident is not None and resident in tasks:
        ready = _fill_resident(wave, resident, entries)
    first = [e._replace(ahead=(header._replace(acquire=e.region and ready),)) for e in entries]
    if not tasks or tasks[0].count * wave.rounds.count > 1:
        usage.take("row tasks")
        for entry in first:
            wave.add_memtile_task(entry.column, Direction.MM2S, ROW_CHANNEL, entry.ahead, 1)
        first = entries
    for task in tasks:
        usage.take("row tasks")
        if task == resident:
            _replay(wave, task, ROW_CHANNEL, first)
        else:
            _add_task(wave, task, ROW_CHANNEL, first)
        first = entries


def add_column_stream(
    wave: WaveTransfers, tasks: Sequence[Task], resident: Task | None, fill: bool
) -> None:
    entries = [_Entry(column, wave.region(column)) for column in range(wave.columns)]
    for task in tasks:
        wave.usage.take("column tasks")
        if task == resident:
            arrived = _fill_tail(wave, task, entries) if fill else None
            _replay(wave, task, COLUMN_CHANNEL, entries, arrived)
        else:
            _add_task(wave, task, COLUMN_CHANNEL, entries)


def chunk_of(tiling: Tiling, indices: Sequence[int], count: int) -> int:
    """How many tiles of the sequential loop to read at once, so that short runs become long."""
    loop = tiling.nest.routine.sequential
    images = [tiling.images[index] for index in indices]
    along = [tiling.images[i] for i in indices if tiling.nest.layouts[i].run == loop]
    if count == 1 or not along or any(image.share == "batch" for image in images):
        return 1
    run = tiling.tiles[loop] * tiling.turns(indices[0]) * min(image.element for image in along)
    limit = min(DDR_BURST_BYTES // run, RING_BYTES // (2 * _buffer_bytes(along[0])))
    return next((chunk for chunk in CHUNKS if chunk <= limit and count % chunk == 0), 1)


def _add_task(wave: WaveTransfers, task: Task, channel: int, entries: Sequence[_Entry]) -> None:
    usage, runs = wave.usage, task.count * wave.rounds.count
    chunk = chunk_of(wave.tiling, [use.index for use in task.uses], task.count)
    wanted = max(2 * chunk, RING_SLOTS)
    if channel == COLUMN_CHANNEL and task.count > 1 and _has_small_results(wave.tiling):
        wanted = max(wanted, PREFETCH_SLOTS >> (len(task.uses) - 1).bit_length())
    if channel == ROW_CHANNEL and _has_tall_tiles(wave.tiling, task):
        wanted = max(wanted, TALL_TILES)
    depth = min(wanted, 1 << (runs - 1).bit_length())
    images = [wave.tiling.images[use.index] for use in task.uses]
    rings = [wave.buffers(_buffer_bytes(image), depth) for image in images]
    shim_ids = [usage.take("shim descriptors") for _ in images]
    fill_ids = [usage.memtile_descriptor(channel) for _ in images]
    sends = [
        send
        for ring, image in zip(rings, images, strict=True)
        for send in _sends(wave, ring, image, channel)
    ]
    for column, region, ahead in entries:
        if region is None:  # These cores have no tile, but must keep step.
            stale = [send._replace(acquire=None, release=None) for send in sends]
            wave.add_memtile_task(column, Direction.MM2S, channel, [*ahead, *stale], runs)
            continue
        reads, fills = [], []
        for use, ring, fill_id in zip(task.uses, rings, fill_ids, strict=True):
            ddr, slot = _patterns(wave, use, region, Dimension(chunk, ring.words))
            reads.append(wave.target(use, region, ddr, task.count, chunk))
            fills.append(ring.link(fill_id, walk(slot), fills=True, buffers=chunk))
        wave.add_shim_task(column, Direction.MM2S, channel, shim_ids, reads)
        wave.add_memtile_task(column, Direction.S2MM, channel, fills, runs // chunk)
        wave.add_memtile_task(column, Direction.MM2S, channel, [*ahead, *sends], runs)


def _has_small_results(tiling: Tiling) -> bool:
    """Such a product reads weights for long, and can begin while the step before it runs."""
    return tiling.nest.routine.contracts and all(image.strips == 1 for image in tiling.images)


def _has_tall_tiles(tiling: Tiling, task: Task) -> bool:
    """Four streams bring half of such a product's bytes. A deep ring keeps them busy."""
    in_strips = any(tiling.images[use.index].strips > 1 for use in task.uses)
    return in_strips and all(image.strips <= TALL_TILES_RESULT_STRIPS for image in tiling.images)


def _buffer_bytes(image: Image) -> int:
    return image.strips * image.ring.slot_bytes


def _sends(wave: WaveTransfers, ring: Buffers, image: Image, channel: int) -> Iterator[Link]:
    """A descriptor for each strip. The first waits for the buffer, and the last frees it."""
    for strip in range(image.strips):
        link = ring.link(wave.usage.memtile_descriptor(channel), _send_walk(image), fills=False)
        yield link._replace(
            address=link.address + strip * image.size // WORD,
            acquire=link.acquire if strip == 0 else None,
            release=link.release if strip == image.strips - 1 else None,
        )


def _patterns(
    wave: WaveTransfers, use: Use, region: Region, chunk: Dimension
) -> tuple[Pattern, Pattern]:
    tiling = wave.tiling
    cores = region.valid[tiling.down] if tiling.images[use.index].share == "batch" else 1
    valid = wave.valid(use, region)
    return tile_patterns(tiling, use.index, valid, cores, chunk if chunk.size > 1 else None)


def _send_walk(image: Image) -> Walk:
    """A whole slot, since a core's descriptors are fixed. Panels are cut on the way."""
    length = image.ring.slot_bytes // WORD
    if image.panel in (0, image.slot_pitch):  # One panel lies in order as it is.
        return Walk(length, ())
    width = image.panel // WORD
    panels = Dimension(ceil_div(length, width * image.slot_rows), width)
    rows = Dimension(image.slot_rows, image.slot_pitch // WORD)
    return Walk(length, (Dimension(width, 1), rows, panels))


def _fill_resident(wave: WaveTransfers, task: Task, entries: Sequence[_Entry]) -> LockUse:
    """Reads all tiles of an operand into the memtiles. The lock tells when they are there."""
    usage, (use,) = wave.usage, task.uses
    usage.fills_resident = True
    ready = LockUse(usage.locks()[1], 1)
    shim_id, fill_id = usage.take("shim descriptors"), usage.memtile_descriptor(ROW_CHANNEL)
    tiles = Dimension(task.count, wave.tiling.images[use.index].size // WORD)
    for column, region, _ in entries:
        if region is not None:
            ddr, slot = _patterns(wave, use, region, tiles)
            read = replace(wave.target(use, region, ddr, 1), outer=[])
            wave.add_shim_task(column, Direction.MM2S, ROW_CHANNEL, [shim_id], [read])
            fill = Link(fill_id, wave.usage.resident_address, walk(slot), release=ready)
            wave.add_memtile_task(column, Direction.S2MM, ROW_CHANNEL, [fill], 1)
    return ready


def _fill_tail(wave: WaveTransfers, task: Task, entries: Sequence[_Entry]) -> LockUse:
    """Reads tiles into the memtiles as an ordinary task does. The lock counts those that came."""
    usage, (use,) = wave.usage, task.uses
    chunk, lock = chunk_of(wave.tiling, [use.index], task.count), usage.locks()[1]
    words = wave.tiling.images[use.index].size // WORD
    shim_id, fill_id = usage.take("shim descriptors"), usage.memtile_descriptor(COLUMN_CHANNEL)
    for column, region, _ in entries:
        assert region is not None
        ddr, slot = _patterns(wave, use, region, Dimension(chunk, words))
        read = wave.target(use, region, ddr, task.count, chunk)
        wave.add_shim_task(column, Direction.MM2S, COLUMN_CHANNEL, [shim_id], [read])
        tiles = walk(slot).iterated(Dimension(task.count // chunk, words * chunk))
        fill = Link(fill_id, wave.usage.resident_address, tiles, release=LockUse(lock, chunk))
        wave.add_memtile_task(column, Direction.S2MM, COLUMN_CHANNEL, [fill], task.count // chunk)
    return LockUse(lock, 1)


def _replay(
    wave: WaveTransfers,
    task: Task,
    channel: int,
    entries: Sequence[_Entry],
    arrived: LockUse | None = None,
) -> None:
    image = wave.tiling.images[task.uses[0].index]
    tiles = _send_walk(image).iterated(Dimension(task.count, image.size // WORD))
    send = Link(wave.usage.memtile_descriptor(channel), wave.usage.resident_address, tiles, arrived)
    for column, _, ahead in entries:
        runs = task.count * wave.rounds.count
        wave.add_memtile_task(column, Direction.MM2S, channel, [*ahead, send], runs)
