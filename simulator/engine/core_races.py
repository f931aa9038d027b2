"""Finds a core's races, with transfers and with other cores.

Cores stamp what they touch. The stamps under a transfer are read once: when the core comes to know
that the transfer has ended.
"""

from npuc.dialect.target import WORD
from npuc.simulator.engine.clocks import epoch, heard
from npuc.simulator.engine.patterns import locate
from npuc.simulator.engine.state import (
    GRANULE,
    GRANULE_READS,
    GRANULE_WRITES,
    NEVER,
    PAGE,
    PAGE_TOUCHES,
    SITE_RING,
    WORD_READS,
    WORD_WRITES,
    Access,
    Core,
    Fault,
    Sharing,
    Watch,
    fail,
)
from npuc.simulator.native.primitives import SCAN_WORDS, words_above

_GRANULE_SHIFT = GRANULE.bit_length() - 1
_PAGE_SHIFT = PAGE.bit_length() - 1


def end_epoch(core: Core) -> None:
    """Closes the stretch of a core's work that lies between two lock operations."""
    if core.machine.strict:
        for sharing in core.sharings:
            _check_sharing(core, sharing)
    core.clock[core.index] += 1
    core.stamp = 2 * (epoch(core) + 1)
    core.sites[(epoch(core) + 1) % SITE_RING] = core.site


def check_transfers(core: Core, everything: bool) -> None:
    """Checks the core against the transfers that it knows to have ended, or against all."""
    if core.machine.strict:
        for watch in core.watches:
            if everything or watch.due <= (core.clock[watch.index] if watch.index else 0):
                _check_watch(core, watch, everything)


def _check_watch(core: Core, watch: Watch, everything: bool) -> None:
    log = watch.log
    watch.checked = max(watch.checked, log.count - log.mask - 1)
    watch.due = NEVER
    while watch.checked < log.count:
        access = log.entries[watch.checked & log.mask]
        if not everything and heard(core, log.agent) < access.start + access.length:
            watch.due = access.start + 1 if watch.index else 0
            return
        limit = 2 * watch.known[watch.checked & log.mask] + 1
        if _any_newer(core, access, PAGE_TOUCHES, _PAGE_SHIFT, limit):
            _check_stamps(core, access, True, limit)
            if access.writes:
                _check_stamps(core, access, False, limit)
        watch.checked += 1


def _stamp_at(core: Core, offset: int, writes: bool) -> int:
    stamp = core.stamps[(GRANULE_WRITES if writes else GRANULE_READS) + (offset >> _GRANULE_SHIFT)]
    if stamp & 1:
        return core.stamps[(WORD_WRITES if writes else WORD_READS) + (offset >> 2)]
    return stamp


def _any_newer(core: Core, access: Access, table: int, shift: int, limit: int) -> bool:
    """Whether a table has a stamp above `limit` for any of the access's span."""
    base = access.low * WORD - core.memory.address
    end = (base + access.span * WORD - 1 >> shift) + 1
    newer = 0
    for index in range(base >> shift, end, SCAN_WORDS):
        wanted = (1 << min(end - index, SCAN_WORDS)) - 1
        newer |= words_above(core.stamps.at(table + index), limit) & wanted
    return newer != 0


def _check_stamps(core: Core, access: Access, writes: bool, limit: int) -> None:
    if not _any_newer(
        core, access, GRANULE_WRITES if writes else GRANULE_READS, _GRANULE_SHIFT, limit
    ):
        return
    base = access.low * WORD - core.memory.address
    for position in range(access.done):
        offset = base + locate(access, position) * WORD
        stamp = _stamp_at(core, offset, writes)
        if stamp > limit:
            fail(core, Fault.CORE_RACE, access.address, offset, stamp if writes else -stamp)
            return


def _check_sharing(core: Core, sharing: Sharing) -> None:
    other = sharing.other
    distance = core.memory.address - other.memory.address
    limit = 2 * core.clock[other.index] + 1
    for offset in range(sharing.low, sharing.high, WORD):
        wrote = _stamp_at(core, offset, True) == core.stamp
        if wrote or _stamp_at(core, offset, False) == core.stamp:
            other_wrote = _stamp_at(other, offset + distance, True) > limit
            if other_wrote or (wrote and _stamp_at(other, offset + distance, False) > limit):
                fail(core, Fault.SHARED_RACE, other.address, offset, wrote + 2 * other_wrote)
                return
