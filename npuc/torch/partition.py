"""Replaces the parts of an ATen graph that npuc takes by calls of kernels."""

import operator
from collections.abc import Mapping
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

import npuc as npu
from npuc.torch.layouts import multiplications
from npuc.torch.nodes import calls_of, has_floats, place_of, writes
from npuc.torch.reports import Fallback, Split
from npuc.torch.subgraph import Subgraph
from npuc.torch.support import NOT_WORTH_IT, Support

WORTH_A_LOAD = 10**9  # Multiplications for which a CPU takes about as long as two loads.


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
    # Fusing orders calls by their operands alone, so a read could follow a write.
    for node in last:
        graph.output_node().prepend(node)
    calls = [node for node in graph.nodes if node.op == "call_module"]
    graphs = {call: module.get_submodule(call.target).graph for call in calls}
    work = {call: _work(inner) for call, inner in graphs.items()}
    kernels, largest = [], max(calls, key=work.__getitem__, default=None)
    for call, inner in graphs.items():
        computing = [node for node in calls_of(inner) if node.target is not operator.getitem]
        own = {n: weights[node] for n, node in enumerate(call.args) if node in weights}
        reason = ""
        if support.refused and not any(map(has_floats, inner.nodes)):
            reason = NOT_WORTH_IT
        elif support.refused and work[call][0] < WORTH_A_LOAD and call is not largest:
            reason = "its part of the graph is too small to be worth a load of the array"
        else:
            try:
                setattr(module, call.target, Subgraph(inner, own, options))
                kernels.append(tuple(str(node.target) for node in computing))
            except npu.NpuError as error:
                reason = f"its part of the graph does not compile: {error.message}"
        in_torch += [_fallback(node, reason) for node in computing if reason]
    module.recompile()
    return Split(tuple(kernels), tuple(in_torch))


def _work(graph: Graph) -> tuple[int, int]:
    return sum(map(multiplications, graph.nodes)), sum(map(has_floats, calls_of(graph)))


def _fallback(node: Node, reason: str) -> Fallback:
    return Fallback(str(node.target), reason, ":".join(map(str, (place_of(node) or ())[:2])))
