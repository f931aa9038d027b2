"""Moves words from a sender to its receivers, a chunk at a time.

A chunk starts when all receivers are ready for it, so the slowest holds a broadcast back. It ends
when the stream has carried it and, at a shim, DDR has served it.
"""

from npuc.dialect.target import SHIM_ROW, WORD
from npuc.simulator.engine.state import FIFO_WORDS
from npuc.simulator.native.primitives import copy_bytes
from npuc.simulator.native.records import U32
from npuc.simulator.timing.events import control_data, ddr
from npuc.simulator.timing.events.agenda import schedule, work
from npuc.simulator.timing.events.state import (
    CHUNK_WORDS,
    DDR_CHUNK_WORDS,
    Channel,
    Phase,
    Route,
)
from npuc.simulator.timing.events.tasks import finish_descriptor, prepare


def step_sender(sender: Channel) -> None:
    if sender.chunk:
        _finish_chunk(sender)
    elif not prepare(sender) or (sender.phase == Phase.STARTING and not _open_routes(sender)):
        return
    if sender.position < sender.length:
        _start_chunk(sender)
        return
    for route in sender.routes:
        if route.receiver.owner == sender:
            route.receiver.owner = Channel(0)
            if route.packet >= 0:
                _wake_senders(route.receiver, sender)
    finish_descriptor(sender)


def step_receiver(receiver: Channel) -> None:
    if not prepare(receiver):
        return
    receiver.phase = Phase.MOVING
    waiting = receiver.fifo_count
    if waiting or not receiver.length:
        staging = receiver.model.staging
        copy_bytes(staging, receiver.fifo, waiting * WORD)
        receiver.fifo_count = 0
        _deliver_few(receiver, staging, waiting, receiver.fifo_carries)
    _wake_senders(receiver, Channel(0))


def _wake_senders(receiver: Channel, other_than: Channel) -> None:
    for sender in receiver.senders:
        if sender != other_than and sender.phase >= Phase.STARTING:
            schedule(sender, receiver.model.now)


def _is_taken(sender: Channel, route: Route) -> bool:
    return route.packet < 0 or route.packet == sender.packet


def _open_routes(sender: Channel) -> bool:
    """Claims the receivers for a whole descriptor, and sends a packet's header."""
    routes = 0
    for route in sender.routes:
        if _is_taken(sender, route):
            routes += 1
            full = sender.packet >= 0 and route.receiver.fifo_count >= FIFO_WORDS
            if route.receiver.owner or full:
                return False
    for route in sender.routes:
        if _is_taken(sender, route):
            route.receiver.owner = sender
            if sender.packet >= 0 and route.keeps_header:
                _deliver_few(route.receiver, sender.model.staging, 1, False)
    if routes:
        sender.phase = Phase.MOVING
    return routes > 0


def _room(receiver: Channel) -> int:
    return receiver.length - receiver.position if receiver.phase == Phase.MOVING else 0


def _start_chunk(sender: Channel) -> None:
    model = sender.model
    left = sender.length - sender.position
    words = min(left, DDR_CHUNK_WORDS if sender.tile.row == SHIM_ROW else CHUNK_WORDS)
    for route in sender.routes:
        receiver = route.receiver
        if receiver.owner == sender:
            # The few words that a route holds matter only where they let a descriptor end.
            if left > _room(receiver) + FIFO_WORDS - receiver.fifo_count:
                words = min(words, _room(receiver))
            if receiver.tile.row == SHIM_ROW:
                words = min(words, DDR_CHUNK_WORDS)
    if not words:
        return
    duration = words * model.word_time
    end = model.now + duration
    if sender.tile.row == SHIM_ROW:
        end = max(end, ddr.request(sender, words))
    for route in sender.routes:
        receiver = route.receiver
        if receiver.owner == sender and receiver.tile.row == SHIM_ROW and _room(receiver):
            end = max(end, ddr.request(receiver, min(words, _room(receiver))))
    for route in sender.routes:
        if route.receiver.owner == sender:
            work(route.receiver, duration, end)
    work(sender, duration, end)
    sender.chunk = words
    schedule(sender, end)


def _finish_chunk(sender: Channel) -> None:
    staging = sender.model.staging
    if sender.carries:
        control_data.gather(sender, staging, sender.chunk)
    for route in sender.routes:
        if route.receiver.owner == sender:
            _deliver(route.receiver, staging, sender.chunk, sender.carries)
    sender.position += sender.chunk
    sender.chunk = 0
    sender.model.progress += 1


def _deliver_few(receiver: Channel, values: U32, count: int, carries: int) -> None:
    """A header, or what a route held. They load DDR, but nobody waits for that."""
    if receiver.tile.row == SHIM_ROW:
        ddr.request(receiver, min(count, _room(receiver)))
    _deliver(receiver, values, count, carries)


def _deliver(receiver: Channel, values: U32, count: int, carries: int) -> None:
    """What the receiver has no room for stays in its route."""
    taken = min(count, _room(receiver))
    if carries:
        control_data.scatter(receiver, values, taken)
    receiver.position += taken
    if receiver.tile.row == SHIM_ROW:
        receiver.model.ddr_bytes[0] += taken * WORD
    if count > taken:
        receiver.fifo_carries = carries | (receiver.fifo_carries if receiver.fifo_count else 0)
        copy_bytes(receiver.fifo.at(receiver.fifo_count), values.at(taken), (count - taken) * WORD)
        receiver.fifo_count += count - taken
    if receiver.phase == Phase.MOVING and receiver.position == receiver.length:
        finish_descriptor(receiver)
