"""Estimates the program memory and the stack that a core needs, from its IR.

Only Peano knows the real figures. This counts the machine instructions that each op leads to, in
the LLVM IR that mlir-aie makes of it, and prices them. docs/target.md has the method's limits.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from npuc.dialect.aie import ops
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.dialect.target import Target

SCALAR_BYTES, VECTOR_BYTES = 4, 6
JUMP_BYTES = 16
STARTUP_BYTES = 256
FRAME_BYTES = 64
REGISTER_ARGUMENTS = 8

_FREE = {
    "aie.end",
    "arith.index_cast",
    "arith.index_castui",
    "memref.alloca",
    "scf.yield",
    "vector.bitcast",
    "vector.shape_cast",
}
_JUMPS = {"scf.for": 2, "scf.if": 1, "scf.condition": 1, "func.return": 1}


@dataclass(frozen=True)
class Estimate:
    """What one core needs, in bytes."""

    program_bytes: int
    stack_bytes: int


@dataclass(frozen=True)
class Body:
    """One function or core body, apart from what it calls."""

    program_bytes: int
    frame_bytes: int
    callees: frozenset[str]


def estimate(device: ir.Operation, target: Target) -> Estimate:
    """The most that any core of an `aie.device` needs."""
    functions = measure_functions(device, target)
    cores = [measure(op, target) for op in ops.children(device) if op.name == "aie.core"]
    needs = [total(core, functions) for core in set(cores)]
    return Estimate(
        max((need.program_bytes for need in needs), default=0),
        max((need.stack_bytes for need in needs), default=0),
    )


def measure_functions(holder: ir.Operation, target: Target) -> dict[str, Body]:
    """Each function that is defined in `holder`, by name."""
    return {
        ops.symbol(op): measure(op, target)
        for op in ops.children(holder)
        if op.name == "func.func" and len(op.regions[0].blocks)
    }


def total(core: Body, functions: Mapping[str, Body]) -> Estimate:
    """A core's body with all that it reaches. The linker drops the rest."""
    depths: dict[str, int] = {}

    def depth(body: Body, path: tuple[str, ...]) -> int:
        for name in body.callees & functions.keys():
            if name in path:
                raise NpuError(f"{name} calls itself, so its stack has no bound")
            if name not in depths:
                depths[name] = depth(functions[name], (*path, name))
        return body.frame_bytes + max((depths.get(name, 0) for name in body.callees), default=0)

    stack = depth(core, ())
    program = core.program_bytes + sum(functions[name].program_bytes for name in depths)
    return Estimate(STARTUP_BYTES + program, stack)


def measure(body: ir.Operation, target: Target) -> Body:
    inner = ops.walk(body)[1:]
    calls = [op for op in inner if op.name in (ops.CALL, "func.call")]
    callees = frozenset(ops.symbol(op, "callee") for op in calls)
    return Body(sum(_op_bytes(op) for op in inner), FRAME_BYTES, callees)


def _op_bytes(op: ir.Operation) -> int:
    if op.name in _FREE:
        return 0
    if op.name in _JUMPS:
        return JUMP_BYTES * _JUMPS[op.name]
    if op.name in (ops.CALL, "func.call") and not ops.symbol(op, "callee").startswith("llvm."):
        return JUMP_BYTES + SCALAR_BYTES * max(0, len(op.operands) - REGISTER_ARGUMENTS)
    vectors = _registers(value.type for value in (*op.operands, *op.results))
    if op.name == "arith.constant" and not vectors:
        return 0
    return VECTOR_BYTES if vectors else SCALAR_BYTES


def _registers(types: Iterable[ir.Type]) -> int:
    vectors = [kind for kind in types if isinstance(kind, ir.VectorType)]
    return max(
        (math.ceil(math.prod(v.shape) * v.element_type.width / 512) for v in vectors), default=0
    )
