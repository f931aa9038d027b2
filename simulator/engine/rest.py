"""What is done with an array that has come to rest, at the end of a dispatch."""

from npuc.dialect.target import MEMTILE_ROW, SHIM_ROW, WORD
from npuc.simulator.engine.clocks import epoch, link, stored, take_snapshot
from npuc.simulator.engine.core_races import check_transfers
from npuc.simulator.engine.locks import forget_order
from npuc.simulator.engine.state import (
    NARROW_WORDS,
    TASK_RING,
    Channel,
    Machine,
    Phase,
    Rest,
    TileState,
)
from npuc.simulator.native.primitives import (
    copy_bytes,
    fill_bytes,
)
from npuc.simulator.native.records import I64


def check_cores(machine: Machine) -> None:
    """Looks for races with the transfers that no core has yet waited for."""
    for core in machine.cores:
        check_transfers(core, True)


def left_behind(machine: Machine) -> int:
    """A `Rest`, of which `stalls.leftovers` gives the details."""
    rest = Rest.NOTHING
    for place in range(machine.columns * machine.rows):
        tile = machine.tiles[place]
        for number in range(2 * tile.layout.channel_count):
            channel = tile.channels[number]
            if is_stuck(channel) or is_unsynced(channel) or channel.fifo_count:
                return Rest.DATA
            if channel.tokens.value:
                rest = Rest.TOKENS
    return rest


def is_stuck(channel: Channel) -> bool:
    """Whether it is part-way through a transfer, or has a task that should have ended."""
    if channel.phase == Phase.MOVING and (channel.sends or channel.access):
        return True
    task = channel.tasks[channel.finished % TASK_RING]
    waiting = channel.pushed - channel.finished
    return waiting > (task.stream_offset < 0 or task.endless != 0)


def is_unsynced(channel: Channel) -> bool:
    """Whether the host could read its results before they are written."""
    writes_to_host = channel.tile.row == SHIM_ROW and not channel.sends
    return writes_to_host and channel.clock[channel.index] > channel.machine.clock[channel.index]


def end_dispatch(machine: Machine) -> int:
    """Orders all that has happened before all that will. Returns the largest epoch."""
    largest = 0
    for agent in machine.agents:
        machine.clock[agent.index] = epoch(agent)
        largest = max(largest, epoch(agent))
    snapshot = take_snapshot(machine, machine.clock)
    for agent in machine.agents:
        if agent.group:
            link(agent, stored(agent), agent.group, snapshot)
        elif agent != machine:
            copy_bytes(agent.clock, machine.clock, machine.clock_words * WORD)
    return largest


def restart_clocks(machine: Machine) -> None:
    """Forgets all order and all accesses. Only for an array at rest."""
    fill_bytes(machine.narrow, 0, machine.narrow_count * NARROW_WORDS * WORD)
    for agent in machine.agents:
        if not agent.group:
            fill_bytes(agent.clock, 0, machine.clock_words * WORD)
    for core in machine.cores:
        core.stamp = 2
        for watch in core.watches:
            watch.checked = 0
    _forget_accesses(machine.tiles[MEMTILE_ROW].west)
    for place in range(machine.columns * machine.rows):
        tile = machine.tiles[place]
        _forget_accesses(tile)
        for number in range(tile.layout.descriptor_count):
            tile.descriptors[number].end = 0
        for number in range(2 * tile.layout.channel_count):
            channel = tile.channels[number]
            forget_order(channel.queue)
            forget_order(channel.tokens)
            for serial in range(TASK_RING):
                channel.tasks[serial].end = 0


def _forget_accesses(tile: TileState) -> None:
    log = tile.logs
    while log:
        log.count = 0
        log = log.next
    for number in range(tile.layout.lock_count):
        forget_order(tile.locks[number])


def collect_counts(machine: Machine, totals: I64) -> None:
    """Takes from the cores: how many computed, their MACs, and vector and scalar elements."""
    for core in machine.cores:
        totals[0] += core.vector_elements + core.scalar_elements > 0
        totals[1] += core.macs
        totals[2] += core.vector_elements
        totals[3] += core.scalar_elements
        core.macs = 0
        core.vector_elements = 0
        core.scalar_elements = 0
