"""A lowered module as plain data: the stream program, its steps and its configurations."""

from collections.abc import Iterator
from dataclasses import dataclass

from npuc.dialect.aie import configuration_text
from npuc.dialect.configurations import (
    Configuration,
    configurations_of,
    costs_of,
    functions_of,
    skeleton_of,
)
from npuc.dialect.context import error_at
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.functions import Block, Op, entry_function, read_function
from npuc.dialect.evaluation.launches import Job
from npuc.dialect.isa import members
from npuc.dialect.mlir import func, ir
from npuc.dialect.plans import Integer, Request
from npuc.dialect.routine import Routine
from npuc.dialect.routine_ir import read_routine, routine_name, routine_ops
from npuc.dialect.target import DEFAULT_TARGET, Target, target_named

_OPTIONS = {"npu.target": DEFAULT_TARGET.name, "npu.precision": "exact"}


@dataclass(frozen=True, eq=False)
class Program:
    """`steps` holds each step at the tensor level, which is what `check` compares with."""

    target: Target
    precision: str
    kernel: Block
    steps: dict[str, Block]
    routines: dict[str, Routine]
    configurations: dict[str, Configuration]


class Requests:
    """Turns a call's jobs, in order, into what their plans depend on."""

    def __init__(self, program: Program, pinned: set[int]) -> None:
        self._configuration, self._pinned = next(iter(program.configurations)), pinned

    def of(self, job: Job) -> Request:
        """It has no integers. A copy runs in the configuration of the job before it."""
        launch = job.launch
        self._configuration = launch.routine.configuration or self._configuration
        operands = launch.operands(self._pinned)
        return Request(launch.routine.name, self._configuration, launch.extents, operands)


def with_integers(request: Request, job: Job) -> Request:
    """With those that the routine's bands need."""
    used = sorted({argument for band in job.launch.routine.bands for argument, _ in band.scalars})
    scalars = [job.launch.scalars[argument] for argument in used]
    return request._replace(
        integers=tuple(Integer(n, int(s.value)) for n, s in zip(used, scalars, strict=True)),
        varying=any(scalar.variable is not None for scalar in scalars),
    )


def read_program(module: ir.Module) -> Program:
    attributes, body = module.operation.attributes, list(module.body.operations)
    named = {op.attributes["sym_name"].value: op for op in configurations_of(module)}
    if not named or not all(len(op.regions[0].blocks[0].operations) for op in named.values()):
        raise NpuError("this module has not been lowered; run npu-pipeline first")
    given = {name: str(attributes[name].value) for name in _OPTIONS if name in attributes}
    target, precision = (given.get(name, default) for name, default in _OPTIONS.items())
    functions = [op for op in body if isinstance(op, func.FuncOp)]
    program = Program(
        target_named(target),
        precision,
        read_function(entry_function(module)),
        {function.name.value: read_function(function) for function in functions[1:]},
        {op.sym_name.value: read_routine(op) for op in routine_ops(module)},
        {
            name: Configuration(
                target_named(target),
                configuration_text(op),
                functions_of(op),
                skeleton_of(op),
                costs_of(op),
            )
            for name, op in named.items()
        },
    )
    for op in routine_ops(module):
        if fault := _routine_fault(program, program.routines[op.sym_name.value]):
            raise error_at(op, f"this routine {fault}")
    for launch in _launches(program.kernel):
        if fault := _launch_fault(program, launch):
            raise launch.error(f"this launch {fault}")
    return program


def _routine_fault(program: Program, routine: Routine) -> str | None:
    if routine.configuration not in program.configurations:
        return "names no configuration of the module"
    if missing := set(routine.split) - program.routines.keys():
        return f"is split into {min(missing)}, which the module lacks"
    configuration = program.configurations[routine.configuration]
    held = {member for name in configuration.functions for member in members(name)}
    called = {name for node in routine.nodes for name in node.functions}
    if missing := called - (held & configuration.costs.keys()):
        return f"calls {min(missing)}, which its configuration lacks"
    return None


def _launches(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield from _launches(op.body) if op.body else [op] * (op.name == "npu.launch")


def _launch_fault(program: Program, launch: Op) -> str | None:
    name, rank = launch.attributes["step"], len(launch.attributes["steps"])
    if name not in program.steps or routine_name(name) not in program.routines:
        return f"is of @{name}, for which the module has no step and routine"
    routine, types = program.routines[routine_name(name)], program.steps[name].argument_types
    results = len(program.steps[name].results)
    if len(launch.inputs) != rank + len(types) + results:
        return f"needs the {len(types)} arguments of @{name}"
    kinds = dict(enumerate(types))
    sizes = [loop.argument for loop in routine.loops if loop.argument is not None]
    if any(kinds.get(number, True) is not None for number in (*sizes, *routine.integers)):
        return "has no integer where its routine needs one"
    if any(kinds.get(load.argument) != load.dtype for load in routine.of_kind("load")):
        return "has no such tensor as its routine loads"
    stored = {(s.argument - len(types), len(s.indexing)) for s in routine.stores}
    if {n for n, _ in stored} != set(range(results)) or any(not n and r != rank for n, r in stored):
        return "has no such result as its routine stores"
    return None
