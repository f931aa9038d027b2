"""The machine instructions that each op of a core's program becomes."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from npuc.dialect import machines
from npuc.dialect.generic.tree import Operation, Type, Value
from npuc.dialect.machines import CONVERT_LATENCY, LOAD_LATENCY, REGISTER_BITS, Generation
from npuc.simulator.errors import DesignError


class Slot(Enum):
    """A part of the instruction word."""

    LOAD = auto()
    STORE = auto()
    SCALAR = auto()
    MOVE = auto()
    VECTOR = auto()


class Instructions(NamedTuple):
    """Issues on one slot. The result is there `latency` cycles after the first."""

    slot: Slot = Slot.SCALAR
    issues: int = 0
    latency: int = 0
    accumulator: Value | None = None  # An operand that is read late,
    accumulate_latency: int = 0  # only this long before the result.
    preparation: tuple[tuple[Value, int], ...] = ()  # Moves that an operand needs first.
    macs: int = 0


LOADS = ("memref.load", "vector.load", "vector.transfer_read")
STORES = ("memref.store", "vector.store", "vector.transfer_write")
_RENAMINGS = """arith.bitcast arith.index_cast arith.index_castui vector.bitcast vector.shape_cast
    memref.cast memref.assume_alignment memref.collapse_shape memref.expand_shape"""
_NO_INSTRUCTION = """arith.constant ub.poison memref.alloca memref.get_global memref.view
    memref.subview memref.reinterpret_cast memref.dim cf.assert"""
RENAMINGS = frozenset(_RENAMINGS.split())
_FREE = RENAMINGS.union(_NO_INSTRUCTION.split())
_WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui")
_NARROWINGS = ("arith.truncf", "arith.trunci")
_SUMS = ("arith.addf", "arith.subf", "arith.negf")
_PRODUCTS = ("arith.mulf", "arith.muli", "vector.fma")
_LANE_BY_LANE = re.compile(r"arith\.(div|rem|ceildiv|floordiv|[su]itofp|fpto)\w*|math\.\w+")
_F32_PRODUCT_STEPS = 9  # Three bf16 parts of each operand.


def is_intrinsic(op: Operation) -> bool:
    return op.name == "func.call" and op.attributes["callee"].startswith("llvm.")


def instructions_of(op: Operation, generation: Generation) -> Instructions:
    if op.name in _FREE:
        return Instructions()
    if op.name in LOADS:
        count = _pieces(op.result.type, generation.memory_port_bits)
        count *= 1 if op.result.type.kind == "vector" else machines.LOAD_UNITS  # Only one can.
        return Instructions(Slot.LOAD, count, LOAD_LATENCY)
    if op.name in STORES:
        return Instructions(
            Slot.STORE, _pieces(op.operands[0].type, generation.memory_port_bits), 1
        )
    if op.name == "vector.contract":
        return _contract(op, generation)
    if is_intrinsic(op):
        return _intrinsic(op, generation)
    if op.name.partition(".")[0] not in ("arith", "math", "vector", "index") or not op.results:
        raise DesignError(f"the timing model does not support {op.name}", op.line)
    if any(value.type.kind == "vector" for value in (*op.operands, *op.results)):
        return _vector(op, generation)
    return _scalar(op)


def _pieces(type_: Type, bits: int = REGISTER_BITS) -> int:
    return -(-type_.count * type_.bits // bits)


def _scalar(op: Operation) -> Instructions:
    if op.name in ("arith.extui", "arith.extsi", "arith.trunci"):
        return Instructions()  # A load extends, and a store truncates.
    on_floats = op.name != "arith.select" and any(value.type.is_float for value in op.operands)
    if on_floats or _LANE_BY_LANE.fullmatch(op.name):
        return Instructions(Slot.SCALAR, machines.EMULATED_CYCLES, machines.EMULATED_CYCLES)
    return Instructions(Slot.SCALAR, 1, 2 if op.name == "arith.muli" else 1)


def _vector(op: Operation, generation: Generation) -> Instructions:
    result = op.result.type
    if op.name in _WIDENINGS:
        return Instructions(Slot.MOVE, _pieces(op.operands[0].type), CONVERT_LATENCY)
    if op.name in _NARROWINGS:
        return _narrowing(result, generation)
    if op.name in _SUMS:
        count = -(-result.count // generation.lanes_multiplied)
        made = _accumulating(count, 1, op.operands[0], result.is_float)
        return _through_accumulator(made, op.operands) if result.element == "bf16" else made
    if op.name in _PRODUCTS:
        count = -(-result.count // generation.lanes_multiplied)
        wide = all(x.type.element == "f32" and not _is_widened(x) for x in op.operands[:2])
        total = op.operands[2] if op.name == "vector.fma" else None
        steps = _F32_PRODUCT_STEPS if wide else 1
        made = _accumulating(count, steps, total, result.is_float)._replace(macs=result.count)
        return _through_accumulator(made, op.operands[2:]) if result.element == "bf16" else made
    if _LANE_BY_LANE.fullmatch(op.name):
        cycles = result.count * machines.EMULATED_CYCLES
        return Instructions(Slot.SCALAR, cycles, cycles)
    if op.name == "vector.reduction":  # A shift and a sum for each halving.
        halvings = (op.operands[0].type.count - 1).bit_length()
        each = 1 + (machines.VECTOR_LATENCY if result.is_float else 1)
        return Instructions(Slot.MOVE, 2 * halvings, halvings * each)
    count = max(_pieces(value.type) for value in (op.result, *op.operands[:1]))
    return Instructions(Slot.MOVE, count, 1)


def _through_accumulator(made: Instructions, widened: Sequence[Value]) -> Instructions:
    """Arithmetic on bf16 is done in f32: what is added is widened, and the result narrowed."""
    return made._replace(
        latency=made.latency + CONVERT_LATENCY * (1 + bool(widened)),
        accumulator=None,
        preparation=tuple((value, _pieces(value.type)) for value in widened),
    )


def _is_widened(value: Value) -> bool:
    return value.owner is not None and value.owner.name == "arith.extf"


def _narrowing(result: Type, generation: Generation) -> Instructions:
    """The path out of an accumulator belongs to the store unit."""
    return Instructions(Slot.STORE, _pieces(result, generation.memory_port_bits), CONVERT_LATENCY)


def _accumulating(count: int, steps: int, total: Value | None, is_float: bool) -> Instructions:
    """`count` accumulators, each of which takes `steps` instructions in a row."""
    each = machines.FLOAT_ACCUMULATE_LATENCY if is_float else machines.INTEGER_ACCUMULATE_LATENCY
    latency = machines.VECTOR_LATENCY + (steps - 1) * each
    return Instructions(Slot.VECTOR, count * steps, latency, total, steps * each)


def _contract(op: Operation, generation: Generation) -> Instructions:
    left, right, total = op.operands
    while left.owner and left.owner.name in _WIDENINGS:
        left = left.owner.operands[0]
    rows, columns = total.type.sizes if len(total.type.sizes) == 2 else (0, 0)
    depth = left.type.count // max(rows, 1)
    product = generation.products.get((left.type.bits, rows, depth, columns))
    if product is None:
        target = generation.target.name
        raise DesignError(f"{target} has no product of {left.type} and {right.type}", op.line)
    return _accumulating(1, product.steps, total, total.type.is_float)._replace(
        preparation=((left, product.left_moves), (right, product.right_moves)),
        macs=rows * depth * columns,
    )


def _intrinsic(op: Operation, generation: Generation) -> Instructions:
    name, result = op.attributes["callee"], op.result.type
    vectors = [value for value in op.operands if value.type.kind == "vector"]
    if product := re.search(r"\.(mac|msc|mul)\d*\.conf", name):
        total = None if product[1] == "mul" else vectors[-1]
        if ".bf." not in name:  # Matrices, of the largest shape that the target has.
            macs = max(m * k * n for _, m, k, n in generation.products)
            return _accumulating(1, 1, total, "BFP" in name)._replace(macs=macs)
        lanes = result.bytes // 4
        count = -(-lanes // generation.lanes_multiplied)
        return _accumulating(count, 1, total, True)._replace(macs=lanes)
    if re.search(r"accfloat\.(add|sub|neg)|(add|sub)\.accfloat", name):
        return _accumulating(1, 1, vectors[0], True)
    if name.endswith(".srs") or "accfloat.to." in name:
        return _narrowing(result if result.kind == "vector" else vectors[0].type, generation)
    if name.endswith((".ups", "accfloat")):
        return Instructions(Slot.MOVE, _pieces(vectors[0].type), CONVERT_LATENCY)
    if re.search(r"\.(concat|ext|set)\.", name):
        return Instructions()  # These only name a part of a register.
    return Instructions(Slot.MOVE, _pieces(result) if result.kind == "vector" else 1, 1)
