"""Replaces the parts of an ATen graph that npuc takes by calls of kernels."""

import operator
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import npuc as npu
from npuc.runtime.arguments.host_arrays import to_torch
from npuc.torch.layouts import multiplications
from npuc.torch.nodes import has_floats, place_of, writes
from npuc.torch.reports import Fallback, Split
from npuc.torch.support import NOT_WORTH_IT, Support
from npuc.torch.translation import Translation
from npuc.torch.updates import IN_PLACE
from npuc.torch.values import example_of, expression_of
from npuc.torch.weights import FORMAT, WEIGHTS

WORTH_A_LOAD = 10**9  # Multiplications for which a CPU takes about as long as two loads.


class OutOfRange(npu.NpuError, IndexError):
    """An IndexError too, as in eager torch."""


class Part(torch.nn.Module):  # type: ignore[misc]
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
        translation = Translation(given, _calls(graph), outputs)
        self._kernel = translation.kernel(options, lasting=True)
        self._kernel.compile(translation.examples())
        self._positions = [given.index(node) for node in translation.inputs]
        self._dtypes = [getattr(node.meta.get("val"), "dtype", None) for node in given]
        self._layouts = [_layout(node.meta["val"]) for node in outputs]
        self._weights, self._formats = weights, [node.meta.get(FORMAT) for node in given]
        self.updated = [
            given.index(node.args[0]) for node in _calls(graph) if IN_PLACE in node.meta
        ]

    def forward(self, *args: Any) -> Any:
        inputs = tuple(self._input(args[n], n) for n in self._positions)
        try:
            pairs = zip(self._kernel(inputs), self._layouts, strict=True)
        except npu.NpuError as error:
            if re.search(r"index \S+ is out of range", error.message):
                raise OutOfRange(error.message) from None
            raise
        results = [_laid_out(result, *layout) for result, layout in pairs]
        return results[0] if self._single else tuple(results)

    def _input(self, value: Any, position: int) -> Any:
        """Some of torch's own kernels, such as batch_norm's, give another dtype than was traced."""
        if position in self._weights:
            return WEIGHTS.on_device(value, self._weights[position], self._formats[position])
        is_tensor = isinstance(value, torch.Tensor)
        return value.to(self._dtypes[position]) if is_tensor else value


def partition(
    module: GraphModule, support: Support, weights: Mapping[Node, bool], options: Mapping[str, Any]
) -> Split:
    """Rewrites the module. Of `weights` it is given whether their versions can be trusted."""
    graph = module.graph
    in_torch = [_fallback(n, support.refused[n]) for n in graph.nodes if n in support.refused]
    is_taken = create_op_support(lambda _, node: node in support.taken)
    partitioner = CapabilityBasedPartitioner(module, is_taken, allows_single_node_partition=True)
    last = list(filter(writes, graph.nodes))
    partitioner.partition_and_fuse()
    for (
        node
    ) in last:  # Fusing orders calls by their operands alone, so a read could follow a write.
        graph.output_node().prepend(node)
    calls = [node for node in graph.nodes if node.op == "call_module"]
    graphs = {call: module.get_submodule(call.target).graph for call in calls}
    work = {call: _work(inner) for call, inner in graphs.items()}
    kernels, largest = [], max(calls, key=work.__getitem__, default=None)
    for call, inner in graphs.items():
        computing = [node for node in _calls(inner) if node.target is not operator.getitem]
        own = {n: weights[node] for n, node in enumerate(call.args) if node in weights}
        reason = ""
        if support.refused and not any(map(has_floats, inner.nodes)):
            reason = NOT_WORTH_IT
        elif support.refused and work[call][0] < WORTH_A_LOAD and call is not largest:
            reason = "its part of the graph is too small to be worth a load of the array"
        else:
            try:
                setattr(module, call.target, Part(inner, own, options))
                kernels.append(tuple(str(node.target) for node in computing))
            except npu.NpuError as error:
                reason = f"its part of the graph does not compile: {error.message}"
        in_torch += [_fallback(node, reason) for node in computing if reason]
    module.recompile()
    return Split(tuple(kernels), tuple(in_torch))


def _work(graph: Graph) -> tuple[int, int]:
    return sum(map(multiplications, graph.nodes)), sum(map(has_floats, _calls(graph)))


def simplify(graph: Graph) -> None:
    _read_sizes_from_arguments(graph)
    _drop_empty_parts(graph)


def _read_sizes_from_arguments(graph: Graph) -> None:
    """Asking an intermediate for its size would bring it to the host, and cut its kernel in two."""
    known: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            first = known.setdefault(expression_of(size), node)
            if first is not node and node.target is torch.ops.aten.sym_size.int:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _drop_empty_parts(graph: Graph) -> None:
    """`cat` passes over a tensor of shape [0], whatever the rank of the others."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        shapes = [tuple(map(expression_of, part.meta["val"].shape)) for part in node.args[0]]
        parts = [part for part, shape in zip(node.args[0], shapes, strict=True) if shape != (0,)]
        node.update_arg(0, parts or node.args[0])
    graph.eliminate_dead_code()


def _calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def _layout(value: Any) -> tuple[torch.dtype, list[int]]:
    """A tensor's dtype, and its axes from the outermost in memory to the innermost."""
    return value.dtype, sorted(range(value.ndim), key=lambda n: -example_of(value.stride(n)))


def _laid_out(result: Any, dtype: torch.dtype, order: list[int]) -> Any:
    """The views that follow in torch count on the strides that it would have chosen."""
    result = result if isinstance(result, torch.Tensor) else to_torch(result)
    if result.dtype is dtype and order == sorted(order):
        return result
    return torch.empty_permuted(result.shape, order, dtype=dtype).copy_(result)


def _fallback(node: Node, reason: str) -> Fallback:
    return Fallback(str(node.target), reason, ":".join(map(str, (place_of(node) or ())[:2])))
