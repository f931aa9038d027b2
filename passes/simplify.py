"""Folds layout ops, and moves views towards the inputs so that only what is used is computed."""

from collections.abc import Sequence

from npuc.dialect import ops, tensors
from npuc.dialect.dtypes import i32
from npuc.dialect.mlir import ir
from npuc.dialect.ops.base import is_tensor
from npuc.dialect.tensors import Size, producer, shape, with_size
from npuc.passes import sizes
from npuc.passes.axes import AxisMap, cut_axes, flow_of, rebuild
from npuc.passes.base import Pass, Upstream
from npuc.passes.rewriting import (
    before,
    blocks_of,
    erase_dead_code,
    same_block,
    users,
    walk,
    written_buffers,
)

# Ops that only move elements. Repeating one costs nothing.
_LAYOUT = ops.ViewOp | ops.ReshapeOp | ops.TransposeOp | ops.BroadcastOp | ops.RepeatOp
_POINTWISE = ops.ElementwiseOp | ops.CastOp
_CONTRACTING = ops.MatmulOp | ops.ReduceOp | ops.SoftmaxOp


class Simplify(Pass):
    """Remove dead and repeated ops, fold layout ops, and compute only what views keep."""

    name = "npu-simplify"

    def run(self, module: ir.Module) -> None:
        erase_dead_code(module.body)
        while True:
            _share_reads(module.body, {})
            Upstream("cse").run(module)
            folded = _Folder().run(module.body)
            if not folded:
                return
            erase_dead_code(module.body)


def _share_reads(block: ir.Block, snapshots: dict[ir.Value, ir.Value]) -> None:
    """Use an earlier read of a buffer again, where nothing can have written to it since."""
    for op in list(block.operations):
        if isinstance(op, ops.ReadOp):
            earlier = snapshots.get(op.buffer)
            if earlier is not None and shape(earlier) == shape(op.output):
                op.output.replace_all_uses_with(earlier)
                op.erase()
            else:
                snapshots[op.buffer] = op.output
        elif isinstance(op, ops.AssembleOp):
            snapshots.pop(op.buffer, None)
        else:
            for inner in blocks_of(op):
                for buffer in written_buffers(inner):
                    snapshots.pop(buffer, None)
                _share_reads(inner, dict(snapshots))


class _Folder:
    """One sweep over a block. What a fold builds is folded in turn, so a view rises all the way."""

    def __init__(self) -> None:
        self.replaced: set[ir.Value] = set()

    def run(self, block: ir.Block) -> bool:
        pending: list[ir.OpView] = list(walk(block))[::-1]
        while pending:
            op = pending.pop()
            if not isinstance(op, _LAYOUT | ops.CastOp) or op.output in self.replaced:
                continue
            with before(op):
                value = self._fold(op)
            if value is None:
                continue
            op.output.replace_all_uses_with(value)
            self._retire(op)
            if (new := producer(value)) is not None:
                pending += [new, *(producer(x) for x in new.operands if is_tensor(x))]
        return bool(self.replaced)

    def _retire(self, op: ir.OpView) -> None:
        self.replaced.add(op.output)
        if not self._users(op.source):
            self.replaced.add(op.source)

    def _users(self, value: ir.Value) -> list[ir.OpView]:
        return [user for user in users(value) if not self._is_replaced(user)]

    def _is_replaced(self, op: ir.OpView) -> bool:
        return len(op.results) == 1 and op.results[0] in self.replaced

    def _fold(self, op: ir.OpView) -> ir.Value | None:
        source = producer(op.source)
        if _changes_nothing(op):
            return op.source
        if isinstance(op, ops.CastOp) or source is None:
            return None
        if isinstance(source, ops.FullOp | ops.SplatOp):
            return rebuild(source, [], shape(op.output))
        if isinstance(source, ops.IotaOp):
            return _of_iota(op, source.axis.value)
        if type(op) is type(source):
            return _compose(op, source)
        if isinstance(op, ops.ViewOp) and self._can_pass(op, source):
            return _view_inputs(op, source)
        if isinstance(op, ops.ReshapeOp) and self._can_pass(op, source):
            return _reshape_inputs(op, source)
        return None

    def _can_pass(self, op: ir.OpView, source: ir.OpView) -> bool:
        """Whether `op` can go above `source` with nothing computed twice."""
        alone = len(self._users(op.source)) == 1 and same_block(op, source)
        return alone or isinstance(source, _LAYOUT)


def _changes_nothing(op: ir.OpView) -> bool:
    if isinstance(op, ops.TransposeOp):
        return list(op.permutation) == sorted(op.permutation)
    if isinstance(op, ops.CastOp):
        return op.source.type == op.output.type and _is_rounded(op.source)
    return shape(op.source) == shape(op.output)


def _is_rounded(value: ir.Value) -> bool:
    """A computed value may be kept wider than its type, and then a cast to that type rounds it."""
    while isinstance(op := producer(value), _LAYOUT):
        value = op.source
    return isinstance(op, ops.ReadOp | ops.CastOp | ops.FullOp)


def _compose(outer: ir.OpView, inner: ir.OpView) -> ir.Value | None:
    """Two layout ops of one kind as one."""
    result = shape(outer.output)
    if isinstance(outer, ops.TransposeOp):
        return tensors.transpose(inner.source, [inner.permutation[a] for a in outer.permutation])
    if isinstance(outer, ops.ViewOp):
        starts = zip(inner.offsets, outer.offsets, inner.steps, strict=True)
        offsets = [sizes.add(base, sizes.multiply(offset, step)) for base, offset, step in starts]
        steps = [a * b for a, b in zip(inner.steps, outer.steps, strict=True)]
        return tensors.view(inner.source, offsets, result, steps)
    return None if isinstance(outer, ops.RepeatOp) else rebuild(outer, [inner.source], result)


def _of_iota(op: ir.OpView, axis: int) -> ir.Value | None:
    result = shape(op.output)
    if isinstance(op, ops.ViewOp):
        counted, step, offset = tensors.iota(result, axis), op.steps[axis], op.offsets[axis]
        if step != 1:
            counted = tensors.elementwise("mul", [counted, tensors.full(result, step, i32)])
        if tensors.constant_of(offset) != 0:
            counted = tensors.elementwise("add", [counted, tensors.splat(offset, result)])
        return counted
    flow = flow_of(op) if isinstance(op, ops.ReshapeOp | ops.TransposeOp) else None
    if flow is None:
        return None
    moved = flow.inputs[0][1][axis]
    return tensors.full(result, 0, i32) if moved is None else tensors.iota(result, moved)


def _view_inputs(view: ops.ViewOp, source: ir.OpView) -> ir.Value | None:
    """view(op(x)) as op(view(x))."""
    flow, result, cut = flow_of(source), shape(view.output), set(cut_axes(view))
    if isinstance(source, ops.RepeatOp) and result[axis := source.axis.value] == 1:
        offsets = with_size(
            view.offsets, axis, sizes.divide(view.offsets[axis], source.count.value)
        )
        return tensors.view(source.source, offsets, result, list(view.steps))
    if flow is None or flow.fixed & cut:
        return None

    def part(value: ir.Value, axes: AxisMap) -> ir.Value:
        windows = [
            (view.offsets[axis], result[axis], view.steps[axis]) if axis in cut else (0, size, 1)
            for size, axis in zip(shape(value), axes, strict=True)
        ]
        if cut.isdisjoint(axes):
            return value
        offsets, extents, steps = zip(*windows, strict=True)
        return tensors.view(value, offsets, extents, steps)

    parts = {key: part(*key) for key in dict.fromkeys(flow.inputs)}
    return rebuild(source, [parts[key] for key in flow.inputs], result)


def _reshape_inputs(reshape: ops.ReshapeOp, source: ir.OpView) -> ir.Value | None:
    """A reshape that only adds axes of size 1 goes to the inputs, so a chain has one rank."""
    result = shape(reshape.output)
    places = _embedding(shape(reshape.source), result)
    if places is None:
        return None
    if isinstance(source, ops.TransposeOp):
        added = [axis for axis in range(len(result)) if axis not in places]
        origins = dict(zip(places, (len(added) + a for a in source.permutation), strict=True))
        origins |= {axis: number for number, axis in enumerate(added)}
        wider = tensors.reshape(source.source, [1] * len(added) + list(shape(source.source)))
        return tensors.transpose(wider, [origins[axis] for axis in range(len(result))])
    if not isinstance(source, ops.BroadcastOp | ops.RepeatOp | _POINTWISE) or _is_epilogue(source):
        return None

    def widen(value: ir.Value) -> ir.Value:
        placed = dict(zip(places, shape(value), strict=True))
        return tensors.reshape(value, [placed.get(axis, 1) for axis in range(len(result))])

    widened = {value: widen(value) for value in dict.fromkeys(source.inputs)}
    return rebuild(source, [widened[value] for value in source.inputs], result, places)


def _embedding(old: Sequence[Size], new: Sequence[Size]) -> list[int] | None:
    """Where each old axis is in the new shape, if that is the old one with 1s put in."""
    places: list[int] = []
    for axis, size in enumerate(new):
        if len(places) < len(old) and old[len(places)] == size:
            places.append(axis)
        elif size != 1:
            return None
    return places if len(places) == len(old) else None


def _is_epilogue(op: ir.OpView) -> bool:
    """Whether `op` is elementwise work on a product or a reduction, best left next to it."""
    pending, seen = [op], {op}
    while pending:
        current = pending.pop()
        if isinstance(current, _CONTRACTING):
            return True
        if isinstance(current, _POINTWISE):
            inputs = {producer(value) for value in current.inputs} - seen
            seen |= inputs
            pending += inputs
    return False
