"""`explain`: how each step of a call is fused and scheduled, and how long it is modelled to
take.
"""

import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from npuc.dialect.evaluation.program import Program
from npuc.dialect.machines import machine_named
from npuc.dialect.target import MEMTILE
from npuc.runtime.linking.dispatch import Dispatch, Source
from npuc.runtime.profiling.modelling import DispatchLog, given_by
from npuc.simulator.timing.result import Step, joined

MOST_LINES = 12  # Of a step's source.


@dataclass
class _Entry:
    """All the launches of one part, from one line."""

    source: Source
    work_area: int
    timings: list[Step] = field(default_factory=list)


def explanation(program: Program, dispatches: Sequence[Dispatch], machine: str | None) -> str:
    log, entries = (
        DispatchLog(None if machine is None else machine_named(machine)),
        dict[object, _Entry](),
    )
    loads = 0
    for dispatch in dispatches:
        given = given_by(dispatch, dispatch.stream.tobytes())
        loads += log.would_load(given)
        log.add(given, loads)
    timing = log.timing()
    for dispatch, modelled in zip(dispatches, timing.dispatches, strict=True):
        work_area = dispatch.configuration.skeleton.work_bytes
        for source, step in zip(dispatch.sources, modelled.steps, strict=True):
            key = id(source.part), source.location
            entries.setdefault(key, _Entry(source, work_area)).timings.append(step)
    if not entries:
        return "These arguments give the device nothing to do."
    blocks = ["\n".join(_described(program, entry)) for entry in entries.values()]
    count = f"{len(dispatches)} dispatch{'es' * (len(dispatches) > 1)}"
    total = (
        f"In all: {_micro(timing.seconds)} in {count}, modelled for "
        f"{timing.dispatches[0].machine.name}; "
        f"the bound is {_micro(timing.total.roofline_seconds)}.\n"
        f"The model's known error: {timing.known_error}."
    )
    return "\n\n".join([*blocks, total])


def _described(program: Program, entry: _Entry) -> Iterator[str]:
    (part, location, apart), count = entry.source, len(entry.timings)
    step, _, role = part.routine.partition("_tiles")
    what = {"": "", "_merge": ", merging its pieces"}.get(role, ", in pieces")
    what = what if step in program.steps else ", which stages an operand for the DMAs"
    yield f"{step}{what}{f', {count} launches' * (count > 1)}"
    ops = program.steps[step].ops if step in program.steps else []
    computed = [op.location for op in ops if op.name != "npu.sized"]
    places = sorted({(at.file, at.line, at.in_module) for at in (*computed, location) if at})
    for file, line, module in places[:MOST_LINES]:
        text = linecache.getline(file, line).strip()
        yield f"  {file.rpartition('/')[2]}:{line}{module}: {text:.160}"
    usages = [wave.transfers.usage for wave in part.waves if wave.transfers]
    memtile = max(usage.counts.memory + sum(usage.middle) for usage in usages)
    resident = max(usage.middle.operand for usage in usages)
    time = joined(entry.timings, step)
    bound = f"{time.roofline_ratio:,.1f} times its bound, " if time.roofline_seconds else ""
    rows = {
        "ends": f"since {apart}"
        * bool(apart and step in program.steps and role in ("", "_merge", "_last")),
        "loops": part.loops,
        "schedule": str(part.schedule),
        "warning": part.warning,
        "memory": f"{part.work_bytes:,} of a core's {entry.work_area:,} bytes; {memtile:,} of a "
        f"memtile's {MEMTILE.memory_bytes:,}{f', {resident:,} of them resident' * bool(resident)}",
        "time": f"{_micro(time.seconds)}, {bound}limited by {time.limit}",
    }
    yield from (f"  {name:<9} {text}" for name, text in rows.items() if text)


def _micro(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us"
