"""Finds the loops whose iterations may run side by side on the array.

Whether the boxes that the iterations write are disjoint depends on the call's sizes, so
`npu-raise-loops` builds a test of that, or the call compares them. All else that could order two
iterations is ruled out here.
"""

from npuc.dialect import ops
from npuc.dialect.mlir import ir
from npuc.dialect.ops.base import is_tensor
from npuc.dialect.tensors import producer
from npuc.passes.axes import same_window
from npuc.passes.base import Pass
from npuc.passes.rewriting import same_block, users, walk, written_buffers

INDEPENDENT = "independent"


class SpreadLoops(Pass):
    """Mark each loop `independent` whose iterations do not use each other's results."""

    name = "npu-spread-loops"

    def run(self, module: ir.Module) -> None:
        for op in walk(module.body):
            if isinstance(op, ops.LoopOp) and _is_independent(op):
                op.attributes[INDEPENDENT] = ir.UnitAttr.get()
            elif isinstance(op, ops.LoopOp) and INDEPENDENT in op.attributes:
                del op.attributes[INDEPENDENT]


def _is_independent(loop: ops.LoopOp) -> bool:
    if any(map(is_tensor, loop.carried)):
        return False
    inside, written = set(walk(loop.body)), written_buffers(loop.body)
    shared = {buffer for buffer in written if producer(buffer) not in inside}
    for op in inside:
        if isinstance(op, ops.ElementOp) and not _is_given(op.source, inside, written):
            return False
        if isinstance(op, ops.ReadOp) and op.buffer in shared and not _updates_in_place(op):
            return False
    return True


def _is_given(value: ir.Value, inside: set[ir.OpView], written: set[ir.Value]) -> bool:
    """Whether the host can read a tensor before the loop starts."""
    op = producer(value)
    while op in inside and isinstance(op, ops.ViewOp | ops.ReshapeOp | ops.TransposeOp):
        op = producer(op.source)
    if op in inside:
        return isinstance(op, ops.ReadOp) and op.buffer not in written
    return True


def _updates_in_place(read: ops.ReadOp) -> bool:
    """Whether all that is used of a read is a box that the same iteration then writes."""
    writes = [op for op in users(read.buffer) if isinstance(op, ops.AssembleOp)]
    return all(
        isinstance(view, ops.ViewOp)
        and any(
            same_block(view, write) and view.is_before_in_block(write) and same_window(view, write)
            for write in writes
        )
        for view in users(read.output)
    )
