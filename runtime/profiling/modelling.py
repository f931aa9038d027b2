"""Keeps a profile's dispatches, and gives them to the timing model when someone asks."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

from npuc.dialect.errors import NpuError
from npuc.dialect.locks import Lock
from npuc.dialect.machines import Machine, machine_like
from npuc.runtime.linking.cost import model_of
from npuc.runtime.linking.demand import Needs
from npuc.runtime.linking.dispatch import Dispatch
from npuc.simulator.timing import DispatchTiming, Mark, Timing, TimingModel

KEPT_STREAM_BYTES = 256 * 2**20  # Beyond this, streams are modelled at once and then dropped.


class Given(NamedTuple):
    """What the device was given. The timing model and the marks are made only when needed."""

    text: str
    stream: bytes
    origin: Hashable  # Of the stream: one with the same origin and bytes is the same dispatch.
    model: Callable[[], TimingModel]
    marks: Callable[[], Sequence[Mark]]
    needs: Sequence[Needs] = ()  # Of all of it, then of each step, if npuc planned it.


def given_by(dispatch: Dispatch, stream: bytes) -> Given:
    """It does not keep the dispatch's buffers alive."""
    text, plan = dispatch.configuration.text, dispatch.stream
    names, locations = dispatch.names, dispatch.locations

    generation = machine_like(dispatch.configuration.target.architecture).generation
    needs = [demand.needs(generation) for demand in (dispatch.whole_demand, *dispatch.demands)]

    def marks() -> list[Mark]:
        return list(map(Mark, plan.launch_ends(), names, locations))

    return Given(text, stream, plan, partial(model_of, text), marks, needs)


def _against(timing: DispatchTiming, whole: Needs, *each: Needs) -> DispatchTiming:
    """With the rooflines of the work that was asked for, in place of what was issued."""
    steps = [
        replace(step, roofline_seconds=min(step.roofline_seconds, needs.seconds(timing.machine)))
        for step, needs in zip(timing.steps, chain(each, repeat(Needs())), strict=False)
    ]
    return replace(timing, steps=tuple(steps), least_seconds=whole.seconds(timing.machine))


@dataclass(eq=False)
class _Entry:
    given: Given | None
    timing: DispatchTiming | None = None

    def model(self, machine: Machine | None, timeline: bool = False) -> DispatchTiming:
        if self.timing is None or (timeline and self.timing.timeline is None):
            if (given := self.given) is None:
                raise NpuError("this profile has too many dispatches for a trace; profile fewer")
            self.timing = given.model().run(given.stream, machine, given.marks(), timeline)
            self.timing = _against(self.timing, *given.needs) if given.needs else self.timing
        return self.timing


class DispatchLog:
    """A stream that is given again with the same bytes is kept and modelled only once."""

    def __init__(self, machine: Machine | None = None) -> None:
        self._machine, self._lock = machine, Lock()
        self._entries: list[_Entry] = []
        self._loads: list[int] = []
        self._latest: dict[Hashable, _Entry] = {}
        self._text: str | None = None
        self._kept_bytes = 0

    def would_load(self, given: Given) -> bool:
        """For calls that do not run. The first finds its configuration loaded."""
        return self._text not in (None, given.text)

    def add(self, given: Given, loads: int) -> None:
        """`loads` counts those of the array so far, with this dispatch's."""
        with self._lock:
            entry = self._latest.get(given.origin)
            if entry is None or entry.given is None or entry.given.stream != given.stream:
                entry = self._latest[given.origin] = _Entry(given)
                self._kept_bytes += len(given.stream)
            if loads > len(self._loads):
                self._loads.append(len(self._entries))
            self._entries.append(entry)
            self._text = given.text
            if self._kept_bytes > KEPT_STREAM_BYTES:
                self._drop_streams()

    def _drop_streams(self) -> None:
        for entry in self._entries:
            try:
                entry.model(self._machine)
            except NpuError:
                break  # The call must not fail. Whoever asks for the time is told.
            entry.given = None
        self._latest, self._kept_bytes = {}, 0

    def timing(self, timeline: bool = False) -> Timing:
        with self._lock:
            timings = tuple(entry.model(self._machine, timeline) for entry in self._entries)
            return Timing(timings, frozenset(self._loads))
