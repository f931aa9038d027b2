"""What is known of a tensor of indices before it is computed, and which way a gather takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npuc.dialect import ops
from npuc.dialect.dtypes import DType
from npuc.dialect.mlir import ir
from npuc.dialect.tensors import Size, constant_of, dtype, producer, shape

SHORTEST_ROW_BYTES = 64  # Of a slice that is worth a descriptor of its own.
_DEPTH = 16
_MOVING = (
    *(ops.ViewOp, ops.ReshapeOp, ops.TransposeOp, ops.BroadcastOp, ops.RepeatOp, ops.FlipOp),
    *(ops.TakeOp, ops.GatherOp, ops.WindowsOp),
)


class Range(NamedTuple):
    """Every element is from `low` to `high`, and if there is a size `below`, less than that."""

    low: int
    high: int
    below: ir.Value | None = None


def moves_as_rows(trailing: Sequence[Size], of: DType) -> bool:
    """Whether each index of a gather or a scatter stands for enough adjacent elements."""
    static = [size for size in trailing if isinstance(size, int)]
    return len(static) < len(trailing) or math.prod(static) * of.size >= SHORTEST_ROW_BYTES


def is_within(indices: ir.Value, length: Size) -> bool:
    """Whether the indices are in range for an axis of this length, whatever the arguments are."""
    low, high, below = range_of(indices)
    if isinstance(length, int):
        return -length <= low and high < length
    return low >= 0 and below is not None and bool(below == length)


def range_of(value: ir.Value, depth: int = _DEPTH) -> Range:
    op, of = producer(value), dtype(value)
    limits = np.iinfo(of.numpy if of.kind == "int" else np.int32)
    whole = Range(0, 1) if of.kind == "bool" else Range(int(limits.min), int(limits.max))
    found = _given_by(op, value, depth - 1) if depth and of.kind == "int" else None
    return found if found and whole.low <= found.low and found.high <= whole.high else whole


def _given_by(op: ir.OpView | None, value: ir.Value, depth: int) -> Range | None:
    if isinstance(op, ops.FullOp):
        return Range(int(op.scalar), int(op.scalar))
    if isinstance(op, ops.SplatOp) and (number := constant_of(op.value)) is not None:
        return Range(number, number)
    if isinstance(op, ops.IotaOp):
        return _below(shape(value)[op.axis.value])
    is_argmax = isinstance(op, ops.ReduceOp) and op.kind.value == "argmax"
    if op is not None and (is_argmax or (isinstance(op, ops.TopkOp) and value == op.indices)):
        return _below(shape(op.source)[op.axis.value])
    if isinstance(op, _MOVING) or (isinstance(op, ops.CastOp) and dtype(op.source).kind != "float"):
        return range_of(op.source, depth)
    if isinstance(op, ops.ConcatenateOp):
        return _either(*(range_of(each, depth // 2) for each in op.inputs))
    if isinstance(op, ops.ElementwiseOp):
        return _of_function(op.fn.value, [range_of(each, depth * 3 // 4) for each in op.inputs])
    return None


def _below(size: Size) -> Range:
    return Range(0, size - 1) if isinstance(size, int) else Range(0, 2**31 - 1, size)


def _either(*ranges: Range) -> Range:
    return Range(min(each.low for each in ranges), max(each.high for each in ranges))


def _of_function(name: str, operands: list[Range]) -> Range | None:
    if name == "where":
        return _either(*operands[1:])
    if len(operands) != 2:
        return None
    a, b = operands
    if name == "mod" and b.low > 0:
        return Range(0, b.high - 1)
    if name == "and" and max(a.low, b.low) >= 0:
        return Range(0, min(each.high for each in operands if each.low >= 0))
    monotonic = {
        "add": int.__add__,
        "sub": int.__sub__,
        "mul": int.__mul__,
        "maximum": max,
        "minimum": min,
        **({"floordiv": int.__floordiv__} if b.low > 0 else {}),
    }
    if name not in monotonic:
        return None
    corners = [monotonic[name](x, y) for x in a[:2] for y in b[:2]]  # type: ignore[operator]
    return Range(min(corners), max(corners))
