"""Counts what the calls inside a `with profile()` do."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import zip_longest

from npuc.dialect.errors import NpuError
from npuc.dialect.locks import Lock
from npuc.dialect.machines import Machine, machine_named
from npuc.runtime.profiling.modelling import DispatchLog, Given
from npuc.simulator.timing import Timing, write_picture, write_trace


@dataclass
class Profile:
    """Device figures are counted by the simulator as it runs. A real NPU gives none of them.

    - `compilations` and `dispatches`; `configurations`, which counts loads of the array.
    - `cores`: the most that computed in one dispatch.
    - `macs`: of matrix products, with the padding of partial tiles.
    - `ddr_bytes_by_column`, and `packed_bytes` of weights that the host had to pack.
    - `host_seconds`: measured CPU time in the calls, without the simulator's and the timing
      model's.

    A profile keeps its calls' streams, and models them only when asked. It adds up all its
    dispatches, so the devices of a mesh count one after the other.
    """

    compilations: int = 0
    packed_bytes: int = 0  # Of weights that the host had to pack.
    dispatches: int = 0
    configurations: int = 0  # Loads of the array.
    cores: int = 0  # The most that computed in one dispatch.
    macs: int = 0
    vector_elements: int = 0  # Of floating-point and tensor-integer arithmetic.
    scalar_elements: int = 0
    ddr_bytes_by_column: list[int] = field(default_factory=list)
    runs: bool = True  # Otherwise the calls are only planned and modelled.
    log: DispatchLog = field(default_factory=DispatchLog, repr=False, compare=False)
    # Measured CPU time in the calls, without the simulation and this profile's own modelling.
    host_seconds: float = field(default=0.0, compare=False)

    @property
    def timing(self) -> Timing:
        """The timing model's account of the dispatches so far. It is worked out when asked for.

        It has `steps` in order, `lines` by source line, `total`, `dispatch_seconds`,
        `configuration_seconds` and `table()`.
        """
        return self.log.timing()

    @property
    def modelled_seconds(self) -> float:
        """Device time by the timing model, with the dispatches and the loads of the array."""
        return self.timing.seconds

    @property
    def roofline_seconds(self) -> float:
        """The least time for the arguments' needed bytes, the results, and unpadded products."""
        return self.timing.total.roofline_seconds

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the modelled timeline, for Perfetto.

        It has a track for each core and DMA channel, the steps and the firmware. Pauses under
        1/20,000 of a dispatch are not shown.
        """
        write_trace(self.log.timing(timeline=True), path)

    def save_picture(self, path: str | os.PathLike[str]) -> None:
        """Draws the array as SVG, in the configuration that is modelled to work longest.

        It shows each tile's load and memory, and each flow from its source to its ends. Hovering
        gives buffers and channels. The switches in between are chosen later, by mlir-aie's router.
        """
        write_picture(self.timing, path)

    @property
    def ddr_bytes(self) -> int:
        """Moved by the shim DMAs, in both directions."""
        return sum(self.ddr_bytes_by_column)

    @property
    def vector_share(self) -> float:
        """The part of the cores' arithmetic that ran on vectors, or 0 if there was none."""
        return self.vector_elements / (self.vector_elements + self.scalar_elements or 1)

    def __str__(self) -> str:
        rows = {
            "compilations": f"{self.compilations:,}",
            "dispatches": f"{self.dispatches:,}",
            "configurations": f"{self.configurations:,}",
            "cores": f"{self.cores}",
            "DDR bytes": f"{self.ddr_bytes:,}",
            "MACs": f"{self.macs:,}",
            "vector share": f"{self.vector_share:.2%}",
        }
        if not self.runs:  # The simulator has counted nothing.
            rows = {name: rows[name] for name in ("compilations", "dispatches", "configurations")}
        rows["host time"] = f"{self.host_seconds * 1e3:,.1f} ms"
        try:
            rows["modelled time"] = f"{self.modelled_seconds * 1e3:,.3f} ms"
            note = f"(the model's known error: {self.timing.known_error})"
        except NpuError as error:
            note = f"no modelled time: {error}"
        width = max(map(len, rows.values()))
        return "\n".join([*(f"{name:<16}{value:>{width}}" for name, value in rows.items()), note])


_open: ContextVar[tuple[Profile, ...]] = ContextVar("npuc.profiles", default=())
_on_host = ContextVar("npuc.on_host", default=False)
_adding = Lock()  # Threads that run in copies of one context share its profiles.


@contextmanager
def profile(machine: Machine | str | None = None, run: bool = True) -> Iterator[Profile]:
    """Counts the calls inside, in this thread. Profiles may nest, and each sees all its calls.

    Times are modelled for `machine`, or else for the target's usual one. Without `run`, calls are
    only planned and modelled: they write nothing and give zeros, and no outer profile sees them.

    Indices that the device would compute are then zeros too, and the first configuration counts as
    loaded. Reset a language model afterwards, since its cache was not filled. `machine` is a name,
    or a `Machine` of your own.
    """
    log = DispatchLog(None if machine is None else machine_named(machine))
    counts = Profile(runs=run and calls_run(), log=log)
    outer = () if calls_run() and not run else _open.get()
    token = _open.set((*outer, counts))
    try:
        yield counts
    finally:
        _open.reset(token)


def open_profiles() -> tuple[Profile, ...]:
    return _open.get()


def calls_run() -> bool:
    profiles = _open.get()
    return not profiles or profiles[-1].runs


@contextmanager
def host_time(counted: bool = True) -> Iterator[None]:
    """Whether this thread's CPU time inside is the host's. The innermost block decides."""
    outer, profiles, start = _on_host.get(), _open.get(), time.thread_time()
    token = _on_host.set(counted)
    try:
        yield
    finally:
        _on_host.reset(token)
        seconds = (counted - outer) * (time.thread_time() - start)
        with _adding:
            for counts in profiles:
                counts.host_seconds += seconds


def record_stream(given: Given) -> None:
    """Keeps what the device was given, or would have been, for the timing model."""
    for counts in _open.get():
        if not counts.runs:
            counts.dispatches += 1
            counts.configurations += counts.log.would_load(given)
        counts.log.add(given, counts.configurations)


def record(
    *,
    compilations: int = 0,
    packed_bytes: int = 0,
    dispatches: int = 0,
    configurations: int = 0,
    cores: int = 0,
    macs: int = 0,
    vector_elements: int = 0,
    scalar_elements: int = 0,
    ddr_bytes_by_column: Sequence[int] = (),
) -> None:
    """Adds to every open profile. Of `cores`, each keeps the largest."""
    with _adding:
        for counts in _open.get():
            counts.compilations += compilations
            counts.packed_bytes += packed_bytes
            counts.dispatches += dispatches
            counts.configurations += configurations
            counts.cores = max(counts.cores, cores)
            counts.macs += macs
            counts.vector_elements += vector_elements
            counts.scalar_elements += scalar_elements
            columns = zip_longest(counts.ddr_bytes_by_column, ddr_bytes_by_column, fillvalue=0)
            counts.ddr_bytes_by_column = [sum(pair) for pair in columns]
