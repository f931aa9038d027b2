"""Joins waves into the instruction stream of one dispatch.

For each wave the stream writes the descriptors and starts the tasks, waits for the wave before it,
and only then starts the shim tasks that touch what that wave touched. So the next weights load
while this step still computes. Without `prefetch`, the wait comes first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from npuc.dialect.dtypes import Array, DType
from npuc.dialect.skeleton import WRITE_CHANNEL
from npuc.dialect.target import Direction, Target
from npuc.runtime.interpreter import functions
from npuc.runtime.plan.code.instructions import Immediate
from npuc.runtime.plan.trace.launch import Launch
from npuc.runtime.plan.trace.views import Storage, Terms
from npuc.runtime.plan.waves.resources import Usage
from npuc.runtime.plan.waves.results import DUMP
from npuc.runtime.plan.waves.rounds import PlacedWave
from npuc.runtime.plan.waves.transfers import ShimTask
from npuc.runtime.plan.waves.wave import Built, Wave
from npuc.runtime.stream import encoder
from npuc.runtime.stream.commands import Command, PatchAddress, Sync, WriteMemory


class Place(NamedTuple):
    """Where a transfer's tensor starts: a host buffer's number and a byte offset."""

    buffer: int
    offset: int
    terms: Terms = ()


class Work(NamedTuple):
    """Waves of one launch, and about how long each takes."""

    launch: Launch
    waves: Sequence[PlacedWave]
    wave_seconds: float


@dataclass(frozen=True)
class _Fragment:
    """Encoded commands whose addresses and scalars are yet to be filled in."""

    commands: tuple[Command, ...]
    words: Array
    count: int
    patches: Array  # Rows of (word, transfer, offset).
    scalars: tuple[tuple[int, Immediate], ...]  # Each after its 16-bit position.


class _Parts(NamedTuple):
    before: _Fragment  # Before the wait for the previous wave.
    after: _Fragment
    wait: _Fragment  # For this wave.
    usage: Usage


@lru_cache(maxsize=2048)
def _built(wave: Wave, end: int) -> Built:
    return wave.build(end)


@lru_cache(maxsize=2048)
def _parts(wave: Wave, end: int, held: frozenset[int], hurried: bool = False) -> _Parts:
    """A `hurried` wave starts on its inputs first, and gets its result stream while it computes."""
    transfers, inputs, scalars = _built(wave, end)
    early: list[Command] = []
    late: list[Command] = []
    hurried |= bool(transfers.usage.middle.results)
    blocked = set()  # A channel's tasks keep their order.
    for number, command in enumerate(transfers.setup):
        waits_now = hurried and number >= inputs
        if isinstance(command, ShimTask):
            command, indices = command
            channel = (command.column, command.direction, command.channel)
            if indices & held:
                blocked.add(channel)
            waits_now |= channel in blocked
        (late if waits_now else early).append(command)
    waits = [Sync(column, Direction.S2MM, WRITE_CHANNEL) for column in range(transfers.columns)]
    before, after, wait = (_fragment(c, scalars, wave.tiling.target) for c in (early, late, waits))
    return _Parts(before, after, wait, transfers.usage)


def _fragment(
    commands: Sequence[Command], scalars: list[tuple[int, Immediate]], target: Target
) -> _Fragment:
    plain = [c._replace(buffer=0, offset=0) if isinstance(c, PatchAddress) else c for c in commands]
    encoded = encoder.encode(plain, target)
    located = list(zip(commands, encoded.positions.tolist(), strict=True))
    patches = [(at, c.buffer, c.offset) for c, at in located if isinstance(c, PatchAddress)]
    fields = tuple(
        (2 * (at + encoder.MEMORY_DATA_WORD) + offset // 2, argument)
        for command, at in located
        if isinstance(command, WriteMemory)
        for offset, argument in scalars
    )
    table = np.array(patches, np.int64).reshape(-1, 3)
    return _Fragment(tuple(commands), encoded.words, encoded.count, table, fields)


class Stream:
    """The stream of a dispatch. `patch` moves what follows the call's integers."""

    def __init__(
        self,
        target: Target,
        work: Sequence[tuple[Work, Sequence[Place]]],
        dump: Place,
        prefetch: bool,
    ) -> None:
        self._fragments: list[tuple[_Fragment, int]] = []  # Each with the number of its launch.
        places: list[tuple[int, int, int]] = []  # Rows of (buffer, offset, launch's transfer).
        starts: list[int] = []  # For each fragment, its first row of `places`.
        terms: list[Terms] = [()]
        previous: _Parts | None = None
        running: Launch | None = None
        running_seconds = 0.0
        for number, ((launch, waves, seconds), bases) in enumerate(work):
            first = len(terms)
            terms += [base.terms for base in bases]
            for wave, offsets, _ in waves:
                held = (
                    _hazards(launch, running) if running and running is not launch else frozenset()
                )
                end = 0 if previous is None else 1 - previous.usage.end
                hurried = bool(held) and running_seconds < seconds
                parts = _parts(wave, end, held, hurried)
                if previous and not (prefetch and parts.usage.can_follow(previous.usage)):
                    parts = _parts(wave, end, frozenset())
                    order = [previous.wait, parts.before, parts.after]
                else:
                    order = [parts.before, *([previous.wait] if previous else []), parts.after]
                places.append((dump.buffer, dump.offset, 0))  # DUMP is the row before the first.
                for fragment in order:
                    waiting = previous is not None and fragment is previous.wait
                    self._fragments.append((fragment, number - (waiting and running is not launch)))
                    starts.append(len(places))
                places += [
                    (base.buffer, base.offset + offset, first + i)
                    for i, (base, offset) in enumerate(zip(bases, offsets, strict=True))
                ]
                previous, running, running_seconds = parts, launch, seconds
        if previous:
            self._fragments.append((previous.wait, len(work) - 1))
            starts.append(0)
        self._link(target, [w.launch for w, _ in work], np.array(places, np.int64), starts, terms)

    def _link(
        self,
        target: Target,
        launches: list[Launch],
        places: Array,
        starts: list[int],
        terms: list[Terms],
    ) -> None:
        assert DUMP == -1
        fragments = [fragment for fragment, _ in self._fragments]
        lengths = np.array([len(fragment.words) for fragment in fragments])
        self._positions = encoder.HEADER_WORDS + np.cumsum(lengths) - lengths
        header = encoder.header(target, sum(f.count for f in fragments), int(lengths.sum()))
        self._words = np.concatenate([header, *(fragment.words for fragment in fragments)])

        counts = [len(fragment.patches) for fragment in fragments]
        patches = np.concatenate([fragment.patches for fragment in fragments])
        at = patches[:, 0] + np.repeat(self._positions, counts)
        buffers, bases, owners = places[patches[:, 1] + np.repeat(starts, counts)].T
        self._words[at + encoder.PATCH_BUFFER_WORD] = buffers
        self._words[at + encoder.PATCH_OFFSET_WORD] = bases + patches[:, 2]

        self._offset_words: dict[int, tuple[Array, Array]] = {}
        for variable in {variable for entry in terms for variable, _ in entry}:
            steps = np.array([sum(s for v, s in entry if v == variable) for entry in terms])[owners]
            moved = steps != 0
            self._offset_words[variable] = (at[moved] + encoder.PATCH_OFFSET_WORD, steps[moved])
        fields: dict[int, dict[DType, list[int]]] = {}
        for (fragment, number), position in zip(
            self._fragments, self._positions.tolist(), strict=True
        ):
            for field, (argument, dtype) in fragment.scalars:
                value, follows = launches[number].scalars[argument]
                self._set_fields(2 * position + field, value, dtype)
                if follows is not None:
                    fields.setdefault(follows, {}).setdefault(dtype, []).append(
                        2 * position + field
                    )
        self._scalar_fields = {
            variable: [(np.array(found), dtype) for dtype, found in by_type.items()]
            for variable, by_type in fields.items()
        }

    def _set_fields(self, at: int | Array, value: int, dtype: DType) -> None:
        halves = self._words.view(np.uint16)
        if dtype.kind == "float":
            value = int(functions.scalar(value, dtype).view(np.uint32))
        halves[at], halves[at + 1] = value & 0xFFFF, value >> 16 & 0xFFFF

    def patch(self, variable: int, old: int, new: int) -> None:
        if variable in self._offset_words:
            at, steps = self._offset_words[variable]
            self._words[at] = self._words[at] + steps * (new - old)
        for at, dtype in self._scalar_fields.get(variable, ()):
            self._set_fields(at, new, dtype)

    @property
    def nbytes(self) -> int:
        return int(self._words.nbytes)

    def tobytes(self) -> bytes:
        return self._words.tobytes()

    def launch_at(self, offset: int) -> int:
        """The number of the launch that the command at this byte of the stream belongs to."""
        fragment = int(np.searchsorted(self._positions, offset // 4, side="right")) - 1
        return self._fragments[max(fragment, 0)][1]

    def launch_ends(self) -> list[int]:
        """For each launch, the byte that follows its last command."""
        ends = [*(4 * self._positions[1:]).tolist(), self._words.nbytes]
        last = {number: end for (_, number), end in zip(self._fragments, ends, strict=True)}
        return [last.get(number, 0) for number in range(max(last, default=-1) + 1)]

    def commands(self) -> Iterator[Command]:
        """The same stream as commands."""
        for (fragment, _), position in zip(self._fragments, self._positions.tolist(), strict=True):
            words = self._words[position:]
            patches = iter(fragment.patches[:, 0].tolist())
            start = 0
            for command in fragment.commands:
                if isinstance(command, PatchAddress):
                    at = next(patches)
                    buffer, offset = words[
                        [at + encoder.PATCH_BUFFER_WORD, at + encoder.PATCH_OFFSET_WORD]
                    ]
                    yield command._replace(buffer=int(buffer), offset=int(offset))
                elif isinstance(command, WriteMemory):  # These come first.
                    start += encoder.MEMORY_DATA_WORD
                    length = len(command.data) // 4
                    yield command._replace(data=words[start : start + length].tobytes())
                    start += length
                else:
                    yield command


def _hazards(launch: Launch, running: Launch) -> frozenset[int]:
    """The transfers of `launch` that must wait until `running` has ended."""
    written = [access.storage.root for access in running.writes]
    touched = written + [access.storage.root for access in running.reads]
    reads = len(launch.reads)
    return frozenset(
        index
        for index, access in enumerate(launch.accesses)
        if any(
            _overlap(access.storage.root, other)
            for other in (written if index < reads else touched)
        )
    )


def _overlap(a: Storage, b: Storage) -> bool:
    return (
        a.buffer is b.buffer and a.address < b.address + b.size and b.address < a.address + a.size
    )
