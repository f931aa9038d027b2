"""Vector clocks: what each agent knows of the others' progress.

Each agent counts its own work in epochs, and keeps a clock of the others' epochs that are certain
to have passed. Whether two accesses race then does not depend on the schedule that ran.

A *wide* clock has an entry for every agent. A core that keeps to its own tile forms a `Group` with
the tile's channels, whose clocks are *narrow*: a window on the group's own entries, and links to
snapshots of wide clocks for the rest. A broadcast then costs one snapshot, and each of the tile's
lock operations one cache line. Each agent links its snapshots in a lane of its own, and a later one
has a higher number and holds no less, so links merge by their maximum, as epochs do.
"""

from npuc.dialect.target import WORD
from npuc.simulator.engine.state import (
    LINKS,
    NARROW_WORDS,
    SNAPSHOTS_AT_ONCE,
    WINDOW,
    Agent,
    Group,
    Machine,
    Route,
)
from npuc.simulator.native.primitives import (
    MERGE_WORDS,
    copy_bytes,
    fill_bytes,
    merge_words,
    words_above,
)
from npuc.simulator.native.records import U32


def epoch(agent: Agent) -> int:
    return agent.clock[agent.index]


def stored(agent: Agent) -> U32:
    """The agent's clock from its first stored word on."""
    return agent.clock.at(agent.group.first) if agent.group else agent.clock


def heard(agent: Agent, other: Agent) -> int:
    """The other's last epoch that is known to precede the agent's next."""
    if not agent.group or agent.group == other.group:
        return agent.clock[other.index]
    latest = 0
    for lane in range(LINKS):
        latest = max(latest, _snapshot(agent.machine, stored(agent)[WINDOW + lane])[other.index])
    return latest


def merge_wide(machine: Machine, target: U32, first: U32, second: U32) -> None:
    for i in range(0, machine.clock_words, MERGE_WORDS):
        merge_words(target.at(i), first.at(i), second.at(i), MERGE_WORDS)


def _snapshot(machine: Machine, number: int) -> U32:
    """Number 0 is all zeros."""
    return machine.snapshots.at(number * machine.clock_words)


def take_snapshot(machine: Machine, wide: U32) -> int:
    """Its number, which is good only until the next is taken, unless a clock links to it."""
    if machine.snapshot_count == machine.snapshot_limit:
        _drop_snapshots(machine)
    machine.snapshot_count += 1
    copy_bytes(_snapshot(machine, machine.snapshot_count), wide, machine.clock_words * WORD)
    return machine.snapshot_count


def _drop_snapshots(machine: Machine) -> None:
    """Keeps those that a clock links to, and numbers them anew in the same order."""
    numbers = machine.snapshot_numbers
    fill_bytes(numbers, 0, (machine.snapshot_count + 1) * WORD)
    for start in range(WINDOW, machine.narrow_count * NARROW_WORDS, NARROW_WORDS):
        for i in range(start, start + LINKS if words_above(machine.narrow.at(start), 0) else 0):
            numbers[machine.narrow[i]] = True
    numbers[0] = 0
    kept = 0
    for number in range(1, machine.snapshot_count + 1):
        if numbers[number]:
            kept += 1
            numbers[number] = kept
            if kept != number:
                size = machine.clock_words * WORD
                copy_bytes(_snapshot(machine, kept), _snapshot(machine, number), size)
    for start in range(WINDOW, machine.narrow_count * NARROW_WORDS, NARROW_WORDS):
        for i in range(start, start + LINKS if words_above(machine.narrow.at(start), 0) else 0):
            machine.narrow[i] = numbers[machine.narrow[i]]
    machine.snapshot_count = kept
    machine.snapshot_limit = kept + SNAPSHOTS_AT_ONCE


def link(agent: Agent, narrow: U32, group: Group, number: int) -> None:
    """Adds to a narrow clock a snapshot that holds no less than the agent's earlier ones."""
    merge_words(narrow, narrow, _snapshot(agent.machine, number).at(group.first), WINDOW)
    narrow[WINDOW + agent.lane] = number


def widen_into(machine: Machine, wide: U32, narrow: U32, group: Group) -> None:
    for lane in range(WINDOW, WINDOW + LINKS):
        if narrow[lane]:
            merge_wide(machine, wide, wide, _snapshot(machine, narrow[lane]))
    merge_words(wide.at(group.first), wide.at(group.first), narrow, WINDOW)


def tell(agent: Agent, wide: U32) -> None:
    """Adds what the agent knows to a wide clock."""
    if agent.group:
        widen_into(agent.machine, wide, stored(agent), agent.group)
    else:
        merge_wide(agent.machine, wide, wide, agent.clock)


def learn(agent: Agent, wide: U32) -> None:
    machine = agent.machine
    if not agent.group:
        merge_wide(machine, agent.clock, agent.clock, wide)
        return
    number = take_snapshot(machine, wide)
    tell(agent, _snapshot(machine, number))
    link(agent, stored(agent), agent.group, number)


def learn_from(agent: Agent, other: Agent) -> None:
    machine = agent.machine
    if not agent.group:
        tell(other, agent.clock)
    elif not other.group:
        learn(agent, other.clock)
    else:
        fill_bytes(machine.spare_clock, 0, machine.clock_words * WORD)
        tell(other, machine.spare_clock)
        learn(agent, machine.spare_clock)


def learn_along(sender: Agent, route: Route) -> None:
    """`learn_from` the route's receiver, without the snapshots that came this way before."""
    receiver = route.receiver
    if sender.group or not receiver.group:
        learn_from(sender, receiver)
        return
    narrow = stored(receiver)
    for lane in range(WINDOW, WINDOW + LINKS):
        if narrow[lane] > route.seen[lane]:
            route.seen[lane] = narrow[lane]
            known = _snapshot(sender.machine, narrow[lane])
            merge_wide(sender.machine, sender.clock, sender.clock, known)
    window = sender.clock.at(receiver.group.first)
    merge_words(window, window, narrow, WINDOW)
