"""Rewrites that spare an ATen graph a cut between kernels."""

from typing import Any

import torch
from torch.fx import Graph, Node

from npuc.torch.values import expression_of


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
