"""Runs mlir-aie designs that npuc did not write."""

import operator
import os
import warnings
from collections.abc import Mapping
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.generic.tree import Operation, Type
from npuc.dialect.target import SHIM_ROW
from npuc.dialect.text_files import read_text
from npuc.runtime.cache import DiskCodeCache
from npuc.runtime.devices.simulated import record_dispatch
from npuc.runtime.profiling.modelling import Given
from npuc.runtime.profiling.profile import calls_run, record_stream
from npuc.runtime.toolchain.generic_form import to_generic_form
from npuc.simulator import array, stream
from npuc.simulator.errors import DesignError, SimulatorFault, UnloweredError
from npuc.simulator.foreign.sequence import Stream, assemble
from npuc.simulator.host import HostBuffer
from npuc.simulator.reader import main_design
from npuc.simulator.stand_ins import StandIn, numpy_type
from npuc.simulator.timing import Mark, TimingModel


class Simulation:
    """A design on a simulated NPU of its own, whose state carries over from call to call.

    `design` is the text of aie.mlir, or its path. Custom syntax goes through the `aie-opt` on PATH.
    `kernels` gives a Python function for each C++ kernel that the cores call. With a `seed`, cores
    and DMAs act in a shuffled order. With `strict` off, races are not looked for, and what is left
    in flight or unwritten is only a warning. `device` and `sequence` pick one of several by name.
    A profile's modelled time needs `kernel_cycles`: those of one call of each C++ kernel.
    """

    def __init__(
        self,
        design: str | os.PathLike[str],
        *,
        kernels: Mapping[str, StandIn] | None = None,
        seed: int | None = None,
        strict: bool = True,
        device: str | None = None,
        sequence: str | None = None,
        kernel_cycles: Mapping[str, int] | None = None,
    ) -> None:
        if isinstance(design, str) and design.endswith(".mlir") and "\n" not in design:
            design = Path(design)
        self.text = design if isinstance(design, str) else read_text(design)
        self._strict = strict
        self._array = array.Array(seed, DiskCodeCache(), kernels, strict)
        try:
            self._designs = self._array.designs(self.text)
        except UnloweredError as error:
            self.text = to_generic_form(self.text, error.message)
            self._designs = self._array.designs(self.text)
        self.design = main_design(self._designs, device)
        self._sequence = self._choose_sequence(sequence)
        self._file = "aie.mlir" if isinstance(design, str) else os.fspath(design)
        self._model = cache(partial(TimingModel, self.design, kernel_cycles, DiskCodeCache()))

    def _choose_sequence(self, name: str | None) -> Operation | None:
        sequences = self.design.sequences
        if name in sequences or (name is None and len(sequences) <= 1):
            return sequences[name] if name else next(iter(sequences.values()), None)
        raise DesignError(f"name one of the runtime sequences: {', '.join(sequences) or 'none'}")

    @property
    def parameters(self) -> list[Type]:
        """The types of the runtime sequence's arguments."""
        blocks = self._sequence.regions[0] if self._sequence else []
        return [value.type for block in blocks[:1] for value in block.arguments]

    def zeros(self, position: int) -> Array:
        """An array of the shape and type that the runtime sequence gives an argument."""
        if not -len(self.parameters) <= position < len(self.parameters):
            raise NpuError(f"the sequence has {len(self.parameters)} arguments, and no {position}")
        type_ = self.parameters[position]
        if type_.kind != "memref" or None in type_.shape:
            raise NpuError(f"argument {position} is {type_}, so it has to be given")
        return np.zeros(type_.sizes, numpy_type(type_))

    def instructions(self, *scalars: int) -> bytes:
        """The stream of the runtime sequence, for these values of its scalar arguments."""
        return self._assemble(list(scalars)).instructions

    def __call__(self, *arguments: Any, instructions: bytes | None = None) -> None:
        """Runs one dispatch, which changes the arrays in place. Scalar arguments are integers.

        `instructions`, the bytes of an insts.bin, takes the place of the runtime sequence.
        """
        arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
        if instructions is None:
            program = self._assemble(self._scalars(arguments))
        elif len(arrays) != len(arguments):
            raise NpuError("with instructions, all arguments must be NumPy arrays")
        elif not isinstance(instructions, bytes | bytearray | memoryview | np.ndarray):
            raise NpuError(f"instructions must be bytes, not {type(instructions).__name__}")
        else:
            instructions = bytes(memoryview(instructions))
            self._check_foreign_stream(instructions)
            program = Stream(instructions)
        marks = partial(self._marks, program)
        given = Given(self.text, program.instructions, self, self._model, marks)
        if not calls_run():
            record_stream(given)
            return
        buffers = {id(each): _upload(each) for each in arrays}
        try:
            counts = self._array.run(
                self.text, program.instructions, [buffers[id(a)] for a in arrays], self.design.name
            )
        except SimulatorFault as fault:
            raise _with_line(fault, program) from None
        record_dispatch(counts)
        record_stream(given)
        unwritten = [
            fault
            for position, each in enumerate(arguments)
            if isinstance(each, np.ndarray)
            for fault in _unwritten(position, buffers[id(each)])
        ]
        if unwritten and self._strict:
            raise unwritten[0]
        for warning in (*counts.warnings, *unwritten):
            warnings.warn(str(warning), RuntimeWarning, stacklevel=2)
        for each in arrays:
            _download(each, buffers[id(each)])

    def _marks(self, program: Stream) -> list[Mark]:
        """For the timing model, a step ends with each run of waits."""
        commands, marks = list(stream.decode(program.instructions)), []
        if len(self._designs) > 1 and any(isinstance(each, stream.Load) for each in commands):
            raise DesignError("the timing model does not support a stream that loads devices")
        for command, following in zip_longest(commands, commands[1:]):
            if isinstance(command, stream.Sync) and not isinstance(following, stream.Sync):
                line = program.line_at(command.offset)
                end = following.offset if following else len(program.instructions)
                marks.append(Mark(end, "wait", SourceLocation(self._file, line) if line else None))
        return marks

    def _scalars(self, arguments: tuple[Any, ...]) -> list[int]:
        types = self.parameters
        if len(arguments) < len(types):
            raise NpuError(f"the sequence takes {len(types)} arguments, not {len(arguments)}")
        for position, argument in enumerate(arguments):
            scalar = position < len(types) and types[position].kind == "scalar"
            if not isinstance(argument, int | np.integer if scalar else np.ndarray):
                wanted = "an integer" if scalar else "a NumPy array"
                raise NpuError(
                    f"argument {position} must be {wanted}, not {type(argument).__name__}"
                )
        return [operator.index(each) for each in arguments if not isinstance(each, np.ndarray)]

    def _assemble(self, scalars: list[int]) -> Stream:
        if self._sequence is None:
            raise DesignError("the design has no runtime sequence, so it needs its instructions")
        wanted = sum(type_.kind != "memref" for type_ in self.parameters)
        if len(scalars) != wanted:
            raise NpuError(f"the sequence takes {wanted} scalars, not {len(scalars)}")
        return assemble(self._designs, self.design, self._sequence, scalars)

    def _check_foreign_stream(self, instructions: bytes) -> None:
        """Our lowering of object FIFOs agrees with aiecc's on channels, but not on addresses."""
        stream.check_header(instructions, self.design.target)
        if any(design.has_object_fifos for design in self._designs) and any(
            isinstance(command, stream.Write) and command.register.tile.row != SHIM_ROW
            for command in stream.decode(instructions)
        ):
            raise DesignError(
                "these instructions write into the tiles of a design with object FIFOs; leave them "
                "out, or give the design as aiecc lowered it (input_with_addresses.mlir)"
            )


def _upload(values: Array) -> HostBuffer:
    if values.dtype.hasobject:
        raise NpuError("an array of Python objects cannot go to the device")
    buffer = HostBuffer(values.nbytes)
    buffer.write(0, np.ascontiguousarray(values).reshape(-1).view(np.uint8))
    return buffer


def _download(values: Array, buffer: HostBuffer) -> None:
    result = buffer.read(0, buffer.size).view(values.dtype).reshape(values.shape)
    if values.flags.writeable:
        values[...] = result
    elif result.tobytes() != values.tobytes():
        raise NpuError("the design writes to an argument that is read-only")


def _unwritten(position: int, buffer: HostBuffer) -> list[SimulatorFault]:
    marks = buffer.unwritten(0, buffer.size)
    if marks is None:
        return []
    details = (
        f"{int(marks.sum())} bytes of argument {position}, from offset {int(marks.argmax())} on, "
        "come from tile memory that nothing had written"
    )
    return [SimulatorFault("unwritten memory in a result", details)]


def _with_line(fault: SimulatorFault, program: Stream) -> SimulatorFault:
    line = None if fault.stream_offset is None else program.line_at(fault.stream_offset)
    if line is None:
        return fault
    note = f"\n  stream byte {fault.stream_offset} comes from aie.mlir line {line}"
    return SimulatorFault(fault.kind, fault.details + note, fault.stream_offset)
