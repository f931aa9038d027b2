"""What the ops that only move elements mean."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.runtime.interpreter.program import Node

Shape = tuple[int, ...]


def window(node: Node, whole: Shape, offsets: Sequence[int], shape: Shape) -> tuple[slice, ...]:
    """The part of a tensor that a view reads or an assemble writes."""
    if 0 in shape:
        return tuple(slice(0, size) for size in shape)
    steps = node.attributes["steps"]
    ends = [
        start + (size - 1) * step + 1
        for start, size, step in zip(offsets, shape, steps, strict=True)
    ]
    if any(start < 0 or end > size for start, end, size in zip(offsets, ends, whole, strict=True)):
        raise node.error(
            f"a region of shape {list(shape)} at {list(offsets)} "
            f"lies outside a tensor of shape {list(whole)}"
        )
    return tuple(map(slice, offsets, ends, steps))


def _view(node: Node, shape: Shape, source: Array, *offsets: int) -> Array:
    if 0 in shape:
        return np.empty(shape, source.dtype)
    return np.asarray(source[window(node, source.shape, offsets, shape)])


def _reshape(node: Node, shape: Shape, source: Array) -> Array:
    if source.size != math.prod(shape):
        raise node.error(f"cannot reshape {list(source.shape)} to {list(shape)}")
    return source.reshape(shape)


# Each takes the op, the result's shape, the tensor, and any integers.
LAYOUTS: dict[str, Callable[..., Array]] = {
    "npu.view": _view,
    "npu.reshape": _reshape,
    "npu.sized": lambda node, shape, x: x,
    "npu.transpose": lambda node, shape, x: x.transpose(node.attributes["permutation"]),
    "npu.broadcast": lambda node, shape, x: np.broadcast_to(x, shape),
    "npu.repeat": lambda node, shape, x: x.repeat(
        node.attributes["count"], node.attributes["axis"]
    ),
}
