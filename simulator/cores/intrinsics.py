"""What the targets' intrinsics do. To add one, register a function under its name's pattern.

Signatures are in mlir-aie's XLLVMAIE2IntrOps.td. An accumulator that it types as i64 may hold
f32 or i32 lanes, so each function views its operands as what they are.
"""

import re
from typing import Any

import numpy as np
from llvmlite import ir

from npuc.dialect.generic.tree import Operation, Value
from npuc.dialect.target import AIE2
from npuc.dialect.vector_unit import ASSUME, BFP16_8X8_8X8T
from npuc.simulator.cores import lanes, sums
from npuc.simulator.cores.emitter import Emitter, Lowerings, llvm_type, unsupported
from npuc.simulator.cores.lanes import F32, I16, pick, splat, view
from npuc.simulator.cores.products import bf16_product, block_float_product, byte_product
from npuc.simulator.engine.state import Fault
from npuc.simulator.native.primitives import I1, I8, I32

PREFIX = "llvm."
_INTRINSICS = Lowerings()

# The modes of `vshuffle`, in the order of their numbers in llvm-aie's headers. Each transposes
# matrices of `bits`_`rows`x`columns`, or reverses rows of a `flip`. The last eight are npu2's.
_SHUFFLES = """
    8_64x2_lo 8_64x2_hi 16_32x2_lo 16_32x2_hi 32_16x2_lo 32_16x2_hi 64_8x2_lo 64_8x2_hi
    128_4x2_lo 128_4x2_hi 256_2x2_lo 256_2x2_hi 128_2x4_lo 128_2x4_hi 64_2x8_lo 64_2x8_hi
    32_2x16_lo 32_2x16_hi 16_2x32_lo 16_2x32_hi 8_2x64_lo 8_2x64_hi 512_1x2_lo 512_1x2_hi
    16_16x4_lo 16_16x4_hi 16_4x16_lo 16_4x16_hi 16_8x4 16_4x8 32_8x4_lo 32_8x4_hi
    32_4x8_lo 32_4x8_hi 32_4x4 8_8x8 8_16x4 8_4x16 16_1x2_flip 16_4x4
    16_4x2 16_2x4 16_8x2 16_2x8 16_16x2 16_2x16 8_8x4 8_4x8
    32_8x2 32_2x8 64_4x2 64_2x4 16_8x8_lo 16_8x8_hi 32_1x16_flip 8_1x4_flip
""".split()  # noqa: SIM905
_NPU1_SHUFFLES = 48


def _pairing(accumulator: int, multiplier: int, variant: int) -> int:
    """The fields of a control word that say how lanes pair up, as Peano's headers place them."""
    return accumulator << 1 | multiplier << 3 | variant << 5


_LANE_BY_LANE, _MATRIX_4X8X4, _MATRIX_OF_BYTES = (
    _pairing(2, 3, 1),
    _pairing(2, 3, 0),
    _pairing(0, 1, 0),
)
_LEFT_SIGNED = 1 << 9
_ZERO_TOTAL, _NEGATE_PRODUCT, _NEGATE_TOTAL, _SIGNS = 1, 1 << 11, 1 << 12, 3 << 8


def lower_intrinsic(e: Emitter, op: Operation) -> Any:
    callee = op.attributes["callee"]
    name = callee.removeprefix(f"{PREFIX}{e.mode.target.architecture}.")
    for pattern, lowering in _INTRINSICS.items():
        if re.fullmatch(pattern, name):
            result = lowering(e, op)
            return (
                e.builder.bitcast(result, llvm_type(op.result.type)) if result is not None else None
            )
    raise unsupported(op, f"{callee} on {e.mode.target.name}")


@_INTRINSICS.of(ASSUME)
def _assume(e: Emitter, op: Operation) -> None:
    e.require(e.value(op.operands[0]), op, Fault.CORE_ASSERTION)


@_INTRINSICS.of(r"set\.ctrl\.reg")
def _set_register(e: Emitter, op: Operation) -> None:
    """`mode_of` has read it."""
    if e.pause is None:
        raise unsupported(op, "setting a control register in a function")


@_INTRINSICS.of(r"vmax\.lt32", r"vmin\.ge32")
def _extreme(e: Emitter, op: Operation) -> None:
    """It gives the extreme, and a bit for each lane in which the second operand was chosen."""
    b, (x, y, _) = e.builder, e.operands(op)
    e.count_arithmetic(op, op.result.type)
    compare = b.icmp_signed if e.constant(op, 2) else b.icmp_unsigned
    chosen = compare("<" if ".vmax." in op.attributes["callee"] else ">=", x, y)
    e.define(op.results[0], b.select(chosen, y, x))
    e.define(op.results[1], b.zext(b.bitcast(chosen, I16), I32))


@_INTRINSICS.of("vsel32")
def _select(e: Emitter, op: Operation) -> Any:
    b, (x, y, bits) = e.builder, e.operands(op)
    return b.select(b.bitcast(b.trunc(bits, I16), ir.VectorType(I1, x.type.count)), y, x)


@_INTRINSICS.of(r"I512\.I512\.ACC1024\.acc32\.mac\.conf", r"I512\.I512\.ACC2048\.mac\.conf")
def _multiply_bytes(e: Emitter, op: Operation) -> Any:
    b, (x, y, total, _), control = e.builder, e.operands(op), e.constant(op, -1)
    if control & ~_SIGNS != _MATRIX_OF_BYTES:
        raise unsupported(op, f"a product of integers with the control word {control}")
    total = view(b, total, I32)
    e.count_macs(8 * total.type.count)
    x, y = (
        lanes.resize(b, view(b, factor, I8), 32, bool(control & sign))
        for factor, sign in ((x, _LEFT_SIGNED), (y, _SIGNS - _LEFT_SIGNED))
    )
    return byte_product(b, x, y, total)


@_INTRINSICS.of(r"set\.I512\.I256")
def _set_half(e: Emitter, op: Operation) -> Any:
    """The other half is undefined."""
    half = e.value(op.operands[0])
    halves = [half, splat(half.type, 0x5A5A5A5A)]
    return lanes.join(e.builder, halves[::-1] if e.constant(op, 1) else halves)


@_INTRINSICS.of("vshuffle")
def _shuffle(e: Emitter, op: Operation) -> Any:
    mode = e.constant(op, 2)
    if not 0 <= mode < (_NPU1_SHUFFLES if e.mode.target.architecture == AIE2 else len(_SHUFFLES)):
        raise unsupported(op, f"shuffle mode {mode} on {e.mode.target.name}")
    bits, rows, columns = map(int, re.findall(r"\d+", _SHUFFLES[mode]))
    width = min(bits, 64)
    matrices = np.arange(1024 // width).reshape(-1, rows, columns, bits // width)
    flips = _SHUFFLES[mode].endswith("flip")
    low, high = (matrices[:, :, ::-1] if flips else matrices.swapaxes(1, 2)).reshape(2, -1)
    first, second = (view(e.builder, x, ir.IntType(width)) for x in e.operands(op)[:2])
    return pick(e.builder, first, high if _SHUFFLES[mode].endswith("hi") else low, second)


@_INTRINSICS.of(r"vshift\.(I512\.I512|bf512\.bf512)")
def _shift_bytes(e: Emitter, op: Operation) -> Any:
    if e.constant(op, 2):
        raise unsupported(op, "vshift with a step")
    first, second = (view(e.builder, x, I8) for x in e.operands(op)[:2])
    if (start := op.operands[3].constant) is not None:
        return pick(e.builder, first, range(start % 64, start % 64 + 64), second)
    b, both = e.builder, lanes.join(e.builder, [first, second])
    b.store(both, cell := e.local(both.type))
    return b.load(
        e.pointer(cell, b.and_(e.value(op.operands[3]), I32(63))), align=1, typ=first.type
    )


def _accumulator(op: Operation) -> tuple[int, int]:
    """The lanes, and the bits of each, that the name gives."""
    name = op.attributes["callee"]
    count, bits = (re.findall(rf"\.{mark}(\d+)\.", name)[0] for mark in ("v", "acc"))
    return int(count), int(bits)


def _amount(e: Emitter, shift: Any, count: int, bits: int) -> Any:
    amount = lanes.resize(e.builder, e.builder.and_(shift, I32(bits - 1)), bits, signed=False)
    return lanes.broadcast(e.builder, amount, count)


@_INTRINSICS.of(r"acc(32|64)\.v\d+\.I\d+\.ups")
def _shift_up(e: Emitter, op: Operation) -> Any:
    (source, shift, _), (count, bits) = e.operands(op), _accumulator(op)
    e.pending["vector_elements"] += count
    wide = lanes.resize(e.builder, source, bits, bool(e.constant(op, 2)))
    return e.builder.shl(wide, _amount(e, shift, count, bits))


@_INTRINSICS.of(r"I\d+\.v\d+\.acc(32|64)\.srs")
def _shift_down(e: Emitter, op: Operation) -> Any:
    b, (source, shift, _), (count, bits) = e.builder, e.operands(op), _accumulator(op)
    e.pending["vector_elements"] += count
    wide = view(b, source, ir.IntType(bits))
    result = lanes.shift_round(b, wide, _amount(e, shift, count, bits), e.mode.rounding)
    if e.mode.saturates:
        result = lanes.saturate(b, result, op.result.type.bits, bool(e.constant(op, 2)))
    return lanes.resize(b, result, op.result.type.bits, signed=True)


@_INTRINSICS.of(r"bf\.(mac|msc|mul)16\.conf", r"I\d+\.I\d+\.ACC\d+\.bf\.(mac|msc|mul)\.conf")
def _multiply_bf16(e: Emitter, op: Operation) -> Any:
    """Lane by lane, npu1 adds two products to each total: those of lanes i and i + 16."""
    b, (x, y, *initial, _) = e.builder, e.operands(op)
    control, count = e.constant(op, -1), op.result.type.bytes // 4
    if bool(control & _NEGATE_PRODUCT) != ("msc" in op.attributes["callee"]):
        x = b.xor(x, splat(x.type, 0x8000))
    total = splat(ir.VectorType(F32, count), 0.0)
    if initial and not control & _ZERO_TOTAL:
        total = view(b, initial[0], F32)
    if control & _NEGATE_TOTAL:
        total = b.fneg(total)
    pairing = control & ~(_ZERO_TOTAL | _NEGATE_PRODUCT | _NEGATE_TOTAL | _SIGNS)
    if pairing == _MATRIX_4X8X4 and e.mode.target.architecture == AIE2:
        e.count_macs(4 * 8 * 4)
        return bf16_product(e, x, y, total)
    if pairing != _LANE_BY_LANE or count > x.type.count:
        raise unsupported(op, f"{op.attributes['callee']} with the control word {control}")
    if initial and _is_running_sum(op.operands[2]):
        e.count_macs(count * (2 if e.mode.target.architecture == AIE2 else 1))
    else:
        e.count_arithmetic(op, op.result.type)
    starts = (0, count) if e.mode.target.architecture == AIE2 else (0,)
    parts = [range(start, start + count) for start in starts]
    return sums.multiply_add(b, total, *(pick(b, z, part) for part in parts for z in (x, y)))


def _is_running_sum(total: Value) -> bool:
    """Whether a loop carries this total as floats. Other such products only make up an f32 one."""
    while total.owner is not None and total.owner.operands:
        is_product = ".mac" in total.owner.attributes.get("callee", "")
        if not is_product and total.owner.name != "vector.bitcast":
            return False
        total = total.owner.operands[2 if is_product else 0]
    return total.owner is None and total.type.is_float


@_INTRINSICS.of(r"v64accfloat\.to\.v64bfp16ebs8")
def _to_block_floats(e: Emitter, op: Operation) -> None:
    e.count_arithmetic(op, op.result.type)
    parts = lanes.to_block_floats(e.builder, e.value(op.operands[0]), e.mode.rounding)
    for value, part in zip(op.results, parts, strict=True):
        e.define(value, part)


@_INTRINSICS.of(r"BFP576\.BFP576\.ACC2048\.mac\.conf")
def _multiply_block_floats(e: Emitter, op: Operation) -> Any:
    if (control := e.constant(op, -1)) != BFP16_8X8_8X8T:
        raise unsupported(op, f"a BFP16 product with the control word {control}")
    *factors, total, _ = e.operands(op)
    e.count_macs(8 * 8 * 8)
    return block_float_product(e.builder, factors[:2], factors[2:], view(e.builder, total, F32))


@_INTRINSICS.of(r"(add|sub)\.accfloat", r"ACC2048\.accfloat\.(add|sub)\.conf")
def _add_floats(e: Emitter, op: Operation) -> Any:
    if e.constant(op, 2) not in (
        _LANE_BY_LANE,
        _MATRIX_4X8X4,
        0,
    ):  # A sum has no pairing to choose.
        raise unsupported(op, f"an addition with the control word {e.constant(op, 2)}")
    x, y = (view(e.builder, z, F32) for z in e.operands(op)[:2])
    e.pending["vector_elements"] += x.type.count
    y = e.builder.fneg(y) if "sub" in op.attributes["callee"] else y
    return sums.add(e.builder, x, y)


@_INTRINSICS.of(r"v\d+accfloat\.to\.v\d+bf16")
def _narrow(e: Emitter, op: Operation) -> Any:
    e.count_arithmetic(op, op.result.type)
    return lanes.narrow(e.builder, view(e.builder, e.value(op.operands[0]), F32), e.mode.rounding)


@_INTRINSICS.of(r"v\d+bf16\.to\.v\d+accfloat")
def _widen(e: Emitter, op: Operation) -> Any:
    e.count_arithmetic(op, op.operands[0].type)
    return lanes.widen(e.builder, view(e.builder, e.value(op.operands[0]), I16))


@_INTRINSICS.of(r"unpack\.I(512|1024)\.I8\.I4")
def _unpack_nibbles(e: Emitter, op: Operation) -> Any:
    b, source = e.builder, e.value(op.operands[0])
    four, count = splat(source.type, 4), source.type.count
    down = b.ashr if e.constant(op, 1) else b.lshr
    order = (i // 2 + i % 2 * count for i in range(2 * count))
    return pick(b, down(b.shl(source, four), four), order, down(source, four))


@_INTRINSICS.of(r"vbroadcast(8|16|32)\.(I|bf)512")
def _broadcast(e: Emitter, op: Operation) -> Any:
    type_ = op.result.type
    scalar = lanes.resize(e.builder, e.value(op.operands[0]), type_.bits, signed=False)
    return lanes.broadcast(e.builder, scalar, type_.count)


@_INTRINSICS.of(r"concat\.\w+\.\w+")
def _concatenate(e: Emitter, op: Operation) -> Any:
    return lanes.join(e.builder, e.operands(op))


@_INTRINSICS.of(r"ext\.\w+\.\w+")
def _extract_part(e: Emitter, op: Operation) -> Any:
    count = op.result.type.count
    start = e.constant(op, 1) * count
    return pick(e.builder, e.value(op.operands[0]), range(start, start + count))
