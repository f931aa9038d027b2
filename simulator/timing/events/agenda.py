"""The queue of events, the locks on which agents wait, and the record of when they work."""

from npuc.simulator.timing.events.state import LATEST, Agent, Lock, Model, Stop, halt


def schedule(agent: Agent, time: int) -> None:
    """Has the agent act at that time, unless it is due already."""
    if agent.scheduled:
        return
    agent.scheduled = True
    model = agent.model
    if time >= LATEST:
        halt(agent, Stop.RUNAWAY)
    events = model.events
    hole = model.event_count
    model.event_count += 1
    while hole and events[(hole - 1) // 2 * 2] > time:
        parent = (hole - 1) // 2
        events[2 * hole] = events[2 * parent]
        events[2 * hole + 1] = events[2 * parent + 1]
        hole = parent
    events[2 * hole] = time
    events[2 * hole + 1] = agent.address


def next_event(model: Model) -> Agent:
    """Moves the clock to the earliest event, and takes it off the queue."""
    events = model.events
    agent = Agent(events[1])
    agent.scheduled = False
    model.now = events[0]
    model.event_count -= 1
    last = model.event_count
    hole = 0
    while 2 * hole + 1 < last:
        child = 2 * hole + 1
        if child + 1 < last and events[2 * child + 2] < events[2 * child]:
            child += 1
        if events[2 * child] >= events[2 * last]:
            break
        events[2 * hole] = events[2 * child]
        events[2 * hole + 1] = events[2 * child + 1]
        hole = child
    events[2 * hole] = events[2 * last]
    events[2 * hole + 1] = events[2 * last + 1]
    return agent


def acquire(agent: Agent, lock: Lock, wanted: int) -> bool:
    """Takes n for -n, and looks for exactly n otherwise. Failing that, waits for a change."""
    if lock.value + wanted >= 0 if wanted < 0 else lock.value == wanted:
        if wanted < 0:
            change(agent.model, lock, wanted)
        return True
    if not agent.awaited:
        agent.awaited = lock
        agent.next_waiter = lock.waiters
        lock.waiters = agent
    return False


def change(model: Model, lock: Lock, amount: int) -> None:
    lock.value += amount
    while lock.waiters:
        waiter = lock.waiters
        lock.waiters = waiter.next_waiter
        waiter.awaited = Lock(0)
        schedule(waiter, model.now)


def work(agent: Agent, duration: int, end: int) -> None:
    """Notes that the agent is occupied from now to `end`, and is busy for `duration` of that."""
    model = agent.model
    agent.busy += duration
    agent.busy_until = model.now + duration
    if not model.spans:
        return
    full = model.span_count >= model.span_limit
    if not agent.span or (model.now - agent.span.end > model.span_gap and not full):
        agent.span = model.spans[model.span_count]
        model.span_count += 1
        agent.span.agent = agent.index
        agent.span.start = model.now
    agent.span.end = end
