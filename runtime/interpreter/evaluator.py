"""Runs the tensor level an op at a time, rounding after each. This defines a program's meaning."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from npuc.dialect.dtypes import Array, DType, i32
from npuc.dialect.mlir import ir
from npuc.runtime.interpreter import functions
from npuc.runtime.interpreter.layout import LAYOUTS, Shape, window
from npuc.runtime.interpreter.program import Block, Node, Slot, entry_function, read_function

_INTEGER_OPS: dict[str, Callable[..., int]] = {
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
}
_PREDICATES = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)

MAX_LOOP_ITERATIONS = 1 << 24  # The host walks each, so this many take hours already.


class DeviceTensor(Protocol):
    def numpy(self) -> Array: ...

    def assign(self, array: Array) -> None: ...


Argument = Array | int | DeviceTensor


class _Buffer:
    """Copies its contents on the first write after a read, so that a read is a snapshot."""

    def __init__(self, contents: Array) -> None:
        self.contents = contents
        self.shared = True
        self.written = False

    def read(self) -> Array:
        self.shared = True
        return self.contents

    def write(self, part: tuple[slice, ...], values: Array) -> None:
        if self.shared:
            self.contents, self.shared = self.contents.copy(), False
        self.contents[part] = values
        self.written = True


def interpret(program: ir.Module | Block, arguments: Sequence[Argument]) -> list[Array]:
    """The results of a kernel. It writes into its arguments only if it ends without an error."""
    if not isinstance(program, Block):
        program = read_function(entry_function(program))
    tensors = {id(x): x for x in arguments if not isinstance(x, int)}
    buffers = {
        key: _Buffer(x if isinstance(x, np.ndarray) else x.numpy()) for key, x in tensors.items()
    }
    values = Evaluator().run(program, [buffers.get(id(x), x) for x in arguments])
    results = [np.array(value, order="C") for value in values]
    for key, tensor in tensors.items():
        if buffers[key].written and isinstance(tensor, np.ndarray):
            tensor[...] = buffers[key].contents
        elif buffers[key].written and not isinstance(tensor, np.ndarray):
            tensor.assign(buffers[key].contents)
    return results


class Evaluator:
    """Holds the value of each slot: an int, an array or a buffer."""

    def __init__(self) -> None:
        self.values: dict[Slot, Any] = {}
        self._loops: list[tuple[Node, int]] = []  # Those in progress, and their iterations.
        self._trips = 0  # Of all loops that have begun since the outermost of those did.

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        with np.errstate(all="ignore"):
            for node in block.nodes:
                inputs = [self.values[slot] for slot in node.inputs]
                try:
                    result = self.apply(node, self._shape(node), inputs)
                except MemoryError as error:
                    raise node.error(f"the host has too little memory for this: {error}") from None
                results = result if isinstance(result, tuple) else (result,)
                self.values.update(zip(node.results, results, strict=True))
                for slot in node.last_uses:
                    del self.values[slot]
        return [self.values[slot] for slot in block.results]

    def _shape(self, node: Node) -> Shape:
        if node.body is not None:
            return ()
        sizes = (self.values[slot] for slot in node.sizes)
        shape = tuple(next(sizes) if size is None else size for size in node.shape)
        if any(size < 0 for size in shape):
            raise node.error(f"the shape {list(shape)} has a negative size")
        return shape

    def apply(self, node: Node, shape: Shape, inputs: list[Any]) -> Any:
        """The op's one result, or a tuple of its results."""
        attributes = node.attributes
        match node.name, inputs:
            case name, _ if name in LAYOUTS:
                return LAYOUTS[name](node, shape, *inputs)
            case "arith.floordivsi", [_, 0]:
                raise node.error("integer division by zero")
            case name, _ if name in _INTEGER_OPS:
                return _INTEGER_OPS[name](*inputs)
            case "arith.constant", _:
                return attributes["value"]
            case "arith.cmpi", _:
                return _PREDICATES[attributes["predicate"]](*inputs)
            case "npu.dim", [buffer]:
                return buffer.contents.shape[attributes["axis"]]
            case "npu.element", [source, *position]:
                return _element(node, source, position)
            case "npu.require", [holds, *values]:
                return () if holds else _fail(node, values)
            case "npu.tile_hint", _:
                return ()
            case "npu.loop", [start, stop, step, *carried]:
                return self._loop(node, start, stop, step, carried)
            case "npu.alloc", _:
                return _Buffer(np.broadcast_to(_unwritten(node.type), shape))
            case "npu.read", [buffer]:
                return buffer.read()
            case "npu.assemble", [source, buffer, *offsets]:
                if source.size:
                    buffer.write(window(node, buffer.contents.shape, offsets, source.shape), source)
                return ()
            case "npu.concatenate", _:
                return np.concatenate(inputs, attributes["axis"])
            case "npu.take", [source, indices]:
                return _take(node, source, indices)
            case "npu.full", _:
                return np.broadcast_to(np.array(attributes["value"], node.type.numpy), shape)
            case "npu.splat", [value]:
                return np.broadcast_to(functions.scalar(value, node.type), shape)
            case "npu.iota", _:
                return np.broadcast_to(
                    np.indices(shape, i32.numpy, True)[attributes["axis"]], shape
                )
            case "npu.elementwise", _:
                return functions.elementwise(attributes["fn"], inputs, node.type)
            case "npu.cast", [source]:
                return functions.cast(source, node.type)
            case "npu.matmul", [a, b]:
                return functions.matmul(a, b, node.type)
            case "npu.reduce", [source]:
                return functions.reduce(attributes["kind"], source, attributes["axis"], node.type)
            case "npu.softmax", [source]:
                return functions.softmax(source, attributes["axis"], node.type)
            case "npu.topk", [source]:
                return _topk(node, source)
        raise node.error(f"the interpreter cannot run {node.name}")

    def _loop(self, node: Node, start: int, stop: int, step: int, carried: list[Any]) -> Any:
        assert node.body is not None
        for induction in self.iterations(node, start, stop, step):
            carried = self.run(node.body, [induction, *carried])
        return tuple(carried)

    def iterations(self, loop: Node, start: int, stop: int, step: int) -> Iterator[int]:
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
        yield from range(start, stop, step)
        self._loops.pop()


def _varying(loop: Node, found: set[Slot] | None = None) -> set[Slot]:
    """The values that may differ between the iterations of a loop."""
    assert loop.body is not None
    found = set() if found is None else found
    found.update(loop.body.arguments)
    for node in loop.body.nodes:
        if node.body is not None:
            _varying(node, found)
        if not node.name.startswith("arith.") or not found.isdisjoint(node.inputs):
            found.update(node.results)
    return found


def _fail(node: Node, values: list[int]) -> None:
    first, *pieces = node.attributes["message"].split("{}")
    raise node.error(first + "".join(f"{v}{text}" for v, text in zip(values, pieces, strict=True)))


def _unwritten(dtype: DType) -> Array:
    """Contents that show if they reach a result."""
    return np.array({"float": np.nan, "int": 127, "bool": True}[dtype.kind], dtype.numpy)


def _element(node: Node, source: Array, position: list[int]) -> int:
    if not all(0 <= at < size for at, size in zip(position, source.shape, strict=True)):
        raise node.error(f"index {position} is out of range for the shape {list(source.shape)}")
    return int(source[tuple(position)])


def _take(node: Node, source: Array, indices: Array) -> Array:
    length = source.shape[node.attributes["axis"]]
    for outside in indices[(indices < -length) | (indices >= length)]:
        raise node.error(f"take: index {outside} is out of range for an axis of size {length}")
    return source.take(indices, node.attributes["axis"])


def _topk(node: Node, source: Array) -> tuple[Array, Array]:
    k, axis = node.attributes["k"], node.attributes["axis"]
    if k > source.shape[axis]:
        raise node.error(f"topk: k is {k}, but the axis has size {source.shape[axis]}")
    return functions.topk(source, k, axis)
