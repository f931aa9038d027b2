"""Runs the agents until none can go on. The entry points of the engine are all here.

The cores' state is larger than the host's caches. So a broadcast waits until nothing else can run
and then fills all its receivers' buffers, and a core does that much work at each visit.
"""

from npuc.dialect.target import MEMTILE_ROW, SHIM_ROW, WORD
from npuc.simulator.engine.channels import push, step_channel
from npuc.simulator.engine.clocks import epoch, link, stored, take_snapshot
from npuc.simulator.engine.commands import step_stream
from npuc.simulator.engine.locks import acquire, forget_order, release
from npuc.simulator.engine.races import check_transfers, end_epoch
from npuc.simulator.engine.state import (
    DEFERRED_RING,
    FUEL,
    NARROW_WORDS,
    TASK_RING,
    Agent,
    Channel,
    Core,
    Fault,
    Kind,
    Lock,
    Machine,
    Pause,
    Phase,
    Rest,
    Tile,
    draw,
    fail,
    make_ready,
    wake,
)
from npuc.simulator.engine.streams import spill
from npuc.simulator.native.primitives import (
    FLUSH_SUBNORMALS,
    call_address,
    copy_bytes,
    fill_bytes,
    float_control,
    set_float_control,
)
from npuc.simulator.native.records import I64
from npuc.simulator.registers import ENABLE

_STEP_FUEL = 32
# When only spinning cores are left, they get so many turns: many while the stream waits for them,
# and few after its end. Work that never ends gets so many refills of fuel after it.
_PATIENT_ROUNDS, _LAST_ROUNDS, _LAST_REFILLS = 1 << 16, 64, 256


def run(machine: Machine) -> None:
    """Runs to quiescence or to the first fault, with subnormals flushed as on the array."""
    control = float_control()
    set_float_control(control | FLUSH_SUBNORMALS)
    machine.fuel = FUEL
    machine.idle_rounds = 0
    refills = 0
    wake(machine)
    while not machine.fault and refills < _LAST_REFILLS:
        if machine.ready_count == 0 and not _recall(machine) and not _unstick(machine):
            break
        chosen = machine.ready_count - 1  # The newest, whose data is still in the cache.
        machine.fuel -= _STEP_FUEL
        if machine.fuel < 0:
            machine.fuel = FUEL
            refills += machine.position >= machine.end
            _run_signal_handlers(machine)
            _recall(machine)
            chosen = 0
        if machine.random:
            chosen = draw(machine) % machine.ready_count
        _step(_take(machine, chosen))
    set_float_control(control)


def _recall(machine: Machine) -> bool:
    """Makes the agent ready that has been deferred longest, if there is one."""
    if machine.deferred_taken == machine.deferred_count:
        return False
    make_ready(machine, Agent(machine.deferred[machine.deferred_taken % DEFERRED_RING]))
    machine.deferred_taken += 1
    return True


def _take(machine: Machine, chosen: int) -> Agent:
    agent = Agent(machine.ready[chosen])
    machine.ready_count -= 1
    for i in range(chosen, machine.ready_count):
        machine.ready[i] = machine.ready[i + 1]
    agent.scheduled = False
    return agent


def _step(agent: Agent) -> None:
    machine = agent.machine
    if agent.kind == Kind.CHANNEL:
        step_channel(Channel(agent.address))
    elif agent.kind == Kind.CORE:
        core = Core(agent.address)
        if core.control != ENABLE:
            return
        core.fuel = machine.fuel
        core.pause = call_address(core.code, core)
        machine.fuel = core.fuel
        if core.pause != Pause.BLOCKED:
            end_epoch(core)
    else:
        step_stream(machine)


def _unstick(machine: Machine) -> bool:
    for channel in machine.channels:
        if channel.sends and channel.phase == Phase.MOVING:
            spill(channel)
    _recall(machine)
    if machine.ready_count == 0 and not machine.awaited and machine.position < machine.end:
        wake(machine)
    machine.idle_rounds += 1
    if machine.idle_rounds < (_PATIENT_ROUNDS if machine.position < machine.end else _LAST_ROUNDS):
        for core in machine.cores:
            if core.pause == Pause.SPINNING:
                wake(core)
    return machine.ready_count > 0


def _run_signal_handlers(machine: Machine) -> None:
    """Lets Python see Ctrl-C, and keeps the exception for the caller of `run`."""
    signals = machine.signals
    if signals:
        held = call_address(signals.take_interpreter)
        if call_address(signals.run_handlers) & 0xFFFFFFFF:
            error = signals.error
            call_address(signals.fetch_error, error, error.at(1), error.at(2))
            machine.fault = Fault.INTERRUPTED
        call_address(signals.leave_interpreter, held)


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


def _forget_accesses(tile: Tile) -> None:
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


def start_cores(machine: Machine) -> None:
    for core in machine.cores:
        wake(core)


def start_task(channel: Channel, descriptor: int, runs: int) -> None:
    push(channel, descriptor, runs, False, -1)


def core_acquire(core: Core, lock: Lock, wanted: int) -> bool:
    """False if the core has to pause, and ask again when it is resumed."""
    machine = core.machine
    end_epoch(core)
    if machine.random and draw(machine) & 1:
        wake(core)
        return False
    if not acquire(core, lock, wanted):
        return False
    check_transfers(core, False)
    return not machine.fault


def core_release(core: Core, lock: Lock, units: int) -> bool:
    end_epoch(core)
    release(core, lock, units)
    return not core.machine.fault


def core_refuel(core: Core) -> bool:
    core.fuel = FUEL
    _run_signal_handlers(core.machine)
    return not core.machine.fault


def core_fail(core: Core, fault: int, function: int, site: int, address: int) -> None:
    fail(core, fault, function, site, address)


ENTRIES = (
    run,
    check_cores,
    left_behind,
    end_dispatch,
    restart_clocks,
    collect_counts,
    start_cores,
    start_task,
    core_acquire,
    core_release,
    core_refuel,
    core_fail,
)
