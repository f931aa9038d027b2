"""Runs one instruction stream through the event engine, and reads its counters at each mark."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.machines import Machine
from npuc.dialect.target import Tile
from npuc.simulator import stream as commands
from npuc.simulator.arena import R
from npuc.simulator.design import Port
from npuc.simulator.errors import SimulatorFault
from npuc.simulator.native.jit import CodeCache
from npuc.simulator.native.records import U8, Table
from npuc.simulator.registers import CORE_CONTROL, HEADER_BYTES
from npuc.simulator.timing.events import loop
from npuc.simulator.timing.events.state import SECOND, Stop
from npuc.simulator.timing.image import Image, ticks
from npuc.simulator.timing.native import engine_entry
from npuc.simulator.timing.result import (
    COMMANDS,
    CORES,
    DDR,
    STREAMS,
    DispatchTiming,
    Mark,
    Step,
)

EVENTS_AT_ONCE = 1 << 22  # So many with no command or transfer among them mean a hang.
START = ticks(10e-6)  # Cores have this long to reach their first lock.


class _Counters(NamedTuple):
    """Totals up to `now`. Work is charged when it starts, so what lies ahead is taken off."""

    now: int
    commands: int
    channels: Array
    cores: Array
    ddr: Array
    ddr_bytes: Array
    multiplier_cycles: float
    macs: int
    accounts: Array


class Run:
    def __init__(
        self, image: Image, machine: Machine, stream: bytes, cache: CodeCache | None
    ) -> None:
        self.image, self.model, self.machine, self.stream = image, image.model, machine, stream
        self._run_events = engine_entry(loop.run_events, cache)
        self._bytes = np.frombuffer(stream, np.uint8)
        self.model.stream, self.model.end = U8(self._bytes.ctypes.data), len(stream)
        first = next(commands.decode(stream), None)
        loaded = isinstance(first, commands.Load)  # The firmware skips a load of what is there.
        self.model.position = HEADER_BYTES + 16 * loaded
        self.tracks: tuple[Tile | Port | None, ...] = (
            None,
            *image.ports,
            *(core.tile for core in image.design.cores),
        )
        start = engine_entry(loop.start_agent, cache)
        start(self.model.address, START)
        for task in image.design.tasks:
            start(image.channel(task.port).address, 0)
        for number in range(len(image.design.cores)):
            start(image.cores[number].address, 0)

    def finish(self, marks: Sequence[Mark]) -> DispatchTiming:
        """The last mark is at the end of the stream."""
        self._advance(0)
        first = before = self._counters()
        steps = []
        for mark in marks:
            self._advance(mark.offset)
            after = self._counters()
            steps.append(self._step(mark, before, after))
            before = after
        spent = np.concatenate([before.channels - first.channels, before.cores - first.cores])
        pairs = zip(self.tracks[1:], spent.tolist(), strict=True)
        busy = {track: time / SECOND for track, time in pairs if track and time}
        timeline = None
        if self.model.spans:
            timeline = self.image.timeline()
            timeline[:, 1:] = timeline[:, 1:].clip(START, self.model.now) - START
            timeline = timeline[timeline[:, 2] > timeline[:, 1]]
        spanned = {place: self.image.spanned_bytes(place) for place in self.image.places}
        return DispatchTiming(
            self.image.design,
            self.machine,
            tuple(steps),
            busy,
            spanned,
            self.tracks,
            timeline,
            len(self.stream),
        )

    def _advance(self, offset: int) -> None:
        model = self.model
        model.mark, model.stop = min(offset, model.end), Stop.NONE
        while not model.stop:
            progress = model.progress
            self._run_events(model.address, EVENTS_AT_ONCE)
            if not model.stop and model.progress == progress:
                model.stop = Stop.STALLED
        if model.stop != Stop.MARK:
            raise self._fault()

    def _fault(self) -> SimulatorFault:
        model = self.model
        culprit = self.tracks[model.culprit.index] if model.culprit else None
        command = next(commands.decode(self.stream, model.position), None)
        kind, details = {
            Stop.STALLED: ("deadlock", f"the stream never gets past byte {model.position}"),
            Stop.MALFORMED: ("unsupported", f"the timing model cannot run {_describe(command)}"),
            Stop.QUEUE_OVERFLOW: ("queue overflow", f"{culprit} is given too many tasks"),
            Stop.INVALID_DESCRIPTOR: ("invalid descriptor", f"{culprit} reaches one"),
            Stop.RUNAWAY: ("runaway loop", f"{culprit or 'the stream'} runs for too long"),
        }[Stop(model.stop)]
        if model.stop == Stop.STALLED:
            details += " in the timing model, in which all tensors hold zeros"
        return SimulatorFault(kind, details, model.position)

    def _column(self, table: Table[R], count: int, name: str) -> Array:
        return self.image.arena.column(table, count, name) if count else np.zeros(0, np.int64)

    def _busy(self, table: Table[R], count: int, until: str) -> tuple[Array, Array]:
        """The time that each has worked, and what it has been charged beyond that."""
        ahead = np.maximum(self._column(table, count, until) - self.model.now, 0)
        return self._column(table, count, "busy") - ahead, ahead

    def _counters(self) -> _Counters:
        image, model, count = self.image, self.model, len(self.image.design.cores)
        cores, ahead = self._busy(image.cores, count, "busy_until")
        latest = np.maximum(self._column(image.cores, count, "cycles"), 1) * model.cycle_time
        unfinished = self._column(image.cores, count, "latest_multiplier_cycles") * (ahead / latest)
        return _Counters(
            model.now,
            model.busy,
            self._busy(image.channels, len(image.ports), "busy_until")[0],
            cores,
            self._busy(model.ddr, image.servers, "free_at")[0],
            np.array([model.ddr_bytes[0], model.ddr_bytes[1]]),
            float((self._column(image.cores, count, "multiplier_cycles") - unfinished).sum()),
            int(self._column(image.cores, count, "macs").sum()),
            image.accounts.copy(),
        )

    def _step(self, mark: Mark, before: _Counters, after: _Counters) -> Step:
        machine = self.machine
        spent = _Counters(*(b - a for a, b in zip(before, after, strict=True)))  # type: ignore[operator]
        busy = {
            CORES: int(spent.cores.max(initial=0)) / SECOND,
            DDR: int(spent.ddr.max()) / SECOND,
            STREAMS: int(spent.channels.max()) / SECOND,
            COMMANDS: spent.commands / SECOND,
        }
        moving = max(
            spent.ddr_bytes.max() / machine.ddr_bandwidth,
            spent.ddr_bytes.sum() / machine.ddr_combined_bandwidth,
        )
        multiplying = spent.multiplier_cycles / machine.target.cores / machine.clock_hertz
        functions = {}
        if spent.cores.size:
            cycles = spent.accounts[spent.cores.argmax()].tolist()
            pairs = zip(self.image.program.accounts, cycles, strict=True)
            functions = {name: count / machine.clock_hertz for name, count in pairs if count}
        return Step(
            mark.name,
            mark.location,
            spent.now / SECOND,
            busy,
            int(spent.ddr_bytes.sum()),
            spent.macs,
            # Bytes count when they are asked for, and a prefetch may arrive only in the next step.
            max(min(float(moving), busy[DDR]), multiplying),
            functions,
        )


def _describe(command: commands.Command | None) -> str:
    if isinstance(command, commands.Write):
        tile, kind, number, _ = command.register
        if kind == "control":
            return f"a reset or a change of mode of {command.register.port}"
        if (kind, number) == ("unknown", CORE_CONTROL):
            return f"a reset, start or stop of {tile}"
        return f"a write to {kind} register {number:#x} of {tile}"
    return f"this {type(command).__name__.lower()} command"
