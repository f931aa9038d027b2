"""A DMA channel: its queue of tasks, and each descriptor's acquire, transfer and release."""

from npuc.dialect.target import MEMTILE, MEMTILE_ROW, QUEUE_DEPTH, SHIM_ROW
from npuc.simulator.engine.clocks import epoch
from npuc.simulator.engine.descriptors import decode, find_lock, find_memory
from npuc.simulator.engine.locks import acquire, forget_order, give, release, stop_waiting
from npuc.simulator.engine.state import (
    CIRCUIT,
    TASK_RING,
    Access,
    Channel,
    Descriptor,
    Fault,
    Lock,
    Memory,
    Phase,
    TileState,
    fail,
    wake,
)
from npuc.simulator.engine.streams import hold_routes, receive, send
from npuc.simulator.registers import Field

_STEPS_AT_ONCE = 256
_HALF = MEMTILE.descriptors // 2  # Even memtile channels use the lower half, odd ones the upper.


def push(channel: Channel, first: int, runs: int, token: bool, stream_offset: int) -> None:
    """Queues a task on behalf of the instruction processor."""
    machine = channel.machine
    oldest = channel.tasks[(channel.pushed + TASK_RING - QUEUE_DEPTH) % TASK_RING]
    if channel.pushed - channel.finished >= QUEUE_DEPTH or (
        machine.strict and machine.clock[channel.index] < oldest.end
    ):
        fail(channel, Fault.QUEUE_OVERFLOW, oldest.address, 0, 0)
        return
    task = channel.tasks[channel.pushed % TASK_RING]
    task.descriptor = first
    task.runs = runs
    task.token = token
    task.stream_offset = stream_offset
    task.endless = channel.tile.row != SHIM_ROW
    number = first
    for _ in range(channel.tile.layout.descriptor_count):
        if number >= channel.tile.layout.descriptor_count:
            break
        descriptor = decode(channel.tile, number)
        descriptor.channel = channel
        descriptor.task = channel.pushed
        number = descriptor.fields[Field.NEXT]
        task.endless &= descriptor.fields[Field.USE_NEXT]
        if not descriptor.fields[Field.USE_NEXT] or number == first:
            break
    channel.pushed += 1
    give(machine, channel.queue, 1)
    wake(channel)


def reset(channel: Channel) -> None:
    """Drops all its tasks. Words that have left it stay in their routes."""
    stop_waiting(channel)
    if channel.phase == Phase.MOVING:
        if channel.access:
            channel.access.length = channel.access.done
        channel.remaining = 0
        if channel.sends and channel.packet and not channel.header:
            hold_routes(channel)
    channel.header = 0
    channel.phase = Phase.IDLE
    channel.finished = channel.pushed
    channel.queue.value = 0
    forget_order(channel.queue)


def in_flight(descriptor: Descriptor) -> bool:
    """Whether, for all that the instruction processor knows, a task still needs the descriptor."""
    channel = descriptor.channel
    if not channel:
        return False
    machine = channel.machine
    return channel.finished <= descriptor.task or (
        machine.strict != 0 and machine.clock[channel.index] < descriptor.end
    )


def step_channel(channel: Channel) -> None:
    machine = channel.machine
    for _ in range(1 if machine.random else _STEPS_AT_ONCE):
        if channel.phase == Phase.IDLE:
            moved = _start_task(channel)
        elif channel.phase == Phase.ACQUIRING:
            moved = _start_descriptor(channel)
        elif channel.remaining == 0 and not channel.header:
            moved = _finish_descriptor(channel)
        elif channel.sends:
            moved = send(channel)
            if moved and channel.remaining == 0 and not channel.header and not machine.fault:
                moved = _finish_descriptor(channel)  # Its last word cannot outrun its end.
                _hurry_receivers(channel)
        else:
            moved = receive(channel)
        if not moved or machine.fault:
            return
    wake(channel)


def _hurry_receivers(sender: Channel) -> None:
    """A patient sender fills every buffer that it can in one turn."""
    if sender.patient and not sender.machine.random:
        for route in sender.current:
            if not sender.machine.fault:
                step_channel(route.receiver)


def _start_task(channel: Channel) -> bool:
    if not acquire(channel, channel.queue, -1):
        return False
    task = channel.tasks[channel.finished % TASK_RING]
    channel.runs = task.runs
    channel.descriptor = task.descriptor
    channel.phase = Phase.ACQUIRING
    return True


def _check_descriptor(channel: Channel) -> bool:
    """Checks that the channel can run its next descriptor, and notes there what each run needs."""
    tile = channel.tile
    number = channel.descriptor
    if (
        number >= tile.layout.descriptor_count
        or (tile.row == MEMTILE_ROW and number // _HALF != channel.number % 2)
        or not decode(tile, number).fields[Field.VALID]
    ):
        fail(channel, Fault.INVALID_DESCRIPTOR, number, 0, 0)
        return False
    descriptor = tile.descriptors[number]
    fields = descriptor.fields
    if fields[Field.UNSUPPORTED] or (descriptor.padded and not channel.sends):
        fail(channel, Fault.UNSUPPORTED_DESCRIPTOR, 0, 0, 0)
        return False
    descriptor.acquired = Lock(0)
    if fields[Field.ACQUIRE_ENABLE]:
        descriptor.acquired = find_lock(channel, fields[Field.ACQUIRE_ID])
    descriptor.wanted = fields[Field.ACQUIRE_VALUE]
    descriptor.released = Lock(0)
    descriptor.units = fields[Field.RELEASE_VALUE]
    descriptor.following = fields[Field.NEXT] if fields[Field.USE_NEXT] else -1
    descriptor.stream_words = fields[Field.LENGTH]
    descriptor.iterates = fields[Field.ITERATION_WRAP] | fields[Field.ITERATION_CURRENT]
    descriptor.packet = fields[Field.PACKET_ENABLE]
    descriptor.memory = Memory(0)
    descriptor.checked = channel
    return not channel.machine.fault


def _start_descriptor(channel: Channel) -> bool:
    tile = channel.tile
    descriptor = tile.descriptors[channel.descriptor]
    if (
        channel.descriptor >= tile.layout.descriptor_count or descriptor.checked != channel
    ) and not _check_descriptor(channel):
        return False
    if descriptor.acquired and not acquire(channel, descriptor.acquired, descriptor.wanted):
        return False
    if descriptor.memory:
        channel.memory = descriptor.memory
        channel.first = descriptor.first
    elif descriptor.length:
        find_memory(channel, descriptor)
    channel.active = descriptor
    channel.remaining = descriptor.stream_words
    channel.access = Access(0)
    channel.phase = Phase.MOVING
    if channel.sends:
        _choose_route(channel, descriptor)
    return True


def _choose_route(channel: Channel, descriptor: Descriptor) -> None:
    fields = descriptor.fields
    channel.current = channel.routes[CIRCUIT].all
    channel.packet = descriptor.packet
    if channel.packet:
        channel.header = _header(channel, fields[Field.PACKET_ID], fields[Field.PACKET_TYPE])
        if not channel.current:
            channel.current = channel.routes[fields[Field.PACKET_ID]].all
        if not channel.current:
            fail(channel, Fault.UNROUTED_PACKET, fields[Field.PACKET_ID], 0, 0)


def _header(channel: Channel, packet_id: int, packet_type: int) -> int:
    """The id, the type and the sender's place, with odd parity."""
    machine = channel.machine
    column = (channel.tile.address - machine.tiles.address) // TileState.SIZE // machine.rows
    header = packet_id | packet_type << 12 | channel.tile.row << 16 | column << 21
    parity = 1
    for bit in range(31):
        parity ^= header >> bit & 1
    return header | parity << 31 | 1 << 32


def _finish_descriptor(channel: Channel) -> bool:
    descriptor = channel.active
    if descriptor.checked != channel and not _check_descriptor(channel):
        return False
    fields = descriptor.fields
    descriptor.end = epoch(channel)
    if descriptor.iterates:
        fields[Field.ITERATION_CURRENT] += 1
        if fields[Field.ITERATION_CURRENT] > fields[Field.ITERATION_WRAP]:
            fields[Field.ITERATION_CURRENT] = 0
    if descriptor.units:
        if not descriptor.released:
            descriptor.released = find_lock(channel, fields[Field.RELEASE_ID])
        if descriptor.released:
            release(channel, descriptor.released, descriptor.units)
    if channel.machine.fault:
        return False
    task = channel.tasks[channel.finished % TASK_RING]
    channel.phase = Phase.ACQUIRING
    if descriptor.following >= 0:
        channel.descriptor = descriptor.following
    elif channel.runs > 1:
        channel.runs -= 1
        channel.descriptor = task.descriptor
    else:
        task.end = epoch(channel)
        channel.finished += 1
        channel.phase = Phase.IDLE
        if task.token and channel.token_route:
            give(channel, channel.tokens, 1)
    return True
