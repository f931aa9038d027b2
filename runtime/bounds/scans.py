"""Bounds on running sums and products, and on the sums of a scatter."""

import numpy as np

from npuc.dialect.accuracy import SMALLEST_NORMAL
from npuc.dialect.dtypes import Array, f32, i32
from npuc.dialect.evaluation.control import Shape
from npuc.dialect.evaluation.functions import Op
from npuc.runtime.bounds import elementwise, reductions
from npuc.runtime.bounds.interval import Interval
from npuc.runtime.interpreter.indexed import scattered


def cumulate(op: Op, x: Interval) -> Interval:
    axis, is_float = op.attributes["axis"], op.type.kind == "float"
    if op.attributes["kind"] == "sum":
        shape = [-1 if n == axis else 1 for n in range(x.low.ndim)]
        counts = np.arange(1, x.low.shape[axis] + 1).reshape(shape)
        result = reductions.summed(x, lambda v: np.cumsum(v, axis), counts, exact=not is_float)
    else:
        result = _products(x, axis, is_float)
    return result.perhaps_rounded(op.type) if is_float else elementwise.wrapped(result, op.type)


def _products(x: Interval, axis: int, is_float: bool) -> Interval:
    ends = [np.moveaxis(end, axis, 0).copy() for end in (x.low, x.high, x.nan)]
    state = Interval.of(np.ones(ends[0].shape[1:]))
    for n in range(len(ends[0])):
        factor = Interval(*(np.asarray(end[n]) for end in ends))
        state = elementwise.elementwise("mul", [state, factor], f32 if is_float else i32, False)
        ends[0][n], ends[1][n], ends[2][n] = state.low, state.high, state.nan
    return Interval(*(np.moveaxis(end, 0, axis) for end in ends))


def scatter(op: Op, shape: Shape, source: Array, indices: Array) -> Interval:
    def add(values: Array) -> Array:
        return scattered(np.add, np.zeros(shape), values, indices, op.attributes["axis"])

    counts = add(np.ones(source.shape))
    total = reductions.summed(Interval.of(source), add, counts, exact=False)
    return total.widened(0, counts * SMALLEST_NORMAL).perhaps_rounded(op.type)
