"""What the ops that take a tensor of indices mean."""

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.evaluation.control import Shape, check_indices
from npuc.dialect.evaluation.functions import Op
from npuc.runtime.interpreter import functions


def take(op: Op, shape: Shape, source: Array, indices: Array) -> Array:
    check_indices(op, indices, source.shape[op.attributes["axis"]])
    return source.take(indices, op.attributes["axis"]).reshape(shape)


def gather(op: Op, shape: Shape, source: Array, indices: Array) -> Array:
    check_indices(op, indices, source.shape[op.attributes["axis"]])
    return np.take_along_axis(source, indices, op.attributes["axis"])


def scattered(fold: np.ufunc, total: Array, source: Array, indices: Array, axis: int) -> Array:
    """Folds each element of `source` into `total` where its index says."""
    shape = np.broadcast_shapes(source.shape, indices.shape)
    places: list[Array] = list(np.indices(shape, sparse=True))
    places[axis] = indices
    fold.at(total, tuple(np.broadcast_arrays(*places)), np.broadcast_to(source, shape))
    return total


def scatter(op: Op, shape: Shape, source: Array, indices: Array) -> Array:
    axis, wide = op.attributes["axis"], functions.widen(source)
    check_indices(op, indices, shape[axis])
    fold, first = (np.add, 0) if op.attributes["kind"] == "sum" else (np.maximum, -(2**31))
    total = scattered(fold, np.full(shape, first, wide.dtype), wide, indices, axis)
    return functions.narrow(total, op.type)
