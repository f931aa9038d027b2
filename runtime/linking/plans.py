"""The plans of one program, by step and shape: in memory, and in the disk cache."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from npuc.dialect.errors import SourceLocation
from npuc.dialect.evaluation.launches import Job, Scalar
from npuc.dialect.evaluation.program import Program, with_integers
from npuc.dialect.locks import Lock
from npuc.dialect.plans import WORTH_A_PLAN, Plan, Request, Span
from npuc.runtime.cache import build_identity, digest, remembered
from npuc.runtime.linking.templates import Template

# Runs the passes over plans. The runtime is handed it, since it cannot import them.
Planner = Callable[[Program, Request, SourceLocation | None], Plan]
Spans = tuple[tuple[Span, ...] | None, ...]  # For each part of a plan.

KEPT_PLANS = 2048


class Prepared:
    def __init__(self, plan: Plan, program: Program) -> None:
        self.temporaries = plan.temporaries
        self.templates = [Template(part, program.target) for part in plan.parts]
        self.longest = max(self.templates, key=lambda each: each.part.cycles, default=None)
        self._masks = [(part.mask, part.cycles) for part in plan.parts]
        self.may_skip = any(mask and cycles > WORTH_A_PLAN for mask, cycles in self._masks)
        self._latest: tuple[object, Spans] = None, ()

    def spans(self, integers: Mapping[int, int]) -> Spans:
        """The tiles that are worth running for integers that vary from call to call."""
        known, spans = self._latest
        if integers != known:
            spans = tuple(mask and mask.spans(integers, cycles) for mask, cycles in self._masks)
            self._latest = integers, spans
        return spans


class Guard(NamedTuple):
    """The tiles that a launch skips. Its stream serves other integers only if they agree."""

    unmasked: Prepared
    scalars: tuple[tuple[int, Scalar], ...]
    spans: Spans

    def holds(self, variables: list[int]) -> bool:
        integers = {
            n: s.value if s.variable is None else variables[s.variable] for n, s in self.scalars
        }
        return self.unmasked.spans(integers) == self.spans


class Plans:
    def __init__(self, program: Program, text: str, planner: Planner) -> None:
        """`text` is the program's module."""
        self._program, self._planner, self._identity = program, planner, digest([text])
        self._kept: OrderedDict[object, Prepared] = OrderedDict()
        self._lock = Lock()

    def find(self, request: Request, job: Job, guards: set[Guard]) -> Prepared:
        """If the plan depends on variables that the request does not hold, a guard is added."""
        if not job.launch.routine.bands:
            return self._prepared(request, request, job)
        whole = with_integers(request, job)
        if not whole.varying:
            return self._prepared(whole, whole, job)
        unmasked = self._prepared(request, request, job)
        if not unmasked.may_skip:
            return unmasked
        spans = unmasked.spans(dict(whole.integers))
        scalars = tuple((n, job.launch.scalars[n]) for n, _ in whole.integers)
        guards.add(Guard(unmasked, scalars, spans))
        return self._prepared((request, spans), whole, job) if any(spans) else unmasked

    def _prepared(self, key: object, request: Request, job: Job) -> Prepared:
        with self._lock:
            if (found := self._kept.get(key)) is not None:
                self._kept.move_to_end(key)
                return found

        plan = remembered(
            "plan",
            (build_identity(), self._identity, repr(key)),
            lambda: self._planner(self._program, request, job.location),
        )
        found = Prepared(plan, self._program)
        with self._lock:
            self._kept[key] = found
            if len(self._kept) > KEPT_PLANS:
                self._kept.popitem(last=False)
        return found
