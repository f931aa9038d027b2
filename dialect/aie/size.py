"""The program memory, the stack and the constants that a core needs, by the model of `core`.

Only Peano knows the real figures. docs/internals/timing.md gives the model's error.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from npuc.dialect.aie import ops
from npuc.dialect.core.schedule import Schedule, schedule
from npuc.dialect.disk_cache import identity_of, remembered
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


MODEL_SOURCES = ("dialect/aie", "dialect/core", "dialect/generic", "dialect/machines.py")


class Size(NamedTuple):
    """Of one function or core, apart from what it calls."""

    program_bytes: int
    frame_bytes: int
    data_bytes: int
    callees: frozenset[str]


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
    functions = function_sizes(device, target)
    distinct: dict[tuple[str, ...], Estimate] = {}
    needs = {}
    for core in (op for op in ops.children(device) if op.name == "aie.core"):
        names = tuple(
            ops.symbol(op, "callee") if op.name in ops.CALLS else op.name for op in ops.walk(core)
        )
        if names not in distinct:
            distinct[names] = total(size_of(core, target), functions)
        needs[core] = distinct[names]
    return needs


def scheduled_functions(holder: ir.Operation, target: Target) -> dict[str, Scheduled]:
    """Each function that is defined in `holder`, by name."""
    return {name: _scheduled(_text(op), target.architecture) for name, op in _functions(holder)}


def function_sizes(holder: ir.Operation, target: Target) -> dict[str, Size]:
    return {name: size_of(op, target) for name, op in _functions(holder)}


def size_of(body: ir.Operation, target: Target) -> Size:
    return _size(_text(body), target.architecture)


def _functions(holder: ir.Operation) -> list[tuple[str, ir.Operation]]:
    defined = (op for op in ops.children(holder) if op.name == "func.func")
    return [(ops.symbol(op), op) for op in defined if len(op.regions[0].blocks)]


def _text(body: ir.Operation) -> str:
    text = body.get_asm(
        print_generic_op_form=True, assume_verified=True, use_local_scope=body.name == "func.func"
    )
    for deferred, (own, key) in ops.DEFERRED.items():
        text = re.sub(
            rf'"{deferred}"(\([^)]*\)) <?(\{{{key} = [^}}]*\}})>?', rf'"{own}"\1 <\2>', text
        )
    return str(text)


@lru_cache(maxsize=1024)
def _size(text: str, architecture: str) -> Size:
    def measure() -> Size:
        _, body = _scheduled(text, architecture)
        return Size(body.program_bytes, body.frame_bytes, body.data_bytes, frozenset(body.callees))

    return remembered("size", (identity_of(*MODEL_SOURCES), architecture, text), measure)


@lru_cache(maxsize=1024)
def _scheduled(text: str, architecture: str) -> Scheduled:
    outside = Operation("aie.buffer", 0, [], [], {}, "", [], [])
    (body,) = parse(text, outside)
    return body, schedule(body, machine_like(architecture).generation)


def total(core: Size, functions: Mapping[str, Size]) -> Estimate:
    """A core's body with all that it reaches. The linker drops the rest."""
    depths: dict[str, int] = {}

    def depth(body: Size, path: tuple[str, ...]) -> int:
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
