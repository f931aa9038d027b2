"""Runs the passes over plans on one request, for the runtime."""

from npuc.dialect.context import location_of, new_context
from npuc.dialect.errors import SourceLocation
from npuc.dialect.evaluation.program import Program
from npuc.dialect.locks import Lock
from npuc.dialect.mlir import ir
from npuc.dialect.plan_ir import build_plan, read_plan
from npuc.dialect.plans import Plan, Request
from npuc.passes.pipeline import schedule_passes
from npuc.passes.schedule.base import Cost, PlanPass

PLANS_IN_A_CONTEXT = 256  # A context keeps every attribute that was ever made in it.


class Planner:
    def __init__(self, cost: Cost) -> None:
        self._passes = [each for each in schedule_passes({}, cost) if isinstance(each, PlanPass)]
        self._lock, self._count = Lock(), 0

    def __call__(self, program: Program, request: Request, at: SourceLocation | None) -> Plan:
        routine = program.routines.get(request.routine)
        with self._lock:
            if self._count % PLANS_IN_A_CONTEXT == 0:
                self._context = new_context()
            self._count += 1
            with self._context, location_of(at):
                module = ir.Module.create()
                with ir.InsertionPoint(module.body):
                    plan = build_plan(request, len(routine.stores) if routine else 1)
                for pass_ in self._passes:
                    pass_.apply(plan, program)
                return read_plan(plan)
