"""Finding, building beside and replacing ops.

A handle to an erased op dangles, so passes replace uses as they go and leave the ops that
they have still to visit to `erase_dead_code`. An op's hash changes with its operands, so tables
that last through a rewrite are keyed by results.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from npuc.dialect import ops, tensors
from npuc.dialect.mlir import ir
from npuc.dialect.ops.base import ShapedOp
from npuc.dialect.ops.schedule import ScheduleHintOp

HINTS = ops.TileHintOp | ScheduleHintOp


def blocks_of(op: ir.OpView) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def walk(block: ir.Block) -> Iterator[ir.OpView]:
    """Every op in and below a block, in the order of the text. New ops may be left out."""
    for op in list(block.operations):
        yield op
        for inner in blocks_of(op):
            yield from walk(inner)


def users(value: ir.Value) -> list[ir.OpView]:
    """The ops that use a value, each once."""
    return list(dict.fromkeys(use.owner.opview for use in value.uses))


def function_of(op: ir.OpView | None) -> str:
    """The function of an elementwise op, the kind of a reduction, or else nothing."""
    if isinstance(op, ops.ElementwiseOp):
        return str(op.fn.value)
    return str(op.kind.value) if isinstance(op, ops.ReduceOp) else ""


def same_block(first: ir.OpView, second: ir.OpView) -> bool:
    return bool(first.operation.block == second.operation.block)


def follows(second: ir.OpView, first: ir.OpView) -> bool:
    """Whether only integers and sizes stand between the two."""
    op = ir.InsertionPoint.after(first).ref_operation
    while op is not None and op.name.startswith(("arith.", "npu.sized")):
        op = ir.InsertionPoint.after(op).ref_operation
    return op is not None and bool(op == second.operation)


@contextmanager
def before(op: ir.OpView) -> Iterator[None]:
    """Build just before an op, with its source location."""
    with ir.InsertionPoint(op), op.location:
        yield


def replace_uses(op: ir.OpView, values: Sequence[ir.Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)


def written_buffers(block: ir.Block) -> set[ir.Value]:
    return {op.buffer for op in walk(block) if isinstance(op, ops.AssembleOp)}


def erase_dead_code(block: ir.Block) -> None:
    """Erase the tensor-level ops that reach no result, argument or `npu.require`."""
    for op in reversed(list(block.operations)):
        for inner in blocks_of(op):
            erase_dead_code(inner)
        if not any(map(_is_used, op.results)) and not _has_effect(op):
            op.erase()


def _is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def _has_effect(op: ir.OpView) -> bool:
    if isinstance(op, ShapedOp | ops.DimOp | ops.ElementOp | ops.ScanOp):
        return False
    if isinstance(op, ops.AssembleOp):
        local = isinstance(tensors.producer(op.buffer), ops.AllocOp)
        return not local or not all(isinstance(user, ops.AssembleOp) for user in users(op.buffer))
    if isinstance(op, ops.LoopOp):
        body = op.body.operations
        return any(_has_effect(o) for o in body if not isinstance(o, ops.YieldOp | HINTS))
    return not op.operation.name.startswith(("arith.", "npu.steady"))
