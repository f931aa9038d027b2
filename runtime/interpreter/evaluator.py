"""Runs the tensor level an op at a time, rounding after each. This defines a program's meaning."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from npuc.dialect.dtypes import Array, DType, i32
from npuc.dialect.evaluation.control import Evaluation, Shape, check_indices, failure, integer
from npuc.dialect.evaluation.functions import Block, Op, entry_function, read_function
from npuc.dialect.mlir import ir
from npuc.dialect.ops.compute import PLAIN
from npuc.runtime.interpreter import functions, indexed, windows
from npuc.runtime.interpreter.layout import LAYOUTS, window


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


class Evaluator(Evaluation):
    """A value is an int, an array or a buffer."""

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            return super().run(block, arguments)

    def apply(self, op: Op, shape: Shape, inputs: list[Any]) -> Any:
        attributes = op.attributes
        match op.name, inputs:
            case name, _ if name in LAYOUTS:
                return LAYOUTS[name](op, shape, *inputs)
            case name, _ if name.startswith("arith."):
                return integer(op, inputs)
            case "npu.dim", [buffer]:
                return buffer.contents.shape[attributes["axis"]]
            case "npu.element", [source, *position]:
                return _element(op, source, position)
            case "npu.require", [holds, *values]:
                if not holds:
                    raise failure(op, values)
                return []
            case (("npu.tile_hint" | "npu.schedule_hint"), _):
                return []
            case "npu.loop", [start, stop, step, *carried]:
                return self.loop(op, start, stop, step, carried)
            case "npu.alloc", _:
                return _Buffer(np.broadcast_to(_unwritten(op.type), shape))
            case "npu.read", [buffer]:
                return buffer.read()
            case "npu.assemble", [source, buffer, *offsets]:
                if source.size:
                    buffer.write(window(op, buffer.contents.shape, offsets, source.shape), source)
                return []
            case "npu.concatenate", _:
                return np.concatenate(inputs, attributes["axis"])
            case name, _ if name in _MEANINGS:
                return _MEANINGS[name](op, shape, *inputs)
            case "npu.require_indices", [indices, length]:
                check_indices(op, indices, length)
                return []
            case "npu.cumulate", [source]:
                return functions.cumulate(attributes["kind"], source, attributes["axis"], op.type)
            case "npu.scan", [count, *others]:
                return self._scan(op, count, others)
            case "npu.full", _:
                return np.broadcast_to(np.array(attributes["value"], op.type.numpy), shape)
            case "npu.splat", [value]:
                return np.broadcast_to(functions.scalar(value, op.type), shape)
            case "npu.iota", _:
                return np.broadcast_to(
                    np.indices(shape, i32.numpy, True)[attributes["axis"]], shape
                )
            case "npu.elementwise", _:
                return functions.elementwise(attributes["fn"], inputs, op.type)
            case "npu.cast", [source]:
                return functions.cast(source, op.type)
            case "npu.matmul", [a, b]:
                return functions.matmul(a, b, op.type)
            case "npu.reduce", [source]:
                return functions.reduce(attributes["kind"], source, attributes["axis"], op.type)
            case "npu.softmax", [source]:
                return functions.softmax(source, attributes["axis"], op.type, PLAIN in attributes)
            case "npu.topk", [source]:
                return _topk(op, shape, source)
        raise op.error(f"the interpreter cannot run {op.name}")

    def _scan(self, op: Op, count: int, inputs: list[Any]) -> list[Any]:
        assert op.body is not None
        carries, axes = op.attributes["carries"], op.attributes["axes"]
        stepped = carries + op.attributes["sequences"]
        state, trips = inputs[:carries], []
        for trip in range(count):
            pieces = [sequence[trip] for sequence in inputs[carries:stepped]]
            yielded = self.run(op.body, [*state, *map(np.asarray, pieces), *inputs[stepped:]])
            trips.append(yielded[: len(axes)])
            state = yielded[len(axes) :]
        stacks = [self.stacked([trip[n] for trip in trips], axis) for n, axis in enumerate(axes)]
        return [*stacks, *(state[number] for number in op.attributes["kept"])]

    def stacked(self, parts: list[Any], axis: int) -> Any:
        return np.stack(parts, axis) if parts else np.empty(0)


_MEANINGS: dict[str, Callable[..., Array]] = {
    "npu.take": indexed.take,
    "npu.pages": indexed.take,
    "npu.gather": indexed.gather,
    "npu.scatter": indexed.scatter,
    "npu.convolution": windows.convolution,
    "npu.pool": windows.pool,
    "npu.correlate": windows.correlate,
}


def _unwritten(dtype: DType) -> Array:
    """Contents that show if they reach a result."""
    return np.array({"float": np.nan, "int": 127, "bool": True}[dtype.kind], dtype.numpy)


def _element(op: Op, source: Array, position: list[int]) -> int:
    if not all(0 <= at < size for at, size in zip(position, source.shape, strict=True)):
        raise op.error(f"index {position} is out of range for the shape {list(source.shape)}")
    return int(source[tuple(position)])


def _topk(op: Op, shape: Shape, source: Array) -> list[Array]:
    k, axis = op.attributes["k"], op.attributes["axis"]
    if k > source.shape[axis]:
        raise op.error(f"topk: k is {k}, but the axis has size {source.shape[axis]}")
    return [each.take(range(k - shape[axis], k), axis) for each in functions.topk(source, k, axis)]
