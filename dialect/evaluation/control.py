"""What integers, checks and loops mean, to the interpreter and in a stream program alike."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.functions import Block, Op, Value

Shape = tuple[int, ...]

MAX_LOOP_ITERATIONS = 1 << 24  # The host may have to walk each, and so many take hours.


def steady(most: int, first: int, stride: int) -> int:
    room, rate = (-1 - first, stride) if first < 0 else (first, -stride)
    return min(most, room // rate + 1) if rate > 0 else most


INTEGER_OPS: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.floordivsi": operator.floordiv,
    "arith.minsi": min,
    "arith.maxsi": max,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.select": lambda condition, a, b: a if condition else b,
    "npu.steady": steady,
}
PREDICATES = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def integer_function(op: Op) -> Callable[..., Any]:
    if op.name == "arith.cmpi" and op.attributes["predicate"] < len(PREDICATES):
        return PREDICATES[int(op.attributes["predicate"])]
    if op.name not in INTEGER_OPS:
        raise op.error(f"npuc cannot run {op.name} here")
    return INTEGER_OPS[op.name]


def integer(op: Op, inputs: Sequence[int]) -> Any:
    """The result of an op on integers."""
    if op.name == "arith.constant":
        return op.attributes["value"]
    try:
        return integer_function(op)(*inputs)
    except ZeroDivisionError:
        raise op.error("integer division by zero") from None


def failure(require: Op, values: Sequence[int]) -> NpuError:
    first, *pieces = require.attributes["message"].split("{}")
    filled = (f"{value}{text}" for value, text in zip(values, pieces, strict=True))
    return require.error(first + "".join(filled))


def check_indices(op: Op, indices: Array, length: int) -> None:
    for outside in indices[(indices < -length) | (indices >= length)]:
        user = op.attributes.get("user", "take")
        raise op.error(f"{user}: index {outside} is out of range for an axis of size {length}")


class Evaluation:
    """Walks a function, and holds its values. A subclass says what tensors are."""

    def __init__(self) -> None:
        self.values: dict[Value, Any] = {}
        self._loops: list[tuple[Op, int]] = []  # Those in progress, and their iterations.
        self._trips = 0  # Of all loops that have begun since the outermost of those did.

    def apply(self, op: Op, shape: Shape, inputs: list[Any]) -> Any:
        """The op's one result. If it has another number of them, they come as a list."""
        raise NotImplementedError

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        values = self.values
        values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            shape: Any = self._shape(op) if op.sizes else op.shape
            try:
                result = self.apply(op, shape, [values[number] for number in op.inputs])
            except MemoryError as error:
                raise op.error(f"the host has too little memory for this: {error}") from None
            if type(result) is list:
                values.update(zip(op.results, result, strict=True))
            else:
                values[op.results[0]] = result
            for number in op.last_uses:
                del values[number]
        return [values[number] for number in block.results]

    def size(self, value: Any) -> int:
        """A value as a dynamic size."""
        return int(value)

    def _shape(self, op: Op) -> Shape:
        sizes = (self.size(self.values[number]) for number in op.sizes)
        shape = tuple([next(sizes) if size is None else size for size in op.shape])
        if min(shape) < 0:
            raise op.error(f"the shape {list(shape)} has a negative size")
        return shape

    def loop(self, op: Op, start: int, stop: int, step: int, carried: list[Any]) -> list[Any]:
        assert op.body is not None
        for induction in self.iterations(op, start, stop, step):
            carried = self.run(op.body, [induction, *carried])
        return carried

    def iterations(self, loop: Op, start: int, stop: int, step: int) -> Iterator[int]:
        """A loop's indices. The limit is on a whole nest, and is foreseen where it can be."""
        if step <= 0:
            raise loop.error(f"a loop's step must be positive, not {step}")
        count = max(0, -((start - stop) // step))
        self._trips = (self._trips if self._loops else 0) + count
        total = self._trips
        if count * math.prod(n for _, n in self._loops) > MAX_LOOP_ITERATIONS:
            steady = [n for outer, n in self._loops if _varying(outer).isdisjoint(loop.inputs[:3])]
            total = max(total, count * math.prod(steady))
        if total > MAX_LOOP_ITERATIONS:
            around = ", with those around it," * bool(self._loops)
            raise loop.error(
                f"this loop{around} has {total:,} iterations, and the limit is "
                f"{MAX_LOOP_ITERATIONS:,}; work on larger tiles, or on whole tensors"
            )
        self._loops.append((loop, count))
        try:
            yield from range(start, stop, step)
        finally:
            self._loops.pop()


def _varying(loop: Op, found: set[Value] | None = None) -> set[Value]:
    """The values that may differ between the iterations of a loop."""
    assert loop.body is not None
    found = set() if found is None else found
    found.update(loop.body.arguments)
    for op in loop.body.ops:
        if op.body is not None:
            _varying(op, found)
        if not op.name.startswith("arith.") or not found.isdisjoint(op.inputs):
            found.update(op.results)
    return found
