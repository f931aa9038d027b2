"""Writes softmax as reductions, or as a running maximum and sum where a product consumes it.

Two functions appear only here. `peak` is a maximum that may drop a NaN, which still reaches the sum
through its own weight. `rescale` is a product with a decay, and is rough if the exponential that
gave that is.
"""

import math
from dataclasses import replace

import numpy as np

from npuc.dialect.dtypes import DType, bf16, f32
from npuc.dialect.mlir import ir
from npuc.dialect.routine import Node, Routine, through_casts
from npuc.dialect.routine_ir import rewrite_routines
from npuc.passes.base import Pass, is_fast

# A row with no finite score gives zeros: its maximum stays finite, and its sum is raised to a floor
# that no other row's sum is below, since the largest score contributes 1.
LOWEST = float(np.finfo(np.float32).min)
SUM_FLOOR = 0.5


class ExpandSoftmax(Pass):
    """Expand softmax; between two products it goes online, so that scores never reach DDR."""

    name = "npu-expand-softmax"

    def run(self, module: ir.Module) -> None:
        fast = is_fast(module)
        rewrite_routines(module, lambda routine: [_expand(routine, fast)])


def apply(fn: str, *operands: Node, dtype: DType = f32) -> Node:
    return Node("map", dtype, operands[0].frame, operands, fn=fn)


def _expand(routine: Routine, fast: bool) -> Routine:
    if not routine.of_kind("softmax"):
        return routine

    def rewrite(old: Node, node: Node) -> Node:
        if node.op == "softmax" and not routine.contracts:
            return _in_passes(node)
        if node.fn == "mul" and routine.users(old.operands[0]) == (old,):
            return _scale_hoisted(node, fast)
        if node.op == "contract" and through_casts(node.operands[0]).op == "softmax":
            return _online(node)
        return node

    return routine.rewritten(rewrite)


def _scale_hoisted(node: Node, fast: bool) -> Node:
    """A power of two scales the queries as exactly as the scores, and only once.

    So does any factor, if a fast product is about to round bf16 queries anyway.
    """
    scores, scale = node.operands
    modest = scale.op == "constant" and 2**-8 <= scale.value <= 1
    if not (modest and scores.op == "contract" and scores.local and scores.dtype == node.dtype):
        return node
    queries, keys = scores.operands
    if math.frexp(scale.value)[0] != 0.5 and not (fast and queries.dtype == keys.dtype == bf16):
        return node
    if queries.dtype.kind != "float":
        return node
    scaled = apply("mul", queries, replace(scale, frame=queries.frame), dtype=queries.dtype)
    return replace(scores, operands=(scaled, keys))


def _constant(value: float, frame: str) -> Node:
    return Node("constant", f32, frame, value=value)


def _fold(fn: str, value: Node, local: bool = False) -> Node:
    return Node("reduce", f32, value.frame, (value,), fn=fn, local=local)


def _normalised(value: Node, total: Node, dtype: DType, softmax: Node) -> Node:
    floored = total if softmax.fn else apply("maximum", total, _constant(SUM_FLOOR, total.frame))
    return apply("mul", value, apply("reciprocal", floored, dtype=dtype), dtype=dtype)


def _in_passes(softmax: Node) -> Node:
    (scores,) = softmax.operands
    peak = apply("peak", _fold("peak", scores), _constant(LOWEST, scores.frame))
    weights = apply("exp", apply("sub", scores, peak), dtype=softmax.dtype)
    return _normalised(weights, _fold("add", weights), softmax.dtype, softmax)


def _online(product: Node) -> Node:
    """The update's pairs are the maximum, the sum and the weighted values, in that order."""
    left, values = product.operands
    (scores,) = through_casts(left).operands
    peak = Node("carry", f32, scores.frame, value=LOWEST)
    total, output = Node("carry", f32, scores.frame), Node("carry", f32, product.frame)

    new_peak = apply("peak", peak, _fold("peak", scores, local=True))
    decay = apply("exp", apply("sub", peak, new_peak), dtype=left.dtype)
    weights = apply("exp", apply("sub", scores, new_peak), dtype=left.dtype)
    new_total = apply("add", apply("rescale", total, decay), _fold("add", weights, local=True))
    weighted = Node("contract", f32, product.frame, (weights, values), local=True)
    new_output = apply("add", apply("rescale", output, decay), weighted)

    pairs = (peak, new_peak, total, new_total, output, new_output)
    update = Node("update", f32, product.frame, pairs)
    last_total = Node("final", f32, total.frame, (update,), argument=1)
    last_output = Node("final", f32, output.frame, (update,), argument=2)
    return _normalised(last_output, last_total, product.dtype, through_casts(left))
