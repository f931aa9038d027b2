"""A DMA channel's queue of tasks, and their chains of descriptors."""

from npuc.dialect.machines import DESCRIPTOR_CYCLES
from npuc.dialect.target import SHIM_ROW, WORD
from npuc.simulator.engine.decoding import task_descriptor, task_runs, task_token
from npuc.simulator.engine.patterns import add_dimension, start_pattern
from npuc.simulator.native.primitives import fill_bytes
from npuc.simulator.registers import LOCK_VALUE_BITS, Field
from npuc.simulator.timing.events import control_data
from npuc.simulator.timing.events.agenda import acquire, change, schedule
from npuc.simulator.timing.events.state import (
    GRANULE_WORDS,
    TASK_RING,
    Channel,
    Descriptor,
    Lock,
    Phase,
    Stop,
    TileState,
    halt,
)

_FIELDS, _DIMENSIONS = len(Field), 4
_SIGN_SHIFT = 64 - LOCK_VALUE_BITS


def push(channel: Channel, word: int) -> None:
    if channel.pushed - channel.finished >= TASK_RING:
        halt(channel, Stop.QUEUE_OVERFLOW)
    channel.tasks[channel.pushed % TASK_RING] = word
    channel.pushed += 1
    schedule(channel, channel.model.now)


def prepare(channel: Channel) -> bool:
    """Takes the next descriptor and its lock. False if the channel has to wait for either."""
    if channel.phase == Phase.IDLE:
        if channel.finished == channel.pushed:
            return False
        channel.runs = task_runs(channel.tasks[channel.finished % TASK_RING])
        if channel.tile.row == SHIM_ROW:
            channel.latency = channel.model.latencies[channel.sends]
        _load(channel, channel.tasks[channel.finished % TASK_RING])
    if channel.phase == Phase.ACQUIRING:
        fields = channel.descriptor.fields
        if fields[Field.ACQUIRE_ENABLE]:
            lock = _lock(channel, fields[Field.ACQUIRE_ID])
            if not acquire(channel, lock, fields[Field.ACQUIRE_VALUE]):
                return False
        _begin(channel)
        if channel.latency:
            schedule(channel, channel.model.now + channel.latency)
            channel.latency = 0
            return False
    return True


def finish_descriptor(channel: Channel) -> None:
    model = channel.model
    fields = channel.descriptor.fields
    task = channel.tasks[channel.finished % TASK_RING]
    schedule(channel, model.now + DESCRIPTOR_CYCLES * model.cycle_time)
    if fields[Field.RELEASE_VALUE]:
        change(model, _lock(channel, fields[Field.RELEASE_ID]), fields[Field.RELEASE_VALUE])
    if fields[Field.USE_NEXT]:
        _load(channel, fields[Field.NEXT])
    elif channel.runs > 1:
        channel.runs -= 1
        _load(channel, task)
    else:
        channel.phase = Phase.IDLE
        channel.finished += 1
        change(model, channel.tokens, task_token(task))


def _load(channel: Channel, word: int) -> None:
    """Turns to the descriptor that the word's lowest bits name."""
    tile = channel.tile
    number = task_descriptor(word, tile.layout.own_memory)
    channel.descriptor = tile.descriptors[number % tile.layout.descriptor_count]
    channel.phase = Phase.ACQUIRING
    if not channel.descriptor.decoded:
        _decode(tile, channel.descriptor)
    if not channel.descriptor.fields[Field.VALID]:
        halt(channel, Stop.INVALID_DESCRIPTOR)


def _decode(tile: TileState, descriptor: Descriptor) -> None:
    fields = descriptor.fields
    places = tile.layout.fields
    for i in range(_FIELDS):
        fields[i] = descriptor.words[places[3 * i]] >> places[3 * i + 1] & places[3 * i + 2]
    fields[Field.ACQUIRE_VALUE] = fields[Field.ACQUIRE_VALUE] << _SIGN_SHIFT >> _SIGN_SHIFT
    fields[Field.RELEASE_VALUE] = fields[Field.RELEASE_VALUE] << _SIGN_SHIFT >> _SIGN_SHIFT
    start_pattern(descriptor, fields[Field.LENGTH])
    for axis in range(_DIMENSIONS):
        add_dimension(descriptor, fields[Field.WRAP0 + axis], fields[Field.STRIDE0 + axis] + 1)
        if fields[Field.WRAP0 + axis] == 0:
            break
    descriptor.decoded = True
    descriptor.noted = 0


def _beside(tile: TileState, side: int) -> TileState:
    """A memtile's west neighbour (0), itself (1) or its east one."""
    return tile if side == 1 else tile.east if side else tile.west


def _lock(channel: Channel, number: int) -> Lock:
    layout = channel.tile.layout
    tile = _beside(channel.tile, number // layout.lock_count) if layout.own_locks else channel.tile
    return tile.locks[number % layout.lock_count]


def _begin(channel: Channel) -> None:
    """Sets where this run of the descriptor starts, and steps its iteration."""
    tile = channel.tile
    descriptor = channel.descriptor
    fields = descriptor.fields
    step = fields[Field.ITERATION_CURRENT]
    fields[Field.ITERATION_CURRENT] = step + 1 if step < fields[Field.ITERATION_WRAP] else 0
    first = step * (fields[Field.ITERATION_STRIDE] + 1)
    channel.memory = TileState(0)
    if tile.row == SHIM_ROW:
        first += descriptor.offset // WORD
    else:
        first += fields[Field.ADDRESS]
        memory = _beside(tile, first // tile.words) if tile.layout.own_memory else tile
        first %= tile.words
        if first + descriptor.span <= tile.words:
            channel.memory = memory
            if not descriptor.noted >> step & 1:
                descriptor.noted |= 1 << step
                granules = (descriptor.span + GRANULE_WORDS - 1) // GRANULE_WORDS
                fill_bytes(memory.used.at(first // GRANULE_WORDS), True, granules)
    channel.first = first
    channel.position = 0
    channel.length = descriptor.length
    channel.phase = Phase.STARTING
    if channel.sends:
        channel.packet = fields[Field.PACKET_ID] if fields[Field.PACKET_ENABLE] else -1
        channel.carries = control_data.is_carried(channel)
    else:
        control_data.forget(channel)
