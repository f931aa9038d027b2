# mypy: disable-error-code="call-arg, misc, name-defined"
"""The ops that go through an axis in order, with a state."""

from collections.abc import Sequence
from typing import Any

from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import Index, NpuOp, UnaryOp, body_of, is_tensor
from npuc.dialect.ops.checks import axis_of, expect_shape, integers_of, shape_of
from npuc.dialect.records import expect
from npuc.dialect.types import dtype_of


class CumulateOp(UnaryOp, name="cumulate", traits=[ext.Pure]):
    """The running `sum` or `prod` along an axis, accumulated in f32 or i32."""

    kind: ir.StringAttr
    axis: ir.IntegerAttr

    def check(self) -> None:
        expect(self.kind.value in ("sum", "prod"), f"has the unknown kind {self.kind}")
        axis_of(self, self.source)
        expect_shape(self.output, shape_of(self.source))
        kinds = {dtype_of(value.type).kind for value in (self.source, self.output)}
        expect(kinds in ({"float"}, {"int"}), "needs float tensors, or integer ones")


class ScanOp(NpuOp, name="scan", traits=[ext.Pure]):
    """A loop of `count` trips over pure ops, whose block uses nothing from outside.

    The block has an argument for each of the `inputs`. The first `carries` go from trip to trip.
    The next `sequences` give each trip one index of their first axis, and the others are the same
    in all. It yields a value for each of the `axes`, and then the next carries. The results are
    those values, stacked along their axis, and the last of the carries that are `kept`.
    """

    count: Index
    inputs: Sequence[ext.Operand[Any]]
    carries: ir.IntegerAttr
    sequences: ir.IntegerAttr
    axes: Any
    kept: Any
    outputs: Sequence[ext.Result[Any]]
    region: ext.Region

    @property
    def body(self) -> ir.Block:
        return self.region.blocks[0]

    @property
    def yielded(self) -> list[ir.Value]:
        return list(body_of(self)[-1].operands)

    def check(self) -> None:
        operations, carries = body_of(self), self.carries.value
        expect(bool(operations) and operations[-1].name == "npu.yield", "must end in npu.yield")
        axes, kept, inputs = integers_of(self, "axes"), integers_of(self, "kept"), self.inputs
        stepped = carries + self.sequences.value
        expect(0 < carries <= stepped <= len(inputs), "needs carries, and an input for each")
        expect(len(self.body.arguments) == len(inputs), "needs an argument for each input")
        expect(all(map(is_tensor, (*inputs[:stepped], *self.results))), "works on tensors")
        types = [value.type for value in self.yielded[len(axes) :]]
        expect(types == [value.type for value in inputs[:carries]], "must yield each carry")
        known = bool(kept) and all(0 <= number < carries for number in kept)
        expect(known and len(self.results) == len(axes) + len(kept), "must give a last carry")
