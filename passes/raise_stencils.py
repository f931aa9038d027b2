"""Finds the folds over sliding windows that a user spelt out, so that each element is read once.

sum(sliding_window_view(x, 32) * h, axis=-1)
sliding_window_view(x, 32) @ h                  ->  correlate(x, h)
x[0:n] * h[0] + x[1:n + 1] * h[1] + ...
"""

import math
from itertools import pairwise

from npuc.dialect import ops, tensors
from npuc.dialect.dtypes import bf16, f16, f32
from npuc.dialect.mlir import ir
from npuc.dialect.ops.windows import WINDOW_FOLDS
from npuc.dialect.target import SHIM
from npuc.dialect.tensors import Size, constant_of, dtype, is_one, producer, shape, with_size
from npuc.passes import sizes
from npuc.passes.base import Pass
from npuc.passes.rewriting import before, erase_dead_code, function_of, users, walk

# How far a window may reach beyond a tile, along its lanes and down its rows, and still fit a slot.
LONGEST_HALO, TALLEST_HALO = 1000, 30
LONGEST_ROW = SHIM.max_stride // 4  # Elements from one row of a halo to the next: well in reach.
FEWEST_TERMS = 4  # Of a sum of slices. A shorter one is as quick in one ordinary step.


class RaiseStencils(Pass):
    """Turn sums, maxima and minima over sliding windows into correlations."""

    name = "npu-raise-stencils"

    def run(self, module: ir.Module) -> None:
        raised: set[ir.Value] = set()
        for op in reversed(list(walk(module.body))):
            with before(op):
                if isinstance(op, ops.ReduceOp):
                    new = _of_reduction(op)
                elif isinstance(op, ops.MatmulOp):
                    new = _of_product(op)
                elif function_of(op) == "add" and op.output not in raised:
                    new = _of_slices(op, raised)
                else:
                    continue
            if new is not None:
                op.output.replace_all_uses_with(new)
        erase_dead_code(module.body)


def can_correlate(
    x: ir.Value, weights: ir.Value | None, axis: int, count: Size, taps: Size, dilation: int
) -> bool:
    """Whether the cores can fold these taps over a tile with its halo."""
    trailing = [size for size in shape(x)[axis + 1 :] if not is_one(size)]
    row = math.prod(size for size in trailing if isinstance(size, int))
    floats = weights is None or {dtype(x), dtype(weights)} <= {bf16, f16, f32}
    if not isinstance(taps, int) or is_one(count) or not floats or row > LONGEST_ROW:
        return False
    return 0 < (taps - 1) * dilation <= (TALLEST_HALO if trailing else LONGEST_HALO)


def _windows_of(value: ir.Value) -> ops.WindowsOp | None:
    op = producer(value)
    if isinstance(op, ops.CastOp) and dtype(value) == f32 and dtype(op.source).kind == "float":
        op = producer(op.source)
    return op if isinstance(op, ops.WindowsOp) and op.step.value == 1 else None


def _of_reduction(op: ops.ReduceOp) -> ir.Value | None:
    if op.kind.value not in WINDOW_FOLDS or op.axis.value != op.source.type.rank - 1:
        return None
    if windows := _windows_of(op.source):
        return _correlated(op, op.kind.value, windows, None)
    product = producer(op.source)
    if product is None or function_of(product) != "mul" or op.kind.value != "sum":
        return None
    for taps, factor in (product.inputs, product.inputs[::-1]):
        spread, windows = producer(factor), _windows_of(taps)
        if windows and isinstance(spread, ops.BroadcastOp):
            return _correlated(op, "sum", windows, spread.source)
    return None


def _of_product(op: ops.MatmulOp) -> ir.Value | None:
    windows, (*batch, taps, columns) = _windows_of(op.lhs), shape(op.rhs)
    if windows is None or not is_one(columns) or shape(op.output)[:-1] != shape(op.lhs)[:-1]:
        return None
    return _correlated(op, "sum", windows, tensors.reshape(op.rhs, (*batch, 1, taps)))


def _correlated(
    op: ir.OpView, kind: str, windows: ops.WindowsOp, weights: ir.Value | None
) -> ir.Value | None:
    """`weights` broadcast with the windows."""
    axis, dilation, (*result, taps) = (
        windows.axis.value,
        windows.dilation.value,
        shape(windows.output),
    )
    if not can_correlate(windows.source, weights, axis, result[axis], taps, dilation):
        return None
    inputs = [windows.source]
    if weights is not None:
        if not is_one(shape(weights)[axis]) or constant_of(shape(weights)[-1]) != taps:
            return None
        order = [*range(axis), len(result), *range(axis + 1, len(result)), axis]
        turned = tensors.transpose(weights, order)
        inputs.append(tensors.reshape(turned, shape(turned)[:-1]))
    attributes = {"kind": kind, "taps": taps, "dilation": dilation}
    folded = tensors.correlate(inputs, axis, result[axis], dtype(op.output), **attributes)
    return tensors.reshape(folded, shape(op.output))


def _of_slices(op: ops.ElementwiseOp, raised: set[ir.Value]) -> ir.Value | None:
    """The sums inside it join `raised`, whether or not it is a stencil."""
    terms: list[ir.Value] = []
    total = op.output
    while function_of(adding := producer(total)) == "add" and (not terms or len(users(total)) == 1):
        assert adding is not None
        raised.add(total)
        total, term = adding.inputs
        terms.insert(0, term)
    start = producer(total)
    terms = terms if isinstance(start, ops.FullOp) and not start.scalar else [total, *terms]
    found = [pair for pair in map(_slice_and_element, terms) if pair is not None]
    if len(found) < max(len(terms), FEWEST_TERMS):
        return None
    (first, element), result = found[0], shape(op.output)
    moves = {(_move(a[0], b[0]), _move(a[1], b[1])) for a, b in pairwise(found)}
    slide, advance = moves.pop()
    if moves or slide is None or advance is None or advance[1] != 1:
        return None
    (axis, dilation), taps = slide, len(found)
    if not can_correlate(first.source, element.source, axis, result[axis], taps, dilation):
        return None
    reach = (taps - 1) * dilation
    length = sizes.add(result[axis], reach)
    x = tensors.view(first.source, first.offsets, with_size(result, axis, length))
    row = tensors.view(
        element.source, element.offsets, with_size(shape(element.output), advance[0], taps)
    )
    weights = tensors.reshape(row, with_size([1] * len(result), axis, taps))
    attributes = {"kind": "sum", "taps": taps, "dilation": dilation}
    return tensors.correlate([x, weights], axis, result[axis], dtype(op.output), **attributes)


def _slice_and_element(term: ir.Value) -> tuple[ops.ViewOp, ops.ViewOp] | None:
    product = producer(term)
    if product is None or function_of(product) != "mul":
        return None
    for part, factor in (product.inputs, product.inputs[::-1]):
        while isinstance(element := producer(factor), ops.BroadcastOp | ops.ReshapeOp):
            factor = element.source
        sliced = producer(part)
        if isinstance(sliced, ops.ViewOp) and isinstance(element, ops.ViewOp):
            plain = all(map(is_one, shape(factor))) and set(sliced.steps) == {1}
            if plain:
                return sliced, element
    return None


def _move(first: ops.ViewOp, second: ops.ViewOp) -> tuple[int, int] | None:
    """The one axis along which the second view lies further on in the same tensor, and how far."""
    moves = []
    for axis, (a, b) in enumerate(zip(first.offsets, second.offsets, strict=True)):
        if not sizes.equal(a, b):
            start, end = constant_of(a), constant_of(b)
            moves.append((axis, 0 if start is None or end is None else end - start))
    return (
        moves[0] if first.source == second.source and len(moves) == 1 and moves[0][1] > 0 else None
    )
