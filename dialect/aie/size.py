"""The program memory, the stack and the constants that a core needs, by the model of `core`.

Only Peano knows the real figures. docs/timing.md gives the model's error.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from npuc.dialect.aie import ops
from npuc.dialect.core.schedule import Schedule, schedule
from npuc.dialect.errors import NpuError
from npuc.dialect.generic.parser import parse
from npuc.dialect.generic.tree import Operation
from npuc.dialect.machines import machine_like
from npuc.dialect.mlir import ir
from npuc.dialect.target import PROGRAM_BYTES, Target

STARTUP = 256  # The C runtime's entry code, and memset.
STARTUP_FRAME = 64
MARGIN = 0.08  # At least the median error of the sizes, which a test holds it to.
PROGRAM_ROOM = int(PROGRAM_BYTES / (1 + MARGIN))  # What a configuration may fill by the estimate.

Scheduled = tuple[Operation, Schedule]


@dataclass(frozen=True)
class Estimate:
    """What one core needs, in bytes."""

    program_bytes: int
    stack_bytes: int
    data_bytes: int  # Jump tables, which lie in data memory.


def estimate(device: ir.Operation, target: Target) -> Estimate:
    """The most that any core of an `aie.device` needs."""
    needs = [*core_estimates(device, target).values(), Estimate(0, 0, 0)]
    return Estimate(
        max(need.program_bytes for need in needs),
        max(need.stack_bytes for need in needs),
        max(need.data_bytes for need in needs),
    )


def core_estimates(device: ir.Operation, target: Target) -> dict[ir.Operation, Estimate]:
    """Cores with the same ops and callees are scheduled once."""
    functions = {name: found[1] for name, found in scheduled_functions(device, target).items()}
    distinct: dict[tuple[str, ...], Estimate] = {}
    needs = {}
    for core in (op for op in ops.children(device) if op.name == "aie.core"):
        names = tuple(
            ops.symbol(op, "callee") if op.name in ops.CALLS else op.name for op in ops.walk(core)
        )
        if names not in distinct:
            distinct[names] = total(scheduled(core, target)[1], functions)
        needs[core] = distinct[names]
    return needs


def scheduled_functions(holder: ir.Operation, target: Target) -> dict[str, Scheduled]:
    """Each function that is defined in `holder`, by name."""
    return {
        ops.symbol(op): scheduled(op, target)
        for op in ops.children(holder)
        if op.name == "func.func" and len(op.regions[0].blocks)
    }


def scheduled(body: ir.Operation, target: Target) -> Scheduled:
    """A function or a core, apart from what it calls."""
    text = body.get_asm(
        print_generic_op_form=True, assume_verified=True, use_local_scope=body.name == "func.func"
    )
    for deferred, (own, key) in ops.DEFERRED.items():
        text = re.sub(
            rf'"{deferred}"(\([^)]*\)) <?(\{{{key} = [^}}]*\}})>?', rf'"{own}"\1 <\2>', text
        )
    return _scheduled(text, target.architecture)


@lru_cache(maxsize=1024)
def _scheduled(text: str, architecture: str) -> Scheduled:
    outside = Operation("aie.buffer", 0, [], [], {}, "", [], [])
    (body,) = parse(text, outside)
    return body, schedule(body, machine_like(architecture).generation)


def total(core: Schedule, functions: Mapping[str, Schedule]) -> Estimate:
    """A core's body with all that it reaches. The linker drops the rest."""
    depths: dict[str, int] = {}

    def depth(body: Schedule, path: tuple[str, ...]) -> int:
        for name in body.callees & functions.keys():
            if name in path:
                raise NpuError(f"{name} calls itself, so its stack has no bound")
            if name not in depths:
                depths[name] = depth(functions[name], (*path, name))
        return body.frame_bytes + max((depths.get(name, 0) for name in body.callees), default=0)

    stack = STARTUP_FRAME + depth(core, ())
    bodies = [core, *(functions[name] for name in depths)]
    program = STARTUP + sum(body.program_bytes for body in bodies)
    return Estimate(program, stack, sum(body.data_bytes for body in bodies))
