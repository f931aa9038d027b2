"""Estimates the program memory, the stack and the constants that a core needs, from its IR.

Only Peano knows the real figures. This counts the machine instructions that each op leads to, as
seen in the LLVM IR that mlir-aie makes of it, and prices them. docs/target.md gives the limits of
the method.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from npuc.dialect.aie import ops
from npuc.dialect.aie.stack import frame_bytes, registers
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.dialect.target import AIE2, WORD, Target

# Bytes of program. An instruction alone in its bundle takes 4, and each cycle of waiting takes 2.
SCALAR = 4
VECTOR = 6  # With a cycle of waiting.
FLOATING = 12  # Through the accumulators, whose results take several cycles.
JUMP = 16  # With its five delay slots.
SPLAT = 10
STARTUP = 256  # The C runtime's entry code, and memset.
STARTUP_FRAME = 64
REGISTER_ARGUMENTS = 8

_FIXED = {
    **dict.fromkeys(("aie.end", "scf.yield", "scf.while", "memref.alloca", "ub.poison"), 0),
    **dict.fromkeys(("arith.index_cast", "arith.index_castui", "arith.extui"), 0),
    **dict.fromkeys(("vector.bitcast", "vector.shape_cast"), 0),
    "scf.for": 2 * JUMP + 2 * SCALAR,  # A test on the way in, and one at the bottom.
    "scf.if": JUMP,
    "scf.condition": JUMP,
    "func.return": JUMP,
    "aie.use_lock": JUMP,
}
_FLOATING_OPS = ("arith.addf", "arith.subf", "arith.mulf", "arith.negf", "vector.fma")
_EMULATED_PRODUCT = 28  # Instructions of a bf16 contract on npu2: 8 MACs, and shuffles.
_BFP16_PRODUCT = 6  # Of the 8x8x8 one, with the conversion of its operands.
_EMULATED_F32_PRODUCT = 30  # Of an f32 multiply on npu1: 9 MACs, and the splitting.
_LANE_BY_LANE = ("arith.divf", "arith.sitofp", "arith.uitofp", "arith.fptosi", "math.rsqrt")


@dataclass(frozen=True)
class Estimate:
    """What one core needs, in bytes."""

    program_bytes: int
    stack_bytes: int
    data_bytes: int  # Jump tables and constant vectors, which lie in data memory.


@dataclass(frozen=True)
class Body:
    """One function or core body, apart from what it calls."""

    program_bytes: int
    frame_bytes: int
    data_bytes: int
    callees: frozenset[str]


def estimate(device: ir.Operation, target: Target) -> Estimate:
    """The most that any core of an `aie.device` needs."""
    functions = measure_functions(device, target)
    cores = {measure(op, target) for op in ops.children(device) if op.name == "aie.core"}
    needs = [total(core, functions) for core in cores] or [Estimate(0, 0, 0)]
    return Estimate(
        max(need.program_bytes for need in needs),
        max(need.stack_bytes for need in needs),
        max(need.data_bytes for need in needs),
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

    stack = STARTUP_FRAME + depth(core, ())
    bodies = [core, *(functions[name] for name in depths)]
    program = STARTUP + sum(body.program_bytes for body in bodies)
    return Estimate(program, stack, sum(body.data_bytes for body in bodies))


def measure(body: ir.Operation, target: Target) -> Body:
    inner = ops.walk(body)[1:]
    calls = [op for op in inner if ops.is_subroutine_call(op)]
    stacked = max((len(op.operands) - REGISTER_ARGUMENTS for op in calls), default=0)
    return Body(
        sum(_program_bytes(op, target) for op in inner),
        frame_bytes(body, inner, WORD * max(stacked, 0)),
        sum(map(_data_bytes, inner)),
        frozenset(ops.symbol(op, "callee") for op in calls),
    )


def _program_bytes(op: ir.Operation, target: Target) -> int:
    name = op.name
    if name in _FIXED:
        return _FIXED[name]
    if name == "scf.index_switch":  # A range test, a jump through the table, a jump from each case.
        return JUMP * (2 + len(op.regions))
    if name == "arith.constant":
        return SPLAT if registers(op.result) else 0
    if ops.is_subroutine_call(op):  # Five arguments move in the delay slots.
        return JUMP + SCALAR * max(0, len(op.operands) - 5)
    width = max(map(registers, (*op.operands, *op.results)), default=0)
    if not width:
        return SCALAR
    if name in ("vector.load", "vector.store"):  # AIE2 moves 256 bits at a time.
        return width * (2 * SCALAR if target.architecture == AIE2 else VECTOR)
    if name == "vector.contract":
        return VECTOR * _product_instructions(op, target)
    if name in _LANE_BY_LANE:
        return 3 * JUMP * int(op.result.type.shape[-1])
    if (
        name == "arith.mulf"
        and target.architecture == AIE2
        and isinstance(op.result.type.element_type, ir.F32Type)
    ):
        return FLOATING * _EMULATED_F32_PRODUCT
    intrinsic = ops.symbol(op, "callee") if name in ops.CALLS else ""
    if name in _FLOATING_OPS or intrinsic.endswith(".conf"):
        return FLOATING
    return VECTOR * (8 if name == "vector.reduction" else 1)


def _product_instructions(op: ir.Operation, target: Target) -> int:
    if target.architecture == AIE2 or not isinstance(op.operands[0].type.element_type, ir.BF16Type):
        return 1
    return _BFP16_PRODUCT if op.result.type.shape[-1] == 8 else _EMULATED_PRODUCT


def _data_bytes(op: ir.Operation) -> int:
    if op.name == "scf.index_switch":
        return WORD * len(op.regions)
    return 0
