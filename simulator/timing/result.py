"""What the model finds: times, and the resources that limit them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import SourceLocation
from npuc.dialect.machines import FLUSH_BANDWIDTH, Machine
from npuc.dialect.target import Tile
from npuc.simulator.design import Design, Port

CORES, DDR, STREAMS, COMMANDS = "cores", "DDR", "streams", "commands"
RESOURCES = (CORES, DDR, STREAMS, COMMANDS)
LATENCY = "latency"  # The limit when no resource is busy for even half of the time.
KNOWN_ERROR = "median 7%, worst 40% on published designs held out of its fit"
CODE_ERROR = "median 11%, worst 51% on code that Peano has built"


class Mark(NamedTuple):
    """A step ends when the instruction processor reaches this byte of the stream."""

    offset: int
    name: str = ""
    location: SourceLocation | None = None


@dataclass(frozen=True)
class Step:
    """A stretch of modelled time, and what the array did in it."""

    name: str
    location: SourceLocation | None
    seconds: float
    busy: Mapping[str, float]  # Seconds, by resource: of the busiest core, channel or part of DDR.
    ddr_bytes: int
    macs: int
    roofline_seconds: float  # For those products on all cores or those bytes, whichever is longer.
    functions: Mapping[str, float] = field(default_factory=dict)  # Seconds in the busiest core.

    @property
    def limit(self) -> str:
        busiest = max(RESOURCES, key=self.busy.__getitem__)
        return busiest if self.busy[busiest] >= self.seconds / 2 else LATENCY

    @property
    def roofline_ratio(self) -> float:
        """How many times longer the step takes than its roofline."""
        return self.seconds / self.roofline_seconds if self.roofline_seconds else float("inf")


def joined(steps: Sequence[Step], name: str, location: SourceLocation | None = None) -> Step:
    """Steps that run one after the other, as one."""
    functions: Counter[str] = Counter()
    for step in steps:
        functions.update(step.functions)
    return Step(
        name,
        location,
        sum(step.seconds for step in steps),
        {resource: sum(step.busy[resource] for step in steps) for resource in RESOURCES},
        sum(step.ddr_bytes for step in steps),
        sum(step.macs for step in steps),
        sum(step.roofline_seconds for step in steps),
        dict(functions.most_common()),
    )


@dataclass(frozen=True, eq=False)
class DispatchTiming:
    """One instruction stream on a configuration that is loaded already."""

    design: Design
    machine: Machine
    steps: tuple[Step, ...]
    busy: Mapping[Tile | Port, float]  # Seconds, of each core and each channel that worked.
    spanned_bytes: Mapping[Tile, int]  # Of each tile's memory, by its descriptors.
    tracks: tuple[Tile | Port | None, ...]  # None is the instruction processor.
    timeline: Array | None  # If asked for: rows of (track, start, end), in femtoseconds.
    stream_bytes: int = 0
    least_seconds: float | None = None  # For the work that was asked for, where that is known.

    @property
    def roofline_seconds(self) -> float:
        issued = sum(step.roofline_seconds for step in self.steps)
        return issued if self.least_seconds is None else self.least_seconds

    @property
    def dispatch_seconds(self) -> float:
        """The flush of the whole stream, and the driver's and the firmware's round trip."""
        return self.stream_bytes / FLUSH_BANDWIDTH + self.machine.dispatch_seconds

    @property
    def seconds(self) -> float:
        """From the host's call to its return."""
        return self.dispatch_seconds + sum(step.seconds for step in self.steps)


@dataclass(frozen=True, eq=False)
class Timing:
    """Modelled device time. Nothing in it was measured on an NPU; see `known_error`."""

    dispatches: tuple[DispatchTiming, ...]
    loads: frozenset[int] = frozenset()  # The dispatches that first load their configuration.

    @property
    def seconds(self) -> float:
        return self.configuration_seconds + sum(each.seconds for each in self.dispatches)

    @property
    def configuration_seconds(self) -> float:
        machines = [self.dispatches[number].machine for number in self.loads]
        return sum(machine.generation.configuration_seconds for machine in machines)

    @property
    def dispatch_seconds(self) -> float:
        """The streams' flushes, and the driver's and the firmware's round trips."""
        return sum(each.dispatch_seconds for each in self.dispatches)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for each in self.dispatches for step in each.steps)

    @cached_property
    def total(self) -> Step:
        """All steps together, without dispatches and loads."""
        least = sum(each.roofline_seconds for each in self.dispatches)
        return replace(joined(self.steps, "all steps"), roofline_seconds=least)

    @property
    def known_error(self) -> str:
        """That of generated code if the cores limit most of the time, or else that of transfers."""
        in_cores = sum(step.seconds for step in self.steps if step.limit == CORES)
        return CODE_ERROR if 2 * in_cores > self.total.seconds else KNOWN_ERROR

    @cached_property
    def lines(self) -> tuple[Step, ...]:
        """The steps of each name and source line together, the longest first."""
        groups: dict[tuple[str, SourceLocation | None], list[Step]] = {}
        for step in self.steps:
            groups.setdefault((step.name, step.location), []).append(step)
        lines = [joined(steps, *key) for key, steps in groups.items()]
        return tuple(sorted(lines, key=lambda line: -line.seconds))

    def table(self, steps: Iterable[Step] | None = None, functions: int = 3) -> str:
        """By default a row for each line. It names the `functions` that take the cores longest."""
        head = ["step", "source", "modelled us", "limit", *RESOURCES, "x roofline", "core time"]
        chosen = list(self.lines if steps is None else steps)
        rows = [
            head,
            *(_row(step, functions) for step in chosen + [self.total] * (len(chosen) > 1)),
        ]
        for name, count, seconds in (
            ("dispatches", len(self.dispatches), self.dispatch_seconds),
            ("configurations", len(self.loads), self.configuration_seconds),
            ("total", "", self.seconds),
        ):
            rows.append([name, str(count), f"{seconds * 1e6:,.1f}", *[""] * (len(head) - 3)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = "<<><>>>>><"
        lines = [
            "  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, aligns, widths, strict=True))
            for row in rows
        ]
        machines = ", ".join(dict.fromkeys(each.machine.name for each in self.dispatches))
        note = f"Modelled{' for ' * bool(machines)}{machines}. Known error: {self.known_error}."
        return "\n".join([*(line.rstrip() for line in lines), note])

    def __str__(self) -> str:
        return self.table()


def _row(step: Step, functions: int) -> list[str]:
    place, seconds = step.location, step.seconds or 1.0
    longest = sorted(step.functions.items(), key=lambda pair: -pair[1])[:functions]
    return [
        step.name,
        f"{place.file.rpartition('/')[2]}:{place.line}{place.in_module}" if place else "",
        f"{step.seconds * 1e6:,.1f}",
        step.limit,
        *(f"{step.busy[resource] / seconds:.0%}" for resource in RESOURCES),
        f"{step.roofline_ratio:,.2f}" if step.roofline_seconds else "",
        ", ".join(f"{name} {spent / seconds:.0%}" for name, spent in longest),
    ]
