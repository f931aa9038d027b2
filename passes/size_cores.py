"""Gives each configuration its stack, and the search the cycles of its functions."""

from dataclasses import replace

from npuc.dialect.configurations import (
    CALL,
    configurations_of,
    functions_of,
    set_costs,
    set_skeleton,
    skeleton_of,
)
from npuc.dialect.isa import members
from npuc.dialect.mlir import ir
from npuc.dialect.skeleton import LEAST_STACK
from npuc.passes.base import Pass, target_of
from npuc.passes.core.footprint import call_cost, costs, stack_bytes


class SizeCores(Pass):
    """Record each configuration's stack and its functions' cycles, by the model of a core."""

    name = "npu-size-cores"

    def __init__(self, stack: int = LEAST_STACK) -> None:
        """`stack` is more than the least once a build has shown the estimate low."""
        self._stack = stack

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for op in configurations_of(module):
            if len(op.regions[0].blocks[0].operations):
                continue  # Its code is generated already.
            names = functions_of(op)
            cycles = {
                member: costs(name, target, variant)
                for name in names
                for variant, member in enumerate(members(name))
            }
            stack = max(self._stack, stack_bytes(names, target))
            set_skeleton(op, replace(skeleton_of(op), stack_bytes=stack))
            set_costs(op, cycles | {CALL: (call_cost(target),)})
