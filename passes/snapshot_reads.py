"""Keeps the value of a read whose buffer is written before the value's last use.

On the device, a read is only a view of the buffer. Most are used before the next write and stay so.
"""

from collections.abc import Iterator

from npuc.dialect import ops
from npuc.dialect.mlir import ir
from npuc.passes.base import Pass
from npuc.passes.outline import Outliner, kernel_functions
from npuc.passes.rewriting import blocks_of, users

VIEWS = (
    ops.ViewOp,
    ops.ReshapeOp,
    ops.TransposeOp,
    ops.SizedOp,
    ops.WindowsOp,
    ops.FoldOp,
    ops.PagesOp,
)


class SnapshotReads(Pass):
    """Copy what was read from a buffer where a later write could change it."""

    name = "npu-snapshot-reads"

    def run(self, module: ir.Module) -> None:
        outliner = Outliner(module)
        for kernel in kernel_functions(module):
            timeline = _Timeline(kernel.entry_block)
            copied = [value for read in timeline.reads for value in timeline.endangered(read)]
            for value in copied:
                uses = [(use.owner, use.operand_number) for use in value.uses]
                with ir.InsertionPoint.after(value.owner), value.owner.location:
                    copy = outliner.call(value, apart="it keeps what a later write would change")
                for user, position in uses:
                    user.operands[position] = copy


class _Timeline:
    """The ops in the order of the text. A loop lasts from its own place to that of its last op."""

    def __init__(self, block: ir.Block) -> None:
        self.reads: list[ops.ReadOp] = []
        self._place: dict[ir.OpView, int] = {}
        self._loops: list[range] = []
        self._writes: dict[ir.Value, list[int]] = {}
        self._visit(block)

    def _visit(self, block: ir.Block) -> None:
        for op in block.operations:
            place = self._place[op] = len(self._place)
            if isinstance(op, ops.ReadOp):
                self.reads.append(op)
            elif isinstance(op, ops.AssembleOp):
                self._writes.setdefault(op.buffer, []).append(place)
            for inner in blocks_of(op):
                self._visit(inner)
                self._loops.append(range(place, len(self._place)))

    def endangered(self, read: ops.ReadOp) -> Iterator[ir.Value]:
        """The smallest views of a read that are still intact, and that are used too late."""
        writes = self._writes.get(read.buffer, [])
        if writes:
            yield from self._endangered(read.output, self._place[read], writes)

    def _endangered(self, value: ir.Value, start: int, writes: list[int]) -> list[ir.Value]:
        found = []
        for user in users(value):
            if self._overwritten(start, user, writes):
                return [value]
            if isinstance(user, VIEWS):
                found += self._endangered(user.output, start, writes)
        return found

    def _overwritten(self, start: int, user: ir.OpView, writes: list[int]) -> bool:
        end = self._place[user]
        if isinstance(user, ops.LoopOp | ops.YieldOp):  # A carried value may last for any time.
            start = min([start, *(loop.start for loop in self._loops if start in loop)])
            return any(start < write for write in writes)
        end = max([end, *(loop.stop for loop in self._loops if end in loop and start not in loop)])
        return any(start < write < end for write in writes)
