"""Turns nodes of an ATen graph into one kernel, which runs them as an unrolled loop."""

import operator
import os
import types
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv, Max, Min

import npuc as npu
from npuc.compiler.language.origins import written_at
from npuc.dialect.arguments import TensorSpec
from npuc.dialect.disk_cache import identity_of
from npuc.dialect.evaluation.views import allocate
from npuc.runtime.devices import resolve
from npuc.runtime.options import current_options
from npuc.torch.custom_ops import inlined_kernel
from npuc.torch.nodes import is_view, place_of, tensors_of
from npuc.torch.operators import MEANINGS, TAKE_DTYPE, Meaning
from npuc.torch.updates import IN_PLACE
from npuc.torch.values import example_of, expression_of, kernel_dtype
from npuc.torch.weights import FORMAT

_SIZE_FUNCTIONS: dict[type, Meaning] = {
    sympy.Add: lambda a, b: a + b,
    sympy.Mul: lambda a, b: a * b,
    FloorDiv: lambda a, b: a // b,
    Max: npu.maximum,
    Min: npu.minimum,
}


class _Value(int):
    """One of a kernel's values by its position: first the inputs, then each call's result."""

    def __repr__(self) -> str:
        return f"%{int(self)}"


_Place: TypeAlias = tuple[str, int, str] | None
_Call: TypeAlias = tuple[Meaning, tuple[Any, ...], tuple[tuple[str, Any], ...], Any]


def meaning_of(node: Node) -> Meaning | None:
    if node.target is operator.getitem:
        return _item
    name = str(node.target)
    return inlined_kernel(name) or MEANINGS.get(name) or MEANINGS.get(name.rpartition(".")[0])


class Translation:
    """`kernel` takes a tuple of the values of `inputs`, and gives those of `outputs` as a list.

    Equal kernels have the same `key`, in any process if the translation `lasts`.

    Of `given`, the sizes that follow from the shapes of the tensors are worked out in the kernel,
    so that the compiler knows which sizes are equal. The others are passed as `npu.Index`.
    """

    def __init__(self, given: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]):
        tensors = [each for each in given if isinstance(each.meta["val"], torch.Tensor)]
        sizes = [each for each in given if each not in tensors]
        self._axes = {
            expression: (_Value(position), axis)
            for position, node in reversed(list(enumerate(tensors)))
            for axis, size in enumerate(node.meta["val"].shape)
            if not isinstance(expression := expression_of(size), int)
        }
        self.inputs = [*tensors, *(each for each in sizes if not self._is_known(_size(each)))]
        self._calls: list[_Call] = []
        self._names: list[str] = []
        self._places: dict[int, _Place] = {}
        self._values: dict[Node, Any] = {node: _Value(n) for n, node in enumerate(self.inputs)}
        self._values |= {n: self._compute(_size(n)) for n in sizes if n not in self._values}
        for node in nodes:
            self._values[node] = self._translate(node)
        annotations = tuple(map(_annotation, self.inputs))
        results = tuple(self._values[node] for node in outputs)
        self._kernel = partial(_kernel, annotations=annotations, results=results)
        self.key = repr(
            (_code(), annotations, self._names, [call[1:] for call in self._calls], results)
        )
        # A user's kernel may change from one process to the next.
        self.lasts = not any(inlined_kernel(str(node.target)) for node in nodes)

    def kernel(self, options: Mapping[str, Any], lasting: bool = False) -> npu.Kernel:
        places = list(map(self._places.get, range(len(self._calls))))
        function = self._kernel(tuple(zip(self._calls, places, strict=True)))
        identity = repr((self.key, places)) if lasting and self.lasts else None
        return npu.Kernel(function, options, identity=identity)

    def examples(self) -> tuple[Any, ...]:
        """Arguments to compile the kernel for."""
        return tuple(map(_example, self.inputs))

    def _translate(self, node: Node) -> _Value:
        meaning, result = meaning_of(node), node.meta["val"]
        assert meaning is not None
        dtype = kernel_dtype(result.dtype) if isinstance(result, torch.Tensor) else None
        keywords = {name: self._argument(value) for name, value in node.kwargs.items()}
        if str(node.target).rpartition(".")[0] in TAKE_DTYPE:
            keywords["dtype"] = dtype
        if IN_PLACE in node.meta:
            keywords["in_place"] = True
        self._places[len(self._calls)] = place_of(node)
        call = meaning, self._argument(node.args), tuple(keywords.items()), dtype
        value = self._append(str(node.target), call)
        is_part = is_view(node) or node.target is operator.getitem
        if is_part and _is_dynamic(node.all_input_nodes[0]) and (units := _units(result)):
            return self._append("units", (_with_units, (value, units), (), None))
        return value

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Node):
            return self._values[value]
        if isinstance(value, list | tuple):
            return tuple(map(self._argument, value))
        if isinstance(value, torch.dtype):
            return kernel_dtype(value)
        return value

    def _append(self, name: str, call: _Call) -> _Value:
        self._names.append(name)
        self._calls.append(call)
        return _Value(len(self.inputs) + len(self._calls) - 1)

    def _is_known(self, size: Any) -> bool:
        if isinstance(size, int | sympy.Integer) or size in self._axes:
            return True
        return type(size) in _SIZE_FUNCTIONS and all(map(self._is_known, size.args))

    def _compute(self, size: Any) -> int:
        if isinstance(size, int | sympy.Integer):
            return int(size)
        if size in self._axes:
            return self._append("size", (_size_of, self._axes[size], (), None))
        result, *others = map(self._compute, size.args)
        for other in others:
            result = self._append(
                type(size).__name__, (_SIZE_FUNCTIONS[type(size)], (result, other), (), None)
            )
        return result


def _code() -> tuple[str, str]:
    return torch.__version__, identity_of(os.path.dirname(os.path.abspath(__file__)))


def _size(node: Node) -> Any:
    return expression_of(node.meta["val"])


def _is_dynamic(node: Node) -> bool:
    sizes = (expression_of(size) for each in tensors_of(node) for size in each.shape)
    return not all(isinstance(size, int) for size in sizes)


def _units(value: Any) -> tuple[int, ...]:
    sizes = map(expression_of, value.shape if isinstance(value, torch.Tensor) else ())
    return tuple(axis for axis, size in enumerate(sizes) if isinstance(size, int) and size == 1)


def _annotation(node: Node) -> Any:
    value = node.meta["val"]
    if not isinstance(value, torch.Tensor):
        return npu.Index
    sizes = map(expression_of, value.shape)
    dims = tuple(size if isinstance(size, int) else npu.Dim(str(size)) for size in sizes)
    return TensorSpec(dims, node.meta.get(FORMAT) or kernel_dtype(value.dtype))


def _example(node: Node) -> Any:
    value = node.meta["val"]
    if not isinstance(value, torch.Tensor):
        return example_of(value)
    if (format_ := node.meta.get(FORMAT)) is not None:
        zeros = np.zeros(allocate(value.shape, format_).storage.size, np.uint8)
        return npu.DeviceTensor.from_bytes(
            zeros, value.shape, format_, resolve(current_options())[0]
        )
    return np.zeros(tuple(map(example_of, value.shape)), kernel_dtype(value.dtype).numpy)


def _kernel(
    calls: tuple[tuple[_Call, _Place], ...],
    annotations: tuple[Any, ...],
    results: tuple[_Value, ...],
) -> Any:
    def torch_graph(inputs: Any) -> Any:
        values = list(inputs)
        for (meaning, args, keywords, dtype), place in calls:
            written_at(place)
            named = {name: _resolved(value, values) for name, value in keywords}
            result = meaning(*_resolved(args, values), **named)
            assert result is not None, "npuc does not compute one of the results that are used"
            values.append(
                result if dtype is None or result.dtype == dtype else result.astype(dtype)
            )
        return [values[position] for position in results]

    torch_graph.__annotations__["inputs"] = types.GenericAlias(tuple, annotations)
    return torch_graph


def _resolved(argument: Any, values: list[Any]) -> Any:
    if isinstance(argument, tuple):
        return [_resolved(each, values) for each in argument]
    return values[argument] if isinstance(argument, _Value) else argument


def _size_of(x: Any, axis: int) -> Any:
    return x.shape[axis]


def _with_units(x: Any, axes: list[int]) -> Any:
    """torch knows that `x[:, :1]` has one column, and only a static 1 broadcasts."""
    if all(type(x.shape[axis]) is int for axis in axes):
        return x
    return x.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _item(results: Any, position: int) -> Any:
    return results[position]
