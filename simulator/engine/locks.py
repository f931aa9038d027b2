"""Locks, which carry clocks from those who release them to those who acquire them."""

from npuc.dialect.target import MAX_LOCK_VALUE, WORD
from npuc.simulator.engine.clocks import link, merge_wide, stored, take_snapshot, widen_into
from npuc.simulator.engine.state import (
    HISTORY,
    NARROW_WORDS,
    Agent,
    Fault,
    Lock,
    Machine,
    fail,
    wake,
)
from npuc.simulator.native.primitives import copy_bytes, fill_bytes, merge_words
from npuc.simulator.native.records import I64, U32, field_offset

_UNITS = field_offset(Lock, "units0")


def _units(lock: Lock) -> I64:
    return I64(lock.address + _UNITS)


def _clock_of(machine: Machine, lock: Lock, entry: int) -> U32:
    return lock.clocks.at(entry * (NARROW_WORDS if lock.group else machine.clock_words))


def _hand_over(agent: Agent, lock: Lock, clock: U32) -> None:
    """The agent learns one of the lock's clocks. One in a group has only that group's locks."""
    if agent.group:
        merge_words(stored(agent), stored(agent), clock, NARROW_WORDS)
    elif lock.group:
        widen_into(agent.machine, agent.clock, clock, lock.group)
    else:
        merge_wide(agent.machine, agent.clock, agent.clock, clock)


def _record(agent: Agent, lock: Lock, clock: U32, previous: U32) -> None:
    """Makes the lock's newest clock, from the one before and the agent's."""
    machine = agent.machine
    if agent.group:
        merge_words(clock, previous, stored(agent), NARROW_WORDS)
    elif lock.group:
        number = take_snapshot(machine, agent.clock)
        merge_words(clock, previous, previous, NARROW_WORDS)
        link(agent, clock, lock.group, number)
    elif lock.used:
        merge_wide(machine, clock, previous, agent.clock)
    else:
        copy_bytes(clock, agent.clock, machine.clock_words * WORD)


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
    entry = -1
    if wanted < 0:
        entry = _take_units(lock, -wanted)
    elif lock.used:
        entry = lock.newest
    if entry >= 0:
        _hand_over(agent, lock, _clock_of(agent.machine, lock, entry))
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
        taken = min(units, _units(lock)[entry])
        units -= taken
        _units(lock)[entry] -= taken
        if _units(lock)[entry] == 0:
            lock.count -= 1
    return entry


def give(agent: Agent, lock: Lock, units: int) -> None:
    """Adds units, with no upper limit, and wakes whoever waits."""
    machine = agent.machine
    previous = _clock_of(machine, lock, lock.newest)
    if lock.count == 0:
        _units(lock)[lock.newest] = 0
        lock.count = 1
    elif lock.count < HISTORY:
        lock.newest = (lock.newest + 1) % HISTORY
        _units(lock)[lock.newest] = 0
        lock.count += 1
    _record(agent, lock, _clock_of(machine, lock, lock.newest), previous)
    lock.used = True
    _units(lock)[lock.newest] += units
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
    if lock.group:
        fill_bytes(lock.clocks, 0, HISTORY * NARROW_WORDS * WORD)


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
