"""The integers of a stream program: plain ones, variables, and those that move with a trip."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npuc.dialect.evaluation.control import failure, integer, integer_function, steady
from npuc.dialect.evaluation.functions import Op
from npuc.dialect.evaluation.tape import Mismatch, Tape, Tracked

_LARGEST = 2**31  # In a table. Up to here, int64 holds any sum or product.


class Trip(NamedTuple):
    """Of the `npu.forall` at this depth."""

    depth: int
    count: int  # type: ignore[assignment]


class Moving(NamedTuple):
    """`base + trip * stride`."""

    base: Any
    trip: Trip
    stride: int


class Irregular(Exception):
    """The trips of the `npu.forall` at this depth cannot run as one."""

    def __init__(self, depth: int) -> None:
        self.depth = depth


def _divide(a: Any, b: Any) -> Any:
    if not np.all(b):
        raise Mismatch
    return a // b


_ON_TABLES: dict[str, Callable[..., Any]] = {
    "arith.floordivsi": _divide,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.select": np.where,
    "npu.steady": np.vectorize(steady),
}


def _on_tables(op: Op) -> Callable[..., Any]:
    function = _ON_TABLES.get(op.name) or integer_function(op)

    def apply(*inputs: Any) -> Any:
        if any(np.abs(each).max() > _LARGEST for each in inputs):
            raise Mismatch
        return function(*inputs)

    return apply


def _holds(condition: Any) -> bool:
    if not (condition.all() if isinstance(condition, np.ndarray) else condition):
        raise Mismatch
    return True


def _ramp(base: int, count: int, stride: int) -> Any:
    if abs(base) + abs(count * stride) > _LARGEST:
        raise Mismatch
    return base + stride * np.arange(count)


class Integers:
    """Computes with them, and keeps the tape."""

    def __init__(self) -> None:
        self.tape = Tape()

    def plain(self, value: Any) -> int:
        """The value, which from now on the plan depends on."""
        if type(value) is Moving:
            if value.stride:
                raise Irregular(value.trip.depth)
            return self.plain(value.base)
        if type(value) is not Tracked:
            return value  # type: ignore[no-any-return]
        self.tape.pinned.add(value.variable)
        if value.depth is None:
            return value.value  # type: ignore[no-any-return]
        if (value.value != value.value[0]).any():
            raise Irregular(value.depth)
        return value.value[0].item()  # type: ignore[no-any-return]

    def compute(self, op: Op, inputs: Sequence[Any]) -> Any:
        """An op on integers."""
        for each in inputs:
            if isinstance(each, tuple):
                break
        else:
            return integer(op, inputs)
        inputs, depth = self.tables(inputs)
        if depth is not None:
            return self.on_trips(_on_tables(op), inputs, depth)
        integer(op, [_present(each) for each in inputs])  # For its error.
        return self.tape.record(integer_function(op), inputs)

    def require(self, op: Op, condition: Any, values: Sequence[Any]) -> None:
        if isinstance(condition, Tracked) and condition.depth is not None:
            self.on_trips(_holds, [condition], condition.depth)
        elif not _present(condition):
            raise failure(op, [self.plain(value) for value in values])
        elif isinstance(condition, Tracked):
            self.tape.record(_holds, [condition])

    def on_trips(self, function: Callable[..., Any], inputs: Sequence[Any], depth: int) -> Tracked:
        """Where the function finds a fault, the trips run one by one, and so say what it is."""
        try:
            return self.tape.record(function, inputs, depth)
        except Mismatch:
            raise Irregular(depth) from None

    def tables(self, inputs: Sequence[Any]) -> tuple[list[Any], int | None]:
        """The inputs with a table for each that moves, and the depth of the loop that all
        follow.
        """
        inputs = [self._table(each) for each in inputs]
        depths = {each.depth for each in inputs if type(each) is Tracked} - {None}
        if len(depths) > 1:
            raise Irregular(min(depth for depth in depths if depth is not None))
        return inputs, next(iter(depths), None)

    def _table(self, value: Any) -> Any:
        if type(value) is not Moving:
            return value
        base = self._table(value.base)
        if not value.stride:
            return base
        if type(base) is Tracked and base.depth is not None:
            raise Irregular(min(base.depth, value.trip.depth))
        return self.on_trips(_ramp, [base, value.trip.count, value.stride], value.trip.depth)


def _present(value: Any) -> Any:
    return value.value if type(value) is Tracked else value
