"""Writes the composite ops in terms of the ones that the array runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npuc.dialect import ops, tensors
from npuc.dialect.dtypes import DType, f32, i32
from npuc.dialect.mlir import arith, ir
from npuc.dialect.ops.base import ShapedOp, is_tensor
from npuc.dialect.tensors import Size, index, shape, with_size
from npuc.passes import sizes
from npuc.passes.axes import expand, flow_of, rebuild
from npuc.passes.base import Pass
from npuc.passes.rewriting import before, erase_dead_code, replace_uses, same_block, users, walk

_NO_INDEX = np.iinfo(np.int32).max


def _apply(function: str, *inputs: ir.Value) -> ir.Value:
    return tensors.elementwise(function, inputs)


def _silu(op: ops.ElementwiseOp) -> None:
    if op.fn.value == "silu":
        (x,) = op.inputs
        gate = tensors.elementwise("sigmoid", [x], f32)
        replace_uses(op, [tensors.elementwise("mul", [x, gate], tensors.dtype(op.output))])


class _Ranking:
    """Picks the elements along an axis one by one: NaN first, then by value, then by index."""

    def __init__(self, source: ir.Value, axis: int) -> None:
        self.dtype = tensors.dtype(source)
        self.has_nan = self.dtype.kind == "float"
        self.values = source
        self.axis = axis
        self.shape = shape(source)
        self.positions = tensors.iota(self.shape, axis)
        self.remaining: ir.Value | None = None

    def pick(self) -> tuple[ir.Value, ir.Value]:
        """The next element and its index. Each round needs only the pick before it."""
        candidates = self._among_remaining(self.values, _least(self.dtype))
        best = tensors.reduce("max", candidates, self.axis)
        ties = _apply("eq", self.values, expand(best, self.shape))
        below = _apply("lt", self.values, expand(best, self.shape))
        tied = _apply("where", ties, self.positions, tensors.full(self.shape, _NO_INDEX, i32))
        if self.has_nan:
            # With no `ne` and no `or` here, an argmax adds little to a core's program.
            tied = _apply("where", _apply("eq", self.values, self.values), tied, self.positions)
            is_nan = _apply("ne", self.values, self.values)
            if self.remaining is not None:  # A NaN that is gone already ties with no number.
                is_nan = _apply("and", is_nan, expand(_apply("ne", best, best), self.shape))
            ties = _apply("or", ties, is_nan)
            below = _apply("or", below, expand(_apply("ne", best, best), self.shape))
        first = tensors.reduce("min", self._among_remaining(tied, _NO_INDEX), self.axis)
        later = _apply("gt", self.positions, expand(first, self.shape))
        self.remaining = _apply("where", ties, later, below)
        return best, first

    def _among_remaining(self, values: ir.Value, otherwise: float) -> ir.Value:
        if self.remaining is None:
            return values
        filler = tensors.full(self.shape, otherwise, tensors.dtype(values))
        return _apply("where", self.remaining, values, filler)


def _least(dtype: DType) -> float:
    return -math.inf if dtype.kind == "float" else np.iinfo(dtype.numpy).min


def _argmax(op: ops.ReduceOp) -> None:
    if op.kind.value == "argmax":
        _, first = _Ranking(op.source, op.axis.value).pick()
        replace_uses(op, [first])


def _topk(op: ops.TopkOp) -> None:
    ranking, result = _Ranking(op.source, op.axis.value), shape(op.values)
    merged = [expand(pick, result) for pick in ranking.pick()]
    places = tensors.iota(result, op.axis.value)
    for place in range(1, op.k.value):
        here = _apply("eq", places, tensors.full(result, place, i32))
        picks = zip(ranking.pick(), merged, strict=True)
        merged = [_apply("where", here, expand(pick, result), rest) for pick, rest in picks]
    replace_uses(op, merged)


def _take(op: ops.TakeOp) -> None:
    axis, result = op.axis.value, shape(op.output)
    if result[axis] == 1:
        replace_uses(op, [_taken_slice(op, 0)])
        return
    buffer = tensors.alloc(result, tensors.dtype(op.output))
    loop = tensors.loop(0, result[axis], 1, name="take")
    with ir.InsertionPoint(loop.body):
        offsets = with_size([0] * len(result), axis, loop.induction)
        tensors.assemble(_taken_slice(op, loop.induction), buffer, offsets)
        tensors.yield_()
    replace_uses(op, [tensors.read(buffer)])


def _taken_slice(op: ops.TakeOp, position: Size) -> ir.Value:
    axis, source = op.axis.value, shape(op.source)
    length, zero = index(source[axis]), index(0)
    chosen = tensors.element(op.indices, [position])
    negative = arith.cmpi(arith.CmpIPredicate.slt, chosen, zero)
    offset = arith.select(negative, arith.addi(chosen, length), chosen)
    inside = arith.andi(
        arith.cmpi(arith.CmpIPredicate.sge, offset, zero),
        arith.cmpi(arith.CmpIPredicate.slt, offset, length),
    )
    message = "take: index {} is out of range for an axis of size {}"
    tensors.require(inside, message, [chosen, length])
    offsets = with_size([0] * len(source), axis, offset)
    return tensors.view(op.source, offsets, with_size(source, axis, 1))


def _concatenate(op: ops.ConcatenateOp) -> None:
    joined, parts, axis = op.output, op.inputs, op.axis.value
    # Casts and moves of axes go to the parts, so that each is stored once, in its final form.
    while (moved := _axis_after(user := _only_user(joined), axis)) is not None:
        assert user is not None
        with before(user):
            result = shape(user.output)
            parts = [rebuild(user, [p], with_size(result, moved, shape(p)[axis])) for p in parts]
        joined, axis = user.output, moved
    if isinstance(user, ops.AssembleOp) and not _may_read(op.inputs, user):
        with before(user):
            _assemble_parts(parts, axis, user.buffer, user.offsets, list(user.steps))
        user.erase()
        return
    with before(tensors.producer(joined)), op.location:
        buffer, rank = tensors.alloc(shape(joined), tensors.dtype(joined)), joined.type.rank
        _assemble_parts(parts, axis, buffer, [0] * rank, [1] * rank)
        joined.replace_all_uses_with(tensors.read(buffer))


def _only_user(value: ir.Value) -> ir.OpView | None:
    found = users(value)
    return found[0] if len(found) == 1 and same_block(found[0], tensors.producer(value)) else None


def _axis_after(op: ir.OpView | None, axis: int) -> int | None:
    flow = flow_of(op) if isinstance(op, ops.CastOp | ops.TransposeOp | ops.ReshapeOp) else None
    return None if flow is None else flow.inputs[0][1][axis]


def _assemble_parts(
    parts: list[ir.Value], axis: int, buffer: ir.Value, offsets: Sequence[Size], steps: list[int]
) -> None:
    start = offsets[axis]
    for part in parts:
        length = shape(part)[axis]
        if length != 0:
            tensors.assemble(part, buffer, with_size(offsets, axis, start), steps)
        start = sizes.add(start, sizes.multiply(length, steps[axis]))


def _may_read(values: list[ir.Value], write: ops.AssembleOp) -> bool:
    """Whether the values may depend on what the written buffer holds."""
    reads = {user for user in users(write.buffer) if isinstance(user, ops.ReadOp)}
    if all(same_block(read, write) and write.is_before_in_block(read) for read in reads):
        return False
    pending, seen = list(values), set(values)
    while pending:
        op = tensors.producer(pending.pop())
        if op in reads or not isinstance(op, ShapedOp):
            return True
        inputs = {value for value in op.inputs if is_tensor(value)} - seen
        seen |= inputs
        pending += inputs
    return False


_RULES: dict[type, Callable[[Any], None]] = {
    ops.ElementwiseOp: _silu,
    ops.ReduceOp: _argmax,
    ops.TopkOp: _topk,
    ops.TakeOp: _take,
    ops.ConcatenateOp: _concatenate,
}


class Decompose(Pass):
    """Write silu, argmax, topk, take and concatenate in terms of simpler ops."""

    name = "npu-decompose"

    def run(self, module: ir.Module) -> None:
        for op in [op for op in walk(module.body) if type(op) in _RULES]:
            with before(op):
                _RULES[type(op)](op)
        erase_dead_code(module.body)
