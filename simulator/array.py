"""The simulated array: loads configurations, and runs instruction streams on them."""

import ctypes
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from npuc.dialect.errors import NpuError
from npuc.dialect.locks import Lock
from npuc.dialect.target import WORD
from npuc.simulator import report, stalls, stream
from npuc.simulator.arena import Arena
from npuc.simulator.cores.program import compile_cores
from npuc.simulator.design import Design
from npuc.simulator.engine import rest, scheduler, state
from npuc.simulator.engine.state import Fault
from npuc.simulator.errors import SimulatorFault
from npuc.simulator.host import HostBuffer
from npuc.simulator.image import MAX_BUFFERS, Image
from npuc.simulator.native.jit import CodeCache, callable_at, link
from npuc.simulator.native.records import I64, U8, U32, Pointer
from npuc.simulator.native.translate import translate
from npuc.simulator.reader import main_design, read_designs
from npuc.simulator.registers import HEADER_BYTES
from npuc.simulator.stand_ins import StandIn, StandIns

KEPT_CONFIGURATIONS = 16
_MAX_EPOCH = 1 << 29  # Past this the clocks start again, well before they could wrap.
_ENTRIES = (
    scheduler.run,
    scheduler.start_cores,
    scheduler.start_task,
    scheduler.core_acquire,
    scheduler.core_release,
    scheduler.core_refuel,
    scheduler.core_fail,
    rest.check_cores,
    rest.left_behind,
    rest.end_dispatch,
    rest.restart_clocks,
    rest.collect_counts,
)

_shared_designs = lru_cache(maxsize=4)(read_designs)  # The arrays of a mesh load the same text.


@dataclass(frozen=True)
class Counts:
    """What one dispatch did. Arithmetic is counted by element."""

    loads: int
    cores: int  # That did arithmetic.
    macs: int
    vector_elements: int
    scalar_elements: int
    ddr_bytes: tuple[int, ...]  # By column.
    warnings: tuple[SimulatorFault, ...] = ()


class _Engine:
    def __init__(self, cache: CodeCache | None) -> None:
        names = [entry.__name__ for entry in _ENTRIES]
        self.addresses = link(f"engine {names}", lambda: translate(_ENTRIES), names, {}, cache)
        self._entries: dict[object, Callable[..., int]] = {
            entry: callable_at(self.addresses[entry.__name__], entry.__code__.co_argcount)
            for entry in _ENTRIES
        }

    def call(self, entry: Callable[..., object], *arguments: Pointer | int) -> int:
        return self._entries[entry](*(a if isinstance(a, int) else a.address for a in arguments))


class Array:
    """One NPU of either generation. Threads may share it: their dispatches take turns.

    `seed` shuffles the order in which cores and DMAs act. `stand_ins` gives Python functions for
    the kernels that a design only declares. With `strict` off the array is as forgiving as hardware
    usually is: it comes to rest before each command, races are not looked for, and data left in
    flight is a warning, as tokens that no sync takes always are.
    """

    def __init__(
        self,
        seed: int | None = None,
        cache: CodeCache | None = None,
        stand_ins: Mapping[str, StandIn] | None = None,
        strict: bool = True,
    ) -> None:
        self._cache, self._strict = cache, strict
        self._shuffle = None if seed is None else np.random.default_rng(seed % 2**64)
        self._stand_ins = StandIns(stand_ins or {})
        self._lock = Lock()
        self._designs: OrderedDict[str, list[Design]] = OrderedDict()
        self._images: dict[Design, Image] = {}
        self._loaded: Image | None = None
        self._scratch = np.zeros(16, np.int64)

    @cached_property
    def _arena(self) -> Arena:
        return Arena()

    @cached_property
    def _engine(self) -> _Engine:
        return _Engine(self._cache)

    @cached_property
    def _signals(self) -> state.Signals:
        signals, api = state.Signals(self._scratch[8:].ctypes.data), ctypes.pythonapi
        functions = api.PyGILState_Ensure, api.PyGILState_Release, api.PyErr_CheckSignals
        addresses = [
            ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (*functions, api.PyErr_Fetch)
        ]
        signals.take_interpreter, signals.leave_interpreter = addresses[:2]
        signals.run_handlers, signals.fetch_error = addresses[2:]
        signals.error = I64(self._scratch[4:].ctypes.data)
        return signals

    def unload(self) -> None:
        with self._lock:
            self._loaded = None

    def designs(self, text: str) -> list[Design]:
        with self._lock:
            return self._read(text)

    def run(
        self,
        text: str,
        instructions: bytes,
        buffers: Sequence[HostBuffer],
        device: str | None = None,
    ) -> Counts:
        """Loads the configuration unless it is loaded, and runs one dispatch to its end.

        `device` picks one of several in the text. After an exception, the next dispatch loads the
        array afresh.
        """
        if len(buffers) > MAX_BUFFERS:
            raise NpuError(f"the simulator takes at most {MAX_BUFFERS} buffers")
        with self._lock:
            designs = self._read(text)
            design = main_design(designs, device)
            stream.check_header(instructions, design.target)
            try:
                return self._dispatch(designs, design, bytes(instructions), buffers)
            except BaseException:
                self._loaded = None
                raise

    def _read(self, text: str) -> list[Design]:
        if text not in self._designs:
            self._designs[text] = _shared_designs(text)
            if len(self._designs) > KEPT_CONFIGURATIONS:
                for design in self._designs.popitem(last=False)[1]:
                    self._images.pop(design, None)
        self._designs.move_to_end(text)
        return self._designs[text]

    def _load(self, design: Design, earlier: Image | None = None) -> Image:
        """As on hardware, the cores start at once, and run until they have to wait.

        The memtiles keep the data of an `earlier` configuration of the same stream.
        """
        kept = [part.copy() for part in earlier.memtile_contents()] if earlier else []
        engine, self._loaded = self._engine, None
        if design not in self._images:
            program = compile_cores(design, engine.addresses, self._stand_ins.names, self._cache)
            self._images[design] = Image(self._arena, design, program)
        image = self._images[design]
        image.load(kept)
        image.machine.strict = self._strict
        image.machine.stand_in = self._stand_ins.attach(image)
        for task in design.tasks:
            engine.call(scheduler.start_task, image.channels[task.port], task.descriptor, task.runs)
        engine.call(scheduler.start_cores, image.machine)
        self._advance(image, b"", 0)
        self._loaded = image
        return image

    def _dispatch(
        self,
        designs: list[Design],
        design: Design,
        instructions: bytes,
        buffers: Sequence[HostBuffer],
    ) -> Counts:
        image, loads = self._loaded, 0
        if image is None or image.design is not design:
            image, loads = self._load(design), 1
        totals = self._scratch[:4]
        totals[:] = 0
        ddr_words = np.zeros(image.design.target.columns, np.int64)
        position = HEADER_BYTES
        while True:
            machine = image.machine
            machine.buffer_count = len(buffers)
            for number, buffer in enumerate(buffers):
                memory = machine.buffers[number]
                memory.data, memory.words = U32(buffer.data.ctypes.data), buffer.words
                memory.written = U8(buffer.written.ctypes.data)
            self._advance(image, instructions, position)
            self._engine.call(rest.collect_counts, machine, totals.ctypes.data)
            moved = self._arena.view(machine.ddr_words.address, 8 * machine.columns).view(np.int64)
            ddr_words[: moved.size] += moved
            moved[:] = 0
            if machine.fault != Fault.LOAD_CONFIGURATION:
                break
            position, number = machine.position + machine.second, machine.first
            if not 1 <= number <= len(designs):
                details = f"the stream loads configuration {number} of {len(designs)}"
                raise SimulatorFault("malformed stream", details, machine.position)
            machine.fault = Fault.NONE
            if designs[number - 1] is not image.design:
                image, loads = self._load(designs[number - 1], image), loads + 1
        warnings = self._finish(image, instructions)
        return Counts(loads, *totals.tolist(), tuple((ddr_words * WORD).tolist()), warnings)  # type: ignore[call-arg]

    def _advance(self, image: Image, instructions: bytes, position: int) -> None:
        """Runs the stream from `position` until the array rests, and raises any fault."""
        machine = image.machine
        machine.stream = U8(np.frombuffer(instructions, np.uint8).ctypes.data)
        machine.position, machine.end = position, len(instructions)
        machine.random = 0 if self._shuffle is None else int(self._shuffle.integers(1, 2**62))
        on_main_thread = threading.current_thread() is threading.main_thread()
        machine.signals = self._signals if on_main_thread else state.Signals(0)
        self._engine.call(scheduler.run, machine)

        fault = machine.fault
        if fault == Fault.INTERRUPTED:
            error = self._signals.error
            ctypes.pythonapi.PyErr_Restore(*(ctypes.c_void_p(error[i]) for i in range(3)))
        if fault == Fault.STAND_IN_FAILED:
            self._stand_ins.raise_failure()
        if fault == Fault.LOAD_CONFIGURATION:
            return
        if not fault or fault >= Fault.CORE_ACCESS:  # A race may be why a core went astray.
            explanation = report.explain(image, instructions) if fault else None
            machine.fault = Fault.NONE
            if instructions:
                self._engine.call(rest.check_cores, machine)
            if explanation and not machine.fault:
                raise explanation
        if machine.fault:
            raise report.explain(image, instructions)

    def _finish(self, image: Image, instructions: bytes) -> tuple[SimulatorFault, ...]:
        machine = image.machine
        if machine.position < machine.end:
            raise stalls.deadlock(image)
        left = self._engine.call(rest.left_behind, machine)
        warnings = (stalls.leftovers(image),) if left else ()
        if left == state.Rest.DATA:
            if self._strict:
                raise stalls.leftovers(image)
            self._loaded = None  # Its tasks point into buffers that may not outlive this call.
        elif self._engine.call(rest.end_dispatch, machine) > _MAX_EPOCH:
            self._engine.call(rest.restart_clocks, machine)
            image.clear_stamps()
        return warnings
