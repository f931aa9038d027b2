"""Writes a modelled timeline in the Trace Event Format, which ui.perfetto.dev opens."""

import json
import os
from collections.abc import Iterator
from typing import Any

from npuc.dialect.errors import NpuError
from npuc.dialect.target import Tile
from npuc.simulator.design import Port
from npuc.simulator.timing.events.state import SECOND
from npuc.simulator.timing.files import write_text
from npuc.simulator.timing.result import DispatchTiming, Timing

FORMAT_VERSION = 1
_MICROSECONDS = 1e6
_HOST = 0  # The process that holds the next three tracks. Each column is a process too.
_CALLS, _STEPS, _COMMANDS = range(1, 4)
_FIRST_TILE_TRACK = 16

_Event = dict[str, Any]


def write_trace(timing: Timing, path: str | os.PathLike[str]) -> None:
    """The dispatches must have been modelled with a timeline."""
    names = {(_HOST, _CALLS): "host", (_HOST, _STEPS): "steps"}
    events: list[_Event] = []
    start = 0.0
    for number, dispatch in enumerate(timing.dispatches):
        if number in timing.loads:
            seconds = dispatch.machine.generation.configuration_seconds
            events.append(_slice((_HOST, _CALLS), "configuration", start, start + seconds))
            start += seconds
        events.append(_slice((_HOST, _CALLS), "dispatch", start, start + dispatch.seconds))
        events += _dispatch(dispatch, start + dispatch.dispatch_seconds, names)
        start += dispatch.seconds
    about = {"version": FORMAT_VERSION, "times": f"modelled, not measured: {timing.known_error}"}
    trace = {"displayTimeUnit": "ns", "otherData": about, "traceEvents": [*_names(names), *events]}
    write_text(path, json.dumps(trace, separators=(",", ":")))


def _dispatch(
    dispatch: DispatchTiming, start: float, names: dict[tuple[int, int], str]
) -> Iterator[_Event]:
    if dispatch.timeline is None:
        raise NpuError("a trace needs a timeline; run the model with timeline=True")
    begin = start
    for step in dispatch.steps:
        details = {
            "source": str(step.location or ""),
            "limit": step.limit,
            "roofline us": step.roofline_seconds * _MICROSECONDS,
            "DDR bytes": step.ddr_bytes,
        }
        yield _slice((_HOST, _STEPS), step.name, begin, begin + step.seconds) | {"args": details}
        begin += step.seconds
    described = {}
    for number, first, last in dispatch.timeline.tolist():
        if number not in described:
            track, name, activity = _describe(dispatch.tracks[number])
            names[track], described[number] = name, (track, activity)
        yield _slice(*described[number], start + first / SECOND, start + last / SECOND)


def _describe(agent: Tile | Port | None) -> tuple[tuple[int, int], str, str]:
    """Its track, the track's name, and what it does. A tile's tracks stand together."""
    if agent is None:
        return (_HOST, _COMMANDS), "instruction stream", "commands"
    tile = agent.tile if isinstance(agent, Port) else agent
    number = _FIRST_TILE_TRACK * (1 + tile.column * 8 + tile.row)
    if not isinstance(agent, Port):
        return (1 + tile.column, number), str(tile), "compute"
    number += 1 + agent.direction * tile.kind.channels + agent.channel
    return (1 + tile.column, number), str(agent), "send" if agent.direction else "receive"


def _slice(track: tuple[int, int], name: str, start: float, end: float) -> _Event:
    """Both ends are rounded alike, to nanoseconds, so that neighbours do not overlap."""
    first, last = (round(time * _MICROSECONDS, 3) for time in (start, end))
    place = {"pid": track[0], "tid": track[1]}
    return {"ph": "X", "name": name, **place, "ts": first, "dur": round(last - first, 3)}


def _names(names: dict[tuple[int, int], str]) -> Iterator[_Event]:
    for process in sorted({process for process, _ in names}):
        name = "modelled NPU" if process == _HOST else f"column {process - 1}"
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
    for (process, thread), name in sorted(names.items()):
        place = {"pid": process, "tid": thread}
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": name}}
