"""Turns jobs into dispatches: finds their plans, places their memory and cuts the stream."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from npuc.dialect.configurations import Configuration
from npuc.dialect.dtypes import i32
from npuc.dialect.errors import HintWarning, NpuError, SourceLocation
from npuc.dialect.evaluation.launches import Access, Job, Launch, copy_routine
from npuc.dialect.evaluation.program import Program, Requests
from npuc.dialect.evaluation.tape import Tape
from npuc.dialect.evaluation.views import Storage, Terms
from npuc.dialect.machines import SLOWEST_CLOCK
from npuc.dialect.plans import Part
from npuc.dialect.target import USABLE_STREAM_BYTES, WORD
from npuc.dialect.waves import DUMP_BYTES
from npuc.runtime.device import Buffer
from npuc.runtime.linking.demand import Demand
from npuc.runtime.linking.plans import Guard, Plans
from npuc.runtime.linking.stream import Place, Stream, Work
from npuc.runtime.storage.arena import Arena
from npuc.runtime.storage.memory import MAX_BUFFER_BYTES, MAX_HEAPS
from npuc.runtime.stream.commands import Command

_LEAST_WAVE_BYTES = 512


class Source(NamedTuple):
    """What a piece of a dispatch was made from."""

    part: Part
    location: SourceLocation | None
    apart: str


@dataclass(frozen=True)
class Dispatch:
    """One run of the device. Buffer 0 is the scratch buffer, and `heaps` follow it."""

    configuration: Configuration
    stream: Stream
    heaps: tuple[Buffer, ...]
    buffer_sizes: tuple[int, ...]  # As far as the stream reaches into each.
    sources: tuple[Source, ...]
    demands: tuple[Demand, ...]  # One for each source.
    whole_demand: Demand = field(default_factory=Demand)  # A call's goes with its first dispatch.

    @property
    def locations(self) -> tuple[SourceLocation | None, ...]:
        return tuple(source.location for source in self.sources)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(source.part.routine for source in self.sources)

    @property
    def commands(self) -> list[Command]:
        return list(self.stream.commands())


class _Piece(NamedTuple):
    """Work whose memory may not have been placed yet."""

    work: Work
    memories: list[tuple[Storage, int, Terms]]  # For each operand, with an offset.
    configuration: Configuration
    job: Job
    demand: Demand

    @property
    def heaps(self) -> set[Buffer]:
        return {storage.buffer for storage in self.work.storages if storage.buffer is not None}

    def cut(self, first: int, stop: int) -> "_Piece":
        """The work that was asked for goes with the last waves."""
        demand = self.demand if stop == self.work.stop else _NOTHING
        return self._replace(work=self.work._replace(first=first, stop=stop), demand=demand)


_NOTHING = Demand()


def _within_reach(job: Job) -> Iterator[Job]:
    """The job, after copies into the scratch buffer of the operands in heaps beyond the fourth."""
    launch = job.launch
    if len({access.storage.buffer for access in launch.accesses} - {None}) > MAX_HEAPS:
        largest = sorted(launch.reads, key=lambda access: -access.storage.size)
        order = dict.fromkeys(access.storage.root.buffer for access in (*launch.writes, *largest))
        far = [heap for heap in order if heap is not None][MAX_HEAPS:]
        copies = {s: Storage(s.size, s.size, s.size) for s, *_ in launch.reads if s.buffer in far}
        for pair in copies.items():
            words = tuple(Access(each, 0, (WORD,), i32) for each in pair)
            yield Job(
                Launch(copy_routine(i32, 1), (pair[0].size // WORD,), words, {}), job.location
            )
        accesses = (a._replace(storage=copies.get(a.storage, a.storage)) for a in launch.accesses)
        job = job._replace(launch=launch._replace(accesses=tuple(accesses)))
    yield job


class Linker:
    """Links the jobs of one call, a batch at a time, in one scratch buffer."""

    def __init__(
        self, program: Program, plans: Plans, tape: Tape, seconds: float | None, prefetch: bool
    ) -> None:
        """No dispatch should take longer than `seconds`."""
        self._program, self._plans, self._tape = program, plans, tape
        self._seconds, self._prefetch = seconds or math.inf, prefetch
        self._requests = Requests(program, tape.pinned)
        self._arena = Arena(MAX_BUFFER_BYTES)
        self._placed: set[Storage] = set()
        self.guards: set[Guard] = set()
        self._dump = Storage(DUMP_BYTES * program.target.columns, 0, 0)
        self.place(self._dump)

    @property
    def scratch_bytes(self) -> int:
        return self._arena.extent

    def is_placed(self, storage: Storage) -> bool:
        return storage.buffer is not None or storage in self._placed

    def place(self, storage: Storage) -> None:
        if storage.buffer is None and storage not in self._placed:
            address = self._arena.take(storage.size)
            if address is None:
                raise NpuError(
                    f"this call's arguments, results and intermediates need more than the "
                    f"{MAX_BUFFER_BYTES} bytes that a device buffer can have; one of them has "
                    f"{storage.size}"
                )
            storage.address = address
            self._placed.add(storage)

    def link(self, jobs: Sequence[Job], live: set[Storage]) -> list[Dispatch]:
        """Afterwards only the `live` storages keep their memory."""
        pieces = [p for job in jobs for each in _within_reach(job) for p in self._pieces(each)]
        last = {storage: piece for piece in pieces for storage in piece.work.storages}
        live = live | {self._dump}
        for storage in self._placed - live - set(last):
            self._free(storage)
        for piece in pieces:
            storages = [s for s in dict.fromkeys(piece.work.storages) if s.buffer is None]
            for storage in storages:
                self.place(storage)
            for storage in storages:
                if last[storage] is piece and storage not in live:
                    self._free(storage)
        dispatches = [each for group in self._cut(pieces) for each in self._linked(group)]
        whole = Demand([job.launch for job in jobs], live)
        return [*(replace(first, whole_demand=whole) for first in dispatches[:1]), *dispatches[1:]]

    def _free(self, storage: Storage) -> None:
        self._placed.remove(storage)
        self._arena.give_back(storage.address, storage.size)

    def _pieces(self, job: Job) -> Iterator[_Piece]:
        request = self._requests.of(job)
        plan = self._plans.find(request, job, self.guards)
        configuration = self._program.configurations[request.configuration]
        memories = [(a.storage, a.offset // WORD * WORD, a.terms) for a in job.launch.accesses]
        memories += [(Storage(size, size, size), 0, ()) for size in plan.temporaries]
        for template in plan.templates:
            part, waves, own = template.part, len(template.order), []
            for number, operand in zip(part.memories, part.operands, strict=True):
                storage, offset, terms = memories[number]
                own.append((storage, offset + operand.offset, terms))
            roots = [storage.root for storage, _, _ in own]
            seconds = part.cycles / SLOWEST_CLOCK / waves
            work = Work(template, 0, waves, seconds, roots, job.launch.scalars)
            demand = Demand([job.launch]) if template is plan.longest else _NOTHING
            if part.warning and (at := job.location):
                warnings.warn_explicit(part.warning, HintWarning, at.file, at.line)
            yield _Piece(work, own, configuration, job, demand)

    def _cut(
        self, pieces: Sequence[_Piece], most_waves: float = math.inf
    ) -> Iterator[list[_Piece]]:
        """Ends a dispatch at another configuration, a fifth heap, or before it grows too long."""
        group: list[_Piece] = []
        heaps: set[Buffer] = set()
        waves, seconds = 0, 0.0
        for piece in pieces:
            work, own = piece.work, piece.heaps
            if group and (
                group[-1].configuration is not piece.configuration or len(heaps | own) > MAX_HEAPS
            ):
                yield group
                group, heaps, waves, seconds = [], set(), 0, 0.0
            first, each = work.first, work.wave_seconds
            while (
                room := min(most_waves - waves, (self._seconds - seconds) / each)
            ) < work.stop - first:
                full = first + max(math.ceil(room), 0)
                fresh = np.flatnonzero(work.template.order[full : work.stop, 1])
                if not len(fresh):
                    break
                end = full + int(fresh[0])
                yield group + [piece.cut(first, end)] * (end > first)
                group, heaps, first, waves, seconds = [], set(), end, 0, 0.0
            group.append(piece if first == work.first else piece.cut(first, work.stop))
            waves, seconds = waves + work.stop - first, seconds + (work.stop - first) * each
            heaps |= own
        if group:
            yield group

    def _linked(self, pieces: Sequence[_Piece]) -> list[Dispatch]:
        """One dispatch, or several if its stream would not fit the driver's heap."""
        waves = sum(piece.work.stop - piece.work.first for piece in pieces)
        size = waves * _LEAST_WAVE_BYTES
        if size <= USABLE_STREAM_BYTES:
            whole = self._dispatch(pieces)
            if (size := whole.stream.nbytes) <= USABLE_STREAM_BYTES:
                return [whole]
        groups = list(self._cut(pieces, waves / (size // USABLE_STREAM_BYTES + 1)))
        if len(groups) == 1:
            message = "this step's stream cannot be cut to fit the driver"
            raise NpuError(message, pieces[0].job.location)
        return [dispatch for group in groups for dispatch in self._linked(group)]

    def _dispatch(self, pieces: Sequence[_Piece]) -> Dispatch:
        reach: dict[Buffer | None, int] = {None: self.scratch_bytes}
        numbers: dict[Buffer | None, int] = {None: 0}
        work = []
        for piece in pieces:
            places = []
            for root, (storage, offset, terms) in zip(
                piece.work.storages, piece.memories, strict=True
            ):
                number = numbers.setdefault(root.buffer, len(numbers))
                if root.address + root.size > reach.setdefault(root.buffer, 0):
                    reach[root.buffer] = root.address + root.size
                places.append(Place(number, storage.start + offset, terms))
            work.append((piece.work, places))
        dump = Place(0, self._dump.address)
        return Dispatch(
            pieces[0].configuration,
            Stream(self._program.target, work, dump, self._prefetch, self._tape.values),
            tuple(buffer for buffer in numbers if buffer is not None),
            tuple(reach.values()),
            tuple(Source(p.work.template.part, p.job.location, p.job.apart) for p in pieces),
            tuple(piece.demand for piece in pieces),
        )
