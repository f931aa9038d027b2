"""The `vector` ops that rearrange or reduce lanes. Each works out its lanes with NumPy."""

from typing import Any

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.generic.tree import Operation, Type
from npuc.simulator.cores import sums
from npuc.simulator.cores.arithmetic import float_of, float_to
from npuc.simulator.cores.emitter import Emitter, Lowerings, unsupported
from npuc.simulator.cores.lanes import apply, broadcast, join, pick
from npuc.simulator.native.primitives import I32, I64

LOWERINGS = Lowerings()

_FLOAT_REDUCTIONS = {"maximumf": "maximum", "minimumf": "minimum", "maxnumf": "maxnum"}
_REDUCTIONS = {**_FLOAT_REDUCTIONS, "minnumf": "minnum", "maxsi": "smax", "minsi": "smin"}


def _numbered(type_: Type) -> Array:
    return np.arange(type_.count).reshape(type_.sizes)


def _take(e: Emitter, vector: Any, lanes: Array) -> Any:
    return pick(e.builder, vector, lanes.ravel().tolist())


def _position(e: Emitter, op: Operation, dynamic: list[Any], type_: Type) -> Any:
    """The lane that an `extract` or `insert` of one element means, kept inside the vector."""
    b, lane, rest = e.builder, I64(0), iter(dynamic)
    for size, index in zip(type_.sizes, op.attributes["static_position"], strict=True):
        lane = b.add(b.mul(lane, I64(size)), I64(index) if index >= 0 else next(rest))
    return b.urem(lane, I64(type_.count))


def _replace(e: Emitter, op: Operation, where: Any) -> Any:
    part, whole = e.operands(op)
    lanes, count = _numbered(op.result.type), op.result.type.count
    lanes[where] = count + _numbered(op.operands[0].type)
    return _take(e, join(e.builder, [whole, part]), lanes)


@LOWERINGS.of("vector.broadcast", "vector.splat")
def _broadcast(e: Emitter, op: Operation) -> Any:
    (value,), source, result = e.operands(op), op.operands[0].type, op.result.type
    if source.kind == "scalar":
        return broadcast(e.builder, value, result.count)
    return _take(e, value, np.broadcast_to(_numbered(source), result.sizes))


@LOWERINGS.of("vector.transpose")
def _transpose(e: Emitter, op: Operation) -> Any:
    lanes = _numbered(op.operands[0].type).transpose(op.attributes["permutation"])
    return _take(e, e.value(op.operands[0]), lanes)


@LOWERINGS.of("vector.shuffle")
def _shuffle(e: Emitter, op: Operation) -> Any:
    first, second = (_numbered(operand.type) for operand in op.operands)
    rows = np.concatenate([first, second + first.size])
    return _take(e, join(e.builder, e.operands(op)), rows[list(op.attributes["mask"])])


@LOWERINGS.of("vector.extract")
def _extract(e: Emitter, op: Operation) -> Any:
    vector, *dynamic = e.operands(op)
    source = op.operands[0].type
    if op.result.type.kind == "scalar":
        return e.builder.extract_element(vector, _position(e, op, dynamic, source))
    if dynamic:
        raise unsupported(op, "extracting a vector at a run-time position")
    return _take(e, vector, _numbered(source)[op.attributes["static_position"]])


@LOWERINGS.of("vector.insert")
def _insert(e: Emitter, op: Operation) -> Any:
    part, whole, *dynamic = e.operands(op)
    if op.operands[0].type.kind == "scalar":
        return e.builder.insert_element(whole, part, _position(e, op, dynamic, op.result.type))
    if dynamic:
        raise unsupported(op, "inserting a vector at a run-time position")
    return _replace(e, op, op.attributes["static_position"])


@LOWERINGS.of("vector.extract_strided_slice")
def _extract_slice(e: Emitter, op: Operation) -> Any:
    bounds = zip(op.attributes["offsets"], op.attributes["sizes"], strict=True)
    where = tuple(slice(start, start + size) for start, size in bounds)
    return _take(e, e.value(op.operands[0]), _numbered(op.operands[0].type)[where])


@LOWERINGS.of("vector.insert_strided_slice")
def _insert_slice(e: Emitter, op: Operation) -> Any:
    offsets, sizes = op.attributes["offsets"], op.operands[0].type.sizes
    bounds = zip(offsets, (1,) * (len(offsets) - len(sizes)) + sizes, strict=True)
    return _replace(e, op, tuple(slice(start, start + size) for start, size in bounds))


@LOWERINGS.of("vector.reduction")
def _reduce(e: Emitter, op: Operation) -> Any:
    """Folds halves together, as mlir-aie's shifts do."""
    b, type_ = e.builder, op.operands[0].type
    kind = op.attributes["kind"].partition("<")[2].rstrip(">")
    if (kind != "add" and kind not in _REDUCTIONS) or type_.count & type_.count - 1:
        raise unsupported(op, f"the reduction {kind} of {type_}")
    e.count_arithmetic(op, type_)

    def combine(x: Any, y: Any) -> Any:
        if kind == "add":
            return sums.add(b, x, y) if type_.is_float else b.add(x, y)
        return apply(b, _REDUCTIONS[kind], x, y)

    vector, *initial = (float_of(e, op, v) if type_.is_float else e.value(v) for v in op.operands)
    while half := vector.type.count // 2:
        vector = combine(pick(b, vector, range(half)), pick(b, vector, range(half, 2 * half)))
    result = b.extract_element(vector, I32(0))
    if initial:
        result = combine(result, initial[0])
    return float_to(e, op, result, op.result.type) if type_.is_float else result
