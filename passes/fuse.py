"""Groups the ops into steps, each one pass over DDR.

Afterwards a kernel holds only integer arithmetic, views, loops, `npu.assemble` and calls of steps.
"""

from collections.abc import Sequence

from npuc.dialect import ops, tensors
from npuc.dialect.mlir import func, ir
from npuc.dialect.routine import NO_LOOP
from npuc.dialect.tensors import producer, shape, with_size
from npuc.passes.base import Pass
from npuc.passes.outline import Outliner, kernel_functions
from npuc.passes.rewriting import before, blocks_of, erase_dead_code, same_block, users, walk
from npuc.passes.step_space import COMPUTED, StepSpace, is_cheap, is_layout, is_one

FEW_ROWS = 8  # Up to this many rows, an operand as large as a product's tile fits one slot.

Hints = tuple[Sequence[int], Sequence[int]]  # For vector and for matrix work.


class Fuse(Pass):
    """Fuse ops into steps, and give each step a function."""

    name = "npu-fuse"

    def run(self, module: ir.Module) -> None:
        outliner = Outliner(module)
        for kernel in kernel_functions(module):
            for op in [op for op in walk(kernel.entry_block) if isinstance(op, ops.RepeatOp)]:
                _expand_repeat(op)
            _Fusion(kernel, outliner).run()
            erase_dead_code(kernel.entry_block)


def _expand_repeat(op: ops.RepeatOp) -> None:
    axis, sizes = op.axis.value + 1, shape(op.source)
    with before(op):
        spaced = tensors.reshape(op.source, (*sizes[:axis], 1, *sizes[axis:]))
        copies = tensors.broadcast(spaced, with_size(shape(spaced), axis, op.count.value))
        op.output.replace_all_uses_with(tensors.reshape(copies, shape(op.output)))
    op.erase()  # As a user of its source, it would make that a step of its own.


class _Fusion:
    def __init__(self, kernel: func.FuncOp, outliner: Outliner) -> None:
        self._outliner = outliner
        self._ops: list[tuple[ir.OpView, Hints]] = []
        self._list(kernel.entry_block, ((), ()))
        self._order = {r: i for i, (op, _) in enumerate(self._ops) for r in op.results}

    def _list(self, block: ir.Block, hints: Hints) -> None:
        for op in block.operations:
            if isinstance(op, ops.TileHintOp):
                hints = list(op.vector) or hints[0], list(op.matrix) or hints[1]
            self._ops.append((op, hints))
            for inner in blocks_of(op):
                self._list(inner, hints)

    def run(self) -> None:
        """Goes backwards, so that a step takes in all it can before that becomes a step itself."""
        for op, hints in reversed(self._ops):
            if isinstance(op, ops.AssembleOp):
                with before(op):
                    op.operands[0] = self._step(op.source, hints, _ends_at(op.source, op))
            elif isinstance(op, func.ReturnOp):
                for position, value in enumerate(op.operands):
                    if _is_rearranged(value):
                        with before(op):
                            op.operands[position] = self._step(value, hints, _ends_at(value, op))
            elif isinstance(op, ops.TileHintOp):
                op.erase()
            elif isinstance(op, COMPUTED) or is_layout(op):
                if isinstance(op, COMPUTED) and users(op.output):
                    with before(op):
                        op.output.replace_all_uses_with(self._step(op.output, hints, True))
                if not users(op.output):
                    op.erase()

    def _step(self, root: ir.Value, hints: Hints, computed_here: bool) -> ir.Value:
        if not computed_here:
            return self._outliner.call(root)
        space = StepSpace(root, self._order)
        cut = [op.output for op in space.members[1:] if _narrows_another_step(op, space)]
        if _has_large_addend(space):
            cut += [op.output for op in space.members if isinstance(op, ops.MatmulOp)]
        if cut:
            space = StepSpace(root, self._order, cut=frozenset(cut))
        matrix = list(hints[1])
        hint = (
            [matrix[0], matrix[-1]]
            if space.matrix and matrix
            else ()
            if space.matrix
            else hints[0][-2:]
        )
        members = space.members[::-1]
        used = [value for op in members for value in op.operands if value in space.leaves]
        return self._outliner.call(root, members, list(dict.fromkeys(used)), hint)


def _ends_at(value: ir.Value, user: ir.OpView) -> bool:
    """Whether the value can be computed at this user of it, at no cost to the others."""
    op = producer(value)
    if op is None or not (isinstance(op, COMPUTED) or is_layout(op)):
        return False
    return is_cheap(op) or (len(list(value.uses)) == 1 and same_block(op, user))


def _is_rearranged(value: ir.Value) -> bool:
    """The host copies results out, but leaves it to the device to pick and order their elements."""
    op = producer(value)
    if isinstance(op, ops.ReshapeOp):
        return _is_rearranged(op.source)
    return isinstance(op, ops.ViewOp | ops.TransposeOp)


def _narrows_another_step(op: ir.OpView, space: StepSpace) -> bool:
    """Such a cast belongs at the end of that step, which then stores fewer bytes."""
    if not isinstance(op, ops.CastOp) or op.source not in space.leaves:
        return False
    source = producer(op.source)
    narrows = tensors.dtype(op.output).size < tensors.dtype(op.source).size
    return narrows and isinstance(source, COMPUTED) and _ends_at(op.source, op)


def _has_large_addend(space: StepSpace) -> bool:
    """An operand of the ops after a product would shrink the product's tile to one slot."""
    if space.matrix is None:
        return False
    rows = space.loops[space.matrix[0]].size
    if (isinstance(rows, int) and rows <= FEW_ROWS) or is_one(space.loops[space.matrix[1]].size):
        return False
    return any(
        request.zone == "result" and set(space.matrix) <= set(request.axes) - {NO_LOOP}
        for requests in space.leaves.values()
        for request in requests
    )
