"""Finds the query heads that share a KV head, and gives them an axis of their own.

`q @ repeat(k)` over H heads becomes a product over (H / g, g), where `k` has size 1 on the second
axis. The split runs on through the softmax and the second product, so those still fuse, and tiling
makes the group the rows of one product.
"""

import math
from collections.abc import Container

from npuc.dialect import ops, tensors
from npuc.dialect.mlir import ir
from npuc.dialect.tensors import Shape, Size, producer, shape, with_size
from npuc.passes import sizes
from npuc.passes.axes import Flow, all_but, cut_axes, expand, flow_of, rebuild
from npuc.passes.base import Pass
from npuc.passes.rewriting import before, erase_dead_code, same_block, users, walk

_LOOKBACK = 12  # How many ops may lie between a repeat and the product.
_UNIFORM = 0  # The run length of a value that is the same all along an axis; gcd's identity.


class GroupHeads(Pass):
    """Split a repeated batch axis of products in two, so that the repeat is never made."""

    name = "npu-group-heads"

    def run(self, module: ir.Module) -> None:
        original = list(walk(module.body))
        untouched = {value: place for place, op in enumerate(original) for value in op.results}
        for op in original:
            is_new = isinstance(op, ops.MatmulOp) and op.output in untouched
            found = _repeated_axis(op) if is_new else None
            if found is None:
                continue
            axis, group, operand = found
            chain = _chain(op.output, axis, untouched)
            with before(op):
                heads = (
                    sizes.divide(shape(op.output)[axis], group)
                    if isinstance(group, int)
                    else _run_count(operand, axis)
                )
            splitter = _Splitter(heads, group)
            for value in sorted(chain, key=untouched.pop):
                with before(link := producer(value)):
                    splitter.replace(link, chain[value])
        erase_dead_code(module.body)


def _flow(op: ir.OpView | None) -> Flow | None:
    """A view that only renames a size, such as `4 * KV heads` to `heads`, cuts nothing there."""
    if not isinstance(op, ops.ViewOp):
        return flow_of(op)
    old, new = shape(op.source), shape(op.output)
    cut = {axis for axis in cut_axes(op) if not sizes.checked_equal(old[axis], new[axis], op)}
    return all_but(op.source, cut)


def _repeated_axis(product: ops.MatmulOp) -> tuple[int, Size, ir.Value] | None:
    """A batch axis along which an operand is repeated, how many times, and that operand."""
    for axis in range(product.output.type.rank - 2):
        for operand in (product.rhs, product.lhs):
            if shape(operand)[axis] != 1 and _is_group(group := _run_length(operand, axis)):
                return axis, group, operand
    return None


def _run_length(value: ir.Value, axis: int, depth: int = _LOOKBACK) -> Size:
    """A `g` such that each aligned run of `g` elements along the axis is known to be equal."""
    op = producer(value)
    if isinstance(op, ops.RepeatOp) and op.axis.value == axis:
        return int(op.count.value)
    if depth == 0:
        return 1
    if isinstance(op, ops.ReshapeOp) and _is_group(group := _merged_size(op, axis)):
        return group if _run_length(op.source, axis + 1, depth - 1) == _UNIFORM else 1
    flow = None if op is None or not _can_split(op, axis) else _flow(op)
    if flow is None:
        return 1
    length: Size = _UNIFORM
    for source, axes in dict.fromkeys(flow.inputs):
        if axis in axes and length != 1:
            length = _common(length, _run_length(source, axes.index(axis), depth - 1))
    return length


def _is_group(length: Size) -> bool:
    return not isinstance(length, int) or length > 1


def _common(a: Size, b: Size) -> Size:
    """A run length that holds for two values."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    return b if a == _UNIFORM else a if b in (_UNIFORM, a) else 1


def _run_count(value: ir.Value, axis: int) -> Size:
    """The number of runs where their length is dynamic, and so comes from a reshape."""
    op = producer(value)
    if isinstance(op, ops.ReshapeOp) and _is_group(_merged_size(op, axis)):
        return shape(op.source)[axis]
    flow = _flow(op)
    assert flow is not None
    along = [(source, axes.index(axis)) for source, axes in flow.inputs if axis in axes]
    return next(_run_count(*each) for each in along if _is_group(_run_length(*each)))


def _merged_size(op: ops.ReshapeOp, axis: int) -> Size:
    """If the reshape only merges the source's `axis` with the next, that one's size. Else 1."""
    source, result = shape(op.source), shape(op.output)
    if len(source) != len(result) + 1:
        return 1
    merges = source[:axis] == result[:axis] and source[axis + 2 :] == result[axis + 1 :]
    return source[axis + 1] if merges else 1


def _can_split(op: ir.OpView, axis: int) -> bool:
    flow = _flow(op)
    if flow is None or axis in flow.fixed:
        return False
    return not isinstance(op, ops.MatmulOp) or axis < op.output.type.rank - 2


def _chain(start: ir.Value, axis: int, allowed: Container[ir.Value]) -> dict[ir.Value, int]:
    """A product and the values after it that the head axis runs through, with that axis in each."""
    chain, pending = {start: axis}, [start]
    while pending:
        value = pending.pop()
        for user in users(value):
            flow = _flow(user) if same_block(user, producer(value)) else None
            if flow is None or user.output in chain or user.output not in allowed:
                continue
            moved = dict(flow.inputs)[value][chain[value]]
            if moved is not None and _can_split(user, moved):
                chain[user.output] = moved
                pending.append(user.output)
    return chain


class _Splitter:
    """Builds values with one axis split into (heads, group).

    Either of the two has size 1 in a value that does not vary along it.
    """

    def __init__(self, heads: Size, group: Size) -> None:
        self.pair: Shape = (heads, group)
        self.group = group
        self.done: dict[tuple[ir.Value, int], ir.Value] = {}

    def replace(self, op: ir.OpView, axis: int) -> None:
        """Put the split op, and a reshape back, in the place of `op`."""
        result = shape(op.output)
        split = self._through(op, axis, _LOOKBACK)
        merged = tensors.reshape(expand(split, _insert(result, axis, self.pair)), result)
        op.output.replace_all_uses_with(merged)
        self.done[merged, axis] = split

    def _split(self, value: ir.Value, axis: int, depth: int) -> ir.Value:
        if (value, axis) not in self.done:
            self.done[value, axis] = self._build(value, axis, depth)
        return self.done[value, axis]

    def _build(self, value: ir.Value, axis: int, depth: int) -> ir.Value:
        op, result = producer(value), shape(value)
        shared = _insert(result, axis, (self.pair[0], 1))
        repeated = _run_length(value, axis, depth) == self.group
        if repeated and isinstance(op, ops.RepeatOp) and op.axis.value == axis:
            return tensors.reshape(op.source, shared)
        if repeated and isinstance(op, ops.ReshapeOp) and _is_group(_merged_size(op, axis)):
            first = with_size(shape(op.source), axis + 1, 1)
            return tensors.reshape(tensors.view(op.source, [0] * len(first), first), shared)
        if depth > 0 and op is not None and _can_split(op, axis) and (repeated or _is_cheap(op)):
            return self._through(op, axis, depth - 1)
        return tensors.reshape(value, _insert(result, axis, self.pair))

    def _through(self, op: ir.OpView, axis: int, depth: int) -> ir.Value:
        """The op itself, on split inputs."""
        flow = _flow(op)
        assert flow is not None
        inputs, pair = [], (1, 1)
        for value, axes in flow.inputs:
            if axis in axes:
                at = axes.index(axis)
                inputs.append(self._split(value, at, depth))
                heads, group = shape(inputs[-1])[at : at + 2]
                pair = (pair[0] if heads == 1 else heads, pair[1] if group == 1 else group)
            else:
                inputs.append(tensors.reshape(value, _insert(shape(value), axis, (1, 1))))
        result = _insert(shape(op.output), axis, pair)
        if isinstance(op, ops.TransposeOp):
            at = op.permutation[axis]
            order = [old + (old > at) for old in op.permutation]
            return tensors.transpose(inputs[0], [*order[:axis], at, at + 1, *order[axis + 1 :]])
        if isinstance(op, ops.ElementwiseOp):
            inputs = [expand(value, result) for value in inputs]
        return rebuild(op, inputs, result, [old + (old > axis) for old in range(len(result) - 1)])


def _is_cheap(op: ir.OpView) -> bool:
    """Whether a mask, a scale or a bias is better built anew than reshaped."""
    if isinstance(op, ops.ElementwiseOp | ops.CastOp):
        return len(users(op.output)) == 1
    return isinstance(op, ops.BroadcastOp | ops.FullOp | ops.SplatOp | ops.IotaOp)


def _insert(old: Shape, axis: int, pair: Shape) -> Shape:
    return (*old[:axis], *pair, *old[axis + 1 :])
