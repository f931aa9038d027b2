"""Gives each step's result a place in memory, which makes the kernel a stream program.

A step whose result is only assembled writes straight into that buffer. The call lays out the other
buffers, once it knows their sizes, and lets them share memory.
"""

from npuc.dialect import ops, tensors
from npuc.dialect.mlir import func, ir
from npuc.dialect.ops.steps import APART_ATTRIBUTE, LaunchOp
from npuc.passes.base import Pass
from npuc.passes.outline import kernel_functions, step_functions
from npuc.passes.rewriting import before, follows, users, walk
from npuc.passes.scan_space import result_shapes


class PlanBuffers(Pass):
    """Turn each call of a step into a launch that writes a buffer."""

    name = "npu-plan-buffers"

    def run(self, module: ir.Module) -> None:
        steps = {step.name.value: step for step in step_functions(module)}
        for kernel in kernel_functions(module):
            for call in [op for op in walk(kernel.entry_block) if isinstance(op, func.CallOp)]:
                _place(call, steps[call.callee.value])


def _place(call: func.CallOp, step: func.FuncOp) -> None:
    """Only the first result can go straight into a buffer that is assembled."""
    sized = [
        user for result in call.results for user in users(result) if isinstance(user, ops.SizedOp)
    ]
    values = [next((op.output for op in sized if op.source == r), r) for r in call.results]
    user = users(values[0])[0] if len(list(values[0].uses)) == 1 else None
    direct = isinstance(user, ops.AssembleOp) and follows(user, call)
    own = values[direct:]
    with before(user if direct else call):
        buffers = [tensors.alloc(_shape(value, call, step), tensors.dtype(value)) for value in own]
        if user is not None and direct:
            _launch(call, user.buffer, list(user.offsets), list(user.steps), buffers)
        else:
            rank = values[0].type.rank
            _launch(call, buffers[0], [tensors.index(0)] * rank, [1] * rank, buffers[1:])
        for value, buffer in zip(own, buffers, strict=True):
            value.replace_all_uses_with(tensors.read(buffer))
    for op in filter(None, (user if direct else None, *sized, call)):
        op.erase()


def _shape(value: ir.Value, call: func.CallOp, step: func.FuncOp) -> tensors.Shape:
    """A result that has no use has no `npu.sized` either, so the step says how large it is."""
    if list(value.uses):
        return tensors.shape(value)
    returned = ir.OpResult(
        list(step.entry_block.operations)[-1].operands[list(call.results).index(value)]
    )
    outside = dict(zip(step.arguments, call.operands, strict=True))
    sizes = result_shapes(returned.owner.opview)[returned.result_number]
    return tuple(size if isinstance(size, int) else outside[size] for size in sizes)


def _launch(
    call: func.CallOp,
    buffer: ir.Value,
    offsets: list[ir.Value],
    steps: list[int],
    more: list[ir.Value],
) -> None:
    attributes = {"step": call.callee, "steps": ir.DenseI64ArrayAttr.get(steps)}
    if APART_ATTRIBUTE in call.attributes:
        attributes[APART_ATTRIBUTE] = call.attributes[APART_ATTRIBUTE]
    operands = [buffer, *offsets, *call.operands, *more]
    ir.Operation.create(LaunchOp.OPERATION_NAME, [], operands, attributes, loc=call.location)
