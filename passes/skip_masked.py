"""Finds where a softmax's scores are masked by position, so that such tiles need not be moved.

A mask is `where(condition, scores, -inf)`, or such a value added to the scores, and a later bias or
positive scale keeps it. Each comparison of sums of indices and integer arguments that the condition
requires becomes a band of the routine.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from npuc.dialect.dtypes import i32
from npuc.dialect.mlir import ir
from npuc.dialect.routine import Band, Node, Routine
from npuc.dialect.routine_ir import rewrite_routines
from npuc.passes.base import Pass

Linear = Counter[tuple[str, int]]  # Coefficients of ("iota", loop), ("scalar", argument) and ONE.
ONE = ("constant", 0)

# As `sign * (a - b) - gap >= 0`.
COMPARISONS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}
NEGATIONS = {"ge": "lt", "gt": "le", "le": "gt", "lt": "ge"}


class SkipMasked(Pass):
    """Record the causal, length and window masks of attention as bands of the iteration space."""

    name = "npu-skip-masked"

    def run(self, module: ir.Module) -> None:
        rewrite_routines(module, lambda routine: [_with_bands(routine)])


def _with_bands(routine: Routine) -> Routine:
    softmaxes = routine.of_kind("softmax") if routine.contracts else ()
    bands = [
        Band(
            form[ONE],
            tuple(form["iota", loop] for loop in range(len(routine.loops))),
            tuple((i, factor) for (kind, i), factor in form.items() if kind == "scalar" and factor),
        )
        for softmax in softmaxes
        for form in _unmasked(softmax.operands[0])
    ]
    return replace(routine, bands=tuple(bands)) if bands else routine


def _unmasked(scores: Node) -> Iterator[Linear]:
    """Forms that are not negative wherever `scores` is not -inf."""
    if scores.op == "cast" and scores.operands[0].dtype.kind == "float":
        yield from _unmasked(scores.operands[0])
    elif scores.op == "map" and scores.fn == "add":
        for operand in scores.operands:
            yield from _unmasked(operand)
    elif scores.op == "map" and scores.fn == "sub":
        yield from _unmasked(scores.operands[0])
    elif scores.op == "map" and scores.fn in ("mul", "div"):
        orders = [scores.operands, scores.operands[::-1]]
        for scaled, factor in orders if scores.fn == "mul" else orders[:1]:
            if factor.op == "constant" and 0 < factor.value < math.inf:
                yield from _unmasked(scaled)
    elif scores.op == "map" and scores.fn == "where":
        condition, chosen, other = scores.operands
        for masked, kept, holds in ((other, chosen, True), (chosen, other, False)):
            if masked.op == "constant" and masked.value == -math.inf:
                yield from _required(condition, holds)
                yield from _unmasked(kept)


def _required(condition: Node, holds: bool) -> Iterator[Linear]:
    if condition.op != "map":
        return
    if condition.fn == "not":
        yield from _required(condition.operands[0], not holds)
    elif condition.fn == ("and" if holds else "or"):
        for operand in condition.operands:
            yield from _required(operand, holds)
    elif condition.fn in COMPARISONS:
        sign, gap = COMPARISONS[condition.fn if holds else NEGATIONS[condition.fn]]
        left, right = map(_linear, condition.operands)
        if left is not None and right is not None:
            yield _sum((sign, left), (-sign, right), (-gap, Counter({ONE: 1})))


def _linear(node: Node) -> Linear | None:
    if node.dtype != i32:
        return None
    if node.op == "constant":
        return Counter({ONE: int(node.value)})
    if node.op in ("iota", "scalar"):
        return Counter({(node.op, node.loop if node.op == "iota" else node.argument): 1})
    forms = [form for form in map(_linear, node.operands) if form is not None]
    if node.op != "map" or len(forms) != len(node.operands):
        return None
    if node.fn in ("add", "sub"):
        return _sum((1, forms[0]), (1 if node.fn == "add" else -1, forms[1]))
    if node.fn == "neg":
        return _sum((-1, forms[0]))
    for factor, form in (forms, forms[::-1]) if node.fn == "mul" else ():
        if set(factor) == {ONE}:
            return _sum((factor[ONE], form))
    return None


def _sum(*terms: tuple[int, Linear]) -> Linear:
    total: Linear = Counter()
    for factor, form in terms:
        total.update({key: factor * value for key, value in form.items()})
    return total
