"""A step at the tile level, as plain data. `routine_ops` holds the same thing as IR.

A routine is a nest of loops around a graph of operations on two-dimensional tiles. It fixes which
loops may be a tile's rows and columns, and leaves the tile sizes to the call.

Tile axes have *roles*: `m` and `n` are parallel, `k` is the one sequential loop, and `d` is a loop
that a tile always spans whole. A node's *frame* names the roles of its rows and columns. A value
that does not vary along an axis of its frame is broadcast along it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from npuc.dialect.configurations import Costs
from npuc.dialect.dtypes import DType
from npuc.dialect.skeleton import WORK_BYTES

NO_LOOP = -1

LoopKind = Literal["parallel", "sequential", "whole", "split"]


@dataclass(frozen=True)
class Loop:
    """One loop of a step. Its extent is `size`, or the step's argument numbered `argument`.

    A `split` loop is parallel: it runs over pieces of the sequential loop, as many as the call
    chooses. Of the loops that may take a role, the call picks one; the others have tiles of 1.
    """

    kind: LoopKind
    size: int = 0
    argument: int | None = None
    roles: str = ""


@dataclass(frozen=True, eq=False)
class Node:
    """One operation on tiles. `dtype` is the type in the program; tiles in a core are 32-bit.

    load, store   move the tensor `argument`, whose axes follow the loops in `axes`
    constant      is `value` everywhere; scalar is the integer `argument`; iota counts along `loop`
    map, cast     apply `fn`, or a conversion, to each element
    reduce        folds `fn` over the sequential loop, or only over this tile of it if `local`
    contract      multiplies two tiles, summing over the sequential loop unless `local`
    softmax       normalises over the sequential loop
    carry         is `value` in the first iteration, and then what the update gave it
    update        takes pairs of a carry and its next value
    final         is the last value of the update's pair numbered `argument`

    Legalisation adds `functions`, the tile functions that the node calls. A contraction then has
    `terms`, the pairs of bf16 parts that it sums, and a load that arrives in panels has `side`.
    """

    op: str
    dtype: DType
    frame: str
    operands: tuple["Node", ...] = ()
    argument: int = 0
    axes: tuple[int, ...] = ()
    loop: int = NO_LOOP
    value: float = 0.0
    fn: str = ""
    local: bool = False
    functions: tuple[str, ...] = ()
    terms: tuple[tuple[str, str], ...] = ()
    side: str = ""

    @property
    def accumulates(self) -> bool:
        """Whether the result is complete only after the sequential loop."""
        return self.op == "update" or (self.op in ("reduce", "contract") and not self.local)

    @property
    def tiled_loops(self) -> tuple[int, ...]:
        """For a load of a block format, the loops along its micro-tiles' rows and columns."""
        packed = self.op == "load" and self.dtype.kind == "block"
        return (NO_LOOP, *self.axes)[-2:] if packed else ()

    def side_of(self, position: int) -> str:
        """How a contraction's operand is stored: `a` as [m, k], `b` as [k, n], or with a `t`."""
        kept = self.operands[position].frame[position] == self.frame[position]
        return "ab"[position] + ("" if kept else "t")

    def function(self, family: str) -> str | None:
        """The first of `functions` whose name starts with `family`."""
        return next((name for name in self.functions if name.startswith(family)), None)

    def required(self, family: str) -> str:
        function = self.function(family)
        assert function is not None, f"{self.op} has no {family} function"
        return function


@dataclass(frozen=True)
class Band:
    """Iterations matter only where `constant + loops · indices + scalars · arguments >= 0`."""

    constant: int
    loops: tuple[int, ...]  # A coefficient for each loop.
    scalars: tuple[tuple[int, int], ...] = ()  # (argument, coefficient)


@dataclass(frozen=True, eq=False)
class Routine:
    """A step's loops and tile graph. Arguments are the step's, then its result, then any state."""

    name: str
    loops: tuple[Loop, ...]
    stores: tuple[Node, ...]
    bands: tuple[Band, ...] = ()
    hint: tuple[int, ...] = ()  # The user's suggestion for the tile's rows and columns.
    placements: tuple[str, ...] = ()  # Roles for the array's columns and rows; `b` is any other.
    split: tuple[str, ...] = ()  # The partial and the merge routine that can stand in for this one.
    configuration: str = ""
    # Of that configuration, for the planner.
    work_bytes: int = WORK_BYTES
    costs: Costs = field(default_factory=dict, repr=False)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return ancestry(self.stores)

    @cached_property
    def transfers(self) -> tuple[Node, ...]:
        """The loads, then the stores."""
        return (*self.of_kind("load"), *self.stores)

    @cached_property
    def sequential(self) -> int:
        kinds = [loop.kind for loop in self.loops]
        return kinds.index("sequential") if "sequential" in kinds else NO_LOOP

    @cached_property
    def contracts(self) -> bool:
        return bool(self.of_kind("contract"))

    @cached_property
    def has_large_tiles(self) -> bool:
        """Whether a result's tile may take several slots, as products and micro-tiles need."""
        return self.contracts or any(node.tiled_loops for node in self.nodes)

    @cached_property
    def varying(self) -> frozenset[Node]:
        """The nodes that have a value for each iteration of the sequential loop."""
        found: set[Node] = set()
        if self.sequential != NO_LOOP:
            for node in self.nodes:
                direct = node.op == "carry" or self.sequential in (node.loop, *node.axes)
                if not node.accumulates and (direct or not found.isdisjoint(node.operands)):
                    found.add(node)
        return frozenset(found)

    def of_kind(self, op: str) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.op == op)

    def loops_with(self, role: str) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.loops if role in loop.roles)

    def users(self, node: Node) -> tuple[Node, ...]:
        return tuple(user for user in self.nodes if node in user.operands)

    def rewritten(self, rewrite: Callable[[Node, Node], Node]) -> "Routine":
        """Applies `rewrite(old node, that node with its new operands)`, operands first."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            operands = tuple(new[operand] for operand in node.operands)
            new[node] = rewrite(node, replace(node, operands=operands))
        return replace(self, stores=tuple(new[store] for store in self.stores))


def ancestry(
    roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False
) -> tuple[Node, ...]:
    """The roots and all that they need, operands first, without nodes at or behind `stop`."""
    order: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in order and not stop(node):
            for operand in node.operands:
                visit(operand)
            order[node] = None

    for root in roots:
        visit(root)
    return tuple(order)
