# mypy: disable-error-code="call-arg, misc, name-defined"
"""Run-time loops, checks and hints."""

from collections.abc import Sequence
from typing import Any

from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import (
    Index,
    NpuOp,
    UnaryOp,
    is_index,
    is_tensor,
)
from npuc.dialect.ops.checks import (
    integers_of,
)
from npuc.dialect.records import expect


class RequireOp(NpuOp, name="require"):
    """A check made before the dispatch. Each `{}` in the message takes the next value."""

    condition: ext.Operand[ir.IntegerType[1]]
    values: Sequence[Index]
    message: ir.StringAttr

    def check(self) -> None:
        fits = self.message.value.count("{}") == len(self.values)
        expect(fits, "needs a value for each {} in its message")


class SizedOp(UnaryOp, name="sized", traits=[ext.Pure]):
    """Attaches its dynamic sizes to a tensor that a loop carries or gives."""

    def check(self) -> None:
        expect(self.source.type == self.output.type, "must keep its operand's type")


class YieldOp(NpuOp, name="yield", traits=[ir.IsTerminatorTrait]):
    """Ends an iteration of `npu.loop` with the values for the next."""

    values: Sequence[ext.Operand[Any]]

    def check(self) -> None:
        parent = self.operation.parent
        in_loop = parent is not None and parent.name in ("npu.loop", "npu.forall", "npu.scan")
        expect(in_loop, "must end an npu.loop, npu.forall or npu.scan")


class LoopOp(NpuOp, name="loop"):
    """A run-time loop with a positive step, which may carry indices and tensors.

    The block's arguments are the induction variable and the carried values. A carried tensor keeps
    its shape. `label` is the user's name for the loop, or "".
    """

    start: Index
    stop: Index
    step: Index
    inits: Sequence[ext.Operand[Any]]
    finals: Sequence[ext.Result[Any]]
    region: ext.Region

    @property
    def label(self) -> str:
        return str(self.attributes["name"].value) if "name" in self.attributes else ""

    @property
    def body(self) -> ir.Block:
        return self.region.blocks[0]

    @property
    def induction(self) -> ir.Value:
        return self.body.arguments[0]

    @property
    def carried(self) -> list[ir.Value]:
        return list(self.body.arguments)[1:]

    @property
    def yielded(self) -> list[ir.Value]:
        operations = self.body.operations
        return list(operations[len(operations) - 1].operands)

    def check(self) -> None:
        expect(len(self.region.blocks) == 1, "needs one block")
        if "name" in self.attributes:
            expect(isinstance(self.attributes["name"], ir.StringAttr), "needs a string as name")
        operations = self.body.operations
        ends = len(operations) > 0 and isinstance(operations[len(operations) - 1], YieldOp)
        expect(ends, "must end in npu.yield")
        has_induction = len(self.body.arguments) > 0 and is_index(self.induction)
        expect(has_induction, "needs an index as its first block argument")
        expect(all(is_index(v) or is_tensor(v) for v in self.inits), "carries indices and tensors")
        types = [value.type for value in self.inits]
        for values in (self.carried, self.yielded, self.results):
            expect([v.type for v in values] == types, "must keep the types of its carried values")


class TileHintOp(NpuOp, name="tile_hint"):
    """Suggests core tile sizes for the ops after it, in its block and below. Empty means none."""

    vector: Any
    matrix: Any

    def check(self) -> None:
        sizes = integers_of(self, "vector") + integers_of(self, "matrix")
        expect(all(size > 0 for size in sizes), "needs positive sizes")
