"""The row and column streams of a wave: from DDR through the memtiles to the cores."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npuc.dialect.isa import BLOCK
from npuc.dialect.machines import DDR_BURST_BYTES
from npuc.dialect.rounding import ceil_div
from npuc.dialect.routine import NO_LOOP
from npuc.dialect.schedule import DEPTHS
from npuc.dialect.skeleton import COLUMN_CHANNEL, ROW_CHANNEL, Ring, row_stream_column
from npuc.dialect.target import CORE_ROWS, WORD, Direction
from npuc.dialect.waves import Descriptor, Dimension, LockUse
from npuc.passes.schedule.tiling.image import Image
from npuc.passes.schedule.tiling.tiling import Tiling
from npuc.passes.schedule.waves.patterns import Pattern, Walk, tile_patterns, walk
from npuc.passes.schedule.waves.transfers import (
    Flow,
    MemtileRing,
    Region,
    Use,
    WaveBuilder,
    descriptor,
    memtile_task,
    shim,
)

CHUNKS = (8, 4, 2)  # How many slots one fill may make.
RING_BYTES = 64 * 1024  # The most for one operand that is read in chunks.
DEEPEST_RING = max(2 * max(CHUNKS), *DEPTHS)
READ, FILL, SEND = Direction.MM2S, Direction.S2MM, Direction.MM2S


class _Feeders(NamedTuple):
    """Memtiles that feed a stream alike, and descriptors that go ahead of their next task."""

    columns: Sequence[int]
    region: Region | None  # Of the first.
    ahead: tuple[Descriptor, ...] = ()


def add_row_stream(
    wave: WaveBuilder, code: int, flows: Sequence[Flow], resident: Flow | None
) -> None:
    """Sends the buffer with the `code`, then `flows`. The `resident` one may be there already."""
    resources, target = wave.resources, wave.tiling.target
    feeders = [
        _Feeders([row_stream_column(target, row) for row in run], wave.region(0, run[0]))
        for run in wave.row_runs()
    ]
    whole_slot = Walk(wave.tiling.slot_bytes(Ring.ROW) // WORD, ())
    header = descriptor(resources.memtile_descriptor(ROW_CHANNEL), code, whole_slot)
    ready = None
    if wave.wave.fills and resident is not None and resident in flows:
        ready = _fill_resident(wave, resident, feeders)
    first = [f._replace(ahead=(header._replace(acquire=f.region and ready),)) for f in feeders]
    if not flows or flows[0].times * wave.wave.rounds > 1:
        resources.take("row_tasks")
        for each in first:
            wave.add(each.columns, memtile_task(SEND, ROW_CHANNEL, each.ahead, 1))
        first = feeders
    for flow in flows:
        resources.take("row_tasks")
        if flow == resident:
            _replay(wave, flow, ROW_CHANNEL, first)
        else:
            _add_flow(wave, flow, ROW_CHANNEL, first)
        first = feeders


def add_column_stream(wave: WaveBuilder, flows: Sequence[Flow], resident: Flow | None) -> None:
    feeders = [_Feeders(run, wave.region(run[0])) for run in wave.column_runs()]
    for flow in flows:
        wave.resources.take("column_tasks")
        if flow == resident:
            arrived = _fill_tail(wave, flow, feeders) if wave.wave.fills else None
            _replay(wave, flow, COLUMN_CHANNEL, feeders, arrived)
        else:
            _add_flow(wave, flow, COLUMN_CHANNEL, feeders)


def chunk_of(tiling: Tiling, indices: Sequence[int], count: int) -> int:
    """How many slabs to read at once, so that short runs become long."""
    loop = tiling.nest.routine.sequential
    images = [tiling.images[index] for index in indices]
    along = [tiling.images[i] for i in indices if tiling.nest.layouts[i].run == loop]
    if count == 1 or not along or any(image.share == "batch" for image in images):
        return 1
    run = tiling.tiles[loop] * tiling.turns(indices[0]) * min(image.element for image in along)
    limit = min(DDR_BURST_BYTES // run, RING_BYTES // (2 * _place_bytes(along[0])))
    page = tiling.nest.page // tiling.tiles[loop]
    if 0 < page < count:  # A descriptor has no dimension to spare for part of a page.
        return page if page in CHUNKS and page <= limit else 1
    return next((chunk for chunk in CHUNKS if chunk <= limit and count % chunk == 0), 1)


def _depth(tiling: Tiling, flow: Flow, channel: int) -> int:
    """The schedule's, for what is read again and again. A column's operands share theirs."""
    routine = tiling.nest.routine
    if routine.sequential == NO_LOOP:
        repeats = True
    elif channel == ROW_CHANNEL:
        repeats = any(routine.transfers[use.operand] in routine.varying for use in flow.uses)
    else:
        repeats = flow.times > 1
    shared = tiling.column_depth >> (len(flow.uses) - 1).bit_length()
    return max(DEPTHS[0], repeats * (tiling.row_depth if channel == ROW_CHANNEL else shared))


def _add_flow(wave: WaveBuilder, flow: Flow, channel: int, feeders: Sequence[_Feeders]) -> None:
    resources, runs = wave.resources, flow.times * wave.wave.rounds
    chunk = chunk_of(wave.tiling, [use.operand for use in flow.uses], flow.times)
    depth = min(max(2 * chunk, _depth(wave.tiling, flow, channel)), 1 << (runs - 1).bit_length())
    images = [wave.tiling.images[use.operand] for use in flow.uses]
    if any(image.streamed for image in images):
        depth = min(depth, 2 if 2 * max(map(_place_bytes, images)) <= RING_BYTES else 1)
    rings = [wave.ring(_place_bytes(image), depth) for image in images]
    shim_ids = [resources.take("shim_descriptors") for _ in images]
    fill_ids = [resources.memtile_descriptor(channel) for _ in images]
    sends = [
        send
        for ring, image in zip(rings, images, strict=True)
        for send in _sends(wave, ring, image, channel)
    ]
    for columns, region, ahead in feeders:
        if region is None:  # These cores have no tile, but must keep step.
            stale = [send._replace(acquire=None, release=None) for send in sends]
            wave.add(columns, memtile_task(SEND, channel, [*ahead, *stale], runs))
            continue
        reads, fills = [], []
        for use, ring, fill_id in zip(flow.uses, rings, fill_ids, strict=True):
            ddr, slot = _patterns(wave, use, region, Dimension(chunk, ring.words))
            reads.append(wave.target(use, region, ddr, flow.times, chunk, channel == ROW_CHANNEL))
            fills.append(ring.descriptor(fill_id, walk(slot), fills=True, places=chunk))
        wave.add(
            columns,
            shim(READ, channel, shim_ids, reads),
            memtile_task(FILL, channel, fills, runs // chunk),
            memtile_task(SEND, channel, [*ahead, *sends], runs),
        )


def _place_bytes(image: Image) -> int:
    if image.streamed:  # The last strip is sent as a whole slot too.
        return image.size + BLOCK * image.slot_pitch + image.slot_bytes
    return image.strips * image.slot_bytes


def _sends(
    wave: WaveBuilder, ring: MemtileRing, image: Image, channel: int
) -> Iterator[Descriptor]:
    """A descriptor for each strip. The first waits for the place, and the last frees it."""
    if image.streamed:
        yield ring.descriptor(
            wave.resources.memtile_descriptor(channel), _strips_walk(image), False
        )
        return
    for strip in range(image.strips):
        id = wave.resources.memtile_descriptor(channel)
        send = ring.descriptor(id, _send_walk(image), fills=False)
        yield send._replace(
            offset=strip * image.size // WORD * WORD,
            acquire=send.acquire if strip == 0 else None,
            release=send.release if strip == image.strips - 1 else None,
        )


def _patterns(
    wave: WaveBuilder, use: Use, region: Region, chunk: Dimension
) -> tuple[Pattern, Pattern]:
    tiling = wave.tiling
    cores = region.valid[tiling.down] if tiling.images[use.operand].share == "batch" else 1
    valid = wave.valid(use, region)
    return tile_patterns(tiling, use.operand, valid, cores, chunk if chunk.size > 1 else None)


def _send_walk(image: Image) -> Walk:
    """A whole slot, since a core's descriptors are fixed. Panels are cut on the way."""
    length = image.slot_bytes // WORD
    if image.panel in (0, image.slot_pitch):  # One panel lies in order as it is.
        return Walk(length, ())
    width = image.panel // WORD
    panels = Dimension(ceil_div(length, width * image.slot_rows), width)
    rows = Dimension(image.slot_rows, image.slot_pitch // WORD)
    return Walk(length, (Dimension(width, 1), rows, panels))


def _strips_walk(image: Image) -> Walk:
    """A slot for each strip of a streamed tile. Each of four stacked tiles gets a quarter of it."""
    cores = CORE_ROWS if image.stacked else 1
    slot = [
        Dimension(image.slot_bytes // WORD // cores, 1),
        Dimension(cores, image.rows * image.pitch // WORD),
    ]
    strips = Dimension(image.strips, image.streamed * image.slot_pitch // WORD)
    return walk([*slot, strips])


def _fill_resident(wave: WaveBuilder, flow: Flow, feeders: Sequence[_Feeders]) -> LockUse:
    """Reads all tiles of an operand into the memtiles. The lock tells when they are there."""
    resources, (use,) = wave.resources, flow.uses
    resources.refills = True
    ready = LockUse(resources.locks()[1], 1)
    shim_id, fill_id = resources.take("shim_descriptors"), resources.memtile_descriptor(ROW_CHANNEL)
    tiles = Dimension(flow.times, wave.tiling.images[use.operand].size // WORD)
    for columns, region, _ in feeders:
        if region is not None:
            ddr, slot = _patterns(wave, use, region, tiles)
            read = wave.target(use, region, ddr, 1, rows=True)._replace(outer=[])
            fill = descriptor(fill_id, resources.resident_memory(), walk(slot), release=ready)
            tasks = (
                shim(READ, ROW_CHANNEL, [shim_id], [read]),
                memtile_task(FILL, ROW_CHANNEL, [fill], 1),
            )
            wave.add(columns, *tasks)
    return ready


def _fill_tail(wave: WaveBuilder, flow: Flow, feeders: Sequence[_Feeders]) -> LockUse:
    """Reads tiles into the memtiles as an ordinary flow does. The lock counts those that came."""
    resources, (use,), channel = wave.resources, flow.uses, COLUMN_CHANNEL
    chunk, lock = chunk_of(wave.tiling, [use.operand], flow.times), resources.locks()[1]
    words = wave.tiling.images[use.operand].size // WORD
    shim_id, fill_id = resources.take("shim_descriptors"), resources.memtile_descriptor(channel)
    for columns, region, _ in feeders:
        assert region is not None
        ddr, slot = _patterns(wave, use, region, Dimension(chunk, words))
        read = wave.target(use, region, ddr, flow.times, chunk)
        tiles = walk(slot).iterated(Dimension(flow.times // chunk, words * chunk))
        fill = descriptor(fill_id, resources.resident_memory(), tiles, release=LockUse(lock, chunk))
        wave.add(
            columns,
            shim(READ, channel, [shim_id], [read]),
            memtile_task(FILL, channel, [fill], flow.times // chunk),
        )
    return LockUse(lock, 1)


def _replay(
    wave: WaveBuilder,
    flow: Flow,
    channel: int,
    feeders: Sequence[_Feeders],
    arrived: LockUse | None = None,
) -> None:
    resources, image = wave.resources, wave.tiling.images[flow.uses[0].operand]
    tiles = _send_walk(image).iterated(Dimension(flow.times, image.size // WORD))
    id = resources.memtile_descriptor(channel)
    send = descriptor(id, resources.resident_memory(), tiles, arrived)
    for columns, _, ahead in feeders:
        wave.add(
            columns, memtile_task(SEND, channel, [*ahead, send], flow.times * wave.wave.rounds)
        )
