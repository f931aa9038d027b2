"""A step at the tile level, as plain data. `routine_ir` holds the same thing as IR.

A routine is a nest of loops around a graph of operations on two-dimensional tiles. It fixes which
loops may be a tile's rows and columns, and leaves the tile sizes to the call.

Tile axes have *roles*: `m` and `n` are parallel, `k` is the one sequential loop, and `d` is a loop
that a tile always spans whole. A node's *frame* names the roles of its rows and columns. A value
that does not vary along an axis of its frame is broadcast along it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from npuc.dialect.dtypes import DType
from npuc.dialect.errors import SourceLocation
from npuc.dialect.schedule import Schedule

NO_LOOP = -1

LoopKind = Literal["parallel", "sequential", "ordered", "whole", "split"]


class Term(NamedTuple):
    loop: int
    factor: int


Indexing = tuple[tuple[Term, ...], ...]
"""An indexing map: for each axis of a tensor, the terms whose sum is the index along it."""


def along(axes: Iterable[int]) -> Indexing:
    """The map in which each axis follows one loop, or NO_LOOP."""
    return tuple(() if loop == NO_LOOP else (Term(loop, 1),) for loop in axes)


@dataclass(frozen=True)
class Loop:
    """One loop of a step. Its extent is `size`, or the step's argument numbered `argument`.

    A `sequential` loop reduces, so it may be cut into slabs of any length, and split. An `ordered`
    one is sequential too, but its carries go from each iteration to the next, so its slabs have
    one. A `split` loop is parallel: it runs over pieces of the sequential loop, as many as the call
    chooses. Of the loops that may take a role, the call picks one; the others have tiles of 1.
    """

    kind: LoopKind
    size: int = 0
    argument: int | None = None
    roles: str = ""


@dataclass(frozen=True, eq=False)
class Node:
    """One operation on tiles. `dtype` is the type in the program; tiles in a core are 32-bit.

    load, store   move the tensor `argument`, at the elements that `indexing` gives
    constant      is `value` everywhere; scalar is the integer `argument`; iota counts along `loop`
    map, cast     apply `fn`, or a conversion, to each element
    reduce        folds `fn` over the sequential loop, or if `local` over this tile's `k` or `d`
    contract      multiplies two tiles, summing over the sequential loop unless `local`
    softmax       normalises over the sequential loop; with `fn` "plain", no scores give NaN
    cumulate      is the running `fn` down its rows, which follow the sequential loop
    window        folds `fn` over the taps of a load with a halo, times any weights
    gather        picks for each index the element of its row, along the sequential loop
    scatter       folds `fn` of each row into the row of `loop` that its index names
    select        keeps the `argument` largest keys of each row, and their labels
    carry         is its operand, or `value`, at first, and then what the update gave it
    update        takes pairs of a carry and its next value
    final         is the last value of an update's pair, or a selection's operand, by `argument`

    Legalisation adds `functions`, the tile functions that the node calls. A contraction then has
    `terms`, the pairs of bf16 parts that it sums, and a load that arrives in panels has `side`.
    """

    op: str
    dtype: DType
    frame: str
    operands: tuple["Node", ...] = ()
    argument: int = 0
    indexing: Indexing = ()
    loop: int = NO_LOOP
    value: float = 0.0
    fn: str = ""
    local: bool = False
    functions: tuple[str, ...] = ()
    terms: tuple[tuple[str, str], ...] = ()
    side: str = ""
    location: SourceLocation | None = None

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """For each axis of a load or a store, the first loop that it follows."""
        return tuple(terms[0].loop if terms else NO_LOOP for terms in self.indexing)

    @cached_property
    def loops(self) -> frozenset[int]:
        """Those that the node itself follows, whatever its operands do."""
        indexed = (term.loop for terms in self.indexing for term in terms)
        return frozenset((*indexed, self.loop)) - {NO_LOOP}

    @property
    def accumulates(self) -> bool:
        """Whether the result is complete only after the sequential loop."""
        sums = self.op in ("reduce", "contract") and not self.local
        return sums or self.op in ("update", "gather", "scatter", "select")

    @property
    def summed(self) -> int | None:
        """The axis of a reduction's frame that it folds. With none, it folds tile into tile."""
        return next((n for n, role in enumerate(self.frame) if role in "kd"), None)

    @cached_property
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
    schedule: Schedule | None = None  # The user's, which must be obeyed.
    placements: tuple[str, ...] = ()  # Roles for the array's columns and rows; `b` is any other.
    split: tuple[
        str, ...
    ] = ()  # Routines over pieces of the sequential loop, which stand in for it.
    configuration: str = ""

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return ancestry(self.stores)

    @cached_property
    def transfers(self) -> tuple[Node, ...]:
        """The loads, then the stores."""
        return (*self.of_kind("load"), *self.stores)

    @cached_property
    def sequential(self) -> int:
        kinds = enumerate(loop.kind for loop in self.loops)
        return next((n for n, kind in kinds if kind in ("sequential", "ordered")), NO_LOOP)

    @property
    def is_ordered(self) -> bool:
        return any(loop.kind == "ordered" for loop in self.loops)

    @cached_property
    def keeps_order(self) -> bool:
        """Whether the slabs of the sequential loop have to come in their order."""
        return any(node.op in ("cumulate", "scatter", "select") for node in self.nodes)

    @cached_property
    def counted(self) -> frozenset[int]:
        """The loops whose indices the cores have to know."""
        return frozenset(node.loop for node in self.nodes) - {NO_LOOP}

    @cached_property
    def is_copy(self) -> bool:
        """Whether it only moves bits, which is all that a legalised store with no function does."""
        return len(self.nodes) == 2 and not self.stores[0].functions and self.nodes[0].op == "load"

    @cached_property
    def windows(self) -> tuple[Node, ...]:
        """The loads in which an axis does not simply follow a loop."""
        return tuple(node for node in self.of_kind("load") if node.indexing != along(node.axes))

    @cached_property
    def integers(self) -> tuple[int, ...]:
        """The arguments that tiles or bands count with."""
        in_bands = (argument for band in self.bands for argument, _ in band.scalars)
        return tuple(sorted({*(node.argument for node in self.of_kind("scalar")), *in_bands}))

    @cached_property
    def contracts(self) -> bool:
        return bool(self.of_kind("contract"))

    @cached_property
    def has_large_tiles(self) -> bool:
        """Whether a result's tile may take several slots, as products and micro-tiles need."""
        return self.contracts or any(n.tiled_loops or n.op == "scatter" for n in self.nodes)

    @cached_property
    def varying(self) -> frozenset[Node]:
        """The nodes that have a value for each iteration of the sequential loop."""
        found: set[Node] = set()
        if self.sequential != NO_LOOP:
            for node in self.nodes:
                direct = node.op in ("carry", "cumulate") or self.sequential in node.loops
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
        """Applies `rewrite(old node, that node with its new operands)`, operands first.

        New nodes get the source location of the one that they stand for.
        """
        new: dict[Node, Node] = {}
        for node in self.nodes:
            operands = tuple(new[operand] for operand in node.operands)
            new[node] = rewrite(node, replace(node, operands=operands))
            locate(new[node], node.location)
        return replace(self, stores=tuple(new[store] for store in self.stores))


def locate(node: Node, location: SourceLocation | None) -> None:
    """Gives the location to a new node, and to the new ones that it needs."""
    for each in ancestry([node], stop=lambda other: other.location is not None):
        object.__setattr__(each, "location", location)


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


def through_casts(node: Node) -> Node:
    return through_casts(node.operands[0]) if node.op == "cast" else node
