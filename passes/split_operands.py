"""Cuts the f32 and f16 operands of a large product into bf16 parts once, and not in each core.

The parts lie side by side along the summed axis, so the product of bf16 that follows is the sum of
all the terms that matter, the smallest first:

    a @ b  ->  [a_low, a_middle, ..., a_high] @ [b_finite; b_middle; ...; b_high]
"""

import math

from npuc.dialect import ops, tensors
from npuc.dialect.dtypes import bf16, f16, f32
from npuc.dialect.mlir import ir
from npuc.dialect.tensors import dtype, producer, shape, with_size
from npuc.passes.base import Pass, is_fast
from npuc.passes.legalize_types import terms_of
from npuc.passes.rewriting import before, erase_dead_code, replace_uses, walk

PARTS = {bf16: 1, f16: 2, f32: 3}
LEAST_SIDE = 384  # Of the three. It is above any head of a fused attention.
MOST_ELEMENTS = 2**25  # Of an operand. Its parts take up to 12 bytes for each.


class SplitOperands(Pass):
    """Make a large product of f32 or f16 a longer one of bf16."""

    name = "npu-split-operands"

    def run(self, module: ir.Module) -> None:
        if is_fast(module):  # It would round the parts to BFP16.
            return
        for op in [op for op in walk(module.body) if isinstance(op, ops.MatmulOp) and _pays(op)]:
            with before(op):
                counts = [PARTS[dtype(operand)] for operand in (op.lhs, op.rhs)]
                left, right = zip(*terms_of(counts, [False, False]), strict=True)
                rank = op.lhs.type.rank
                parts = _joined(op.lhs, left, rank - 1), _joined(op.rhs, right, rank - 2)
                replace_uses(op, [tensors.matmul(*parts, dtype(op.output))])
        erase_dead_code(module.body)


def _pays(op: ops.MatmulOp) -> bool:
    operands = op.lhs, op.rhs
    if not all(dtype(each) in (f16, f32) for each in operands) or any(map(_is_bf16, operands)):
        return False
    shapes = [shape(each) for each in operands]
    if not all(isinstance(size, int) for each in shapes for size in each):
        return False
    return all(min(each[-2:]) >= LEAST_SIDE and math.prod(each) <= MOST_ELEMENTS for each in shapes)


def _is_bf16(value: ir.Value) -> bool:
    """Whether it is narrower than its type says, so that the cores need fewer parts."""
    op = producer(value)
    if isinstance(op, ops.CastOp):
        return dtype(op.source) not in (f16, f32)
    return isinstance(op, ops.TransposeOp | ops.ReshapeOp) and _is_bf16(op.source)


def _joined(x: ir.Value, parts: tuple[str, ...], axis: int) -> ir.Value:
    if isinstance(op := producer(x), ops.TransposeOp):
        order = list(op.permutation)
        return tensors.transpose(_joined(op.source, parts, order[axis]), order)
    whole = shape(x)
    if not isinstance(op, ops.ReadOp):  # All parts must be of the same number.
        stored = tensors.alloc(whole, dtype(x))
        tensors.assemble(x, stored, [0] * len(whole))
        x = tensors.read(stored)
    buffer = tensors.alloc(with_size(whole, axis, whole[axis] * len(parts)), bf16)
    for number, name in enumerate(parts):
        at = with_size([0] * len(whole), axis, whole[axis] * number)
        tensors.assemble(tensors.cast(_part(x, name), bf16), buffer, at)
    return tensors.read(buffer)


def _part(x: ir.Value, name: str) -> ir.Value:
    def apply(fn: str, *operands: ir.Value) -> ir.Value:
        return tensors.elementwise(fn, operands)

    def rest(value: ir.Value) -> ir.Value:
        return tensors.elementwise("beyond_bf16", [value], f32)

    if name == "low":
        return rest(rest(x))
    if name == "middle":
        return _part(rest(x), "high")
    high = apply("sub", x, rest(x))
    if name == "high":
        return high
    infinity, zero = (tensors.full(shape(x), value, dtype(x)) for value in (math.inf, 0.0))
    return apply("where", apply("lt", apply("abs", x), infinity), high, zero)
