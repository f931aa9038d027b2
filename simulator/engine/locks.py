"""Locks, and the order of events that they establish.

Each agent counts its own work in epochs, and keeps a vector clock of the others' epochs that are
certain to have passed. Whether two accesses race then does not depend on the schedule that ran.
"""

from npuc.dialect.target import MAX_LOCK_VALUE, WORD
from npuc.simulator.engine.state import HISTORY, Agent, Fault, Lock, Machine, fail, wake
from npuc.simulator.native.primitives import MERGE_WORDS, copy_bytes, merge_words
from npuc.simulator.native.records import U32


def merge(machine: Machine, target: U32, first: U32, second: U32) -> None:
    for i in range(0, machine.clock_words, MERGE_WORDS):
        merge_words(target.at(i), first.at(i), second.at(i))


def learn(agent: Agent, clock: U32) -> None:
    merge(agent.machine, agent.clock, agent.clock, clock)


def epoch(agent: Agent) -> int:
    return agent.clock[agent.index]


def _clock_of(machine: Machine, lock: Lock, entry: int) -> U32:
    return lock.clocks.at(entry * machine.clock_words)


def acquire(agent: Agent, lock: Lock, wanted: int) -> bool:
    """Takes `-wanted` units, or waits for exactly `wanted` if that is not negative.

    If it must wait, the agent is woken when the lock changes, and has to ask again.
    """
    if lock.value < -wanted or (wanted >= 0 and lock.value != wanted):
        if not agent.awaited:
            agent.awaited = lock
            agent.wanted = wanted
            agent.next_waiter = lock.waiters
            lock.waiters = agent
        return False
    lock.last_taker = agent
    entry = -1
    if wanted < 0:
        entry = _take_units(lock, -wanted)
    elif lock.used:
        entry = lock.newest
    if entry >= 0:
        learn(agent, _clock_of(agent.machine, lock, entry))
    return True


def _take_units(lock: Lock, units: int) -> int:
    """Takes the oldest units. Returns the entry of the last release needed, or -1."""
    lock.value -= units
    free = min(units, lock.untracked)
    lock.untracked -= free
    units -= free
    entry = -1
    while units > 0:
        entry = (lock.newest + HISTORY + 1 - lock.count) % HISTORY
        taken = min(units, lock.units[entry])
        units -= taken
        lock.units[entry] -= taken
        if lock.units[entry] == 0:
            lock.count -= 1
    return entry


def give(agent: Agent, lock: Lock, units: int) -> None:
    """Adds units, with no upper limit, and wakes whoever waits."""
    machine = agent.machine
    previous = _clock_of(machine, lock, lock.newest)
    if lock.count == 0:
        lock.units[lock.newest] = 0
        lock.count = 1
    elif lock.count < HISTORY:
        lock.newest = (lock.newest + 1) % HISTORY
        lock.units[lock.newest] = 0
        lock.count += 1
    clock = _clock_of(machine, lock, lock.newest)
    if lock.used:
        merge(machine, clock, previous, agent.clock)
    else:
        copy_bytes(clock, agent.clock, machine.clock_words * WORD)
    lock.used = True
    lock.units[lock.newest] += units
    lock.value += units
    lock.last_giver = agent
    while lock.waiters:
        waiter = lock.waiters
        lock.waiters = waiter.next_waiter
        waiter.awaited = Lock(0)
        wake(waiter)


def release(agent: Agent, lock: Lock, units: int) -> None:
    value = lock.value + units
    if value < 0 or value > MAX_LOCK_VALUE:
        fail(agent, Fault.LOCK_RANGE, lock.address, value, 0)
        return
    if units < 0:
        _take_units(lock, -units)
    give(agent, lock, max(units, 0))


def overwrite(agent: Agent, lock: Lock, value: int) -> None:
    release(agent, lock, value - lock.value)


def forget_order(lock: Lock) -> None:
    lock.untracked = lock.value
    lock.count = 0
    lock.used = False


def stop_waiting(agent: Agent) -> None:
    lock = agent.awaited
    if not lock:
        return
    agent.awaited = Lock(0)
    if lock.waiters == agent:
        lock.waiters = agent.next_waiter
        return
    earlier = lock.waiters
    while earlier.next_waiter != agent:
        earlier = earlier.next_waiter
    earlier.next_waiter = agent.next_waiter
