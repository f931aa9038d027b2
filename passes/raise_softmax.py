"""Finds the softmaxes that a user spelt out, so that they fuse as `npu.softmax` does.

    e = exp(x - max(x))
    e / sum(e)            ->  softmax(x)
    (e @ v) / sum(e)      ->  softmax(x) @ v

The second may also be written online, as a loop over tiles of x and v that carries a maximum, a sum
and the weighted values. The tiles are then joined again, and the schedule chooses its own.
"""

from contextlib import suppress

from npuc.dialect import ops, tensors
from npuc.dialect.elementwise import FUNCTIONS
from npuc.dialect.mlir import arith, ir
from npuc.dialect.ops.compute import PLAIN
from npuc.dialect.tensors import Size, constant_of, dtype, producer, shape, with_size
from npuc.passes.axes import flow_of, rebuild
from npuc.passes.base import Pass
from npuc.passes.rewriting import before, erase_dead_code, function_of, same_block, users, walk
from npuc.passes.sizes import equal, fold
from npuc.passes.step_space import is_layout
from npuc.passes.trips import Trips, Unsuitable

LOW_ENOUGH = -1e30  # As a first maximum, it is as good as -inf.


class RaiseSoftmax(Pass):
    """Turn a softmax that is written with max, exp and sum, at once or online, into the op."""

    name = "npu-raise-softmax"

    def run(self, module: ir.Module) -> None:
        for op in [op for op in walk(module.body) if function_of(op) == "div"]:
            loop = producer(_bare(op.inputs[0]))
            with suppress(Unsuitable), before(op):
                new = _online(op, loop) if isinstance(loop, ops.LoopOp) else _at_once(op)
                op.output.replace_all_uses_with(new)
        erase_dead_code(module.body)


def _need(condition: object) -> None:
    if not condition:
        raise Unsuitable


def _bare(value: ir.Value) -> ir.Value:
    """Without what only adds or drops axes of size 1."""
    op = producer(value)
    plain = isinstance(op, ops.SizedOp) or (isinstance(op, ops.ReshapeOp) and is_layout(op))
    return _bare(op.source) if op is not None and plain else value


def _uncast(value: ir.Value) -> ir.Value:
    op = producer(_bare(value))
    is_cast = isinstance(op, ops.CastOp) and dtype(op.source).kind == dtype(value).kind
    return _uncast(op.source) if op is not None and is_cast else _bare(value)


def _operands(value: ir.Value, function: str) -> list[ir.Value]:
    op = producer(_bare(value))
    _need(function_of(op) == function)
    assert op is not None
    return list(op.inputs)


def _per_row(value: ir.Value, axis: int) -> ir.Value:
    """What is broadcast along the axis, and along no other."""
    op = producer(value)
    _need(isinstance(op, ops.BroadcastOp) and shape(op.source) == with_size(shape(value), axis, 1))
    assert op is not None
    return _bare(op.source)


def _reduced(value: ir.Value, kind: str) -> tuple[ir.Value, int]:
    (source,), op = _operands(value, kind), producer(_bare(value))
    assert op is not None
    return source, op.axis.value


def _other(operands: list[ir.Value], known: ir.Value) -> ir.Value:
    others = [value for value in operands if _bare(value) != known]
    _need(len(others) == 1)
    return others[0]


def _softmax(scores: ir.Value, axis: int, weights: ir.Value) -> ir.Value:
    result = tensors.softmax(scores, axis, dtype(weights))
    result.owner.attributes[PLAIN] = ir.UnitAttr.get()
    return result


def _weighted(weights: ir.Value, product: ir.OpView, values: ir.Value, like: ir.Value) -> ir.Value:
    """The product again, of other operands, and in the type of `like`."""
    if dtype(weights) != dtype(product.lhs):
        weights = tensors.cast(weights, dtype(product.lhs))
    return tensors.reshape(tensors.matmul(weights, values, dtype(like)), shape(like))


def _at_once(division: ops.ElementwiseOp) -> ir.Value:
    top, bottom = division.inputs
    spread = producer(bottom)
    _need(isinstance(spread, ops.BroadcastOp))
    assert spread is not None
    weights, axis = _reduced(spread.source, "sum")
    (shifted,) = _operands(weights, "exp")
    scores, peak = _operands(shifted, "sub")
    _need(_reduced(_per_row(peak, axis), "max") == (scores, axis) and len(users(weights)) == 2)
    _need(
        shape(scores) == shape(weights)
        and shape(spread.source) == with_size(shape(scores), axis, 1)
    )
    if top == weights:
        return _softmax(scores, axis, division.output)
    product = producer(_uncast(top))
    _need(isinstance(product, ops.MatmulOp) and axis == weights.type.rank - 1)
    assert product is not None
    _need(_uncast(product.lhs) == weights and shape(product.lhs) == shape(weights))
    _need(shape(product.output) == shape(top) and len(users(top)) == 1)
    return _weighted(_softmax(scores, axis, weights), product, product.rhs, division.output)


def _online(division: ops.ElementwiseOp, loop: ops.LoopOp) -> ir.Value:
    _need(len(loop.carried) == 3 and same_block(division, loop))
    _need(not any(isinstance(op, ops.AssembleOp) for op in loop.body.operations))
    last = division.output.type.rank - 1
    finals = [_bare(division.inputs[0]), _per_row(division.inputs[1], last)]
    _need(all(value in list(loop.results) for value in finals) and finals[0] != finals[1])
    numbers = [list(loop.results).index(value) for value in finals]
    numbers.append(3 - sum(numbers))
    _need(all(_ends_in(value, division) for value in loop.results))
    firsts = [producer(_uncast(loop.inits[n])) for n in numbers]
    *zeros, lowest = (op.scalar if isinstance(op, ops.FullOp) else 1 for op in firsts)
    _need(not any(zeros) and lowest <= LOW_ENOUGH)
    (output, total, peak), (new_output, new_total, new_peak) = (
        [_bare(values[n]) for n in numbers] for values in (loop.carried, loop.yielded)
    )

    scores, axis = _reduced(_other(_operands(new_peak, "maximum"), peak), "max")
    kept, added = sorted(_operands(new_total, "add"), key=_is_sum)
    decay, (weights, summed) = _bare(_other(_operands(kept, "mul"), total)), _reduced(added, "sum")
    shifted, spread = _operands(_operands(weights, "exp")[0], "sub")
    _need(shifted == scores and _per_row(spread, axis) == new_peak)
    _need(list(map(_bare, _operands(_operands(decay, "exp")[0], "sub"))) == [peak, new_peak])
    kept, added = sorted(_operands(new_output, "add"), key=_is_product)
    _need(_per_row(_other(_operands(kept, "mul"), output), last) == decay and _is_product(added))
    product = producer(_uncast(added))
    assert product is not None
    _need(_uncast(product.lhs) == weights and shape(product.lhs) == shape(scores))
    _need(axis == summed == scores.type.rank - 1)

    with before(loop):
        joining = _Joining(trips := Trips(loop), shape(scores)[axis])
        whole, values = joining.whole(scores, axis), joining.whole(product.rhs, axis - 1)
        result = _weighted(_softmax(whole, axis, weights), product, values, division.output)
    trips.keep_only_checks()
    return result


def _is_sum(value: ir.Value) -> bool:
    return function_of(producer(_bare(value))) == "sum"


def _is_product(value: ir.Value) -> bool:
    return isinstance(producer(_uncast(value)), ops.MatmulOp)


def _ends_in(value: ir.Value, division: ir.OpView) -> bool:
    """Whether nothing but the division uses the value."""
    return all(
        user == division
        or ((is_layout(user) or isinstance(user, ops.SizedOp)) and _ends_in(user.output, division))
        for user in users(value)
    )


class _Joining:
    """Builds, in front of a loop, the tensors of which its trips see one tile each."""

    def __init__(self, trips: Trips, tile: Size) -> None:
        self._trips, self._tile, loop = trips, tile, trips.loop
        self._known: dict[tuple[ir.Value, int | None], tuple[ir.Value, int]] = {}
        self._length = fold("muli", trips.count(), trips.known(loop.step))
        if equal(tile, loop.step):
            return
        op = None if isinstance(tile, int) else producer(tile)
        if isinstance(op, arith.MaxSIOp) and 0 in map(constant_of, op.operands):
            op = next(producer(each) for each in op.operands if constant_of(each) != 0)
        _need(isinstance(op, arith.MinSIOp))
        assert op is not None
        step, rest = sorted(op.operands, key=trips.varies)
        _need(equal(step, loop.step) and trips.slope(rest) == -1)
        self._length = fold("maxsi", fold("minsi", self._length, trips.first(rest)), 0)

    def whole(self, value: ir.Value, axis: int | None) -> ir.Value:
        """`axis` is that along which the tiles follow each other."""
        joined, drift = self._with_drift(value, axis)
        _need(not drift)
        return joined

    def _with_drift(self, value: ir.Value, axis: int | None) -> tuple[ir.Value, int]:
        """An integer tile is that of the joined tensor plus the drift times its own offset."""
        if (value, axis) not in self._known:
            self._known[value, axis] = self._built(value, axis)
        return self._known[value, axis]

    def _built(self, value: ir.Value, axis: int | None) -> tuple[ir.Value, int]:
        trips, op = self._trips, producer(value)
        if axis is None and not trips.varies(value):
            return trips.steady(value), 0
        _need(op is not None and (axis is None or equal(shape(value)[axis], self._tile)))
        assert op is not None
        result = [
            self._length if n == axis else trips.steady(s) for n, s in enumerate(shape(value))
        ]
        if isinstance(op, ops.SplatOp):
            return tensors.splat(trips.first(op.value), result, dtype(value)), trips.slope(op.value)
        if isinstance(op, ops.IotaOp):
            return tensors.iota(result, op.axis.value), -(op.axis.value == axis)
        if isinstance(op, ops.ViewOp) and any(map(trips.varies, op.offsets)):
            _need(trips.moving_axis(op.offsets) == (axis, 1) and op.steps[axis] == 1)
            offsets = [trips.first(offset) for offset in op.offsets]
            return tensors.view(trips.steady(op.source), offsets, result, list(op.steps)), 0
        flow = flow_of(op)
        _need(flow is not None and axis not in flow.fixed and not isinstance(op, ops.ViewOp))
        assert flow is not None
        inputs = [
            self._with_drift(each, axes.index(axis) if axis is not None and axis in axes else None)
            for each, axes in flow.inputs
        ]
        joined = rebuild(op, [each for each, _ in inputs], result)
        return joined, _drift(op, [drift for _, drift in inputs])


def _drift(op: ir.OpView, drifts: list[int]) -> int:
    name = function_of(op)
    if not any(drifts) or is_layout(op):
        return sum(drifts)
    if name in ("add", "sub") and dtype(op.output).kind == "int":
        return drifts[0] + drifts[1] * (1 if name == "add" else -1)
    _need(name in FUNCTIONS and FUNCTIONS[name].form == "compare" and drifts[0] == drifts[1])
    return 0
