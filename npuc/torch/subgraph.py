"""The module that stands for a subgraph in torch's graph, and calls its kernel."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

import npuc as npu
from npuc.runtime.arguments.host_arrays import to_torch
from npuc.torch.nodes import calls_of
from npuc.torch.translation import Translation
from npuc.torch.updates import IN_PLACE
from npuc.torch.values import example_of
from npuc.torch.weights import FORMAT, WEIGHTS


class OutOfRange(npu.NpuError, IndexError):
    """An IndexError too, as in eager torch."""


class Subgraph(torch.nn.Module):  # type: ignore[misc]
    """Stands for a subgraph, and runs its kernel. `weights` are the positions of the arguments that
    stay on the device, each with whether its version can be trusted.
    """

    def __init__(
        self, graph: Graph, weights: Mapping[int, bool], options: Mapping[str, Any]
    ) -> None:
        super().__init__()
        given = graph.find_nodes(op="placeholder")
        returned = graph.output_node().args[0]
        self._single = isinstance(returned, Node)
        outputs = [returned] if self._single else list(returned)
        translation = Translation(given, calls_of(graph), outputs)
        self._kernel = translation.kernel(options, lasting=True)
        self._kernel.compile(translation.examples())
        self._positions = [given.index(node) for node in translation.inputs]
        self._dtypes = [getattr(node.meta.get("val"), "dtype", None) for node in given]
        self._layouts = [_layout(node.meta["val"]) for node in outputs]
        self._weights, self._formats = weights, [node.meta.get(FORMAT) for node in given]
        self.updated = [
            given.index(node.args[0]) for node in calls_of(graph) if IN_PLACE in node.meta
        ]

    def forward(self, *args: Any) -> Any:
        inputs = tuple(self._input(args[n], n) for n in self._positions)
        try:
            pairs = zip(self._kernel(inputs), self._layouts, strict=True)
        except npu.NpuError as error:
            if re.search(r"index \S+ is out of range", error.message):
                raise OutOfRange(error.message) from None
            for value in inputs:
                _check_fits(value)
            raise
        results = [_laid_out(result, *layout) for result, layout in pairs]
        return results[0] if self._single else tuple(results)

    def _input(self, value: Any, position: int) -> Any:
        """Some of torch's own kernels, such as batch_norm's, give another dtype than was traced."""
        if position in self._weights:
            return WEIGHTS.on_device(value, self._weights[position], self._formats[position])
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(self._dtypes[position]) if is_tensor else value


def _check_fits(value: Any) -> None:
    if isinstance(value, torch.Tensor) and value.dtype is torch.int64:
        for number in value[value != value.int()][:1].tolist():
            raise npu.NpuError(
                f"an int64 tensor of shape {list(value.shape)} holds {number}, which does not fit "
                "in i32, the NPU's widest integer; convert it before the compiled function"
            ) from None


def _layout(value: Any) -> tuple[torch.dtype, list[int]]:
    """A tensor's dtype, and its axes from the outermost in memory to the innermost."""
    return value.dtype, sorted(range(value.ndim), key=lambda n: -example_of(value.stride(n)))


def _laid_out(result: Any, dtype: torch.dtype, order: list[int]) -> Any:
    """The views that follow in torch count on the strides that it would have chosen."""
    result = result if isinstance(result, torch.Tensor) else to_torch(result)
    if result.dtype is dtype and order == sorted(order):
        return result
    return torch.empty_permuted(result.shape, order, dtype=dtype).copy_(result)
