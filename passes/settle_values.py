"""Rounds the values on which a decision depends, so that all their users see the same number.

Inside a step a bf16 or f16 value may be kept in f32, while another step reads it rounded. Then
`s >= max(s)` could be false for a whole row. A cast of a value to its own type rules that out.
"""

from collections.abc import Iterator

from npuc.dialect import ops, tensors
from npuc.dialect.dtypes import bf16, f16
from npuc.dialect.elementwise import FUNCTIONS
from npuc.dialect.mlir import ir
from npuc.passes.base import Pass
from npuc.passes.outline import kernel_functions
from npuc.passes.rewriting import function_of, users, walk
from npuc.passes.step_space import is_layout, tensor_inputs

_STEPPED = ("round", "floor", "ceil")
_EXTREMES = ("maximum", "minimum", "max", "min")
_SELECTIONS = (*_EXTREMES, "neg", "abs", "where")  # They are rounded if their operands are.
# No result of these is an operand over again.
_MIXING = ops.MatmulOp | ops.SoftmaxOp | ops.CorrelateOp | ops.CumulateOp
_COMPUTING = ops.ElementwiseOp | ops.ReduceOp | _MIXING


class SettleValues(Pass):
    """Round the narrow values on which a comparison, a selection or an index depends."""

    name = "npu-settle-values"

    def run(self, module: ir.Module) -> None:
        for kernel in kernel_functions(module):
            for value in dict.fromkeys(_to_round(list(walk(kernel.entry_block)))):
                _round(value)


def _to_round(body: list[ir.OpView]) -> Iterator[ir.Value]:
    """Operands of decisions, and whatever has several users on the way to one or to an extreme."""
    deciding: set[ir.Value] = set()
    rounded: set[ir.Value] = set()
    for op in reversed(body):
        if not (isinstance(op, _COMPUTING | ops.CastOp | ops.ViewOp) or is_layout(op)):
            continue
        value, inputs, name = op.output, tensor_inputs(op), function_of(op)
        if value in deciding and len(users(value)) > 1:
            rounded.add(value)
        if _decides(op):
            rounded.update(inputs)
        if _decides(op) or name in _EXTREMES or (value in deciding and not isinstance(op, _MIXING)):
            deciding.update(inputs)
        if value not in rounded or tensors.dtype(value) not in (bf16, f16):
            continue
        if isinstance(op, _COMPUTING) and name not in _SELECTIONS:
            yield value
        elif not isinstance(op, ops.CastOp):
            rounded.update(inputs)


def _decides(op: ir.OpView) -> bool:
    if isinstance(op, ops.CastOp):
        return tensors.dtype(op.output).kind != "float"
    name = function_of(op)
    return name in _STEPPED or (name in FUNCTIONS and FUNCTIONS[name].form == "compare")


def _round(value: ir.Value) -> None:
    op, uses = tensors.producer(value), list(value.uses)
    assert op is not None
    if all(isinstance(use.owner.opview, ops.CastOp) for use in uses):
        return  # A cast rounds its operand first.
    with ir.InsertionPoint.after(op), op.location:
        settled = tensors.cast(value, tensors.dtype(value))
    value.replace_all_uses_except(settled, settled.owner.operation)
