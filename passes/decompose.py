"""Writes the composite ops in terms of the ones that the array runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npuc.dialect import ops, tensors
from npuc.dialect.dtypes import f32, i8, i32, u8, widest
from npuc.dialect.isa import LANES
from npuc.dialect.mlir import ir
from npuc.dialect.ops.base import ShapedOp, is_tensor
from npuc.dialect.rounding import ceil_div
from npuc.dialect.target import WORD
from npuc.dialect.tensors import Size, shape, with_size
from npuc.passes import sizes
from npuc.passes.axes import expand, flow_of, rebuild
from npuc.passes.base import Pass
from npuc.passes.gathers import lower_gathers
from npuc.passes.rewriting import before, erase_dead_code, replace_uses, same_block, users, walk

_NO_INDEX = np.iinfo(np.int32).max
OFFSET = 128  # From a u8 to an i8.
MOST_PICKS = 512
LONG_SUM = 4096


def _apply(function: str, *inputs: ir.Value) -> ir.Value:
    return tensors.elementwise(function, inputs)


def _silu(op: ops.ElementwiseOp) -> None:
    if op.fn.value == "silu":
        (x,) = op.inputs
        gate = tensors.elementwise("sigmoid", [x], f32)
        replace_uses(op, [tensors.elementwise("mul", [x, gate], tensors.dtype(op.output))])


def _argmax(op: ops.ReduceOp) -> None:
    """The first NaN, or else the first maximum."""
    if op.kind.value != "argmax":
        return
    x, axis, whole = op.source, op.axis.value, shape(op.source)
    best, positions = tensors.reduce("max", x, axis), tensors.iota(whole, axis)
    ties = _apply("eq", x, expand(best, whole))
    tied = _apply("where", ties, positions, tensors.full(whole, _NO_INDEX, i32))
    if tensors.dtype(x).kind == "float":
        # With no `ne` and no `or` here, an argmax adds little to a core's program.
        tied = _apply("where", _apply("eq", x, x), tied, positions)
    replace_uses(op, [tensors.reduce("min", tied, axis)])


def _topk(op: ops.TopkOp) -> None:
    """A row of results has to fit a slot."""
    k, axis = op.k.value, op.axis.value
    if shape(op.values)[axis] > MOST_PICKS:
        starts = range(0, k, MOST_PICKS)
        parts = [tensors.topk(op.source, min(n + MOST_PICKS, k), axis, n) for n in starts]
        joined = [tensors.concatenate(each, axis) for each in zip(*parts, strict=True)]
        replace_uses(op, joined)


def less_offset(value: ir.Value) -> ir.Value:
    """A u8 tensor less OFFSET, which i8 holds."""
    return tensors.elementwise("sub", [value, tensors.full(shape(value), OFFSET, i32)], i8)


def _unsigned_product(op: ops.MatmulOp) -> None:
    """The multiplier takes signed bytes, so the offset's share is added afterwards."""

    def product(a: ir.Value, b: ir.Value) -> ir.Value:
        rank = a.type.rank
        if tensors.dtype(a) == u8:
            total, sums = product(less_offset(a), b), tensors.reduce("sum", b, rank - 2, i32)
        elif tensors.dtype(b) == u8:
            total, sums = product(a, less_offset(b)), tensors.reduce("sum", a, rank - 1, i32)
        else:
            return tensors.matmul(a, b, i32)
        share = _apply("mul", sums, tensors.full(shape(sums), OFFSET, i32))
        return _apply("add", total, expand(share, shape(total)))

    types = {tensors.dtype(op.lhs), tensors.dtype(op.rhs)}
    if u8 in types and types <= {i8, u8} and tensors.dtype(op.output) == i32:
        replace_uses(op, [product(op.lhs, op.rhs)])


def _pad(op: ops.PadOp) -> None:
    """The source is written at a whole word, so the result may be a view that starts inside one."""
    of, result, offsets = tensors.dtype(op.output), shape(op.output), list(op.offsets)
    last, inner = len(result) - 1, shape(op.source)
    skew = -(tensors.constant_of(offsets[last]) or 0) % (WORD // of.size)
    whole = with_size(result, last, sizes.add(result[last], skew))
    buffer, origin = tensors.alloc(whole, of), [0] * len(result)
    grown = [
        axis for axis, pair in enumerate(zip(inner, result, strict=True)) if not sizes.equal(*pair)
    ]
    if len(grown) == 1 and grown[0] != last and op.steps[grown[0]] == 1:
        (axis,) = grown
        end = sizes.add(offsets[axis], inner[axis])
        for start, stop in ((0, offsets[axis]), (end, result[axis])):
            border = with_size(result, axis, sizes.fold("subi", stop, start))
            if tensors.constant_of(border[axis]) != 0:
                filler = tensors.full(border, op.value.value, of)
                tensors.assemble(filler, buffer, with_size(origin, axis, start))
    elif grown:
        tensors.assemble(tensors.full(whole, op.value.value, of), buffer, origin)
    offsets[last] = sizes.add(offsets[last], skew)
    tensors.assemble(op.source, buffer, offsets, list(op.steps))
    padded = tensors.read(buffer)
    replace_uses(
        op, [tensors.view(padded, with_size(origin, last, skew), result) if skew else padded]
    )


def _long_sum(op: ops.CumulateOp) -> None:
    """Lanes follow the other axes. If those are short, they follow pieces of this one instead."""
    whole, axis = shape(op.source), op.axis.value
    length, others = whole[axis], whole[:axis] + whole[axis + 1 :]
    if op.kind.value != "sum" or not all(isinstance(size, int) for size in whole):
        return
    if length < LONG_SUM or not 0 < math.prod(others) < LANES:
        return
    piece = 1 << (length.bit_length() - 1) // 2
    pieces, wide = ceil_div(length, piece), widest(tensors.dtype(op.output))
    x, origin = op.source, [0] * len(whole)
    if length % piece:
        x = tensors.pad(x, origin, with_size(whole, axis, pieces * piece))
    rows = tensors.reshape(x, (*whole[:axis], pieces, piece, *whole[axis + 1 :]))
    totals = tensors.cumulate("sum", tensors.reduce("sum", rows, axis + 1, wide), axis, wide)
    earlier = tensors.view(totals, [*origin, 0], with_size(shape(totals), axis, pieces - 1))
    starts = tensors.pad(earlier, with_size([*origin, 0], axis, 1), shape(totals))
    sums = [tensors.cumulate("sum", rows, axis + 1, wide), expand(starts, shape(rows))]
    flat = tensors.reshape(tensors.elementwise("add", sums, tensors.dtype(op.output)), shape(x))
    replace_uses(op, [tensors.view(flat, origin, whole)])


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


# The rules of each table may build the ops of those after it.
_RULES: list[dict[type, Callable[[Any], None]]] = [
    {
        ops.ElementwiseOp: _silu,
        ops.ReduceOp: _argmax,
        ops.TopkOp: _topk,
        ops.MatmulOp: _unsigned_product,
        ops.CumulateOp: _long_sum,
    },
    {ops.PadOp: _pad, ops.ConcatenateOp: _concatenate},
]


class Decompose(Pass):
    """Write silu, argmax, take, flip, pad, concatenate and u8 products as simpler ops.

    A large `topk` and a long `cumsum` are cut into pieces.
    """

    name = "npu-decompose"

    def run(self, module: ir.Module) -> None:
        lower_gathers(module)
        for rules in _RULES:
            for op in [op for op in walk(module.body) if type(op) in rules]:
                with before(op):
                    rules[type(op)](op)
            erase_dead_code(module.body)
