"""Moves words, and the bits that say which are written, in the order of a pattern."""

from npuc.dialect.target import WORD
from npuc.simulator.engine.patterns import locate, run_left
from npuc.simulator.engine.state import Access
from npuc.simulator.native.primitives import copy_bytes
from npuc.simulator.native.records import I64, U8, U32

_BITS_AT_ONCE = 56  # What one unaligned 64-bit load always holds.


def all_set(bits: U8, start: int, count: int) -> bool:
    groups = I64(bits.address)
    last = start + count - 1
    missing = ~groups[start >> 6] & -1 << (start & 63)
    if start >> 6 == last >> 6:
        return missing << 63 - (last & 63) == 0
    group = (start >> 6) + 1
    while group + 4 <= last >> 6 and not missing:
        missing = ~(groups[group] & groups[group + 1] & groups[group + 2] & groups[group + 3])
        group += 4
    for i in range(group, min(group + 4, last >> 6)):
        missing |= ~groups[i]
    return missing | ~groups[last >> 6] << 63 - (last & 63) == 0


def copy_bits(target: U8, to: int, source: U8, start: int, count: int) -> None:
    if (to | start | count) & 7 == 0 and count > _BITS_AT_ONCE:
        copy_bytes(target.at(to >> 3), source.at(start >> 3), count >> 3)
        return
    groups = I64(target.address)
    while count > 0:
        taken = min(min(count, _BITS_AT_ONCE), 64 - (to & 63))
        mask = (1 << taken) - 1 << (to & 63)
        bits = I64(source.address + (start >> 3))[0] >> (start & 7) << (to & 63)
        groups[to >> 6] = groups[to >> 6] & ~mask | bits & mask
        to += taken
        start += taken
        count -= taken


def _copy_short(
    target: U32, target_step: int, source: U32, step: int, run: int, count: int
) -> None:
    """Inlined where `run` is a constant, so that each copy is a few instructions."""
    for i in range(0, count - 3, 4):
        to = target.at(i * target_step)
        start = source.at(i * step)
        copy_bytes(to, start, run * WORD)
        copy_bytes(to.at(target_step), start.at(step), run * WORD)
        copy_bytes(to.at(2 * target_step), start.at(2 * step), run * WORD)
        copy_bytes(to.at(3 * target_step), start.at(3 * step), run * WORD)
    for i in range(count & -4, count):
        copy_bytes(target.at(i * target_step), source.at(i * step), run * WORD)


def _copy_long(target: U32, source: U32, count: int) -> None:
    """For a target that is not in the cache, this loop is quicker than the C library's copy."""
    whole = count & -32
    for i in range(0, whole, 32):
        copy_bytes(target.at(i), source.at(i), 32 * WORD)
    for i in range(whole, count):
        target[i] = source[i]


def _copy_runs(target: U32, target_step: int, source: U32, step: int, run: int, count: int) -> None:
    if run == 4:
        _copy_short(target, target_step, source, step, 4, count)
        return
    if run == 16:
        _copy_short(target, target_step, source, step, 16, count)
        return
    if run == 32:
        _copy_short(target, target_step, source, step, 32, count)
        return
    if run < 4:
        for i in range(count):
            for j in range(run):
                target[i * target_step + j] = source[i * step + j]
        return
    if run % 8 == 0 and run <= 128:
        for i in range(count):
            for j in range(0, run, 8):
                copy_bytes(target.at(i * target_step + j), source.at(i * step + j), 8 * WORD)
        return
    for i in range(count):
        copy_bytes(target.at(i * target_step), source.at(i * step), run * WORD)


def move(access: Access, count: int, words: U32, written: U8, tracks: bool) -> None:
    """Moves the access's next `count` words to or from `words`, and if it `tracks`, their bits."""
    memory = access.memory
    if access.rank == 0 and access.writes:
        _copy_long(memory.data.at(access.first + access.done), words, count)
        if tracks:
            copy_bits(memory.written, access.first + access.done, written, 0, count)
    else:
        _move_runs(access, count, words, written, tracks)


def _move_runs(access: Access, count: int, words: U32, written: U8, tracks: bool) -> None:
    memory = access.memory
    moved = 0
    while moved < count:
        position = access.done + moved
        place = access.first + locate(access, position)
        run = run_left(access, position, access.done + count)
        runs = 1
        rows = 1
        if run == access.run:  # Take whole runs along the innermost loop, or whole such loops.
            step = position // run
            runs = min((count - moved) // run, access.size0 - step % access.size0)
            if runs == access.size0:
                left = access.size1 - step // runs % access.size1
                rows = min((count - moved) // (run * runs), left)
        for _ in range(rows):
            if access.writes:
                _copy_runs(memory.data.at(place), access.stride0, words.at(moved), run, run, runs)
            else:
                _copy_runs(words.at(moved), run, memory.data.at(place), access.stride0, run, runs)
            if tracks:
                _move_bits(access, place, written, moved, run, runs)
            place += access.stride1
            moved += run * runs


def _set_short_runs(bits: U8, place: int, stride: int, run: int, runs: int) -> None:
    for i in range(runs):
        start = place + i * stride
        group = I64(bits.address + (start >> 3))
        mask = (1 << run) - 1 << (start & 7)
        if group[0] & mask != mask:  # Nearly always they are set already.
            group[0] |= mask


def _gather_short_runs(
    target: U8, to: int, bits: U8, place: int, stride: int, run: int, runs: int
) -> None:
    """Stores the bits of several runs together. It may clear those after the last."""
    at_once = _BITS_AT_ONCE // run
    for first in range(0, runs, at_once):
        count = min(at_once, runs - first)
        group = 0
        for i in range(count):
            start = place + (first + i) * stride
            group |= (
                I64(bits.address + (start >> 3))[0] >> (start & 7) & (1 << run) - 1
            ) << i * run
        start = to + first * run
        cell = I64(target.address + (start >> 3))
        cell[0] = cell[0] & (1 << (start & 7)) - 1 | group << (start & 7)


def _move_bits(access: Access, place: int, written: U8, moved: int, run: int, runs: int) -> None:
    shadow = access.memory.written
    if access.writes and run < 32 and written == access.agent.machine.all_written:
        _set_short_runs(shadow, place, access.stride0, run, runs)
        return
    if not access.writes and run < 32:
        _gather_short_runs(written, moved, shadow, place, access.stride0, run, runs)
        return
    for i in range(runs):
        if access.writes:
            copy_bits(shadow, place + i * access.stride0, written, moved + i * run, run)
        else:
            copy_bits(written, moved + i * run, shadow, place + i * access.stride0, run)
