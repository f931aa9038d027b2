"""The timing model of one configuration."""

from collections.abc import Mapping, Sequence

from npuc.dialect.errors import NpuError
from npuc.dialect.machines import Machine, machine_for
from npuc.simulator.design import Design
from npuc.simulator.native.jit import CodeCache
from npuc.simulator.reader import read_design
from npuc.simulator.stream import check_header
from npuc.simulator.timing.cores.program import compile_cores
from npuc.simulator.timing.events.loop import MOST_CYCLES
from npuc.simulator.timing.image import Image
from npuc.simulator.timing.result import DispatchTiming, Mark
from npuc.simulator.timing.run import Run

TIMELINE_RESOLUTION = 1 / 20_000  # Pauses shorter than this part of a dispatch are not shown.


class TimingModel:
    """Takes what the hardware takes: `aie.mlir`, and then any number of instruction streams.

    `kernel_cycles` gives the cycles of one call of each function that the design only declares.
    """

    def __init__(
        self,
        design: str | Design,
        kernel_cycles: Mapping[str, int] | None = None,
        cache: CodeCache | None = None,
    ) -> None:
        self.design = read_design(design) if isinstance(design, str) else design
        for name, cycles in (kernel_cycles or {}).items():
            if not isinstance(cycles, int) or not 0 <= cycles < MOST_CYCLES:
                raise NpuError(f"{name} cannot take {cycles!r} cycles")
        generation = machine_for(self.design.target).generation
        self._program = compile_cores(self.design, generation, kernel_cycles or {}, cache)
        self._cache = cache

    def run(
        self,
        stream: bytes,
        machine: Machine | str | None = None,
        marks: Sequence[Mark] = (),
        timeline: bool = False,
    ) -> DispatchTiming:
        """Models one dispatch on a freshly loaded array. `marks` cut it into steps."""
        machine = machine_for(self.design.target, machine)
        check_header(stream, self.design.target)
        marks = sorted(marks, key=lambda mark: mark.offset)
        if not marks or marks[-1].offset < len(stream):
            marks.append(Mark(len(stream), "rest" if marks else "stream"))
        found = Run(Image(self.design, self._program, machine), machine, stream, self._cache)
        timing = found.finish(marks)
        if not timeline:
            return timing
        image = Image(self.design, self._program, machine)  # Now the time scale is known.
        image.keep_timeline(TIMELINE_RESOLUTION * (timing.seconds - timing.dispatch_seconds))
        return Run(image, machine, stream, self._cache).finish(marks)
