"""Compiles the cores of a design. Programs that differ only in constants share their code."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from npuc.dialect.generic.tree import Operation, Value
from npuc.dialect.machines import Generation
from npuc.simulator.design import Core, Design
from npuc.simulator.errors import DesignError
from npuc.simulator.native.jit import CodeCache
from npuc.simulator.native.primitives import I64
from npuc.simulator.timing.cores.control import Control
from npuc.simulator.timing.cores.emitter import OWN_CODE, Emitter, Library
from npuc.simulator.timing.native import link_module


class CoreCode(NamedTuple):
    address: int
    inputs: list[Value]  # Constants, buffers and locks, with which the frame starts.
    frame_size: int


@dataclass(frozen=True)
class Program:
    cores: dict[Core, CoreCode]
    accounts: tuple[str, ...]
    scratch: bytes


def compile_cores(
    design: Design,
    generation: Generation,
    kernel_cycles: Mapping[str, int],
    cache: CodeCache | None,
) -> Program:
    shapes = {core: _shape(core.program) for core in design.cores}
    distinct = {shape: (core.program, inputs) for core, (shape, inputs) in shapes.items()}
    if not distinct:
        return Program({}, (OWN_CODE,), b"")
    names = {shape: f"program{number}" for number, shape in enumerate(distinct)}
    sizes = {}
    try:
        control = Control([program for program, _ in distinct.values()], design.functions)
        library = Library(design, generation, control, kernel_cycles)
        for shape, (program, inputs) in distinct.items():
            function = ir.Function(library.module, ir.FunctionType(I64, [I64]), names[shape])
            emitter = Emitter(library, function, inputs)
            emitter.emit(program)
            sizes[shape] = len(emitter.slots)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise DesignError(f"a core's program is malformed ({error!r})") from error
    addresses = link_module(library.module, list(names.values()), cache)
    cores = {
        core: CoreCode(addresses[names[shape]], inputs, sizes[shape])
        for core, (shape, inputs) in shapes.items()
    }
    return Program(cores, tuple(library.accounts), bytes(library.scratch))


def _shape(program: Operation) -> tuple[Hashable, list[Value]]:
    """The program without its constants and the values from outside it; and those, in order."""
    numbers: dict[object, int] = {}
    ops = list(program.walk())[1:]
    blocks = [block for op in (program, *ops) for region in op.regions for block in region]
    inner = {value for op in ops if op.name != "arith.constant" for value in op.results}
    inner.update(argument for block in blocks for argument in block.arguments)

    def number(item: object) -> int:
        return numbers.setdefault(item, len(numbers))

    shape = (
        tuple(
            (number(block), *map(number, block.arguments), len(block.operations))
            for block in blocks
        ),
        tuple(
            (
                op.name,
                "" if op.name == "arith.constant" else op.attribute_text,
                tuple((number(value), value.type.text) for value in (*op.operands, *op.results)),
                tuple(map(number, op.successors)),
                tuple(map(len, op.regions)),
            )
            for op in ops
        ),
    )
    return shape, [item for item in numbers if isinstance(item, Value) and item not in inner]
