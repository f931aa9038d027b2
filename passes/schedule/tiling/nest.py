"""A part's loops in their simplest form, and which of them are the axes of its tiles."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import permutations
from typing import NamedTuple

from npuc.dialect.blocks import TILE
from npuc.dialect.plans import INDEXED, Fold, Part
from npuc.dialect.routine import NO_LOOP, Node, Routine, Term
from npuc.dialect.target import SHIM, WORD

MAX_STRIDE_BYTES = SHIM.max_stride * WORD
ROLES = "mnkd"


class Layout(NamedTuple):
    """How a tile lies in DDR: as rows along one loop, each a run along another.

    A run is `dense`, or else each of its elements is moved as a word of its own. It is
    `transposed` if it goes along the rows of the node's frame. A missing axis is NO_LOOP. Memory
    is reached only in squares with a side of `granule`: the micro-tiles of a block format.
    """

    run: int
    rows: int
    dense: bool
    transposed: bool
    granule: int = 1


@dataclass(frozen=True, eq=False)
class Nest:
    """All that a part's schedule depends on. Loops keep their numbers; a merged one has extent 1.

    `axes` gives the loop of each of ROLES. After the part's loops come four spare ones of extent
    1, for the roles that no loop takes.
    """

    routine: Routine
    extents: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]  # For each transfer and loop.
    axes: tuple[int, ...]
    piece: tuple[int, int]
    folds: tuple[Fold, ...]  # For each transfer, as is the next.
    skews: tuple[int, ...]

    def axis(self, role: str) -> int:
        return self.axes[ROLES.index(role)]

    def frame(self, node: Node) -> tuple[int, int]:
        return self.axis(node.frame[0]), self.axis(node.frame[1])

    @cached_property
    def parallel(self) -> tuple[int, ...]:
        """The parallel loops with more than one iteration."""
        return tuple(
            loop
            for loop, extent in enumerate(self.extents)
            if extent > 1 and _is_parallel(self.routine, loop)
        )

    @cached_property
    def indexed(self) -> frozenset[int]:
        """The loops along which an operand's places come from a table."""
        return frozenset(n for row in self.strides for n, s in enumerate(row) if s >= INDEXED)

    @property
    def nowhere(self) -> int:
        """A spare loop, which an axis of the array takes if it is to have none."""
        return len(self.extents) - 1

    def ramp(self, loop: int) -> tuple[int, int]:
        """A base and a scale: the loop's index i stands for (base + i) * scale."""
        return self.piece if self.routine.loops[loop].kind == "split" else (0, 1)

    def described(self) -> str:
        names = dict(zip(self.axes, ROLES, strict=True))
        names |= {n: f"d{n}" for n in range(len(self.extents)) if n not in names}
        sized = (f"{name} = {self.extents[n]}" for n, name in names.items() if self.extents[n] != 1)
        return ", ".join(sized)

    @cached_property
    def page(self) -> int:
        """What the slabs must divide, so that none crosses a fold. 0 if there is no fold."""
        return math.gcd(*(fold[0].size for fold in self.folds if fold))

    def halo(self, index: int, loop: int) -> int:
        """How many elements beyond its tile a load needs along a loop, for the taps of a window."""
        window = _window_of(self.routine, self.routine.transfers[index])
        if window is None or window[0].loop != loop:
            return 0
        return (self.extents[window[1].loop] - 1) * window[1].factor

    def granule(self, loop: int) -> int:
        """What a loop's tiles must be a multiple of, unless one covers it."""
        return TILE if loop in _tiled_loops(self.routine) else 1

    @cached_property
    def transfer_of(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.routine.transfers)}

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        return tuple(map(self._layout, self.routine.transfers, self.strides))

    def _layout(self, node: Node, strides: tuple[int, ...]) -> Layout:
        rows, columns = (loop if strides[loop] else NO_LOOP for loop in self.frame(node))
        size = node.dtype.size
        if node.tiled_loops:
            down, run = (a if a != NO_LOOP and strides[a] else NO_LOOP for a in node.tiled_loops)
            turned = rows == run != NO_LOOP or columns == down != NO_LOOP
            return Layout(run, down, True, turned, TILE)
        if columns != NO_LOOP and strides[columns] == size:
            return Layout(columns, rows, True, False)
        if rows != NO_LOOP and not node.side and (strides[rows] == size or columns == NO_LOOP):
            return Layout(rows, columns, strides[rows] == size, True)
        return Layout(columns, rows, columns == NO_LOOP, False)

    @cached_property
    def spans(self) -> dict[Node, tuple[bool, bool]]:
        """For each node, whether its value varies along the rows and the columns of its frame."""
        spans: dict[Node, tuple[bool, bool]] = {}
        for node in self.routine.nodes:
            frame = self.frame(node)
            if node.op in ("load", "store"):
                along = [self.strides[self.transfer_of[node]][loop] != 0 for loop in frame]
            elif node.op == "iota":
                along = [loop == node.loop for loop in frame]
            elif node.op in ("contract", "window", "gather", "scatter", "select"):
                along = [True, True]
            elif node.op == "cumulate":
                along = [True, spans[node.operands[0]][1]]
            elif node.op == "reduce" and node.summed is None:
                along = list(spans[node.operands[0]])
            elif node.op == "reduce":
                along = [axis != node.summed for axis in (0, 1)]
            elif node.op in ("carry", "final"):
                along = [role != "k" for role in node.frame]
            else:
                along = [any(spans[operand][i] for operand in node.operands) for i in (0, 1)]
            spans[node] = (along[0], along[1])
        return spans


def nest_of(routine: Routine, part: Part) -> Nest:
    """Parts that differ only in their offsets get the same object, by which caches know it."""
    places = zip(*((each.strides, each.fold, each.skew) for each in part.operands), strict=True)
    return _nest(routine, part.extents, part.piece, *places)


@lru_cache(maxsize=4096)
def _nest(
    routine: Routine,
    given_extents: tuple[int, ...],
    piece: tuple[int, int],
    given_strides: tuple[tuple[int, ...], ...],
    folds: tuple[Fold, ...],
    skews: tuple[int, ...],
) -> Nest:
    spare = len(given_extents)
    extents = [*given_extents, *[1] * len(ROLES)]
    strides = [[*row, *[0] * len(ROLES)] for row in given_strides]
    roles = [loop.roles for loop in routine.loops]
    # The iterations of a user's loop can stand wherever rows can, except in a product.
    fixed_rows = any(node.op in ("contract", "window", "scatter") for node in routine.nodes)
    extra = "" if fixed_rows or not any("m" in role for role in roles) else "m"
    roles += [extra] * (spare - len(roles))
    halos = set()
    for node, row in zip(routine.transfers, strides, strict=True):
        if window := _window_of(routine, node):  # Its taps are a halo, even around one element.
            position, tap = window
            row[position.loop], row[tap.loop] = row[tap.loop] // tap.factor, 0
            halos.add(position.loop)
    _merge_loops(routine, extents, strides, roles, halos)

    # A tile's axes must be those of any micro-tiles, and so no other loop that moves those.
    for node, row in zip(routine.transfers, strides, strict=True):
        for loop in range(spare) if node.tiled_loops else ():
            roles[loop] = "" if row[loop] and loop not in node.tiled_loops else roles[loop]
    tiled = _tiled_loops(routine)

    chosen: dict[str, int] = {}
    for role in "nmkd":
        candidates = [
            loop
            for loop in range(spare)
            if role in roles[loop]
            and loop not in chosen.values()
            and (extents[loop] > 1 or loop in halos)
            and all(row[loop] <= MAX_STRIDE_BYTES for row in strides)
        ]
        if role == "n":  # Lanes follow the result's memory.
            candidates.sort(key=lambda loop: strides[-1][loop])
        else:  # Rows follow a transposed operand's memory, or else the longest loop.
            dense = {
                loop
                for node, row in zip(routine.transfers, strides, strict=True)
                for loop in candidates
                if row[loop] == node.dtype.size
            }
            candidates.sort(key=lambda loop: (loop not in dense, -extents[loop]))
        candidates.sort(key=lambda loop: loop not in tiled | halos)
        chosen[role] = candidates[0] if candidates else spare + ROLES.index(role)
    axes = tuple(chosen[role] for role in ROLES)
    return Nest(routine, tuple(extents), tuple(map(tuple, strides)), axes, piece, folds, skews)


@lru_cache(maxsize=1024)
def _window_of(routine: Routine, load: Node) -> tuple[Term, ...] | None:
    """The position and the tap, if the load is for a window."""
    if not any(node.operands[0] is load for node in routine.of_kind("window")):
        return None
    terms = next(terms for terms in load.indexing if len(terms) > 1)
    return tuple(sorted(terms, key=lambda term: routine.loops[term.loop].kind == "whole"))


def _tiled_loops(routine: Routine) -> set[int]:
    return {loop for node in routine.transfers for loop in node.tiled_loops}


def _is_parallel(routine: Routine, loop: int) -> bool:
    return loop >= len(routine.loops) or routine.loops[loop].kind in ("parallel", "split")


def _merge_loops(
    routine: Routine,
    extents: list[int],
    strides: list[list[int]],
    roles: list[str],
    halos: set[int],
) -> None:
    """Joins two parallel loops wherever every transfer runs on from one into the other."""
    counted = routine.counted | halos | _tiled_loops(routine)
    fixed_lanes = any(node.op in ("contract", "window", "gather") for node in routine.nodes)
    free = [
        loop
        for loop in range(len(roles))
        if _is_parallel(routine, loop)
        and loop not in counted
        and not (fixed_lanes and "n" in roles[loop])
    ]
    merged = True
    while merged:
        merged = False
        for inner, outer in permutations([loop for loop in free if extents[loop] > 1], 2):
            if all(row[outer] == row[inner] * extents[inner] for row in strides):
                extents[inner], extents[outer] = extents[inner] * extents[outer], 1
                roles[inner] += roles[outer]
                for row in strides:
                    row[outer] = 0
                merged = True
                break
