"""How the axes of an op's inputs run through to its result.

Along such an axis, each part of the result needs only the same part of the inputs. That is what
lets a view or a reshape move across the op.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from npuc.dialect import ops, tensors
from npuc.dialect.mlir import ir
from npuc.dialect.tensors import Shape, Size, shape
from npuc.dialect.types import tensor_type
from npuc.passes import sizes

AxisMap = tuple[int | None, ...]
"""For each axis of an input, the result's axis that it runs along, or None if all is needed."""


@dataclass(frozen=True)
class Flow:
    """The tensor inputs of an op with their axes, and the result's axes that cannot be cut.

    The result is the same all along an axis that is not `fixed` and that no input runs along.
    """

    inputs: list[tuple[ir.Value, AxisMap]]
    fixed: frozenset[int] = frozenset()


def flow_of(op: ir.OpView | None) -> Flow | None:
    """None for an op whose axes do not run through."""
    match op:
        case ops.FullOp() | ops.SplatOp():
            return Flow([])
        case ops.IotaOp():
            return Flow([], frozenset([op.axis.value]))
        case ops.ElementwiseOp() | ops.CastOp():
            axes = tuple(range(op.output.type.rank))
            return Flow([(value, axes) for value in op.inputs])
        case ops.TransposeOp():
            order = list(op.permutation)
            return Flow([(op.source, tuple(map(order.index, range(len(order)))))])
        case ops.BroadcastOp():
            return Flow([(op.source, _unexpanded(shape(op.source), shape(op.output)))])
        case ops.RepeatOp() | ops.ReduceOp() | ops.SoftmaxOp() | ops.CumulateOp():
            return all_but(op.source, {op.axis.value})
        case ops.ViewOp():
            return all_but(op.source, set(cut_axes(op)))
        case ops.ReshapeOp():
            return _unit_reshape(op)
        case ops.MatmulOp():
            result = shape(op.output)
            rows, columns = len(result) - 2, len(result) - 1
            left, right = (_unexpanded(shape(x)[:-2], result[:-2]) for x in (op.lhs, op.rhs))
            return Flow([(op.lhs, (*left, rows, None)), (op.rhs, (*right, None, columns))])
    return None


def cut_axes(view: ops.ViewOp) -> list[int]:
    """The axes of which a view may leave something out. Views are in bounds."""
    pairs = zip(shape(view.source), shape(view.output), strict=True)
    return [axis for axis, (old, new) in enumerate(pairs) if old != new]


def rebuild(
    op: ir.OpView, inputs: Sequence[ir.Value], result: Sequence[Size], places: Sequence[int] = ()
) -> ir.Value:
    """The same op on other tensor inputs.

    If axes were inserted into the inputs and the result alike, `places` gives the new number of
    each old axis. A transpose cannot be rebuilt in that way.
    """
    with op.location:
        places = places or range(len(result))
        if isinstance(op, ops.ViewOp):
            offsets, steps = dict(zip(places, op.offsets)), dict(zip(places, op.steps))  # noqa: B905
            axes = range(len(result))
            return tensors.view(
                inputs[0],
                [offsets.get(axis, 0) for axis in axes],
                result,
                [steps.get(axis, 1) for axis in axes],
            )
        attributes = {name: op.attributes[name] for name in op.attributes}
        if "axis" in attributes:
            attributes["axis"] = ir.IntegerAttr.get(op.axis.type, places[op.axis.value])
        dynamic = [size for size in result if not isinstance(size, int)]
        operands = [*(op.inputs if isinstance(op, ops.SplatOp) else inputs), *dynamic]
        type_ = tensor_type(result, tensors.dtype(op.output))
        return ir.Operation.create(op.operation.name, [type_], operands, attributes).result


def expand(value: ir.Value, result: Sequence[Size]) -> ir.Value:
    """Broadcast, unless there is nothing to expand."""
    return value if shape(value) == tuple(result) else tensors.broadcast(value, result)


def same_window(view: ops.ViewOp, assemble: ops.AssembleOp) -> bool:
    """Whether a view is known to cover the very elements that an assemble writes."""
    first = (*view.offsets, *shape(view.output), *view.steps)
    second = (*assemble.offsets, *shape(assemble.source), *assemble.steps)
    return all(sizes.equal(a, b) for a, b in zip(first, second, strict=True))


def _unexpanded(source: Shape, result: Shape) -> AxisMap:
    pairs = enumerate(zip(source, result, strict=True))
    return tuple(None if old == 1 and new != 1 else axis for axis, (old, new) in pairs)


def all_but(source: ir.Value, fixed: set[int]) -> Flow:
    """The flow of an op with one input, whose other axes run straight through."""
    axes = tuple(None if axis in fixed else axis for axis in range(source.type.rank))
    return Flow([(source, axes)], frozenset(fixed))


def _unit_reshape(op: ops.ReshapeOp) -> Flow | None:
    """The flow of a reshape that only adds and drops axes of size 1."""
    source, result = shape(op.source), shape(op.output)
    kept = [axis for axis, size in enumerate(result) if size != 1]
    if [size for size in source if size != 1] != [result[axis] for axis in kept]:
        return None
    places = iter(kept)
    axes = tuple(None if size == 1 else next(places) for size in source)
    return Flow([(op.source, axes)], frozenset(range(len(result))) - frozenset(kept))
