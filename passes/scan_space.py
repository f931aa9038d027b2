"""The loops of a scan's step: which axes of the values in its body run together.

A core keeps a tile of every carry from trip to trip. An axis that the body sums along, or that a
result lacks, has to be whole in that tile. There may be one such; all others are parallel.
"""

from npuc.dialect import ops
from npuc.dialect.isa import GROUP
from npuc.dialect.mlir import ir
from npuc.dialect.ops.base import is_tensor
from npuc.dialect.routine import NO_LOOP
from npuc.dialect.tensors import Size, is_one, shape
from npuc.dialect.types import static_shape
from npuc.passes.axes import flow_of
from npuc.passes.rewriting import function_of
from npuc.passes.step_space import LARGE_FUNCTIONS, fit_together
from npuc.passes.trips import Unsuitable

Axis = tuple[ir.Value, int]

# The least tile has to fit a result slot: so many rows of 32 lanes, or one row of so many.
MOST_ROWS, LONGEST_ROW = 16, 512
MOST_INPUTS, MOST_RESULTS = 8, 3  # A wave has descriptors for these.
MOST_CALLS = 56  # The sequencer's code has room for about so many.
MOST_WORDS = 6144  # Of the least tiles that may be alive at once.


class ScanSpace:
    """Raises Unsuitable if no step can run the scan."""

    def __init__(self, op: ops.ScanOp) -> None:
        self._parents: dict[Axis, Axis] = {}
        body, outputs = list(op.body.operations)[:-1], len(op.axes)
        for inner in body:
            for source, axes in _flow(inner):
                for own, axis in enumerate(axes):
                    if axis is not None and not is_one(static_shape(source.type)[own]):
                        self._join((source, own), (inner.output, axis))
        for carry, following in zip(op.body.arguments, op.yielded[outputs:], strict=False):
            for axis in range(carry.type.rank):
                self._join((carry, axis), (following, axis))
        sized = [inner.output for inner in body if is_tensor(inner.results[0])]
        sized += [v for v in op.body.arguments if is_tensor(v) and v.type.has_static_shape]
        self._numbers: dict[Axis, int] = {}
        self.sizes: list[Size] = []
        for value in sized:
            for axis, size in enumerate(shape(value)):
                if not is_one(size) and self._root((value, axis)) not in self._numbers:
                    self._numbers[self._root((value, axis))] = len(self.sizes)
                    self.sizes.append(size)
        stored = [*op.yielded[:outputs], *(op.body.arguments[number] for number in op.kept)]
        whole = {
            n for n in range(len(self.sizes)) for value in stored if n not in self.loops(value)
        }
        reductions = [inner for inner in body if isinstance(inner, ops.ReduceOp)]
        whole |= {self.loops(inner.source)[inner.axis.value] for inner in reductions} - {NO_LOOP}
        self.whole = next(iter(whole), NO_LOOP)
        length = self.sizes[self.whole] if whole else 1
        followed = ([n for n in self.loops(value) if n != NO_LOOP] for value in sized)
        if len(whole) > 1 or any(len(set(loops)) < len(loops) for loops in followed):
            raise Unsuitable
        if not isinstance(length, int) or not 0 < length <= LONGEST_ROW:
            raise Unsuitable
        in_rows = length <= MOST_ROWS and len(self.sizes) > 1
        self.frame = "mn" if not whole else "dn" if in_rows else "md"
        _check_room(op, body, length * GROUP if in_rows else max(length, GROUP))

    def loops(self, value: ir.Value) -> tuple[int, ...]:
        """For each axis of a value in the body."""
        return tuple(
            self._numbers.get(self._root((value, n)), NO_LOOP) for n in range(value.type.rank)
        )

    def _root(self, axis: Axis) -> Axis:
        while axis in self._parents:
            axis = self._parents[axis]
        return axis

    def _join(self, first: Axis, second: Axis) -> None:
        if (a := self._root(first)) != (b := self._root(second)):
            self._parents[a] = b


def _flow(op: ir.OpView) -> list[tuple[ir.Value, tuple[int | None, ...]]]:
    if isinstance(op, ops.SizedOp):
        return [(op.source, tuple(range(op.source.type.rank)))]
    known = ops.ElementwiseOp | ops.CastOp | ops.ReduceOp | ops.FullOp | ops.SplatOp
    flow = flow_of(op)
    if flow is None or not isinstance(
        op, known | ops.BroadcastOp | ops.TransposeOp | ops.ReshapeOp
    ):
        raise Unsuitable
    return list(flow.inputs)


def _check_room(op: ops.ScanOp, body: list[ir.OpView], words: int) -> None:
    inputs, results = sum(map(is_tensor, op.inputs)), len(op.results)
    weights = {ops.ElementwiseOp: 1, ops.CastOp: 1, ops.FullOp: 1, ops.SplatOp: 1, ops.ReduceOp: 5}
    calls = sum(weights.get(type(inner), 0) for inner in body) + 3 * (inputs + results)
    tiles = inputs + op.carries.value + 4
    fits = inputs <= MOST_INPUTS and results <= MOST_RESULTS and tiles * words <= MOST_WORDS
    if not (
        fits and calls <= MOST_CALLS and fit_together(set(map(function_of, body)) & LARGE_FUNCTIONS)
    ):
        raise Unsuitable


def result_shapes(op: ir.OpView) -> list[tuple[Size, ...]]:
    """Of any op, in terms of its own operands."""
    if not isinstance(op, ops.ScanOp):
        return [shape(result) for result in op.results]
    outside = dict(zip(op.body.arguments, op.inputs, strict=True))
    shapes = []
    for value, result, axis in zip(op.yielded, op.results, op.axes, strict=False):
        sizes = [size if isinstance(size, int) else outside[size] for size in shape(value)]
        count = static_shape(result.type)[axis]
        shapes.append((*sizes[:axis], op.count if count is None else count, *sizes[axis:]))
    return [*shapes, *(shape(op.inputs[number]) for number in op.kept)]
