"""Turns jobs into dispatches: schedules their launches, places their memory and cuts the stream."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from npuc.dialect.dtypes import i32
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.target import USABLE_STREAM_BYTES
from npuc.runtime.device import Buffer, Configuration
from npuc.runtime.plan.search.candidates import schedule_for
from npuc.runtime.plan.search.split import split_choices
from npuc.runtime.plan.search.staging import regular_launches
from npuc.runtime.plan.stream import Place, Stream, Work
from npuc.runtime.plan.tiles.nest import nest_of
from npuc.runtime.plan.trace.demand import Demand
from npuc.runtime.plan.trace.jobs import Job
from npuc.runtime.plan.trace.launch import Launch, Scalar, copy
from npuc.runtime.plan.trace.program import Program
from npuc.runtime.plan.trace.views import Storage, View
from npuc.runtime.plan.waves.results import DUMP_BYTES
from npuc.runtime.plan.waves.rounds import PlacedWave, Schedule, Span
from npuc.runtime.storage.arena import Arena
from npuc.runtime.storage.memory import MAX_BUFFER_BYTES, MAX_HEAPS
from npuc.runtime.stream.commands import Command

_LEAST_WAVE_BYTES = 512
SLOWEST_CLOCK = 0.8e9  # Hertz, in the lowest power mode.
WORTH_A_PLAN = 100_000  # Cycles. Skipping fewer does not pay for planning again as integers change.
SPLIT_GAIN = 0.9  # Splitting a reduction has to save at least a tenth.


@dataclass(frozen=True)
class Dispatch:
    """One run of the device. Buffer 0 is the scratch buffer, and `heaps` follow it."""

    configuration: Configuration
    stream: Stream
    heaps: tuple[Buffer, ...]
    buffer_sizes: tuple[int, ...]  # As far as the stream reaches into each.
    locations: tuple[SourceLocation | None, ...]  # Of each launch,
    names: tuple[str, ...]  # as are these,
    demands: tuple[Demand, ...] = ()  # and these.
    whole_demand: Demand = field(
        default_factory=Demand
    )  # That of a call's jobs goes with their first dispatch.

    @property
    def commands(self) -> list[Command]:
        return list(self.stream.commands())


class Guard(NamedTuple):
    """The tiles that a launch skips. Its stream serves other integers only if they agree."""

    schedule: Schedule
    scalars: tuple[tuple[int, Scalar], ...]
    cycles: float  # Of the launch.
    spans: tuple[Span, ...] | None

    def holds(self, integers: Mapping[int, int]) -> bool:
        values = {
            i: s.value if s.variable is None else integers[s.variable] for i, s in self.scalars
        }
        return _if_worthwhile(self.schedule.spans(values), self.schedule, self.cycles) == self.spans


def _if_worthwhile(
    spans: tuple[Span, ...] | None, schedule: Schedule, cycles: float
) -> tuple[Span, ...] | None:
    """Masked tiles change no result, so a few are better computed than planned around."""
    if spans is None:
        return None
    kept = sum(end - first for first, end in spans) / (len(spans) * schedule.all_tiles[1])
    return spans if (1 - kept) * cycles > WORTH_A_PLAN else None


def _heaps(launch: Launch) -> set[Buffer]:
    return {heap for access in launch.accesses if (heap := access.storage.root.buffer) is not None}


def _within_reach(job: Job) -> Iterator[Job]:
    """The job, after copies into the scratch buffer of the operands in heaps beyond the fourth."""
    launch = job.launch
    if len(_heaps(launch)) > MAX_HEAPS:
        largest = sorted(launch.reads, key=lambda access: -access.storage.size)
        order = dict.fromkeys(access.storage.root.buffer for access in (*launch.writes, *largest))
        far = [heap for heap in order if heap is not None][MAX_HEAPS:]
        copies = {s: Storage(s.size, s.size, s.size) for s, *_ in launch.reads if s.buffer in far}
        for pair in copies.items():
            words = (View(each, 0, (each.size // i32.size,), (i32.size,), i32) for each in pair)
            yield Job(copy(*words), job.location)
        accesses = (a._replace(storage=copies.get(a.storage, a.storage)) for a in launch.accesses)
        job = replace(job, launch=replace(launch, accesses=tuple(accesses)))
    yield job


class _Scheduled(NamedTuple):
    launch: Launch
    configuration: Configuration
    waves: Sequence[PlacedWave]
    wave_seconds: float
    location: SourceLocation | None
    demand: Demand


class Planner:
    """Plans the jobs of one call, a batch at a time, in one scratch buffer."""

    def __init__(self, program: Program, dispatch_seconds: float | None, prefetch: bool) -> None:
        self._prefetch = prefetch
        self._program, self._dispatch_seconds = program, dispatch_seconds
        self._configuration = next(iter(program.configurations.values()))
        self._arena = Arena(MAX_BUFFER_BYTES)
        self._placed: set[Storage] = set()
        self.pinned: set[int] = set()
        self.guards: set[Guard] = set()
        self._dump = Storage(DUMP_BYTES * program.target.columns, 0, 0)
        self.place(self._dump)

    @property
    def scratch_bytes(self) -> int:
        return self._arena.extent

    def is_placed(self, storage: Storage) -> bool:
        return storage.buffer is not None or storage in self._placed

    def place(self, storage: Storage) -> None:
        if not self.is_placed(storage):
            address = self._arena.take(storage.size)
            if address is None:
                raise NpuError(
                    f"this call's arguments, results and intermediates need more than the "
                    f"{MAX_BUFFER_BYTES} bytes that a device buffer can have; one of them has "
                    f"{storage.size}"
                )
            storage.address = address
            self._placed.add(storage)

    def plan(self, jobs: Sequence[Job], live: set[Storage]) -> list[Dispatch]:
        """Afterwards only the `live` storages keep their memory."""
        reachable = [each for job in jobs for each in _within_reach(job)]
        scheduled = [part for job in reachable for part in self._scheduled(job)]
        last = {a.storage.root: part.launch for part in scheduled for a in part.launch.accesses}
        live = live | {self._dump}
        for storage in self._placed - live - set(last):
            self._free(storage)
        for launch in (part.launch for part in scheduled):
            storages = dict.fromkeys(access.storage.root for access in launch.accesses)
            for storage in storages:
                self.place(storage)
            for storage in storages:
                if last[storage] is launch and storage not in live and storage.buffer is None:
                    self._free(storage)
        dispatches = [each for parts in self._cut(scheduled) for each in self._linked(parts)]
        whole = Demand([job.launch for job in jobs], live)
        return [*(replace(first, whole_demand=whole) for first in dispatches[:1]), *dispatches[1:]]

    def _free(self, storage: Storage) -> None:
        self._placed.remove(storage)
        self._arena.give_back(storage.address, storage.size)

    def _scheduled(self, job: Job) -> Iterator[_Scheduled]:
        program, routine = self._program, job.launch.routine
        self._configuration = program.configurations.get(routine.configuration, self._configuration)
        try:
            best = self._schedules([job.launch])
            for launches in split_choices(job.launch, program.routines, program.target):
                other = self._schedules(launches)
                if sum(cycles for *_, cycles in other) < SPLIT_GAIN * sum(c for *_, c in best):
                    best = other
        except NpuError as error:
            raise NpuError(error.message, job.location) from None
        longest = max(best, key=lambda found: found[2], default=None)
        for launch, schedule, cycles in best:
            used = {argument for band in launch.routine.bands for argument, _ in band.scalars}
            scalars = tuple((argument, launch.scalars[argument]) for argument in sorted(used))
            spans = schedule.spans({argument: scalar.value for argument, scalar in scalars})
            if any(scalar.variable is not None for _, scalar in scalars):
                spans = _if_worthwhile(spans, schedule, cycles)
                self.guards.add(Guard(schedule, scalars, cycles, spans))
            waves = schedule.waves(spans)
            seconds = cycles / SLOWEST_CLOCK / len(waves)
            demand = Demand([job.launch] if longest and launch is longest[0] else [])
            yield _Scheduled(launch, self._configuration, waves, seconds, job.location, demand)

    def _schedules(self, launches: Sequence[Launch]) -> list[tuple[Launch, Schedule, float]]:
        found = []
        for launch in (part for whole in launches for part in regular_launches(whole, self.pinned)):
            schedule, estimate = schedule_for(nest_of(launch), self._configuration)
            found.append((launch, schedule, estimate.cycles))
        return found

    def _cut(
        self, scheduled: Sequence[_Scheduled], most_waves: float = math.inf
    ) -> Iterator[list[_Scheduled]]:
        """Ends a dispatch at another configuration, a fifth heap, or before it grows too long."""
        parts: list[_Scheduled] = []
        heaps: set[Buffer] = set()
        waves, seconds, limit = 0, 0.0, self._dispatch_seconds or math.inf
        for part in scheduled:
            first, own = 0, _heaps(part.launch)
            if parts and (
                parts[-1].configuration is not part.configuration or len(heaps | own) > MAX_HEAPS
            ):
                yield parts
                parts, heaps, waves, seconds = [], set(), 0, 0.0
            for number, wave in enumerate(part.waves):
                if wave.fresh and (waves >= most_waves or seconds >= limit):
                    begun = part._replace(waves=part.waves[first:number], demand=Demand())
                    yield parts + [begun] * (number > first)
                    parts, heaps, first, waves, seconds = [], set(), number, 0, 0.0
                waves, seconds = waves + 1, seconds + part.wave_seconds
            parts.append(part._replace(waves=part.waves[first:]))
            heaps |= own
        if parts:
            yield parts

    def _linked(self, parts: Sequence[_Scheduled]) -> list[Dispatch]:
        """One dispatch, or several if its stream would not fit the driver's heap."""
        waves = sum(len(part.waves) for part in parts)
        size = waves * _LEAST_WAVE_BYTES
        if size <= USABLE_STREAM_BYTES:
            whole = self._dispatch(parts)
            if (size := whole.stream.nbytes) <= USABLE_STREAM_BYTES:
                return [whole]
        pieces = list(self._cut(parts, waves / (size // USABLE_STREAM_BYTES + 1)))
        if len(pieces) == 1:
            raise NpuError("this step's stream cannot be cut to fit the driver", parts[0].location)
        return [dispatch for piece in pieces for dispatch in self._linked(piece)]

    def _dispatch(self, parts: Sequence[_Scheduled]) -> Dispatch:
        reach: dict[Buffer | None, int] = {None: self.scratch_bytes}
        numbers: dict[Buffer | None, int] = {None: 0}
        work = []
        for part in parts:
            places = []
            for access in part.launch.accesses:
                root = access.storage.root
                number = numbers.setdefault(root.buffer, len(numbers))
                reach[root.buffer] = max(reach.get(root.buffer, 0), root.address + root.size)
                places.append(Place(number, access.storage.start + access.offset, access.terms))
            work.append((Work(part.launch, part.waves, part.wave_seconds), places))
        return Dispatch(
            parts[0].configuration,
            Stream(self._program.target, work, Place(0, self._dump.address), self._prefetch),
            tuple(buffer for buffer in numbers if buffer is not None),
            tuple(reach.values()),
            tuple(part.location for part in parts),
            tuple(part.launch.routine.name for part in parts),
            tuple(part.demand for part in parts),
        )
