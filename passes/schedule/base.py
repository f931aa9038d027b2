"""How a pass over plans is declared, and what it knows of the rest of the module."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from npuc.dialect.configurations import Configuration
from npuc.dialect.context import blamed, error_at, source_location
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.launches import copy_routine
from npuc.dialect.evaluation.program import Program, read_program
from npuc.dialect.mlir import ir
from npuc.dialect.ops.schedule import PartOp, PlanOp
from npuc.dialect.plan_ir import plan_ops
from npuc.dialect.plans import COPY, Part
from npuc.dialect.routine import Routine
from npuc.passes.base import Pass
from npuc.passes.schedule.tiling.nest import Nest, nest_of
from npuc.passes.schedule.tiling.schedules import tiling_for
from npuc.passes.schedule.tiling.tiling import DoesNotFit, Tiling

# The seconds that a finished part takes. It picks among schedules whose estimates are close.
Cost = Callable[[Part, Configuration], float]


class Setting(NamedTuple):
    """All that a pass reads besides the plan. Without a `cost`, the estimate alone decides."""

    program: Program
    configuration: Configuration
    cost: Cost | None

    def routine(self, part: Part) -> Routine:
        if part.routine == COPY:
            return copy_routine(part.operands[0].dtype, len(part.extents))
        return self.program.routines[part.routine]

    def nest(self, part: Part) -> Nest:
        return nest_of(self.routine(part), part)

    def tiling(self, op: PartOp) -> Tiling:
        part = op.header()
        if part.schedule is None:
            raise error_at(op, "this part has no schedule; run npu-choose-schedule first")
        return tiling_for(self.nest(part), self.configuration, part.schedule)


class PlanPass(Pass):
    """A rewrite of each plan by itself. The runtime calls `apply` on the plan that it needs."""

    def __init__(self, cost: Cost | None = None) -> None:
        self._cost = cost

    def run(self, module: ir.Module) -> None:
        if plans := plan_ops(module):
            program = read_program(module)
            for plan in plans:
                _check_names(plan, program)
                self.apply(plan, program)

    def apply(self, plan: PlanOp, program: Program) -> None:
        setting = Setting(program, program.configurations[plan.header().configuration], self._cost)
        for part in plan.parts():
            with ir.InsertionPoint(part), part.location, blamed(part), _located(part, setting):
                self.rewrite(part, plan, setting)

    @abstractmethod
    def rewrite(self, op: PartOp, plan: PlanOp, setting: Setting) -> None:
        """Changes or replaces a part. New ops go before it."""


@contextmanager
def _located(op: PartOp, setting: Setting) -> Iterator[None]:
    location = source_location(op.location)
    try:
        yield
    except DoesNotFit as reason:
        loops = setting.nest(op.header()).described() or "every size is 1"
        raise NpuError(f"the schedule cannot be met where {loops}: {reason}", location) from None
    except NpuError as error:
        raise error.at(error.location or location) from None


def _check_names(plan: PlanOp, program: Program) -> None:
    """The rules that tie a plan to the ops around it."""
    name = plan.header().configuration
    if name not in program.configurations:
        raise error_at(plan, f"the module has no configuration {name!r}")
    for op in plan.parts():
        part = op.header()
        if part.routine != COPY and part.routine not in program.routines:
            raise error_at(op, f"the module has no routine {part.routine!r}")
        routine = Setting(program, program.configurations[name], None).routine(part)
        types = [operand.dtype for operand in part.operands]
        if types != [node.dtype for node in routine.transfers]:
            raise error_at(op, f"{part.routine} has other loads and stores than these operands")
        if len(part.extents) < len(routine.loops) or part.stores != len(routine.stores):
            raise error_at(op, f"{part.routine} has more loops, or other stores, than this part")
        if routine.configuration not in ("", name):
            raise error_at(op, f"{part.routine} runs in {routine.configuration}, not in {name}")
