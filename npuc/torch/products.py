"""Undoes torch's flattening of products, which hides the heads and the chains that npuc fuses.

ATen writes `a @ b` as a view of `bmm(view(expand(a)), view(expand(b)))`, and a linear layer on a
tensor of three axes likewise around `mm` or `addmm`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten


def restore_products(graph: Graph) -> None:
    for view in graph.find_nodes(op="call_function", target=aten.view.default):
        product = view.args[0]
        if len(product.users) != 1 or product.kwargs:
            continue
        if product.target is aten.bmm.default:
            kept, flattened = 2, product.args
        elif product.target in (aten.mm.default, aten.addmm.default):
            kept, flattened = 1, product.args[-2:-1]
        else:
            continue
        result = _shape(view)
        operands = [_unflattened(each, result[:-kept], kept) for each in flattened]
        if None in operands or not _same(result[-kept:], _shape(product)[-kept:]):
            continue
        if product.target is aten.bmm.default:
            view.target, view.args = aten.matmul.default, tuple(map(_unexpanded, operands))
        elif product.target is aten.mm.default:
            view.target, view.args = aten.matmul.default, (*operands, product.args[1])
        elif len(_shape(product.args[0])) <= 1:
            view.target, view.args = aten.linear.default, (*operands, *product.args[::-2])
            with graph.inserting_before(view):  # `linear` takes the weights transposed.
                weights = graph.call_function(aten.permute.default, (product.args[2], [1, 0]))
            weights.meta["val"] = product.args[2].meta["val"].T
            view.update_arg(1, weights)
    graph.eliminate_dead_code()


def _unflattened(node: Node, batch: Sequence[Any], kept: int) -> Node | None:
    """What the node is a view of, if it only merges that one's leading axes, which are `batch`."""
    if node.target is not aten.view.default:
        return None
    source = node.args[0]
    return source if _same(_shape(source), [*batch, *_shape(node)[-kept:]]) else None


def _unexpanded(node: Node) -> Node:
    """The operand before an `expand` that changes nothing."""
    source = node.args[0] if node.target is aten.clone.default else node
    if source.target is aten.expand.default and _same(_shape(source.args[0]), _shape(node)):
        return source.args[0]
    return node


def _shape(node: Node) -> Sequence[Any]:
    return tuple(node.meta["val"].shape)


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)
