"""Finds two transfers of one word, one of them a write, that nothing orders.

Transfers are logged whole, and compared by their patterns.
"""

from npuc.dialect.target import WORD
from npuc.simulator.engine.clocks import epoch, heard
from npuc.simulator.engine.moving import all_set
from npuc.simulator.engine.patterns import locate, run_left
from npuc.simulator.engine.state import (
    Access,
    Fault,
    Log,
    Memory,
    Pattern,
    TileState,
    fail,
)
from npuc.simulator.native.primitives import copy_bytes

_SPARSE = 64  # A pattern that spans this many times its length is not worth scanning whole.


def open_access(
    owner: TileState, log: Log, pattern: Pattern, memory: Memory, first: int, writes: bool
) -> Access:
    """Logs an access that is about to move its first word."""
    low = memory.data.address // WORD + first
    if not log.listed:
        log.listed = True
        log.writes = writes
        log.low = low
        log.next = owner.logs
        owner.logs = log
    agent = log.agent
    entry = log.count & log.mask
    log.count += 1
    access = log.entries[entry]
    copy_bytes(access, pattern, Pattern.SIZE)
    access.agent = agent
    access.memory = memory
    access.first = first
    access.low = low
    if low < log.low or low + pattern.span > log.high:
        _extend(owner, log, access)
    access.start = epoch(agent)
    log.end = epoch(agent) + pattern.length
    access.done = 0
    access.writes = writes
    access.clean = (
        (pattern.rank > 0 or not writes)  # Or else the bits are written sooner than read.
        and pattern.span <= _SPARSE * pattern.length
        and all_set(memory.written, first, pattern.span)
    )
    access.suspect = False
    for watch in log.watches:
        watch.known[entry] = agent.clock[watch.core.index]
        watch.due = min(watch.due, access.start + 1 if watch.index else 0)
    if log.crowded and agent.machine.strict:
        compare(owner, access, 0)
    return access


def _extend(owner: TileState, log: Log, access: Access) -> None:
    log.low = min(log.low, access.low)
    log.high = max(log.high, access.low + access.span)
    other = owner.logs
    while other:
        if other != log and other.low < log.high and log.low < other.high:
            other.crowded = True
            log.crowded = True
        other = other.next


def compare(owner: TileState, access: Access, count: int) -> None:
    """Checks the access's next `count` words. With none, marks the accesses that may overlap."""
    log = owner.logs
    while log:
        if (
            (access.writes or log.writes)
            and log.agent != access.agent
            and log.low < access.low + access.span
            and access.low < log.high
        ):
            _compare_log(log, access, count)
        log = log.next


def _compare_log(log: Log, access: Access, count: int) -> None:
    known = heard(access.agent, log.agent)
    for age in range(min(log.count, log.mask + 1) if log.end > known else 0):
        other = log.entries[log.count - 1 - age & log.mask]
        if other.start + other.length <= known:
            return
        if _may_overlap(access, other):
            access.suspect = True
            other.suspect = True
            _compare_words(access, count, other, max(known - other.start, 0))


def _may_overlap(a: Access, b: Access) -> bool:
    if a.low >= b.low + b.span or b.low >= a.low + a.span:
        return False
    return not (_interleaved(a, b) or _interleaved(b, a))


def _interleaved(a: Access, b: Access) -> bool:
    """Whether the two keep to different columns of a matrix whose pitch is a stride of `a`."""
    return (
        (a.rank > 0 and _apart(a, b, a.stride0))
        or (a.rank > 1 and _apart(a, b, a.stride1))
        or (a.rank > 2 and _apart(a, b, a.stride2))
    )


def _apart(a: Access, b: Access, pitch: int) -> bool:
    distance = (b.low % pitch + pitch - a.low % pitch) % pitch
    return _width(a, pitch) <= distance and distance + _width(b, pitch) <= pitch


def _width(access: Access, pitch: int) -> int:
    width = access.run + (access.size0 - 1) * (access.stride0 % pitch)
    width += (access.size1 - 1) * (access.stride1 % pitch)
    width += (access.size2 - 1) * (access.stride2 % pitch)
    return width + (access.size3 - 1) * (access.stride3 % pitch)


def _compare_words(access: Access, count: int, other: Access, position: int) -> None:
    """Compares the next `count` words with those that `other` has moved from `position` on."""
    while count and position < other.done:
        start = other.low + locate(other, position)
        run = run_left(other, position, other.done)
        runs = 1
        if run == other.run:  # Take what is left of the innermost loop at once.
            runs = min(other.size0 - position // run % other.size0, (other.done - position) // run)
        word = _shared_word(access, count, start, run, runs, other.stride0 if runs > 1 else run)
        if word:
            fail(access.agent, Fault.TRANSFER_RACE, access.address, other.address, word * WORD)
            return
        position += run * runs


def _shared_word(access: Access, count: int, start: int, run: int, runs: int, stride: int) -> int:
    """One of the access's next `count` words that lies in those evenly spaced runs, or 0."""
    position = access.done
    while position < access.done + count:
        low = access.low + locate(access, position)
        length = run_left(access, position, access.done + count)
        nearest = max(low - start - run + stride, 0) // stride  # The first to end after `low`.
        if nearest < runs and start + nearest * stride < low + length:
            return max(start + nearest * stride, low)
        position += length
    return 0
