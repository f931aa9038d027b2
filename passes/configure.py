"""Gathers the routines' tile functions into as few configurations as fit program memory."""

from collections.abc import Set
from dataclasses import replace
from itertools import chain

from npuc.dialect import ops
from npuc.dialect.aie.size import PROGRAM_ROOM
from npuc.dialect.configurations import build_configuration, configurations_of, skeleton_of
from npuc.dialect.context import error_at
from npuc.dialect.formats import FORMATS
from npuc.dialect.isa import COPY, EXPAND, EXPANDED_GEMV, SHIFT, SHORT_RUN, TRANSPOSE
from npuc.dialect.mlir import ir
from npuc.dialect.ops.steps import LaunchOp
from npuc.dialect.routine import Node, Routine
from npuc.dialect.routine_ir import read_routine, rewrite_routines, routine_name, routine_ops
from npuc.dialect.target import PROGRAM_BYTES, WORD, Target
from npuc.dialect.tensors import constant_of, dtype, producer, shape
from npuc.passes.base import Pass, target_of
from npuc.passes.core.footprint import fits, program_bytes, smallest
from npuc.passes.outline import kernel_functions
from npuc.passes.rewriting import walk

# Every configuration can copy, mask the edge of a tile and make a constant.
BASE_FUNCTIONS = frozenset(("move.1", "move.2", "move.4", "fill.word", COPY))

# Quicker functions, and the general ones that serve for them where room is short.
STAND_INS = {
    "binary.peak_f32": "binary.maximum_f32",
    "across.peak_f32": "across.maximum_f32",
    "binary.mul_bf16": "binary.mul_rough",
    "binary.weight_rough": "binary.exp_sub_rough",
    "binary.short_mul_rough": "binary.mul_rough",
    "unary.byte_to_f32": "unary.i32_to_f32",
    TRANSPOSE: "move.4",
    SHIFT: "move.4",
}
RARE = frozenset((TRANSPOSE, SHIFT, "binary.mul_bf16"))
WIDENING_ROOM = 2048


class Configure(Pass):
    """Assign routines to configurations, starting a new one only when the program would not fit."""

    name = "npu-configure"

    def __init__(self, room: int = PROGRAM_ROOM) -> None:
        """`room` is less than usual once a build has shown the estimate low."""
        self._room = room

    def run(self, module: ir.Module) -> None:
        if configurations_of(module):
            return
        target = target_of(module)
        routines = {op.sym_name.value: read_routine(op) for op in routine_ops(module)}
        groups = [set(BASE_FUNCTIONS)]
        placed: dict[str, int] = {}
        launches = _launches(module)
        skewed = {
            launch.step.value for launch in launches if any(map(_is_skewed, launch.arguments))
        }
        for launch in launches:
            name = routine_name(launch.step.value)
            if name in placed:
                continue
            if name not in routines:
                raise error_at(launch, "this step has no routine; run npu-tile first")
            members = [name, *routines[name].split]
            needed = BASE_FUNCTIONS.union(*(_functions(routines[member]) for member in members))
            needed |= {SHIFT} if launch.step.value in skewed else set()
            joined = _expanding(_fewest(groups[-1] | needed))
            grows = not placed or needed - groups[-1]
            if grows and not self._holds(joined, target):
                size = program_bytes(smallest(_fewest(needed)), target)
                if size > PROGRAM_BYTES:
                    raise error_at(
                        launch, f"this step needs {size} bytes of a core's {PROGRAM_BYTES}"
                    )
                groups += [set()] * bool(placed)
            groups[-1] |= needed
            placed |= dict.fromkeys(members, len(groups) - 1)

        # Beside products, room for wide versions is worth more than the rare functions are.
        groups = [each if self._is_roomy(each, target) else _fewest(each, RARE) for each in groups]
        groups = [
            each if self._holds(_fewest(each), target) else _expanding(each) for each in groups
        ]
        groups = [each if self._holds(each, target) else _fewest(each) for each in groups]

        def assigned(routine: Routine) -> list[Routine]:
            if (number := placed.get(routine.name)) is None:
                return []
            return [replace(_calling(routine, groups[number]), configuration=_name(number))]

        rewrite_routines(module, assigned)
        with ir.InsertionPoint(module.body):
            for number, functions in enumerate(groups):
                build_configuration(_name(number), sorted(functions), skeleton_of(module.operation))

    def _holds(self, functions: Set[str], target: Target) -> bool:
        return any(fits(names, target, self._room) for names in (functions, smallest(functions)))

    def _is_roomy(self, functions: Set[str], target: Target) -> bool:
        multiplies = any(name.startswith("mma") for name in functions)
        return not multiplies or fits(functions, target, self._room - WIDENING_ROOM)


def _fewest(functions: Set[str], among: Set[str] = STAND_INS.keys()) -> set[str]:
    return {name for name in functions if name not in among or STAND_INS[name] not in functions}


def _expanding(functions: Set[str]) -> set[str]:
    """Where there is `expand` anyway, a format can do without its own product."""
    own = {f"gemv.{name}" for name, each in FORMATS.items() if each.scale == "f16"}
    replaced = EXPAND in functions and own & functions
    return {*functions - own, EXPANDED_GEMV} if replaced else set(functions)


def _calling(routine: Routine, available: Set[str]) -> Routine:
    def serving(name: str) -> tuple[str, ...]:
        if name in available:
            return (name,)
        return (STAND_INS[name],) if name in STAND_INS else (EXPANDED_GEMV, EXPAND)

    def rewrite(old: Node, node: Node) -> Node:
        return replace(node, functions=tuple(chain.from_iterable(map(serving, node.functions))))

    return routine.rewritten(rewrite)


def _name(number: int) -> str:
    return f"configuration{number}"


def _launches(module: ir.Module) -> list[LaunchOp]:
    kernels = kernel_functions(module)
    return [op for kernel in kernels for op in walk(kernel.entry_block) if isinstance(op, LaunchOp)]


def _is_skewed(argument: ir.Value) -> bool:
    """Whether it is a view of long rows that is known to start inside a word."""
    op = producer(argument)
    if not isinstance(op, ops.ViewOp):
        passes_on = ops.WindowsOp | ops.FoldOp | ops.ReshapeOp | ops.TransposeOp
        return isinstance(op, passes_on) and _is_skewed(op.source)
    offset, length = (
        (None, 1) if not op.offsets else (constant_of(op.offsets[-1]), shape(argument)[-1])
    )
    is_long = not isinstance(length, int) or length > SHORT_RUN
    return is_long and (offset or 0) * dtype(argument).size % WORD != 0


def _functions(routine: Routine) -> set[str]:
    return {function for node in routine.nodes for function in node.functions}
