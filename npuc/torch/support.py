"""Decides which nodes of an ATen graph npuc takes, and why it leaves the others in torch."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from npuc.dialect.errors import NpuError
from npuc.torch.translation import Translation, meaning_of
from npuc.torch.values import kernel_dtype

# With an int64 result these could leave the range of i32, in which the array computes.
_GROWING = {"add", "sub", "mul", "pow", "sum", "mm", "bmm", "matmul", "addmm", "linear"}
_CONVERSIONS = {"_to_copy", "convert_element_type", "copy"}


class Support:
    """`taken` are the nodes for npuc, and `refused` has a reason for each that computes in torch.

    The rest cost nothing where they are: sizes, scalars, checks, and views that torch hands on.
    """

    def __init__(self, graph: Graph) -> None:
        self.taken: set[Node] = set()
        self.refused: dict[Node, str] = {}
        self._verdicts: dict[str, str | None] = {}
        for node in reversed(graph.nodes):
            if node.op != "call_function" or node.target is operator.getitem or not _tensors(node):
                continue
            group = [node, *_items(node)]
            users = {user for each in group for user in each.users} - {*group}
            if _is_view(node) and not users <= self.taken:
                continue
            reason = self._objection(group)
            if reason is None:
                self.taken.update(group)
            elif not (_is_view(node) or _is_scalar(node)):
                self.refused[node] = reason

    def _objection(self, group: list[Node]) -> str | None:
        """Whether the kernel language takes the call is found by trying it."""
        node = group[0]
        if meaning_of(node) is None:
            return "npuc has no such operator"
        try:
            for each in (*node.all_input_nodes, node):
                _check_value(each)
            _check_range(node)
            translation = Translation(node.all_input_nodes, group, group[1:] or group)
        except NpuError as error:
            return error.message
        if translation.key not in self._verdicts:
            self._verdicts[translation.key] = _refusal(translation)
        return self._verdicts[translation.key]


def _refusal(translation: Translation) -> str | None:
    try:
        translation.kernel.ir(translation.examples())
    except NpuError as error:
        return error.message
    return None


def _check_value(node: Node) -> None:
    for value in tree_leaves(node.meta.get("val")):
        if isinstance(value, torch.Tensor):
            kernel_dtype(value.dtype)
            if value.device.type != "cpu" or value.layout != torch.strided:
                raise NpuError("npuc takes only dense tensors on the CPU")
        elif not isinstance(value, int | torch.SymInt):
            raise NpuError("npuc takes only integers as scalars that change between calls")


def _check_range(node: Node) -> None:
    if any(each.dtype is torch.int64 for each in _tensors(node)):
        name = node.target.overloadpacket.__name__
        from_float = name in _CONVERSIONS and any(map(has_floats, node.all_input_nodes))
        if name in _GROWING or from_float:
            raise NpuError("the array has no int64 arithmetic; use int32")


def has_floats(node: Node) -> bool:
    return any(each.is_floating_point() for each in _tensors(node))


def _tensors(node: Node) -> list[Any]:
    return [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]


def _items(node: Node) -> Iterator[Node]:
    return (user for user in node.users if user.target is operator.getitem)


def _is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def _is_scalar(node: Node) -> bool:
    """torch turns a Python float that may change into an f64 tensor without axes."""
    return not any(each.ndim for n in (node, *node.all_input_nodes) for each in _tensors(n))
