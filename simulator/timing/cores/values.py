"""LLVM code for the integers and addresses that steer a core. A memref is just its address."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from npuc.dialect.generic.tree import Operation, Type
from npuc.simulator.native.primitives import I64, call_named

_BINARY = {
    "addi": "add",
    "subi": "sub",
    "muli": "mul",
    "andi": "and_",
    "ori": "or_",
    "xori": "xor",
}
_SHIFTS = {"shli": "shl", "shrui": "lshr", "shrsi": "ashr"}
_EXTREMES = {"maxsi": "smax", "minsi": "smin", "maxui": "umax", "minui": "umin"}
_PREDICATES = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")
_FIRST_UNSIGNED_PREDICATE = 6
_DYNAMIC = -(2**63)  # In a list of static offsets.


def resized(builder: Any, value: Any, bits: int, signed: bool = False) -> Any:
    kind = ir.IntType(bits)
    if bits <= value.type.width:
        return builder.trunc(value, kind)
    return builder.sext(value, kind) if signed else builder.zext(value, kind)


def extreme(builder: Any, name: str, a: Any, b: Any) -> Any:
    return call_named(builder, f"llvm.{name}.i{a.type.width}", a.type, [a, b])


def integer_op(builder: Any, op: Operation, operands: Sequence[Any]) -> Any:
    """One of `control.INTEGER_OPS`. None of them traps, since operands may be meaningless."""
    name = op.name.removeprefix("arith.")
    if name in _BINARY:
        return getattr(builder, _BINARY[name])(*operands)
    if name in _SHIFTS:
        value, count = operands
        count = builder.urem(count, count.type(count.type.width))
        return getattr(builder, _SHIFTS[name])(value, count)
    if name in _EXTREMES:
        return extreme(builder, _EXTREMES[name], *operands)
    if name == "select":
        return builder.select(*operands)
    if name == "cmpi":
        predicate = op.attributes["predicate"]
        signed = predicate < _FIRST_UNSIGNED_PREDICATE
        compare = builder.icmp_signed if signed else builder.icmp_unsigned
        return compare(_PREDICATES[predicate], *operands)
    if len(operands) == 1:
        return resized(builder, operands[0], op.result.type.bits, name in ("extsi", "index_cast"))
    return _divide(builder, name, *operands)


def _divide(builder: Any, name: str, a: Any, b: Any) -> Any:
    signed, zero, one = name.endswith("si"), a.type(0), a.type(1)
    traps = builder.icmp_signed("==", b, zero)
    if signed:
        lowest = builder.icmp_signed("==", a, a.type(-(1 << a.type.width - 1)))
        traps = builder.or_(traps, builder.and_(lowest, builder.icmp_signed("==", b, a.type(-1))))
    b = builder.select(traps, one, b)
    quotient = builder.sdiv(a, b) if signed else builder.udiv(a, b)
    rest = builder.sub(a, builder.mul(quotient, b))
    if name.startswith(("rem", "div")):
        return rest if name.startswith("rem") else quotient
    rounds = builder.icmp_signed("!=", rest, zero)
    if signed:
        side = "<" if name == "floordivsi" else ">="
        rounds = builder.and_(rounds, builder.icmp_signed(side, builder.xor(a, b), zero))
    step = builder.select(rounds, a.type(-1) if name == "floordivsi" else one, zero)
    return builder.add(quotient, step)


def element_address(builder: Any, memref: Type, base: Any, indices: Sequence[Any]) -> Any:
    dense = [math.prod(memref.sizes[axis + 1 :]) for axis in range(len(memref.shape))]
    for index, stride in zip(indices, memref.strides or dense, strict=False):
        base = builder.add(base, builder.mul(index, I64((stride or 0) * memref.element_bytes)))
    return base


def view_address(builder: Any, op: Operation, operands: Sequence[Any]) -> Any:
    """Where a memref that is made from another starts."""
    source = op.operands[0].type
    if op.name == "arith.select":
        return builder.select(*operands)
    if op.name == "memref.view":
        return builder.add(operands[0], operands[1])
    dynamic = iter(operands[1:])
    static = op.attributes.get("static_offsets", ())
    offsets = [next(dynamic) if offset == _DYNAMIC else I64(offset) for offset in static]
    if op.name == "memref.reinterpret_cast":
        return builder.add(operands[0], builder.mul(offsets[0], I64(source.element_bytes)))
    return element_address(builder, source, operands[0], offsets)
