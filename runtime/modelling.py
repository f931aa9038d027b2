"""Keeps a profile's dispatches, and gives them to the timing model when someone asks."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.machines import Machine
from npuc.runtime.cache import DiskCodeCache
from npuc.runtime.device import Configuration
from npuc.runtime.plan.dispatch import Dispatch
from npuc.runtime.plan.stream import Stream
from npuc.simulator.timing import DispatchTiming, Mark, Timing, TimingModel

KEPT_STREAM_BYTES = 256 * 2**20  # Beyond this, streams are modelled at once and then dropped.


@lru_cache(maxsize=16)
def _model_of(text: str) -> TimingModel:
    return TimingModel(text, cache=DiskCodeCache())


class _Given(NamedTuple):
    """A dispatch without its buffers. `stream` is patched by later calls, and `data` is not."""

    configuration: Configuration
    data: bytes
    stream: Stream
    names: tuple[str, ...]
    locations: tuple[SourceLocation | None, ...]


@dataclass(eq=False)
class _Entry:
    given: _Given | None
    timing: DispatchTiming | None = None

    def model(self, machine: Machine | None, timeline: bool = False) -> DispatchTiming:
        if self.timing is None or (timeline and self.timing.timeline is None):
            if (given := self.given) is None:
                raise NpuError("this profile has too many dispatches for a trace; profile fewer")
            marks = map(Mark, given.stream.launch_ends(), given.names, given.locations)
            model = _model_of(given.configuration.text)
            self.timing = model.run(given.data, machine, list(marks), timeline)
        return self.timing


class DispatchLog:
    """A stream that is given again with the same bytes is kept and modelled only once."""

    def __init__(self, machine: Machine | None = None) -> None:
        self._machine, self._lock = machine, threading.Lock()
        self._entries: list[_Entry] = []
        self._loads: list[int] = []
        self._latest: dict[Stream, _Entry] = {}
        self._configuration: Configuration | None = None
        self._kept_bytes = 0

    def would_load(self, configuration: Configuration) -> bool:
        """For calls that do not run. The first finds its configuration loaded."""
        return self._configuration not in (None, configuration)

    def add(self, dispatch: Dispatch, data: bytes, loads: int) -> None:
        """`loads` counts those of the array so far, with this dispatch's."""
        with self._lock:
            entry = self._latest.get(dispatch.stream)
            if entry is None or entry.given is None or entry.given.data != data:
                parts = dispatch.stream, dispatch.names, dispatch.locations
                entry = _Entry(_Given(dispatch.configuration, data, *parts))
                self._latest[dispatch.stream] = entry
                self._kept_bytes += len(data)
            if loads > len(self._loads):
                self._loads.append(len(self._entries))
            self._entries.append(entry)
            self._configuration = dispatch.configuration
            if self._kept_bytes > KEPT_STREAM_BYTES:
                for entry in self._entries:
                    entry.model(self._machine)
                    entry.given = None
                self._latest, self._kept_bytes = {}, 0

    def timing(self, timeline: bool = False) -> Timing:
        with self._lock:
            timings = tuple(entry.model(self._machine, timeline) for entry in self._entries)
            return Timing(timings, frozenset(self._loads))
