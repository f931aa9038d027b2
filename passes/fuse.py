"""Groups the ops into steps, each one pass over DDR.

Afterwards a kernel holds only integer arithmetic, views, loops, `npu.assemble` and calls of steps.
"""

from typing import NamedTuple

from npuc.dialect import ops, records, tensors
from npuc.dialect.mlir import func, ir
from npuc.dialect.ops.base import is_tensor
from npuc.dialect.ops.schedule import ScheduleHintOp
from npuc.dialect.routine import NO_LOOP
from npuc.dialect.schedule import Schedule
from npuc.dialect.tensors import is_one, producer, shape, with_size
from npuc.passes.base import Pass
from npuc.passes.outline import HINT_ATTRIBUTE, SCHEDULE_ATTRIBUTE, Outliner, kernel_functions
from npuc.passes.rewriting import (
    HINTS,
    before,
    blocks_of,
    erase_dead_code,
    follows,
    same_block,
    users,
    walk,
)
from npuc.passes.scan_space import result_shapes
from npuc.passes.step_space import (
    ALONE,
    COMPUTED,
    SHARED,
    SOURCES,
    TURNED,
    StepSpace,
    is_cheap,
    is_layout,
)

ROWS_IN_A_SLOT = 8  # Up to this many rows, an operand as large as a product's tile fits one slot.
MOST_ADDENDS = 1  # Each takes a quarter of a memtile.
_RETURNED = "the kernel returns it"
_BY_ITSELF = "a gather, a scatter, a selection or a scan is a step by itself"
_STORED_FOR = (
    (func.ReturnOp, _RETURNED),
    (ops.LoopOp | ops.YieldOp, "a loop carries it"),
    (ops.ElementOp, "the host reads an element of it"),
    (ALONE, _BY_ITSELF),
    (ops.RequireIndicesOp, "the host checks it"),
    (ops.WindowsOp | ops.FoldOp | ops.PagesOp, "it is read through windows or pages"),
    (ops.ViewOp | ops.ReshapeOp, "it is sliced or reshaped, which is done in memory"),
)


class Hints(NamedTuple):
    """The user's, as they stand at an op."""

    vector: tuple[int, ...] = ()
    matrix: tuple[int, ...] = ()
    schedule: Schedule | None = None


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
        self._list(kernel.entry_block, Hints())
        self._order = {r: i for i, (op, _) in enumerate(self._ops) for r in op.results}
        self._reasons: dict[ir.Value, str] = {}  # Why a step left each value outside.

    def _list(self, block: ir.Block, hints: Hints) -> None:
        for op in block.operations:
            if isinstance(op, ops.TileHintOp):
                vector, matrix = tuple(op.vector) or hints.vector, tuple(op.matrix) or hints.matrix
                hints = Hints(vector, matrix, hints.schedule)
            elif isinstance(op, ScheduleHintOp):
                hints = hints._replace(schedule=op.pinned())
            self._ops.append((op, hints))
            for inner in blocks_of(op) if isinstance(op, ops.LoopOp) else ():
                self._list(inner, hints)

    def run(self) -> None:
        """Goes backwards, so that a step takes in all it can before that becomes a step itself."""
        for op, hints in reversed(self._ops):
            if isinstance(op, ops.AssembleOp):
                if _comes_straight_from_a_step(op):
                    continue
                with before(op):
                    op.operands[0] = self._step(op.source, op, hints, "it is written into a tensor")
            elif isinstance(op, func.ReturnOp):
                for position, value in enumerate(op.operands):
                    if _is_rearranged(value):
                        with before(op):
                            op.operands[position] = self._step(value, op, hints, _RETURNED)
            elif isinstance(op, HINTS):
                op.erase()
            elif isinstance(op, ALONE):
                self._alone(op, hints)
            elif isinstance(op, COMPUTED) or is_layout(op):
                if isinstance(op, COMPUTED) and users(op.output):
                    with before(op):
                        step = self._step(op.output, None, hints, self._reason(op.output))
                        op.output.replace_all_uses_with(step)
                if not users(op.output):
                    op.erase()

    def _alone(self, op: ir.OpView, hints: Hints) -> None:
        leaves = list(dict.fromkeys(filter(is_tensor, op.operands)))
        pinned = (
            {SCHEDULE_ATTRIBUTE: records.attribute_of(hints.schedule)} if hints.schedule else {}
        )
        with before(op):
            results = self._outliner.call_for_all(
                list(op.results), [op], leaves, pinned, _BY_ITSELF
            )
            for old, new, sizes in zip(op.results, results, result_shapes(op), strict=True):
                for sized in [user for user in users(old) if isinstance(user, ops.SizedOp)]:
                    sized.output.replace_all_uses_with(old)
                    sized.erase()
                old.replace_all_uses_with(tensors.sized(new, sizes))
        op.erase()

    def _reason(self, value: ir.Value) -> str:
        """Why a value is stored."""
        if value in self._reasons:
            return self._reasons[value]
        user = users(value)[0]
        if is_layout(user) and users(user.output):
            return self._reason(user.output)
        return next((why for kind, why in _STORED_FOR if isinstance(user, kind)), SHARED)

    def _step(self, root: ir.Value, user: ir.OpView | None, hints: Hints, apart: str) -> ir.Value:
        """It stands at `user`, or with none in the place of the op that gives `root`."""
        if user is not None and not _ends_at(root, user):
            return self._outliner.call(root, apart=apart)
        space = StepSpace(root, self._order)
        narrowing = (op.output for op in space.members[1:] if _narrows_another_step(op, space))
        cut = dict.fromkeys(narrowing, "the narrower type is the one to store")
        if _has_large_addend(space):
            products = (op.output for op in space.members if isinstance(op, ops.MatmulOp))
            cut |= dict.fromkeys(products, "the matrices after a product would shrink its tiles")
        computed = next((op for op in space.members if not is_layout(op)), None)
        if TURNED in space.reasons.values() and computed is not None and computed.output != root:
            cut[computed.output] = TURNED  # What follows the product then stays in its step.
        if cut:
            space = StepSpace(root, self._order, cut)
        self._reasons |= space.reasons
        members = space.members[::-1]
        used = [value for op in members for value in op.operands if value in space.leaves]
        attributes = self._hints(space, hints)
        return self._outliner.call(root, members, list(dict.fromkeys(used)), attributes, apart)

    def _hints(self, space: StepSpace, hints: Hints) -> dict[str, ir.Attribute]:
        """A schedule that is pinned at any op of the step holds for all of it."""
        sizes = (*hints.matrix[:1], *hints.matrix[-1:]) if space.matrix else hints.vector[-2:]
        found = {HINT_ATTRIBUTE: ir.DenseI64ArrayAttr.get(list(sizes))} if sizes else {}
        for op in space.members:
            if not isinstance(op, SOURCES) and not is_layout(op):
                schedule = self._ops[self._order[op.output]][1].schedule
                found |= {SCHEDULE_ATTRIBUTE: records.attribute_of(schedule)} if schedule else {}
        return found


def _ends_at(value: ir.Value, user: ir.OpView) -> bool:
    """Whether the value can be computed at this user of it, at no cost to the others."""
    op = producer(value)
    if op is None or not (isinstance(op, COMPUTED) or is_layout(op)):
        return False
    return is_cheap(op) or (len(list(value.uses)) == 1 and same_block(op, user))


def _comes_straight_from_a_step(write: ops.AssembleOp) -> bool:
    """Whether it alone uses the first result of an op that is a step by itself."""
    op, value = producer(write.source), write.source
    if isinstance(op, ops.SizedOp) and len(list(value.uses)) == 1:
        value = op.source
        op = producer(value)
    first = op is not None and isinstance(op, ALONE) and value == op.results[0]
    return first and len(list(value.uses)) == 1 and follows(write, op)


def _is_rearranged(value: ir.Value) -> bool:
    """The host copies results out, but leaves it to the device to pick and order their elements."""
    op = producer(value)
    if isinstance(op, ops.ReshapeOp):
        return _is_rearranged(op.source)
    return isinstance(op, ops.ViewOp | ops.TransposeOp | ops.WindowsOp | ops.PagesOp)


def _narrows_another_step(op: ir.OpView, space: StepSpace) -> bool:
    """Such a cast belongs at the end of that step, which then stores fewer bytes."""
    if not isinstance(op, ops.CastOp) or op.source not in space.leaves:
        return False
    source = producer(op.source)
    narrows = tensors.dtype(op.output).size < tensors.dtype(op.source).size
    return narrows and isinstance(source, COMPUTED) and _ends_at(op.source, op)


def _has_large_addend(space: StepSpace) -> bool:
    """A few matrices can follow a product's tile in strips. Others would shrink it to one slot."""
    if space.matrix is None:
        return False
    rows = space.loops[space.matrix[0]].size
    if (isinstance(rows, int) and rows <= ROWS_IN_A_SLOT) or is_one(
        space.loops[space.matrix[1]].size
    ):
        return False
    addends = [
        [loop for loop in request.axes if loop != NO_LOOP and not is_one(space.loops[loop].size)]
        for requests in space.leaves.values()
        for request in requests
        if request.zone == "result" and set(space.matrix) <= set(request.axes)
    ]
    return len(addends) > MOST_ADDENDS or any(loops[-1] != space.matrix[1] for loops in addends)
