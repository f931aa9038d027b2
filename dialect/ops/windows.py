# mypy: disable-error-code="call-arg, misc, name-defined"
"""The ops that read a tensor through overlapping windows, and the layouts that go with them."""

from collections.abc import Sequence
from typing import Any

from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import Index, NpuOp, ShapedOp, Tensor, TensorResult, UnaryOp, is_tensor
from npuc.dialect.ops.checks import (
    axis_of,
    expect_same_dtype,
    expect_same_rank,
    expect_shape,
    expect_unpacked,
    integers_of,
    shape_of,
    with_size,
)
from npuc.dialect.records import expect

WINDOW_FOLDS = ("sum", "max", "min")


def _positive(op: NpuOp, name: str, count: int) -> list[int]:
    numbers = integers_of(op, name)
    expect(len(numbers) == count and all(n > 0 for n in numbers), f"needs {count} positive {name}")
    return numbers


def _positions(size: int | None, taps: int | None, stride: int, dilation: int) -> int | None:
    if size is None or taps is None:
        return None
    return max((size - (taps - 1) * dilation - 1) // stride + 1, 0)


def _expect_sizes(result: ir.Value, sizes: Sequence[int | None]) -> None:
    """One that follows from a dynamic size may be known all the same."""
    given = shape_of(result)
    expect(len(given) == len(sizes), f"must give {len(sizes)} axes")
    expect_shape(result, [own if n is None else n for own, n in zip(given, sizes, strict=True)])


class WindowsOp(UnaryOp, name="windows", traits=[ext.Pure]):
    """Index `i` of `axis` and `j` of a new last axis are the source's `i * step + j * dilation`."""

    axis: ir.IntegerAttr
    step: ir.IntegerAttr
    dilation: ir.IntegerAttr

    def check(self) -> None:
        expect_same_dtype(self.source, self.output)
        expect_unpacked(self.output)
        expect(min(self.step.value, self.dilation.value) > 0, "needs a positive step and dilation")
        axis, before = axis_of(self, self.source), shape_of(self.source)
        taps = (None, *shape_of(self.output))[-1]
        count = _positions(before[axis], taps, self.step.value, self.dilation.value)
        _expect_sizes(self.output, (*with_size(before, axis, count), taps))


class FoldOp(UnaryOp, name="fold", traits=[ext.Pure]):
    """A reshape that joins adjacent axes into `axis`. A step that sums over that needs no copy."""

    axis: ir.IntegerAttr

    def check(self) -> None:
        expect_same_dtype(self.source, self.output)
        expect_unpacked(self.output)
        axis, before, after = axis_of(self, self.output), *map(shape_of, (self.source, self.output))
        rest = axis + 1 + len(before) - len(after)
        kept = before[:axis] == after[:axis] and before[rest:] == after[axis + 1 :]
        expect(rest > axis and kept, "must keep the axes that it does not join")


class PadOp(ShapedOp, name="pad", traits=[ext.Pure]):
    """`value` everywhere, but for `source[i]` at `offsets + i * steps`, which lies inside."""

    source: Tensor
    offsets_and_sizes: Sequence[Index]
    steps: Any
    value: Any
    output: TensorResult

    @property
    def offsets(self) -> list[ir.Value]:
        return self.inputs[1:]

    def input_count(self) -> int:
        return 1 + len(shape_of(self.source))

    def check(self) -> None:
        expect_same_dtype(self.source, self.output)
        expect_same_rank(self.source, self.output)
        _positive(self, "steps", len(self.offsets))
        is_number = isinstance(self.value, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr)
        fits = is_number and self.value.type == self.output.type.element_type
        expect(fits, "needs a value of its element type")


class FlipOp(UnaryOp, name="flip", traits=[ext.Pure]):
    """The elements in reverse order along an axis."""

    axis: ir.IntegerAttr

    def check(self) -> None:
        axis_of(self, self.source)
        expect(self.source.type == self.output.type, "must keep its operand's type")


class ConvolutionOp(ShapedOp, name="convolution", traits=[ext.Pure]):
    """Of [batch, channels, ...] by [out, channels / groups, ...], as in torch, with no padding."""

    source: Tensor
    weights: Tensor
    sizes: Sequence[Index]
    strides: Any
    dilations: Any
    groups: ir.IntegerAttr
    output: TensorResult

    def input_count(self) -> int:
        return 2

    def check(self) -> None:
        source, weights, groups = shape_of(self.source), shape_of(self.weights), self.groups.value
        expect(len(source) == len(weights) > 2, "needs operands of one rank, at least 3")
        expect(all(weights) and groups > 0, "needs weights of a static shape, and groups")
        out, own = weights[0] or 0, weights[1] or 0
        expect(source[1] == own * groups and not out % groups, "needs channels that groups divide")
        strides, dilations = (_positive(self, n, len(source) - 2) for n in ("strides", "dilations"))
        counts = map(_positions, source[2:], weights[2:], strides, dilations)
        _expect_sizes(self.output, (source[0], out, *counts))


class PoolOp(UnaryOp, name="pool", traits=[ext.Pure]):
    """The sum, `max` or `min` of each window of [batch, channels, ...], with no padding."""

    kind: ir.StringAttr
    window: Any
    strides: Any
    dilations: Any

    def check(self) -> None:
        source = shape_of(self.source)
        expect(self.kind.value in WINDOW_FOLDS, f"has the unknown kind {self.kind}")
        expect(len(source) > 2, "needs a tensor of at least 3 axes")
        lists = (_positive(self, n, len(source) - 2) for n in ("window", "strides", "dilations"))
        _expect_sizes(self.output, (*source[:2], *map(_positions, source[2:], *lists)))


class CorrelateOp(ShapedOp, name="correlate", traits=[ext.Pure]):
    """Folds `taps` elements, `dilation` apart, from each place along `axis`.

    A sum may have weights as a second operand: `taps` along the axis, and broadcast along others.
    """

    inputs_and_sizes: Sequence[ext.Operand[Any]]
    kind: ir.StringAttr
    axis: ir.IntegerAttr
    taps: ir.IntegerAttr
    dilation: ir.IntegerAttr
    output: TensorResult

    def input_count(self) -> None:
        return None

    def check(self) -> None:
        inputs, taps = self.inputs, self.taps.value
        expect(self.kind.value in WINDOW_FOLDS, f"has the unknown kind {self.kind}")
        most = 1 + (self.kind.value == "sum")
        expect(0 < len(inputs) <= most and all(map(is_tensor, inputs)), "needs a tensor to fold")
        expect(taps > 1 and self.dilation.value > 0, "needs several taps, and a positive dilation")
        axis, source = axis_of(self, inputs[0]), shape_of(inputs[0])
        count = _positions(source[axis], taps, 1, self.dilation.value)
        _expect_sizes(self.output, with_size(source, axis, count))
        for weights in inputs[1:]:
            expect_same_rank(weights, self.output)
            pairs = zip(shape_of(weights), with_size(source, axis, taps), strict=True)
            fit = shape_of(weights)[axis] == taps and all(n in (1, whole) for n, whole in pairs)
            expect(fit, "needs a weight for each tap")
