"""Bounds on a graph's int64 values. Where they lie within i32, the array computes them exactly."""

import math
import operator
from itertools import product
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from npuc.torch.nodes import is_view, name_of, tensors_of
from npuc.torch.values import expression_of

LARGEST_SIZE = 2**30 - 1  # What the dynamic size of an argument is taken to be at most.
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_PICKING = {  # Operators that give some of their operands' elements, and the positions of those.
    **dict.fromkeys(("clone", "_to_copy", "repeat", "flip", "index", "index_select"), (0,)),
    **dict.fromkeys(("gather", "embedding", "amax", "amin", "cat"), (0,)),
    **dict.fromkeys(("minimum", "maximum", "slice_scatter", "select_scatter"), (0, 1)),
    **dict.fromkeys(("full", "full_like", "copy"), (1,)),
    "scalar_tensor": (0,),
    "where": (1, 2),
    "masked_fill": (0, 2),
}


class Range(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


class IntegerRanges:
    def __init__(self, arguments: list[Node]) -> None:
        sizes = (expression_of(n) for node in arguments for x in tensors_of(node) for n in x.shape)
        self._sizes = {
            n: ValueRanges(0, LARGEST_SIZE) for n in sizes if isinstance(n, sympy.Symbol)
        }
        self._known: dict[Node, Range] = {}

    def fits(self, node: Node) -> bool:
        """Whether i32 holds all of a node's values, and those of its operands."""
        ranges = map(self._of, (node, *node.all_input_nodes))
        return all(low >= -(2**31) and high < 2**31 for low, high in ranges)

    def _of(self, value: Any) -> Range:
        if isinstance(value, list | tuple):
            lows, highs = zip(*map(self._of, value), strict=True)
            return Range(min(lows), max(highs))
        if isinstance(value, torch.SymInt):
            symbols: set[Any] = getattr(expression_of(value), "free_symbols", set())
            if not symbols <= self._sizes.keys():
                return Range()
            bounds = bound_sympy(value.node.expr, self._sizes)
            return Range(float(bounds.lower), float(bounds.upper))
        if not isinstance(value, Node):
            return Range(value, value) if isinstance(value, int) else Range()
        if value not in self._known:
            self._known[value] = self._of_node(value)
        return self._known[value]

    def _of_node(self, node: Node) -> Range:
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            return self._of(value) if isinstance(value, torch.SymInt | int) else Range()
        if value.dtype is torch.bool:
            return Range(0, 1)
        if value.is_floating_point() or value.is_complex():
            return Range()
        found, limits = self._computed(node), torch.iinfo(value.dtype)
        wraps = found.low < limits.min or found.high > limits.max
        return Range(limits.min, limits.max) if wraps else found

    def _computed(self, node: Node) -> Range:
        name = name_of(node)
        if is_view(node) or name in _PICKING:
            return self._of([node.args[n] for n in _PICKING.get(name, (0,))])
        if name == "arange":
            return self._of([0, *node.args[:2]])
        if name in ("argmax", "argmin"):
            return self._of([0, node.args[0].meta["val"].numel()])
        if name in _ARITHMETIC and node.kwargs.get("alpha", 1) == 1 and len(node.args) == 2:
            return _corners(_ARITHMETIC[name], *map(self._of, node.args))
        if name in ("sum", "cumsum"):
            source = node.args[0].meta["val"]
            count = (
                source.shape[node.args[1]] if name == "cumsum" and source.ndim else source.numel()
            )
            return _corners(operator.mul, self._of(node.args[0]), self._of([0, count]))
        if name in ("neg", "abs", "floor_divide", "div"):
            most = max(map(abs, self._of(node.args[0])))
            return Range(-most, most)
        return Range()


def _corners(function: Any, a: Range, b: Range) -> Range:
    if not all(map(math.isfinite, (*a, *b))):
        return Range()
    corners = [function(*pair) for pair in product(a, b)]
    return Range(min(corners), max(corners))
