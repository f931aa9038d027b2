"""Compiles the cores of a design. Programs that differ only in constants share their code."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llvmlite import ir

from npuc.dialect.generic.attributes import Dense
from npuc.dialect.generic.tree import Operation, Value
from npuc.dialect.machines import Generation
from npuc.dialect.target import CORE
from npuc.simulator.design import Core, Design
from npuc.simulator.errors import DesignError
from npuc.simulator.native.jit import CodeCache
from npuc.simulator.native.primitives import I64
from npuc.simulator.timing.cores.control import Control
from npuc.simulator.timing.cores.emitter import Emitter
from npuc.simulator.timing.native import link_module

OWN_CODE = "core"  # The account of a program's own ops.


class CoreCode(NamedTuple):
    address: int
    inputs: list[Value]  # Constants, buffers and locks, with which the frame starts.
    frame_size: int


@dataclass
class Library:
    """The LLVM module under construction, and what its code refers to by number."""

    design: Design
    generation: Generation
    control: Control
    kernel_cycles: Mapping[str, int]
    module: Any = field(default_factory=ir.Module)
    accounts: dict[str, int] = field(default_factory=lambda: {OWN_CODE: 0})
    scratch: bytearray = field(default_factory=bytearray)  # What each core's starts with.
    _places: dict[Hashable, int] = field(default_factory=dict)
    _functions: dict[Operation, Any] = field(default_factory=dict)

    def function(self, callee: Operation) -> Any:
        """It takes the core, a scale, an account, and those arguments that control depends on."""
        if callee not in self._functions:
            self._functions[callee] = None
            needed = self.control.needed.intersection(callee.regions[0][0].arguments)
            ends = [block.operations[-1] for block in callee.regions[0]]
            results = max([len(end.operands) for end in ends if not end.successors], default=0)
            kind = ir.FunctionType(ir.LiteralStructType([I64] * results), [I64] * (3 + len(needed)))
            function = ir.Function(self.module, kind, f"function{len(self._functions)}")
            function.linkage = "internal"
            Emitter(self, function).emit(callee)
            self._functions[callee] = function
        if self._functions[callee] is None:
            raise DesignError("the timing model does not support recursion", callee.line)
        return self._functions[callee]

    def account_of(self, name: str) -> int:
        return self.accounts.setdefault(name, len(self.accounts))

    def cycles_of_kernel(self, call: Operation) -> int:
        name = call.attributes["callee"]
        if name not in self.kernel_cycles:
            details = f"the design only declares {name}, so the timing model needs its cycles"
            raise DesignError(details, call.line)
        return self.kernel_cycles[name]

    def scratch_for(self, op: Operation) -> int:
        """Where a stack variable or a global lies."""
        name = op.attributes.get("name")
        if (name or op) not in self._places:
            declared = self.design.globals.get(name or "")
            initial = declared.attributes.get("initial_value") if declared else None
            if len(self.scratch) + op.result.type.bytes > CORE.memory_bytes:
                raise DesignError(f"{op.result.type} does not fit a core's memory", op.line)
            self._places[name or op] = len(self.scratch)
            size = op.result.type.bytes
            self.scratch += initial.to_bytes() if isinstance(initial, Dense) else bytes(size)
        return self._places[name or op]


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
