"""Says which of a routine's loops may go across the array's columns and down its rows.

An operand that does not vary along an axis of the array is broadcast along it, so a placement
decides what is read more than once. The call picks the cheapest of those allowed here.
"""

from dataclasses import replace
from itertools import product

from npuc.dialect.mlir import ir
from npuc.dialect.routine import Routine
from npuc.dialect.routine_ir import rewrite_routines
from npuc.passes.base import Pass

BATCH = "b"  # Any parallel loop that is no axis of the tile.


class MapArray(Pass):
    """List each routine's placements: a role for the columns, and one for the rows."""

    name = "npu-map-array"

    def run(self, module: ir.Module) -> None:
        rewrite_routines(
            module, lambda routine: [replace(routine, placements=_placements(routine))]
        )


def _placements(routine: Routine) -> tuple[str, ...]:
    """Cores must not share an element of a result, so every store has to vary along both."""
    roles = [role for role in "mn" if all(role in store.frame for store in routine.stores)]
    return tuple(across + down for across, down in product([*roles, BATCH], repeat=2))
