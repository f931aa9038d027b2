"""Gives each step's result a place in memory, which makes the kernel a stream program.

A step whose result is only assembled writes straight into that buffer. The call lays out the other
buffers, once it knows their sizes, and lets them share memory.
"""

from npuc.dialect import ops, tensors
from npuc.dialect.mlir import func, ir
from npuc.dialect.ops.steps import APART_ATTRIBUTE, LaunchOp
from npuc.passes.base import Pass
from npuc.passes.outline import kernel_functions
from npuc.passes.rewriting import before, users, walk


class PlanBuffers(Pass):
    """Turn each call of a step into a launch that writes a buffer."""

    name = "npu-plan-buffers"

    def run(self, module: ir.Module) -> None:
        for kernel in kernel_functions(module):
            for call in [op for op in walk(kernel.entry_block) if isinstance(op, func.CallOp)]:
                _place(call)


def _place(call: func.CallOp) -> None:
    chain = [call, *(user for user in users(call.result) if isinstance(user, ops.SizedOp))]
    value = chain[-1].results[0]
    user = users(value)[0] if len(list(value.uses)) == 1 else None
    if isinstance(user, ops.AssembleOp) and _adjacent(chain[-1], user):
        with before(user):
            _launch(call, user.buffer, list(user.offsets), list(user.steps))
        chain.append(user)
    else:
        sizes = tensors.shape(value)
        with before(call):
            buffer = tensors.alloc(sizes, tensors.dtype(value))
            _launch(call, buffer, [tensors.index(0)] * len(sizes), [1] * len(sizes))
            value.replace_all_uses_with(tensors.read(buffer, sizes))
    for op in reversed(chain):
        op.erase()


def _adjacent(first: ir.OpView, second: ir.OpView) -> bool:
    """Fusion puts a step just before the assemble that it ends in."""
    following = ir.InsertionPoint.after(first).ref_operation
    return following is not None and bool(following == second.operation)


def _launch(call: func.CallOp, buffer: ir.Value, offsets: list[ir.Value], steps: list[int]) -> None:
    attributes = {"step": call.callee, "steps": ir.DenseI64ArrayAttr.get(steps)}
    if APART_ATTRIBUTE in call.attributes:
        attributes[APART_ATTRIBUTE] = call.attributes[APART_ATTRIBUTE]
    operands = [buffer, *offsets, *call.operands]
    ir.Operation.create(LaunchOp.OPERATION_NAME, [], operands, attributes, loc=call.location)
