"""Carries words from a sender to its receivers.

A chunk goes straight from memory to memory once all receivers are ready. The few words that a
route can hold come into play only when nothing else can move, which finds the same deadlocks.
"""

from npuc.dialect.target import SHIM_ROW, WORD
from npuc.simulator.engine.clocks import (
    learn,
    learn_along,
    learn_from,
    link,
    stored,
    take_snapshot,
    tell,
)
from npuc.simulator.engine.descriptors import is_padding
from npuc.simulator.engine.moving import all_set, copy_bits, move
from npuc.simulator.engine.patterns import locate
from npuc.simulator.engine.races import compare, open_access
from npuc.simulator.engine.state import (
    CHUNK_WORDS,
    FIFO_WORDS,
    POISON,
    TASK_RING,
    WINDOW,
    Access,
    Channel,
    Phase,
    Route,
    TileState,
    wake,
)
from npuc.simulator.native.primitives import copy_bytes, fill_bytes
from npuc.simulator.native.records import I64, U8, U32
from npuc.simulator.registers import Field


def _owner(channel: Channel) -> TileState:
    """The tile that keeps the logs of the memory in use."""
    if channel.tile.row == SHIM_ROW:
        return channel.machine.tiles[0]
    return TileState(channel.memory.address)


def _prepare(channel: Channel, count: int) -> Access:
    """The channel's access, after checking its next `count` words for races."""
    tile = channel.tile
    owner = _owner(channel)
    if not channel.access:
        side = 0 if owner == tile.west else 2 if owner == tile.east else 1
        channel.access = open_access(
            owner,
            channel.logs[side],
            channel.active,
            channel.memory,
            channel.first,
            not channel.sends,
        )
        channel.access.descriptor = channel.descriptor
        channel.access.stream_offset = channel.tasks[channel.finished % TASK_RING].stream_offset
    if channel.access.suspect:
        compare(owner, channel.access, count)
    return channel.access


def _advance(channel: Channel, count: int) -> None:
    channel.access.done += count
    channel.clock[channel.index] += count
    machine = channel.machine
    machine.fuel -= count >> 2
    machine.idle_rounds = 0
    if channel.tile.row == SHIM_ROW:
        tiles = (channel.tile.address - machine.tiles.address) // TileState.SIZE
        machine.ddr_words[tiles // machine.rows] += count


def _read(sender: Channel, count: int) -> None:
    """Makes the sender's next words the machine's chunk."""
    machine = sender.machine
    machine.chunk = machine.staging
    machine.chunk_written = machine.all_written
    if sender.active.padded:
        _read_padded(sender, count)
    else:
        access = _prepare(sender, count)
        first = access.first + access.done
        if access.rank == 0 and (access.clean or all_set(access.memory.written, first, count)):
            machine.chunk = access.memory.data.at(first)
        else:
            move(access, count, machine.staging, machine.staging_written, not access.clean)
            if not access.clean and not all_set(machine.staging_written, 0, count):
                machine.chunk_written = machine.staging_written
                if sender.tile.row == SHIM_ROW:
                    _poison(machine.staging, machine.staging_written, count)
        _advance(sender, count)
    sender.remaining -= count


def _poison(words: U32, written: U8, count: int) -> None:
    """Host memory is committed lazily, so its unwritten words get their NaNs as they are read."""
    for group in range(0, count, 8):
        bits = written[group >> 3]
        for i in range(0 if bits == 0xFF else 8):
            if not bits >> i & 1:
                words[group + i] = POISON


def _read_padded(sender: Channel, count: int) -> None:
    machine = sender.machine
    fields = sender.active.fields
    machine.chunk_written = machine.staging_written
    for i in range(count):
        if is_padding(fields, fields[Field.LENGTH] - sender.remaining + i):
            machine.staging[i] = sender.pad_value
            copy_bits(machine.staging_written, i, machine.all_written, 0, 1)
        else:
            access = _prepare(sender, 1)
            place = access.first + locate(access, access.done)
            machine.staging[i] = access.memory.data[place]
            copy_bits(machine.staging_written, i, access.memory.written, place, 1)
            _advance(sender, 1)


def _write(receiver: Channel, count: int) -> None:
    machine = receiver.machine
    access = _prepare(receiver, count)
    tracks = not access.clean or machine.chunk_written != machine.all_written
    move(access, count, machine.chunk, machine.chunk_written, tracks)
    _advance(receiver, count)
    receiver.remaining -= count
    if receiver.remaining == 0:
        wake(receiver)


def _is_free(receiver: Channel, sender: Channel) -> bool:
    return not receiver.owner or receiver.owner == sender


def hold_routes(sender: Channel) -> None:
    """A packet keeps its route to itself until its last word."""
    for route in sender.current:
        receiver = route.receiver
        receiver.owner = sender if sender.remaining else Channel(0)
        if sender.remaining == 0:
            wake(receiver)


def _send_header(sender: Channel) -> bool:
    for route in sender.current:
        if not _is_free(route.receiver, sender) or route.receiver.fifo_count == FIFO_WORDS:
            return False
    machine = sender.machine
    machine.staging[0] = sender.header
    machine.chunk = machine.staging
    machine.chunk_written = machine.all_written
    sender.header = 0
    for route in sender.current:
        if route.keeps_header:
            _enqueue(route.receiver, sender, 1)
    hold_routes(sender)
    return True


def send(sender: Channel) -> bool:
    """Moves one chunk, if every receiver is ready for it."""
    sender.blocker = Channel(0)
    if not sender.current:
        return False
    if sender.header:
        return _send_header(sender)
    count = min(sender.remaining, CHUNK_WORDS)
    for route in sender.current:
        receiver = route.receiver
        if receiver.phase != Phase.MOVING or receiver.fifo_count or not _is_free(receiver, sender):
            sender.blocker = receiver
            return False
        count = min(count, receiver.remaining)
    if count == 0:
        return False
    started = count > FIFO_WORDS or sender.access.address != 0  # No route holds so much.
    if started:
        for route in sender.current:
            learn_along(sender, route)
    _read(sender, count)
    snapshot = 0
    for route in sender.current:
        if started and route.receiver.group and not sender.group:
            snapshot = _share_clock(sender, route, snapshot)
        else:
            learn_from(route.receiver, sender)
        _write(route.receiver, count)
    if sender.packet:
        hold_routes(sender)
    return True


def _share_clock(sender: Channel, route: Route, snapshot: int) -> int:
    """The sender knows all that its receivers do, so one snapshot of its clock serves them all."""
    receiver = route.receiver
    if not snapshot:
        snapshot = take_snapshot(sender.machine, sender.clock)
    link(receiver, stored(receiver), receiver.group, snapshot)
    route.seen[WINDOW + receiver.lane] = snapshot
    return snapshot


def spill(sender: Channel) -> bool:
    """Moves as many words as the routes themselves can hold."""
    if not sender.current or sender.header:
        return False
    count = sender.remaining
    for route in sender.current:
        room = FIFO_WORDS - route.receiver.fifo_count
        count = min(count, room if _is_free(route.receiver, sender) else 0)
    if count == 0:
        return False
    _read(sender, count)
    for route in sender.current:
        _enqueue(route.receiver, sender, count)
    if sender.packet:
        hold_routes(sender)
    wake(sender)
    return True


def _enqueue(receiver: Channel, sender: Channel, count: int) -> None:
    machine = sender.machine
    copy_bytes(receiver.fifo.at(receiver.fifo_count), machine.chunk, count * WORD)
    written = I64(machine.chunk_written.address)[0] & (1 << count) - 1
    receiver.fifo_written |= written << receiver.fifo_count
    if receiver.fifo_count == 0:
        fill_bytes(receiver.fifo_clock, 0, machine.clock_words * WORD)
    tell(sender, receiver.fifo_clock)
    receiver.fifo_count += count
    wake(receiver)


def receive(receiver: Channel) -> bool:
    """Takes the words that wait in the route. If there are none, it asks its senders for more."""
    count = min(receiver.fifo_count, receiver.remaining)
    for sender in receiver.senders:
        if sender.phase == Phase.MOVING and (not sender.blocker or sender.blocker == receiver):
            wake(sender)
    if count == 0:
        return False
    machine = receiver.machine
    machine.chunk = receiver.fifo
    machine.chunk_written = machine.staging_written
    I64(machine.staging_written.address)[0] = receiver.fifo_written
    learn(receiver, receiver.fifo_clock)
    _write(receiver, count)
    receiver.fifo_count -= count
    receiver.fifo_written >>= count
    for i in range(receiver.fifo_count):
        receiver.fifo[i] = receiver.fifo[i + count]
    return True
