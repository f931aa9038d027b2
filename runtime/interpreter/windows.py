"""What convolutions, pools and correlations mean."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npuc.dialect.dtypes import Array, DType, widest
from npuc.dialect.evaluation.control import Shape
from npuc.dialect.evaluation.functions import Op
from npuc.runtime.interpreter import functions


def windows(x: Array, axis: int, count: int, taps: int, step: int, dilation: int) -> Array:
    """With the taps along a new last axis."""
    if not count or not taps:
        return np.empty((*x.shape[:axis], count, *x.shape[axis + 1 :], taps), x.dtype)
    every = sliding_window_view(x, (taps - 1) * dilation + 1, axis)[..., ::dilation]
    return every[(*[slice(None)] * axis, slice(0, count * step, step))]


def _patches(op: Op, shape: Shape, x: Array, window: Sequence[int]) -> Array:
    """[batch, channels, positions..., taps...]"""
    spacings = zip(window, op.attributes["strides"], op.attributes["dilations"], strict=True)
    for axis, spacing in enumerate(spacings, 2):
        x = windows(x, axis, shape[axis], *spacing)
    return x


def convolution(op: Op, shape: Shape, x: Array, weights: Array) -> Array:
    groups, rank = op.attributes["groups"], len(shape) - 2
    places, depth = int(np.prod(shape[2:])), weights[0].size
    patches = np.moveaxis(_patches(op, shape, x, weights.shape[2:]), 1, 1 + rank)
    rows = patches.reshape(shape[0], places, groups, depth).transpose(0, 2, 3, 1)
    return functions.matmul(weights.reshape(groups, -1, depth), rows, op.type).reshape(shape)


def pool(op: Op, shape: Shape, x: Array) -> Array:
    window = op.attributes["window"]
    patches = _patches(op, shape, x, window).reshape(*shape, int(np.prod(window)))
    return functions.reduce(op.attributes["kind"], patches, -1, op.type)[..., 0]


def taps_of(op: Op, shape: Shape, x: Array) -> Array:
    """Of a correlation's first operand."""
    axis, taps, dilation = (op.attributes[name] for name in ("axis", "taps", "dilation"))
    return windows(x, axis, shape[axis], taps, 1, dilation)


def weights_of(op: Op, weights: Array) -> Array:
    """A correlation's second operand, so that it broadcasts with `taps_of`."""
    return np.swapaxes(weights[..., None], op.attributes["axis"], -1)


def correlate(op: Op, shape: Shape, x: Array, weights: Array | None = None) -> Array:
    terms = taps_of(op, shape, x)
    if weights is not None:
        wide: DType = widest(op.type)
        terms = functions.elementwise("mul", [terms, weights_of(op, weights)], wide)
    return functions.reduce(op.attributes["kind"], terms, -1, op.type)[..., 0]
