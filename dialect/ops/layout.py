# mypy: disable-error-code="call-arg, misc, name-defined"
"""The ops that move elements without computing on them."""

import math
from collections.abc import Sequence
from typing import Any

from npuc.dialect.dtypes import i32
from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import (
    Index,
    ShapedOp,
    Tensor,
    TensorResult,
    UnaryOp,
    is_tensor,
)
from npuc.dialect.ops.checks import (
    axis_of,
    expect_same_dtype,
    expect_same_rank,
    expect_shape,
    integers_of,
    shape_of,
    with_size,
)
from npuc.dialect.records import expect
from npuc.dialect.types import dtype_of


class ReshapeOp(UnaryOp, name="reshape", traits=[ext.Pure]):
    """The same elements, in row-major order, under another shape."""

    def check(self) -> None:
        expect_same_dtype(self.source, self.output)
        before, after = shape_of(self.source), shape_of(self.output)
        if None not in before + after:
            counts = {math.prod(size or 0 for size in shape) for shape in (before, after)}
            expect(len(counts) == 1, "must keep the number of elements")


class TransposeOp(UnaryOp, name="transpose", traits=[ext.Pure]):
    """Axis `i` of the result is axis `permutation[i]` of the source."""

    permutation: Any

    def check(self) -> None:
        expect_same_dtype(self.source, self.output)
        shape, order = shape_of(self.source), integers_of(self, "permutation")
        expect(sorted(order) == list(range(len(shape))), "needs a permutation of its axes")
        expect_shape(self.output, [shape[axis] for axis in order])


class BroadcastOp(UnaryOp, name="broadcast", traits=[ext.Pure]):
    """Expands axes whose static size is 1."""

    def check(self) -> None:
        expect_same_dtype(self.source, self.output)
        expect_same_rank(self.source, self.output)
        pairs = zip(shape_of(self.source), shape_of(self.output), strict=True)
        expect(all(old in (1, new) for old, new in pairs), "can only expand axes of size 1")


class RepeatOp(UnaryOp, name="repeat", traits=[ext.Pure]):
    """Repeats each element `count` times along an axis, as `numpy.repeat` does."""

    axis: ir.IntegerAttr
    count: ir.IntegerAttr

    def check(self) -> None:
        expect_same_dtype(self.source, self.output)
        expect(self.count.value > 0, "needs a positive count")
        axis, shape = axis_of(self, self.source), shape_of(self.source)
        size = shape[axis]
        expect_shape(self.output, with_size(shape, axis, size and size * self.count.value))


class ConcatenateOp(ShapedOp, name="concatenate", traits=[ext.Pure]):
    """Joins its inputs along an axis."""

    inputs_and_sizes: Sequence[ext.Operand[Any]]
    axis: ir.IntegerAttr
    output: TensorResult

    def input_count(self) -> None:
        return None

    def check(self) -> None:
        parts = self.inputs
        expect(bool(parts) and all(map(is_tensor, parts)), "needs tensors to join")
        axis, shape = axis_of(self, self.output), shape_of(self.output)
        for part in parts:
            expect_same_dtype(part, self.output)
            fits = with_size(shape_of(part), axis, 0) == with_size(shape, axis, 0)
            expect(fits and len(shape_of(part)) == len(shape), "needs equal sizes off its axis")
        lengths = [shape_of(part)[axis] for part in parts]
        if None not in lengths:
            expect_shape(
                self.output, with_size(shape, axis, sum(length or 0 for length in lengths))
            )


class TakeOp(ShapedOp, name="take", traits=[ext.Pure]):
    """Gathers along an axis. Indices are range-checked, and negative ones count from the end."""

    source: Tensor
    indices: Tensor
    sizes: Sequence[Index]
    axis: ir.IntegerAttr
    output: TensorResult

    def input_count(self) -> int:
        return 2

    def check(self) -> None:
        expect_same_dtype(self.source, self.output)
        count = shape_of(self.indices)
        expect(len(count) == 1 and dtype_of(self.indices.type) == i32, "needs 1-D i32 indices")
        expect_shape(
            self.output, with_size(shape_of(self.source), axis_of(self, self.source), count[0])
        )
