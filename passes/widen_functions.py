"""Spends the program memory that a configuration has left on speed.

A tile function that works on several vectors at once hides the latencies of one behind the others,
and so runs up to four times as fast. It is that much larger, too.
"""

import math
from collections import Counter

from npuc.dialect.configurations import configurations_of, functions_of, set_functions
from npuc.dialect.isa import WIDE_FAMILIES, WIDEST, family_of, plain, widened
from npuc.dialect.mlir import ir
from npuc.dialect.routine import NO_LOOP, Node, Routine
from npuc.dialect.routine_ir import read_routine, routine_ops
from npuc.dialect.target import PROGRAM_BYTES, Target
from npuc.passes.base import Pass, target_of
from npuc.passes.core.footprint import fits, program_bytes

FEWEST_ELEMENTS = 2048  # A function that sees fewer in a launch takes less time than the launch.
DYNAMIC_EXTENT = 1024  # What a loop counts as when only the call knows its extent.
PRODUCTS_PER_ELEMENT = 64  # Widening saves as much on so many multiplications as on one element.
PIECES = 8  # What the loop over the pieces of a split reduction counts as.
LARGEST_BYTES = PROGRAM_BYTES // 3
# A function's time and its size both follow its length, so elements alone rank what a byte buys.
# The second copy of a body saves half of the time, and the next two an eighth each.
GAINS = {2: 1 / 2, WIDEST: 1 / 8}
RESERVE = 512  # Bytes left free, since the estimate is least sure of large, unrolled functions.


class WidenFunctions(Pass):
    """Replace the most used tile functions by wider versions, while those fit."""

    name = "npu-widen-functions"

    def __init__(self, room: int = PROGRAM_BYTES) -> None:
        self._room = room - RESERVE

    def run(self, module: ir.Module) -> None:
        routines = [read_routine(op) for op in routine_ops(module)]
        for op in configurations_of(module):
            functions, name = functions_of(op), op.attributes["sym_name"].value
            if all(plain(function)[1] == 1 for function in functions):
                uses = _uses([routine for routine in routines if routine.configuration == name])
                set_functions(op, self._widened(functions, uses, target_of(module)))

    def _widened(self, functions: tuple[str, ...], uses: Counter[str], target: Target) -> list[str]:
        chosen = {function: function for function in functions}
        offers = [
            (elements * gain, function, width)
            for function, elements in uses.items()
            # Loops and calls stay in a wide version, so a very large function gains little.
            if elements >= FEWEST_ELEMENTS and program_bytes([function], target) <= LARGEST_BYTES
            for width, gain in GAINS.items()
        ]
        for _, function, width in sorted(offers, reverse=True):
            wider = chosen | {function: widened(function, width)}
            if fits(wider.values(), target, self._room):
                chosen = wider
        return list(chosen.values())


def _uses(routines: list[Routine]) -> Counter[str]:
    """Roughly how many elements each function that can be widened works on."""
    uses: Counter[str] = Counter()
    partials, merges = ({r.split[i] for r in routines if r.split} for i in (0, 1))
    for routine in routines:
        if routine.name in partials:  # It does the work of the routine that it stands in for.
            continue
        sizes = [loop.size or DYNAMIC_EXTENT for loop in routine.loops]
        if routine.name in merges:
            sizes[routine.sequential] = PIECES
        loops: dict[Node, set[int]] = {}
        for node in routine.nodes:
            inner = {*node.axes, node.loop}.union(*(loops[operand] for operand in node.operands))
            summed = {"whole"} | ({"sequential"} if node.op in ("reduce", "final") else set())
            summed |= {"sequential"} if node.op == "contract" and node.frame == "mn" else set()
            loops[node] = {i for i in inner if i >= 0 and routine.loops[i].kind not in summed}
            seen = loops[node.operands[0]] if node.op == "reduce" else loops[node]
            seen = inner - {NO_LOOP} if node.op == "contract" else seen
            share = PRODUCTS_PER_ELEMENT if node.op == "contract" else 1
            extents = [sizes[i] for i in seen]
            copies = node.op == "store" and not node.functions
            # An operand in panels is arranged anew for each tile, so it counts as its product does.
            owners = [x for x in node.operands if x.side] + [node] * (not node.side)
            for function in [f for x in owners for f in x.functions] + ["unary.copy"] * copies:
                if family_of(function).name in WIDE_FAMILIES:
                    once = family_of(function).name == "across" and not node.local
                    uses[function] += 0 if once else math.prod(extents) // share
    return uses
