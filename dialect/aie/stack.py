"""Estimates a function's stack frame from what it allocates and the vectors that it keeps live."""

import math
from collections.abc import Sequence

from npuc.dialect.aie import ops
from npuc.dialect.mlir import ir

REGISTER_BYTES = 64  # Of a vector register. Frames are aligned to it too.
VECTOR_REGISTERS = 12
ACCUMULATORS = 16  # In the same unit: AIE2 has 18, and AIE2P 20.
SAVED_SCALAR_BYTES = 64  # The return address, and every scalar register that a callee must keep.

_CASTS = ("vector.bitcast", "vector.shape_cast")


def registers(value: ir.Value) -> int:
    """How many 512-bit registers the value fills. A mask, like a scalar, fills none."""
    kind = value.type
    if not isinstance(kind, ir.VectorType) or kind.element_type.width == 1:
        return 0
    return math.ceil(int(math.prod(kind.shape) * kind.element_type.width) / (8 * REGISTER_BYTES))


def frame_bytes(body: ir.Operation, inner: Sequence[ir.Operation], argument_bytes: int) -> int:
    """`inner` lists the ops in `body`, outer ones first."""
    allocated = sum(_aligned(_alloca_bytes(op)) for op in inner if op.name == "memref.alloca")
    spilled = REGISTER_BYTES * _spills(body, inner)
    straight = not any(len(op.regions) or ops.is_subroutine_call(op) for op in inner)
    saved = 0 if straight else SAVED_SCALAR_BYTES
    return _aligned(saved + argument_bytes) + allocated + spilled


def _aligned(size: int) -> int:
    return -(-size // REGISTER_BYTES) * REGISTER_BYTES


def _alloca_bytes(op: ir.Operation) -> int:
    kind = op.result.type
    element = kind.element_type
    if isinstance(element, ir.VectorType):
        return int(
            math.prod(kind.shape) * math.prod(element.shape) * element.element_type.width // 8
        )
    bits = 32 if isinstance(element, ir.IndexType) else element.width
    return int(math.prod(kind.shape) * math.ceil(bits / 8))


def _spills(body: ir.Operation, inner: Sequence[ir.Operation]) -> int:
    """The most vectors that are live at once and find no register. A call keeps none."""
    position = {op: n for n, op in enumerate(inner)}
    vectors, accumulators = [0] * (len(inner) + 1), [0] * (len(inner) + 1)
    for value, (start, end) in _lifetimes(body, inner, position).items():
        element = value.type.element_type
        wide = isinstance(element, ir.F32Type) or element.width == 64
        for n in range(start + 1, end):
            (accumulators if wide else vectors)[n] += registers(value)

    def excess(n: int) -> int:
        if ops.is_subroutine_call(inner[n]):
            return vectors[n] + accumulators[n]
        return max(0, vectors[n] - VECTOR_REGISTERS) + max(0, accumulators[n] - ACCUMULATORS)

    return max(map(excess, range(len(inner))), default=0)


def _lifetimes(
    body: ir.Operation, inner: Sequence[ir.Operation], position: dict[ir.Operation, int]
) -> dict[ir.Value, tuple[int, int]]:
    """From each vector's definition to its last use, or to the end of a loop that uses it.

    A cast is the same register as its operand. A constant is made again where it is needed.
    """
    spans: dict[ir.Value, tuple[int, int]] = {}
    origin: dict[ir.Value, ir.Value] = {}
    for n, op in enumerate(inner):
        for operand in op.operands:
            if not registers(operand):
                continue
            value = origin.get(operand, operand)
            source = ops.producer(value)
            if source is not None and source.name == "arith.constant":
                origin.update(dict.fromkeys(op.results if op.name in _CASTS else (), value))
                continue
            start = position.get(source or value.owner.owner.operation, -1)
            if source is not None and len(source.regions):
                start += len(ops.walk(source)) - 1
            end, outer = n, op.parent
            while outer != body and position[outer] > start:
                if outer.name in ("scf.for", "scf.while"):
                    end = position[outer] + len(ops.walk(outer))
                outer = outer.parent
            spans[value] = (start, max(end, spans.get(value, (0, 0))[1]))
            if op.name in _CASTS:
                origin[op.result] = value
    return spans
