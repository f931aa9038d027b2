"""Spends the program memory that a configuration has left on speed.

A tile function that works on several vectors at once hides the latencies of one behind the others,
and so runs up to four times as fast. It is that much larger, too. Where room is short, the least
used functions share their loops instead.
"""

import math
from collections import Counter

from npuc.dialect.aie.size import PROGRAM_ROOM
from npuc.dialect.configurations import COST_VECTORS, configurations_of, functions_of, set_functions
from npuc.dialect.isa import (
    COPY,
    EXPANDED_GEMV,
    LANES,
    MERGED_FAMILIES,
    WIDE_FAMILIES,
    WIDEST,
    family_of,
    members,
    widened,
)
from npuc.dialect.mlir import ir
from npuc.dialect.ops.steps import LaunchOp
from npuc.dialect.routine import Node, Routine
from npuc.dialect.routine_ir import read_routine, routine_name, routine_ops
from npuc.dialect.target import PROGRAM_BYTES, Target
from npuc.passes.base import Pass, target_of
from npuc.passes.core.footprint import costs, fits, own_bytes, program_bytes, smallest, stack_bytes
from npuc.passes.rewriting import walk

FEWEST_ELEMENTS = 2048  # A function that sees fewer in a launch takes less time than the launch.
DYNAMIC_EXTENT = 1024  # What a loop counts as when only the call knows its extent.
PRODUCTS_PER_ELEMENT = 64  # Widening saves as much on so many multiplications as on one element.
PIECES = 8  # What the loop over the pieces of a split reduction counts as.
SLAB, SHORT_ROWS = 128, 16  # The usual keys and queries of an online softmax's tile.
LARGEST_BYTES = PROGRAM_BYTES // 3
MERGED_CYCLES, LOOP_BYTES = 50, 160  # What sharing its loops adds for a vector, and saves.
PRODUCT_GAINS = {2: 1.0, WIDEST: 0.006}
MOST_REFUSALS = 6  # After so many, too little room is left to be worth the search.
LEAST_GAIN = 0.9  # A wider version that takes more of the time than this is not worth its room.


class WidenFunctions(Pass):
    """Choose a version of each tile function: wide for the most used, merged if room is short."""

    name = "npu-widen-functions"

    def __init__(self, room: int = PROGRAM_ROOM) -> None:
        self._room = room

    def run(self, module: ir.Module) -> None:
        routines = [read_routine(op) for op in routine_ops(module)]
        steps = (op.step.value for op in walk(module.body) if isinstance(op, LaunchOp))
        launches = Counter(map(routine_name, steps))
        for op in configurations_of(module):
            functions, name = functions_of(op), op.attributes["sym_name"].value
            if all(members(function) == [function] for function in functions):
                own = [routine for routine in routines if routine.configuration == name]
                uses = _uses(own, launches)
                set_functions(op, self._versions(functions, uses, _rows(own), target_of(module)))

    def _versions(
        self, functions: tuple[str, ...], uses: Counter[str], rows: dict[str, int], target: Target
    ) -> list[str]:
        """Functions keep their own loops, unless that leaves no room for a wanted version."""
        offers = [
            (elements * _gain(function, width, target), function, width)
            for function, elements in uses.items()
            if family_of(function).name in WIDE_FAMILIES
            and elements >= FEWEST_ELEMENTS
            and function not in rows
            # Loops and calls stay in a wide version, so a very large function gains little.
            if program_bytes([function], target) <= LARGEST_BYTES
            for width in (2, WIDEST)
        ]
        offers += [  # With two sums for each of four rows, the accumulators would spill.
            (math.inf, name, 2 if count == 2 or name == EXPANDED_GEMV else WIDEST)
            for name, count in rows.items()
            if count > 1
        ]
        if fits(functions, target, self._room):
            own = {function: function for function in functions}
            if self._take(sorted(offers, reverse=True), own, functions, target):
                return list(own.values())
        alone = [
            function for function in functions if family_of(function).name not in MERGED_FAMILIES
        ]
        own = {function: function for function in alone}
        offers += [
            (math.inf if f == COPY and uses[f] else uses[f] * _merged_cycles(f) / LOOP_BYTES, f, 1)
            for f in functions
            if f not in alone
        ]
        self._take(sorted(offers, reverse=True), own, functions, target)
        return _with_the_rest_merged(own, functions)

    def _take(
        self,
        offers: list[tuple[float, str, int]],
        own: dict[str, str],
        functions: tuple[str, ...],
        target: Target,
    ) -> bool:
        """Puts in `own` each version that is faster and fits. Whether there was room for all."""
        stack = stack_bytes(_with_the_rest_merged(own, functions), target)
        refused: set[tuple[str, int]] = set()
        for _, function, width in offers:
            version = widened(function, width)
            if len(refused) >= MOST_REFUSALS or any(
                f == function and w <= width for f, w in refused
            ):
                continue
            if (
                function in own
                and family_of(function).name != "gemv"
                and costs(version, target)[-1] > LEAST_GAIN * costs(own[function], target)[-1]
            ):
                continue
            names = _with_the_rest_merged(own | {function: version}, functions)
            if not fits(names, target, self._room):
                refused.add((function, width))
            elif family_of(function).name == "gemv" or stack_bytes(names, target) <= stack:
                own[function] = version
        return not refused


def _merged_cycles(function: str) -> int:
    """`across` makes its choice in each of its steps."""
    return MERGED_CYCLES * (LANES.bit_length() - 1 if family_of(function).name == "across" else 1)


def _gain(function: str, width: int, target: Target) -> float:
    """The cycles that a version saves for a vector, for each byte that it adds to the one before.

    A product's version is too large to fit what the others would leave, so it counts for more.
    """
    if family_of(function).name == "mma":
        return PRODUCT_GAINS[width]
    narrow, wide = widened(function, width // 2), widened(function, width)
    saved = (costs(narrow, target)[0] - costs(wide, target)[0]) / COST_VECTORS
    return saved / max(own_bytes(wide, target) - own_bytes(narrow, target), LOOP_BYTES)


def _with_the_rest_merged(own: dict[str, str], functions: tuple[str, ...]) -> list[str]:
    return sorted([*own.values(), *smallest(set(functions) - own.keys())])


def _rows(routines: list[Routine]) -> dict[str, int]:
    """For each `gemv`, the most rows that a product is known to have."""
    rows: dict[str, int] = {}
    for routine in routines:
        for node in routine.of_kind("contract"):
            if name := node.function("gemv"):
                sizes = (loop.size for loop in routine.loops_with(node.frame[0]))
                rows[name] = max(rows.get(name, 1), *sizes, 1)
    return rows


def _uses(routines: list[Routine], launches: Counter[str]) -> Counter[str]:
    """Roughly how many elements each function works on."""
    uses: Counter[str] = Counter()
    merges = {r.split[-1] for r in routines if r.split and r.varying.isdisjoint(r.stores)}
    launches = launches + Counter({name: launches[r.name] for r in routines for name in r.split})
    partials = {name for routine in routines for name in routine.split} - merges
    for routine in routines:
        if routine.name in partials:  # It does the work of the routine that it stands in for.
            continue
        sizes = [loop.size or DYNAMIC_EXTENT for loop in routine.loops]
        if routine.name in merges:
            sizes[routine.sequential] = PIECES
        loops: dict[Node, set[int]] = {}
        for node in routine.nodes:
            inner = set(node.loops).union(*(loops[operand] for operand in node.operands))
            summed = {"whole"} | ({"sequential"} if node.op in ("reduce", "final") else set())
            summed |= {"sequential"} if node.op == "contract" and node.frame == "mn" else set()
            loops[node] = {i for i in inner if routine.loops[i].kind not in summed}
            seen = loops[node.operands[0]] if node.op == "reduce" else loops[node]
            seen = inner if node.op in ("contract", "window") else seen
            share = PRODUCTS_PER_ELEMENT if node.op == "contract" else 1
            extents: list[float] = [sizes[i] for i in seen]
            if routine.of_kind("update") and not routine.is_ordered and node in routine.varying:
                # An online softmax has short tiles, and folds and rescales once for each slab.
                extents += [sizes[routine.sequential] / SLAB] * (routine.sequential not in seen)
            copies = node.op == "update" or (node.op == "store" and not node.functions)
            # An operand in panels is arranged anew for each tile, so it counts as its product does.
            owners = [x for x in node.operands if x.side] + [node] * (not node.side)
            for function in [f for x in owners for f in x.functions] + [COPY] * copies:
                family = family_of(function).name
                once = family == "splat" or (family == "across" and not node.local)
                part = SLAB // LANES if family == "across" else share
                part = SHORT_ROWS if family == "arrange" and node.local else part
                elements = 0 if once else int(math.prod(extents)) // part
                uses[function] += elements * launches[routine.name]
    return uses
