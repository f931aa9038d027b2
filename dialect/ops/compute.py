# mypy: disable-error-code="call-arg, misc, name-defined"
"""The ops that make a tensor or compute on one."""

from collections.abc import Sequence
from typing import Any

from npuc.dialect.dtypes import bool_, f32, i32
from npuc.dialect.elementwise import FUNCTIONS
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
    expect_shape,
    expect_unpacked,
    shape_of,
    with_size,
)
from npuc.dialect.records import expect
from npuc.dialect.types import dtype_of

REDUCTIONS = ("sum", "max", "min", "argmax")
PLAIN = "plain"  # A unit attribute of a softmax that was spelt out.


class FullOp(ShapedOp, name="full", traits=[ext.Pure]):
    """A tensor whose every element is `value`, an attribute of the element type."""

    sizes: Sequence[Index]
    value: Any
    output: TensorResult

    @property
    def scalar(self) -> float | int | bool:
        """The value as a Python number."""
        value: float | int = self.value.value
        return bool(value) if dtype_of(self.output.type) == bool_ else value

    def input_count(self) -> int:
        return 0

    def check(self) -> None:
        is_number = isinstance(self.value, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr)
        fits = is_number and self.value.type == self.output.type.element_type
        expect(fits, "needs a value of its element type")


class SplatOp(ShapedOp, name="splat", traits=[ext.Pure]):
    """A tensor whose every element is a run-time integer: in i32, or the nearest f32."""

    value: Index
    sizes: Sequence[Index]
    output: TensorResult

    def check(self) -> None:
        expect(dtype_of(self.output.type) in (i32, f32), "must give i32 or f32")


class IotaOp(ShapedOp, name="iota", traits=[ext.Pure]):
    """An i32 tensor whose every element is its own index along an axis."""

    sizes: Sequence[Index]
    axis: ir.IntegerAttr
    output: TensorResult

    def input_count(self) -> int:
        return 0

    def check(self) -> None:
        expect(dtype_of(self.output.type) == i32, "must give i32")
        axis_of(self, self.output)


class ElementwiseOp(ShapedOp, name="elementwise", traits=[ext.Pure]):
    """Applies `fn` to its inputs in f32 or i32, then rounds or wraps to the result's type."""

    inputs_and_sizes: Sequence[ext.Operand[Any]]
    fn: ir.StringAttr
    output: TensorResult

    def input_count(self) -> int:
        expect(self.fn.value in FUNCTIONS, f"has the unknown function {self.fn}")
        return FUNCTIONS[self.fn.value].arity

    def check(self) -> None:
        function, inputs = FUNCTIONS[self.fn.value], self.inputs
        shape = shape_of(self.output)
        fits = all(is_tensor(value) and shape_of(value) == shape for value in inputs)
        expect(fits, "needs operands of its result's shape")
        kinds = [dtype_of(value.type).kind for value in inputs]
        conditions, values = kinds[: function.conditions], set(kinds[function.conditions :])
        expect(set(conditions) <= {"bool"}, "needs a bool condition")
        expect(
            len(values) == 1 and values <= set(function.kinds),
            f"needs operands that are all {' or all '.join(function.kinds)} for {self.fn}",
        )
        kind = "bool" if function.form == "compare" else kinds[-1]
        expect(dtype_of(self.output.type).kind == kind, f"must give a {kind} type for {self.fn}")


class CastOp(UnaryOp, name="cast", traits=[ext.Pure]):
    """Converts, and always rounds. Floats truncate and saturate to integers; integers wrap."""

    def check(self) -> None:
        expect_shape(self.output, shape_of(self.source))
        expect_unpacked(self.output)


class MatmulOp(ShapedOp, name="matmul", traits=[ext.Pure]):
    """A batched product, accumulated in f32 or i32. A batch axis of static size 1 broadcasts."""

    lhs: Tensor
    rhs: Tensor
    sizes: Sequence[Index]
    output: TensorResult

    def input_count(self) -> int:
        return 2

    def check(self) -> None:
        lhs, rhs = shape_of(self.lhs), shape_of(self.rhs)
        expect(len(lhs) == len(rhs) >= 2, "needs operands of one rank, at least 2")
        expect(lhs[-1] == rhs[-2], "needs operands that agree on the contracted size")
        batch = list(zip(lhs[:-2], rhs[:-2], strict=True))
        expect(all(a == b or 1 in (a, b) for a, b in batch), "needs batch axes that broadcast")
        expect_shape(self.output, [*(b if a == 1 else a for a, b in batch), lhs[-2], rhs[-1]])
        expect_unpacked(self.output)


class ReduceOp(UnaryOp, name="reduce", traits=[ext.Pure]):
    """Reduces an axis to size 1, accumulating in f32 or i32. `argmax` gives the first maximum."""

    kind: ir.StringAttr
    axis: ir.IntegerAttr

    def check(self) -> None:
        expect(self.kind.value in REDUCTIONS, f"has the unknown kind {self.kind}")
        expect_shape(self.output, with_size(shape_of(self.source), axis_of(self, self.source), 1))
        source, output = dtype_of(self.source.type), dtype_of(self.output.type)
        expect(source.kind in ("float", "int"), "needs a float or integer tensor")
        if self.kind.value == "argmax":
            expect(output == i32, "must give i32 for argmax")
        else:
            expect(output.kind == source.kind, f"must give a {source.kind} type")


class SoftmaxOp(UnaryOp, name="softmax", traits=[ext.Pure]):
    """Softmax along an axis. A row that is all -inf gives zeros, or with `plain` NaN."""

    axis: ir.IntegerAttr

    def check(self) -> None:
        axis_of(self, self.source)
        expect_shape(self.output, shape_of(self.source))
        kinds = {dtype_of(value.type).kind for value in (self.source, self.output)}
        expect(kinds == {"float"}, "needs float tensors")


class TopkOp(ShapedOp, name="topk", traits=[ext.Pure]):
    """The `k` largest along an axis, largest first, and their indices. Ties go to the lowest.

    Results that are shorter than `k` are the last of those.
    """

    source: Tensor
    sizes: Sequence[Index]
    k: ir.IntegerAttr
    axis: ir.IntegerAttr
    values: TensorResult
    indices: TensorResult

    def check(self) -> None:
        axis, shape = axis_of(self, self.source), shape_of(self.source)
        size, k = shape[axis], self.k.value
        expect(k > 0 and (size is None or k <= size), "needs a k from 1 to the axis's size")
        expect_same_dtype(self.source, self.values)
        expect(dtype_of(self.indices.type) == i32, "must give i32 indices")
        length = dict(enumerate(shape_of(self.values))).get(axis) or k
        for result in self.results:
            expect_shape(result, with_size(shape, axis, min(length, k)))
