"""Writes convolutions and pools as products and folds over views, and chooses their layout.

A convolution is a product of the input's windows with the weights. With the channels last, a row
of a window is one run in memory, so the DMAs read the windows in place:

    [batch, height, width, channels] -> windows -> [batch, rows, columns, taps * channels] @ weights

The ops that follow stay in that layout, so a chain of convolutions is transposed only at its ends.
A depthwise convolution or a pool folds its taps lane by lane, in whichever layout its input has.
"""

import math
from collections.abc import Sequence

from npuc.dialect import ops, tensors
from npuc.dialect.dtypes import DType, i32, u8, widest
from npuc.dialect.isa import BLOCK, LANES
from npuc.dialect.mlir import ir
from npuc.dialect.rounding import round_up
from npuc.dialect.target import WORD
from npuc.dialect.tensors import Size, dtype, producer, shape, with_size
from npuc.passes import sizes
from npuc.passes.axes import expand, rebuild
from npuc.passes.base import Pass
from npuc.passes.decompose import OFFSET, less_offset
from npuc.passes.raise_stencils import can_correlate
from npuc.passes.rewriting import before, erase_dead_code, walk

NARROW_ROW = 24  # A shorter row leaves too many lanes idle, and so the channels take them.
MOST_SKIPPED = 4  # Up to this stride along the lanes, it is quicker to compute every position.
_FOLLOWING = ops.ElementwiseOp | ops.CastOp | ops.ConcatenateOp | ops.PadOp


class LowerWindows(Pass):
    """Turn convolutions and pools into products and folds over windows, with the channels last."""

    name = "npu-lower-windows"

    def run(self, module: ir.Module) -> None:
        lowering = _Lowering()
        for op in list(walk(module.body)):
            with before(op):
                lowering.visit(op)
        erase_dead_code(module.body)


class _Lowering:
    def __init__(self) -> None:
        self._last: dict[ir.Value, ir.Value] = {}  # The values that are made with channels last.

    def visit(self, op: ir.OpView) -> None:
        if isinstance(op, ops.ConvolutionOp):
            channels, groups = shape(op.source)[1], op.groups.value
            if groups == channels and (groups > 1 or shape(op.output)[1] == 1):
                self._lane_by_lane(op, "sum", shape(op.weights)[2:], op.weights)
            else:
                self._replace(op, self._product(op))
        elif isinstance(op, ops.PoolOp):
            self._lane_by_lane(op, op.kind.value, list(op.window), None)
        elif isinstance(op, _FOLLOWING) and any(value in self._last for value in op.inputs):
            self._replace(op, self._rebuilt(op))

    def _replace(self, op: ir.OpView, last: ir.Value) -> None:
        rank = last.type.rank
        first = tensors.transpose(last, [0, rank - 1, *range(1, rank - 1)])
        op.output.replace_all_uses_with(first)
        self._last[first] = last

    def _turned(self, value: ir.Value) -> ir.Value:
        """The value with its channels last, which need not be how it lies in memory."""
        op = producer(value)
        if value in self._last:
            return self._last[value]
        if isinstance(op, ops.FullOp | ops.SplatOp):
            return rebuild(op, [], _to_last(shape(value)))
        if isinstance(op, ops.BroadcastOp):
            return tensors.broadcast(self._turned(op.source), _to_last(shape(value)))
        return tensors.transpose(value, _to_last(range(value.type.rank)))

    def _rebuilt(self, op: ir.OpView) -> ir.Value:
        result = _to_last(shape(op.output))
        if isinstance(op, ops.PadOp):
            offsets, steps = _to_last(op.offsets), _to_last(list(op.steps))
            return tensors.pad(self._turned(op.source), offsets, result, op.value.value, steps)
        places = [0, len(result) - 1, *range(1, len(result) - 1)]
        return rebuild(op, [self._turned(value) for value in op.inputs], result, places)

    def _stored(self, value: ir.Value, channels: Size) -> ir.Value:
        """The value in memory with its channels last, and zeros in any further channels."""
        op, wanted = producer(value), with_size(shape(value), 1, channels)
        if value in self._last:
            last = self._last[value]
            return last if wanted == shape(value) else _padded(last, _to_last(wanted))
        if isinstance(op, ops.PadOp) and shape(op.source)[1] == shape(value)[1]:
            source = op.source
            if wanted != shape(value):
                source = _padded(source, with_size(shape(source), 1, channels))
            offsets, steps = _to_last(op.offsets), _to_last(list(op.steps))
            return tensors.pad(
                self._turned(source), offsets, _to_last(wanted), op.value.value, steps
            )
        in_order = tuple(range(len(wanted)))
        if wanted != shape(value):
            value = _padded(value, wanted)
        elif isinstance(op, ops.TransposeOp) and _to_last(list(op.permutation)) == in_order:
            return op.source
        return _padded(self._turned(value), _to_last(wanted))

    def _product(self, op: ops.ConvolutionOp) -> ir.Value:
        outputs, own, *window = shape(op.weights)
        groups, rank, result = op.groups.value, len(window), _to_last(shape(op.output))
        pointwise = math.prod(window) == 1
        if groups == 1 and not pointwise:  # So that slabs of whole words divide a window's rows.
            own = round_up(own, WORD if own < WORD else BLOCK)
        x = self._stored(op.source, own * groups)
        weights = op.weights if pointwise else self._stored(op.weights, own)
        shifted = dtype(x) == u8 and dtype(weights).kind == "int"
        x = less_offset(x) if shifted else x
        grouped = [groups] * (groups > 1)
        x = tensors.reshape(x, (*shape(x)[:-1], *grouped, own))
        x = _windows(op, x, range(1, rank + 1), window)
        channel = rank + 1 + len(grouped)
        batch = [*range(rank), *range(rank + 1, channel)]
        x = tensors.transpose(x, [*batch, rank, *range(channel + 1, channel + 1 + rank), channel])
        rows = tensors.fold(x, channel, rank + 1)
        matrix = (*[1] * rank, *grouped, outputs // groups, own * math.prod(window))
        columns = tensors.transpose(
            tensors.reshape(weights, matrix), [*range(channel - 1), channel, channel - 1]
        )
        total = tensors.matmul(rows, columns, dtype(op.output))
        if shifted:
            sums = tensors.reduce("sum", columns, channel - 1, i32)
            sums = tensors.elementwise("mul", [sums, tensors.full(shape(sums), OFFSET, i32)])
            total = tensors.elementwise("add", [total, expand(sums, shape(total))])
        if groups == 1:
            return total
        apart = tensors.transpose(total, [*range(rank), rank + 1, rank, rank + 2])
        return tensors.reshape(_padded(apart, shape(apart)), result)

    def _lane_by_lane(
        self, op: ir.OpView, kind: str, window: Sequence[int], weights: ir.Value | None
    ) -> None:
        x, result, rank = op.source, shape(op.output), len(window)
        if shape(x)[1] != result[1]:
            x = tensors.repeat(x, 1, result[1] // shape(x)[1])
        channels, width = result[1], result[-1]
        many = not isinstance(channels, int) or channels >= LANES
        poor_rows = list(op.strides)[-1] > 1 or (isinstance(width, int) and width < NARROW_ROW)
        order = [1, 0, *range(2, rank + 2)]
        if weights is not None:
            weights = tensors.transpose(weights, order)
        if x not in self._last and not (many and poor_rows):
            folded = _folded(op, kind, x, weights, range(2, rank + 2), window, result)
            op.output.replace_all_uses_with(folded)
            return
        x = self._stored(x, channels)
        weights = weights and self._stored(weights, channels)
        self._replace(
            op, _folded(op, kind, x, weights, range(1, rank + 1), window, _to_last(result))
        )


def _to_last(items: Sequence[Size]) -> tuple[Size, ...]:
    return (items[0], *items[2:], items[1])


def _padded(value: ir.Value, result: Sequence[Size]) -> ir.Value:
    """Even with nothing to add, it is a new tensor in memory."""
    return tensors.pad(value, [0] * len(result), result)


def _windows(op: ir.OpView, x: ir.Value, axes: Sequence[int], window: Sequence[int]) -> ir.Value:
    spacings = zip(axes, shape(op.output)[2:], window, op.strides, op.dilations, strict=False)
    for spacing in spacings:
        x = tensors.windows(x, *spacing)
    return x


def _folded(
    op: ir.OpView,
    kind: str,
    x: ir.Value,
    weights: ir.Value | None,
    axes: Sequence[int],
    window: Sequence[int],
    result: Sequence[Size],
) -> ir.Value:
    """The cores go through the taps of the last axis where they can, and the DMAs the others."""
    of, inner, rank = dtype(op.output), axes[-1], len(result)
    wide = widest(of)
    stride, dilation = list(op.strides)[-1], list(op.dilations)[-1]
    count = sizes.add(shape(x)[inner], (1 - window[-1]) * dilation)
    count = result[inner] if stride == 1 else count
    in_cores = (stride == 1 or (inner == rank - 1 and stride <= MOST_SKIPPED)) and can_correlate(
        x, weights, inner, count, window[-1], dilation
    )
    outer = axes[: len(axes) - in_cores]
    taps = math.prod(window[: len(outer)])
    x = _windows(op, x, outer, window)
    x = tensors.transpose(x, [*range(rank, rank + len(outer)), *range(rank)])
    x = tensors.fold(x, 0, len(outer)) if outer else tensors.reshape(x, (1, *shape(x)))
    if weights is not None:
        rest = [1 if axis in outer else size for axis, size in enumerate(shape(weights))]
        first = tensors.transpose(weights, [*outer, *(n for n in range(rank) if n not in outer)])
        weights = tensors.reshape(first, (taps, *rest))
    if in_cores:
        inputs, attributes = (
            [x, *filter(None, [weights])],
            {"taps": window[-1], "dilation": dilation},
        )
        x = tensors.correlate(
            inputs, inner + 1, count, wide if taps > 1 else of, kind=kind, **attributes
        )
    elif weights is not None:
        factors = [_of_kind(each, wide) for each in (x, expand(weights, shape(x)))]
        x = tensors.elementwise("mul", factors, wide)
    x = tensors.reduce(kind, x, 0, of) if taps > 1 else x if dtype(x) == of else tensors.cast(x, of)
    x = tensors.reshape(x, shape(x)[1:])
    if in_cores and stride > 1:
        return tensors.view(x, [0] * rank, result, with_size([1] * rank, inner, stride))
    return x


def _of_kind(value: ir.Value, wide: DType) -> ir.Value:
    return value if dtype(value).kind == wide.kind else tensors.cast(value, wide)
