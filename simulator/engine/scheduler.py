"""Runs the agents until none can go on.

The cores' state is larger than the host's caches. So a broadcast waits until nothing else can run
and then fills all its receivers' buffers, and a core does that much work at each visit.
"""

from npuc.simulator.engine.channels import push, step_channel
from npuc.simulator.engine.commands import step_stream
from npuc.simulator.engine.core_races import check_transfers, end_epoch
from npuc.simulator.engine.locks import acquire, release
from npuc.simulator.engine.state import (
    DEFERRED_RING,
    FUEL,
    Agent,
    Channel,
    Core,
    Fault,
    Kind,
    Lock,
    Machine,
    Pause,
    Phase,
    draw,
    fail,
    make_ready,
    wake,
)
from npuc.simulator.engine.streams import spill
from npuc.simulator.native.primitives import (
    FLUSH_SUBNORMALS,
    call_address,
    float_control,
    set_float_control,
)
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
