"""How the integers in a loop's body follow its trips, for the passes that do away with a loop."""

from collections.abc import Sequence

from npuc.dialect import ops, tensors
from npuc.dialect.mlir import arith, ir
from npuc.dialect.ops.base import is_tensor
from npuc.dialect.tensors import Size, constant_of, producer
from npuc.passes.rewriting import HINTS, written_buffers
from npuc.passes.sizes import fold


class Unsuitable(Exception):
    """The loop is not of the kind that the pass looks for."""


class Trips:
    """It builds at the current insertion point, which has to be in front of the loop."""

    def __init__(self, loop: ops.LoopOp) -> None:
        if not loop.carried or not all(map(is_tensor, loop.carried)):
            raise Unsuitable
        self.loop, self.body = loop, list(loop.body.operations)[:-1]
        self._inside = {result for op in self.body for result in op.results}
        self._varying = set(loop.body.arguments)
        self._first: dict[ir.Value, ir.Value] = {loop.induction: loop.start}
        written = written_buffers(loop.body)
        for op in self.body:
            rereads = isinstance(op, ops.ReadOp) and op.buffer in written
            if rereads or op.regions or isinstance(op, ops.AllocOp | ops.RequireIndicesOp):
                raise Unsuitable
            if not self._varying.isdisjoint(op.operands):
                if isinstance(op, ops.ElementOp):
                    raise Unsuitable
                self._varying.update(op.results)
        self._start = producer(tensors.index(0))  # In front of all that is built in its place.

    def count(self) -> Size:
        start, stop, step = (self.known(each) for each in self.loop.operands[:3])
        reach = fold("addi", fold("subi", stop, start), fold("subi", step, 1))
        return fold("maxsi", fold("floordivsi", reach, fold("maxsi", step, 1)), 0)

    def varies(self, value: Size) -> bool:
        return not isinstance(value, int) and value in self._varying

    def known(self, size: Size) -> Size:
        return size if (number := constant_of(size)) is None else number

    def first(self, value: Size) -> Size:
        """An integer as it is in the first trip, or a tensor that is the same in all."""
        if isinstance(value, int) or (value not in self._inside and value not in self._varying):
            return value
        if value not in self._first:
            op = producer(value)
            if op is None or (self.varies(value) and not op.name.startswith("arith.")):
                raise Unsuitable
            operands = [self.first(operand) for operand in op.operands]
            copy = op.operation.clone()
            for position, operand in enumerate(operands):
                copy.operands[position] = operand
            self._first |= zip(op.results, copy.results, strict=True)
        return self._first[value]

    def steady(self, value: Size) -> Size:
        """What is the same in every trip."""
        if self.varies(value):
            raise Unsuitable
        return self.first(value)

    def slope(self, value: ir.Value) -> int:
        """By how much an integer grows as the loop's index does by 1."""
        op = producer(value)
        if not self.varies(value) or value == self.loop.induction:
            return int(self.varies(value))
        if isinstance(op, arith.AddIOp | arith.SubIOp):
            return self.slope(op.lhs) + self.slope(op.rhs) * (
                1 if isinstance(op, arith.AddIOp) else -1
            )
        if isinstance(op, arith.MulIOp):
            for term, factor in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
                if (number := constant_of(factor)) is not None:
                    return self.slope(term) * number
        raise Unsuitable

    def moving_axis(self, offsets: Sequence[ir.Value]) -> tuple[int, int]:
        """The one axis along which the offsets grow, and their slope."""
        moving = [(axis, slope) for axis, slope in enumerate(map(self.slope, offsets)) if slope]
        if len(moving) != 1 or moving[0][1] < 0:
            raise Unsuitable
        return moving[0]

    def keep_only_checks(self) -> None:
        """Moves the checks to a loop of their own, which comes first."""
        if not any(isinstance(op, ops.RequireOp) for op in self.body):
            return
        with ir.InsertionPoint(self._start), self.loop.location:
            checks = tensors.loop(
                self.loop.start, self.loop.stop, self.loop.step, name=self.loop.label
            )
        self.loop.induction.replace_all_uses_with(checks.induction)
        for op in self.body:
            tensor = any(map(is_tensor, op.results)) and any(map(self.varies, op.results))
            if not tensor and not isinstance(op, ops.AssembleOp | HINTS):
                checks.body.append(op)
        with ir.InsertionPoint(checks.body):
            tensors.yield_()
