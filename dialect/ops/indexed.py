# mypy: disable-error-code="call-arg, misc, name-defined"
"""The ops that go where a tensor of indices says."""

from collections.abc import Sequence

from npuc.dialect.dtypes import i32
from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import Index, NpuOp, ShapedOp, Tensor, TensorResult
from npuc.dialect.ops.checks import axis_of, expect_same_dtype, expect_same_rank, shape_of
from npuc.dialect.records import expect
from npuc.dialect.types import dtype_of

WRAPS = "wraps"  # A unit attribute: some indices may be negative, and count from the end.


class RequireIndicesOp(NpuOp, name="require_indices"):
    """The host checks that every index is from `-length` up to `length`. `user` names the op."""

    indices: Tensor
    length: Index
    user: ir.StringAttr

    def check(self) -> None:
        expect(dtype_of(self.indices.type) == i32, "needs i32 indices")


class IndexedOp(ShapedOp):
    """Its indices are in range. Off `axis`, its operands have the result's size or broadcast."""

    source: Tensor
    indices: Tensor
    sizes: Sequence[Index]
    axis: ir.IntegerAttr
    output: TensorResult

    def input_count(self) -> int:
        return 2

    def check(self) -> None:
        expect(dtype_of(self.indices.type) == i32, "needs i32 indices")
        axis, result = axis_of(self, self.output), shape_of(self.output)
        for operand in self.inputs:
            expect_same_rank(operand, self.output)
            pairs = enumerate(zip(shape_of(operand), result, strict=True))
            fits = all(n in (1, size) for at, (n, size) in pairs if at != axis)
            expect(fits, "needs operands that broadcast to its result off its axis")


class GatherOp(IndexedOp, name="gather", traits=[ext.Pure]):
    """`numpy.take_along_axis`."""

    def check(self) -> None:
        super().check()
        expect_same_dtype(self.source, self.output)
        same = shape_of(self.indices)[self.axis.value] == shape_of(self.output)[self.axis.value]
        expect(same, "must give an element for each index")


class ScatterOp(IndexedOp, name="scatter", traits=[ext.Pure]):
    """Each element is the `sum` or the `max` of those whose index names it, taken in order."""

    kind: ir.StringAttr

    def check(self) -> None:
        super().check()
        kinds = {dtype_of(value.type).kind for value in (self.source, self.output)}
        known = {"sum": ({"float"}, {"int"}), "max": ({"int"},)}
        expect(kinds in known.get(self.kind.value, ()), "sums numbers, or takes integers' max")
        same = shape_of(self.indices)[self.axis.value] == shape_of(self.source)[self.axis.value]
        expect(same, "needs an index for each element")


class PagesOp(ShapedOp, name="pages", traits=[ext.Pure]):
    """A `take` along `axis`, joined with the next axis. A sum over that needs no copy."""

    source: Tensor
    indices: Tensor
    sizes: Sequence[Index]
    axis: ir.IntegerAttr
    output: TensorResult

    def input_count(self) -> int:
        return 2

    def check(self) -> None:
        expect_same_dtype(self.source, self.output)
        is_list = len(shape_of(self.indices)) == 1 and dtype_of(self.indices.type) == i32
        expect(is_list, "needs 1-D i32 indices")
        axis, before, after = axis_of(self, self.output), *map(shape_of, (self.source, self.output))
        kept = before[:axis] == after[:axis] and before[axis + 2 :] == after[axis + 1 :]
        expect(kept and len(before) == len(after) + 1, "must keep the axes that it does not join")
