"""What the ops that only move elements mean."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.evaluation.control import Shape
from npuc.dialect.evaluation.functions import Op
from npuc.runtime.interpreter.windows import windows


def window(op: Op, whole: Shape, offsets: Sequence[int], shape: Shape) -> tuple[slice, ...]:
    """The part of a tensor that a view reads or an assemble writes."""
    if 0 in shape:
        return tuple(slice(0, size) for size in shape)
    steps = op.attributes["steps"]
    ends = [
        start + (size - 1) * step + 1
        for start, size, step in zip(offsets, shape, steps, strict=True)
    ]
    if any(start < 0 or end > size for start, end, size in zip(offsets, ends, whole, strict=True)):
        raise op.error(
            f"a region of shape {list(shape)} at {list(offsets)} "
            f"lies outside a tensor of shape {list(whole)}"
        )
    return tuple(map(slice, offsets, ends, steps))


def _view(op: Op, shape: Shape, source: Array, *offsets: int) -> Array:
    if 0 in shape:
        return np.empty(shape, source.dtype)
    return np.asarray(source[window(op, source.shape, offsets, shape)])


def _reshape(op: Op, shape: Shape, source: Array) -> Array:
    if source.size != math.prod(shape):
        raise op.error(f"cannot reshape {list(source.shape)} to {list(shape)}")
    return source.reshape(shape)


def _windows(op: Op, shape: Shape, source: Array) -> Array:
    axis, step, dilation = (op.attributes[name] for name in ("axis", "step", "dilation"))
    return windows(source, axis, shape[axis], shape[-1], step, dilation)


def _pad(op: Op, shape: Shape, source: Array, *offsets: int) -> Array:
    padded = np.full(shape, op.attributes["value"], source.dtype)
    if source.size:
        padded[window(op, shape, offsets, source.shape)] = source
    return padded


# Each takes the op, the result's shape, the tensor, and any integers.
LAYOUTS: dict[str, Callable[..., Array]] = {
    "npu.view": _view,
    "npu.reshape": _reshape,
    "npu.fold": _reshape,
    "npu.windows": _windows,
    "npu.pad": _pad,
    "npu.flip": lambda op, shape, x: np.flip(x, op.attributes["axis"]),
    "npu.sized": lambda op, shape, x: x,
    "npu.transpose": lambda op, shape, x: x.transpose(op.attributes["permutation"]),
    "npu.broadcast": lambda op, shape, x: np.broadcast_to(x, shape),
    "npu.repeat": lambda op, shape, x: x.repeat(op.attributes["count"], op.attributes["axis"]),
}
