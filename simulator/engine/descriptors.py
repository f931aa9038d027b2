"""Reads a buffer descriptor's registers."""

from npuc.dialect.target import SHIM_ROW, WORD
from npuc.simulator.engine.patterns import add_dimension, start_pattern
from npuc.simulator.engine.state import Channel, Descriptor, Fault, Lock, Memory, TileState, fail
from npuc.simulator.native.records import I64
from npuc.simulator.registers import LOCK_VALUE_BITS, NEIGHBOUR_CHANNELS, Field

FIELDS = len(Field)
_DIMENSIONS, _PADDED_DIMENSIONS = 4, 3
_SIGN_SHIFT = 64 - LOCK_VALUE_BITS


def forget(descriptor: Descriptor) -> None:
    """Its registers have changed."""
    descriptor.decoded = False
    descriptor.checked = Channel(0)


def decode(tile: TileState, number: int) -> Descriptor:
    descriptor = tile.descriptors[number]
    if descriptor.decoded:
        return descriptor
    descriptor.decoded = True
    fields = descriptor.fields
    places = tile.layout.fields
    for i in range(FIELDS):
        fields[i] = descriptor.words[places[3 * i]] >> places[3 * i + 1] & places[3 * i + 2]
    fields[Field.ACQUIRE_VALUE] = fields[Field.ACQUIRE_VALUE] << _SIGN_SHIFT >> _SIGN_SHIFT
    fields[Field.RELEASE_VALUE] = fields[Field.RELEASE_VALUE] << _SIGN_SHIFT >> _SIGN_SHIFT
    descriptor.padded = 0
    for axis in range(_PADDED_DIMENSIONS):
        descriptor.padded |= fields[Field.BEFORE0 + axis] | fields[Field.AFTER0 + axis]
    length = fields[Field.LENGTH]
    if descriptor.padded:
        for position in range(fields[Field.LENGTH]):
            length -= is_padding(fields, position)
    start_pattern(descriptor, length)
    for axis in range(_DIMENSIONS):
        add_dimension(descriptor, fields[Field.WRAP0 + axis], fields[Field.STRIDE0 + axis] + 1)
        if fields[Field.WRAP0 + axis] == 0:
            break
    return descriptor


def is_padding(fields: I64, position: int) -> bool:
    """Whether that word of the stream is padding, and not from memory."""
    steps = fields[Field.LENGTH]
    for axis in range(_PADDED_DIMENSIONS):
        before = fields[Field.BEFORE0 + axis]
        after = fields[Field.AFTER0 + axis]
        wrap = fields[Field.WRAP0 + axis]
        size = before + wrap + after if wrap else max(steps, 1)
        if position % size < before or position % size >= size - after:
            return True
        if wrap == 0:
            break
        position //= size
        steps //= size
    return False


def _reach(channel: Channel, side: int) -> TileState:
    """A memtile's west neighbour (0), itself (1) or its east one (2). Null if out of reach."""
    if side == 1:
        return channel.tile
    if side > 2 or channel.number >= NEIGHBOUR_CHANNELS:
        return TileState(0)
    return channel.tile.east if side else channel.tile.west


def find_lock(channel: Channel, number: int) -> Lock:
    """The lock that a descriptor of this channel means. Null, and a fault, if there is none."""
    layout = channel.tile.layout
    tile = _reach(channel, number // layout.lock_count) if layout.own_locks else channel.tile
    if not tile:
        fail(channel, Fault.UNREACHABLE_LOCK, number, 0, 0)
        return Lock(0)
    return tile.locks[number % layout.lock_count]


def find_memory(channel: Channel, descriptor: Descriptor) -> None:
    """Sets where this run of the descriptor starts, and checks that all of it is in bounds."""
    machine = channel.machine
    tile = channel.tile
    fields = descriptor.fields
    first = fields[Field.ITERATION_CURRENT] * (fields[Field.ITERATION_STRIDE] + 1)
    if tile.row == SHIM_ROW:
        if descriptor.buffer == 0 or descriptor.buffer > machine.buffer_count:
            fail(channel, Fault.UNPATCHED, 0, 0, 0)
            return
        channel.memory = machine.buffers[descriptor.buffer - 1]
        first += descriptor.offset // WORD
    elif tile.layout.own_memory:
        first += fields[Field.ADDRESS]
        channel.memory = _reach(channel, first // tile.words)
        if channel.memory:
            first %= tile.words
    else:
        channel.memory = Memory(tile.address)
        first += fields[Field.ADDRESS]
    channel.first = first
    if tile.row != SHIM_ROW and not descriptor.iterates:
        descriptor.memory = channel.memory
        descriptor.first = first
    if not channel.memory or first + descriptor.span > channel.memory.words:
        fail(channel, Fault.TRANSFER_BOUNDS, channel.memory.address, first, 0)
