"""Rewrites a graph's products, so that folding leaves their weights as the array wants them."""

import math
import operator
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from npuc.dialect.dtypes import DType
from npuc.torch.folding import constant_nodes
from npuc.torch.nodes import call_before, has_floats, name_of, retrace, tensors_of
from npuc.torch.values import example_of
from npuc.torch.weights import FORMAT

aten = torch.ops.aten
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# The position of each product's right operand.
_RIGHT = {"mm": 1, "bmm": 1, "matmul": 1, "addmm": 2, "linear": 1, "convolution": 1, _ATTENTION: 1}
_WIDE = (torch.float32, torch.float16)


def products_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if name_of(node) in _RIGHT and has_floats(node)]


def multiplications(node: Node) -> int:
    """Of a product, at the sizes that it was traced with."""
    name = name_of(node)
    if name not in _RIGHT:
        return 0
    left, right = (node.args[_RIGHT[name] - n].meta["val"].shape for n in (1, 0))
    summed = {"convolution": right[1:], _ATTENTION: (2, right[-2:][0])}.get(name, left[-1:])
    return math.prod(map(example_of, (*tensors_of(node)[0].shape, *summed)))


def is_wide(product: Node) -> bool:
    return tensors_of(product)[0].dtype in _WIDE


def fold_batch_norms(graph: Graph, weights: Collection[Node]) -> None:
    """One becomes a factor and an offset, which a convolution before it takes into its weights."""
    constant = constant_nodes(graph, weights)
    for node in graph.find_nodes(
        op="call_function", target=aten._native_batch_norm_legit_no_training.default
    ):
        x, gain, bias, mean, variance, _, eps = node.args
        items = [
            user for user in node.users if user.target is operator.getitem and not user.args[1]
        ]
        statistics = [each for each in (gain, bias, mean, variance) if each is not None]
        if len(items) != len(node.users) or not constant.issuperset(statistics):
            continue

        def call(target: object, *args: object, at: Node = node, **kwargs: object) -> Node:
            return call_before(at, target, *args, **kwargs)

        def cast(value: Node, dtype: torch.dtype = torch.float32) -> Node:
            return call(aten._to_copy.default, value, dtype=dtype)

        dtype, rank = x.meta["val"].dtype, x.meta["val"].ndim
        factor = call(aten.rsqrt.default, call(aten.add.Tensor, cast(variance), eps))
        factor = factor if gain is None else call(aten.mul.Tensor, factor, cast(gain))
        joins = name_of(x) == "convolution" and len(x.users) == 1 and not x.args[6]
        joins = joins and constant.issuperset(filter(None, x.args[1:3]))
        centre = cast(mean)
        centre = call(aten.sub.Tensor, centre, cast(x.args[2])) if joins and x.args[2] else centre
        offset = call(aten.neg.default, call(aten.mul.Tensor, centre, factor))
        offset = offset if bias is None else call(aten.add.Tensor, offset, cast(bias))
        factor = call(aten.view.default, factor, [-1, *[1] * (rank - (1 if joins else 2))])
        if joins:
            scaled = cast(call(aten.mul.Tensor, x.args[1], factor), dtype)
            result = call(x.target, x.args[0], scaled, cast(offset, dtype), *x.args[3:])
        else:
            offset = call(aten.view.default, offset, [-1, *[1] * (rank - 2)])
            result = cast(call(aten.add.Tensor, call(aten.mul.Tensor, x, factor), offset), dtype)
        for item in items:
            item.replace_all_uses_with(result)
    graph.eliminate_dead_code()


def narrow_products(graph: Graph) -> None:
    """Rounds f32 and f16 operands to bf16, as autocast does."""
    narrow: dict[Node, Node] = {}
    for node in filter(is_wide, products_of(graph)):
        dtype = tensors_of(node)[0].dtype
        for operand in filter(has_floats, node.all_input_nodes):
            if operand not in narrow:
                narrow[operand] = _narrowed(operand, node)
            node.replace_input_with(operand, narrow[operand])
        retrace(node)
        for result in list(node.users) if name_of(node) == _ATTENTION else [node]:
            retrace(result)
            users = list(result.users)
            widened = call_before(result.next, aten._to_copy.default, result, dtype=dtype)
            for user in users:
                user.replace_input_with(result, widened)
    graph.eliminate_dead_code()


def _narrowed(value: Node, user: Node) -> Node:
    """A view is taken of the rounded tensor, which keeps a weight's layout and shared heads."""
    if name_of(value) in ("permute", "view", "expand", "unsqueeze", "clone"):
        return call_before(
            user, value.target, _narrowed(value.args[0], user), *value.args[1:], **value.kwargs
        )
    if name_of(value) == "_to_copy" and value.args[0].meta["val"].dtype is torch.bfloat16:
        return value.args[0]
    return call_before(user, aten._to_copy.default, value, dtype=torch.bfloat16)


def arrange_weights(graph: Graph, weights: Collection[Node], format_: DType | None) -> None:
    """A convolution's get their channels last. With a format, a matrix is packed along its sums."""
    constant = constant_nodes(graph, weights)
    for node in products_of(graph):
        name, position = name_of(node), _RIGHT[name_of(node)]
        right = node.args[position]
        rank = right.meta["val"].ndim
        if right not in constant or name == _ATTENTION:
            continue
        if name == "convolution" and not node.args[6] and right.meta["val"].shape[1] > 1:
            order = [0, *range(2, rank), 1]
        elif format_ is not None and rank == 2:
            order = [0, 1] if name == "linear" else [1, 0]
        else:
            continue
        moved = call_before(node, aten.permute.default, right, order)
        stored = call_before(node, aten.clone.default, moved, memory_format=torch.contiguous_format)
        if rank == 2:
            stored.meta[FORMAT] = format_
        back = [order.index(axis) for axis in range(rank)]
        node.update_arg(position, call_before(node, aten.permute.default, stored, back))
