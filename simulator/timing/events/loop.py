"""Runs the events in the order of their times."""

from npuc.simulator.native.primitives import call_address
from npuc.simulator.timing.events.agenda import acquire, change, next_event, schedule, work
from npuc.simulator.timing.events.processor import step_processor
from npuc.simulator.timing.events.state import (
    Agent,
    Channel,
    Core,
    Kind,
    Lock,
    Model,
    Request,
    Stop,
    halt,
)
from npuc.simulator.timing.events.transfers import step_receiver, step_sender

FUEL = 1 << 26  # Iterations that a core may make inside a function.
MOST_CYCLES = 1 << 32  # Between two lock operations; more is as good as for ever.


def start_agent(agent: Agent, time: int) -> None:
    schedule(agent, time)


def run_events(model: Model, count: int) -> None:
    """Returns after that many, so that Python sees Ctrl-C, or earlier with `model.stop` set."""
    for _ in range(count):
        if not model.event_count:
            halt(model, Stop.STALLED)
        if model.stop:
            return
        agent = next_event(model)
        if agent.kind == Kind.CORE:
            _step_core(Core(agent.address))
        elif agent.kind == Kind.PROCESSOR:
            step_processor(model)
        elif Channel(agent.address).sends:
            step_sender(Channel(agent.address))
        else:
            step_receiver(Channel(agent.address))


def _step_core(core: Core) -> None:
    """Does the lock operation that the core has reached, and runs it to the next."""
    model = core.model
    if core.request == Request.FINISH:
        return
    lock = Lock(model.locks[core.lock % model.lock_count])
    if core.request == Request.ACQUIRE and not acquire(core, lock, core.amount):
        return
    if core.request == Request.RELEASE:
        change(model, lock, core.amount)
    before = core.multiplier_cycles
    core.cycles = 0
    core.fuel = FUEL
    core.request = call_address(core.code, core)
    if core.fuel <= 0:
        halt(core, Stop.RUNAWAY)
    if core.cycles < 0 or core.cycles >= MOST_CYCLES:
        core.request = Request.FINISH
        core.cycles = MOST_CYCLES
    core.latest_multiplier_cycles = core.multiplier_cycles - before
    duration = core.cycles * model.cycle_time
    work(core, duration, model.now + duration)
    schedule(core, model.now + duration)


ENTRIES = (start_agent, run_events)
