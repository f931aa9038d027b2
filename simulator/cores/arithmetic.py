"""The `arith` and `math` ops."""

from typing import Any

from llvmlite import ir

from npuc.dialect.generic.tree import Operation, Type, Value
from npuc.dialect.target import AIE2
from npuc.simulator.cores import lanes, sums
from npuc.simulator.cores.emitter import Emitter, Lowerings, llvm_type, unsupported
from npuc.simulator.cores.grouping import narrow_source
from npuc.simulator.cores.lanes import F32, apply, like, splat
from npuc.simulator.engine.state import Fault
from npuc.simulator.native.primitives import call_named

LOWERINGS = Lowerings()

_INTEGER = {
    "addi": "add",
    "subi": "sub",
    "muli": "mul",
    "andi": "and_",
    "ori": "or_",
    "xori": "xor",
}
_EXTREMES = {"maxsi": "smax", "minsi": "smin", "maxui": "umax", "minui": "umin"}
_SHIFTS = {"shli": "shl", "shrui": "lshr", "shrsi": "ashr"}
_DIVISIONS = ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi")
_FLOAT = {"addf": "fadd", "subf": "fsub", "mulf": "fmul", "divf": "fdiv"}
_FLOAT_FUNCTIONS = {
    "arith.maximumf": "maximum",
    "arith.minimumf": "minimum",
    "arith.maxnumf": "maxnum",
    "arith.minnumf": "minnum",
    "math.absf": "fabs",
    "math.fma": "fma",
}
_INTEGER_PREDICATES = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")
_FIRST_UNSIGNED = 6
_FLOAT_PREDICATES = ("false", "==", ">", ">=", "<", "<=", "!=", "ord")
_FLOAT_PREDICATES_UNORDERED = ("==", ">", ">=", "<", "<=", "!=", "uno", "true")


def _named(table: Any) -> list[str]:
    return [f"arith.{name}" for name in table]


def _short(op: Operation) -> str:
    return op.name.partition(".")[2]


def _miscompiled(op: Operation, what: str) -> Exception:
    return unsupported(op, f"{what}, which mlir-aie compiles to something else,")


def float_of(e: Emitter, op: Operation, value: Value) -> Any:
    """The value in f32, or in f64 if that is its type."""
    if value.type.element == "f16":
        raise _miscompiled(op, "f16 arithmetic")
    result = e.value(value)
    return lanes.widen(e.builder, result) if value.type.element == "bf16" else result


def float_to(e: Emitter, op: Operation, result: Any, type_: Type) -> Any:
    if type_.element == "f16":
        raise _miscompiled(op, "f16 arithmetic")
    if type_.element == "f64":
        return e.builder.fpext(result, llvm_type(type_))
    result = e.builder.fptrunc(result, like(result, F32))
    return lanes.narrow(e.builder, result, e.mode.rounding) if type_.element == "bf16" else result


@LOWERINGS.of(*_named(_INTEGER))
def _integer(e: Emitter, op: Operation) -> Any:
    e.count_arithmetic(op, op.result.type)
    return getattr(e.builder, _INTEGER[_short(op)])(*e.operands(op))


@LOWERINGS.of(*_named(_EXTREMES))
def _extreme(e: Emitter, op: Operation) -> Any:
    if op.name.endswith("ui") and op.result.type.kind == "vector":
        raise _miscompiled(op, f"{op.name} of vectors")
    e.count_arithmetic(op, op.result.type)
    return apply(e.builder, _EXTREMES[_short(op)], *e.operands(op))


@LOWERINGS.of(*_named(_SHIFTS))
def _shift(e: Emitter, op: Operation) -> Any:
    if op.name == "arith.shrsi" and op.result.type.text == "i32":
        raise _miscompiled(op, "arith.shrsi of an i32")
    e.count_arithmetic(op, op.result.type)
    value, amount = e.operands(op)
    amount = apply(e.builder, "umin", amount, splat(amount.type, op.result.type.bits - 1))
    return getattr(e.builder, _SHIFTS[_short(op)])(value, amount)


@LOWERINGS.of(*_named(_DIVISIONS))
def _divide(e: Emitter, op: Operation) -> Any:
    if op.result.type.kind == "vector":
        raise unsupported(op, f"{op.name} of vectors")
    e.count_arithmetic(op, op.result.type)
    b, name = e.builder, _short(op)
    x, y = e.operands(op)
    zero = x.type(0)
    good = b.icmp_signed("!=", y, zero)
    if name.endswith("si"):
        lowest = b.icmp_signed("==", x, x.type(1 << x.type.width - 1))
        good = b.and_(good, b.not_(b.and_(lowest, b.icmp_signed("==", y, x.type(-1)))))
    e.require(good, op, Fault.CORE_DIVISION)
    if name.endswith("ui"):
        return b.udiv(x, y) if name == "divui" else b.urem(x, y)
    quotient, rest = b.sdiv(x, y), b.srem(x, y)
    if name in ("divsi", "remsi"):
        return quotient if name == "divsi" else rest
    beyond = b.icmp_signed("<" if name == "floordivsi" else ">=", b.xor(rest, y), zero)
    step = b.zext(b.and_(b.icmp_signed("!=", rest, zero), beyond), x.type)
    return b.sub(quotient, step) if name == "floordivsi" else b.add(quotient, step)


@LOWERINGS.of("arith.cmpi")
def _compare_integers(e: Emitter, op: Operation) -> Any:
    predicate, type_ = op.attributes["predicate"], op.operands[0].type
    if predicate >= _FIRST_UNSIGNED and type_.kind == "vector":
        raise _miscompiled(op, "an unsigned comparison of vectors")
    e.count_arithmetic(op, type_)
    compare = e.builder.icmp_unsigned if predicate >= _FIRST_UNSIGNED else e.builder.icmp_signed
    return compare(_INTEGER_PREDICATES[predicate], *e.operands(op))


@LOWERINGS.of("arith.cmpf")
def _compare_floats(e: Emitter, op: Operation) -> Any:
    e.count_arithmetic(op, op.operands[0].type)
    unordered, number = divmod(op.attributes["predicate"], len(_FLOAT_PREDICATES))
    operands = [float_of(e, op, operand) for operand in op.operands]
    if unordered:
        return e.builder.fcmp_unordered(_FLOAT_PREDICATES_UNORDERED[number], *operands)
    return e.builder.fcmp_ordered(_FLOAT_PREDICATES[number], *operands)


@LOWERINGS.of("arith.select")
def _select(e: Emitter, op: Operation) -> Any:
    return e.builder.select(*e.operands(op))


@LOWERINGS.of(*_named(_FLOAT), *_FLOAT_FUNCTIONS, "arith.negf", "vector.fma")
def _float(e: Emitter, op: Operation) -> Any:
    operands = [float_of(e, op, operand) for operand in op.operands]
    e.count_arithmetic(op, op.result.type)
    if op.name == "vector.fma":  # Not among the MACs: an f32 multiply is made of these.
        result = _fused(e, op, operands[2])
    elif _short(op) in ("addf", "subf") and op.result.type.element != "f64":
        x, y = operands
        result = sums.add(e.builder, x, e.builder.fneg(y) if _short(op) == "subf" else y)
    elif op.name in _FLOAT_FUNCTIONS:
        result = apply(e.builder, _FLOAT_FUNCTIONS[op.name], *operands)
    else:
        result = getattr(e.builder, _FLOAT.get(_short(op), "fneg"))(*operands)
    return float_to(e, op, result, op.result.type)


def _fused(e: Emitter, op: Operation, total: Any) -> Any:
    """mlir-aie has a `vector.fma` only for factors of bf16."""
    factors = [narrow_source(value)[0] for value in op.operands[:2]]
    if any(factor.type.element != "bf16" for factor in factors):
        raise _miscompiled(op, "vector.fma with a factor that is not bf16")
    first = [e.value(factor) for factor in factors]
    second = [factor.type(None) for factor in first] if e.mode.target.architecture == AIE2 else []
    return sums.multiply_add(e.builder, total, *first, *second)


@LOWERINGS.of("arith.extf", "arith.truncf")
def _convert_float(e: Emitter, op: Operation) -> Any:
    e.count_arithmetic(op, op.result.type)
    return float_to(e, op, float_of(e, op, op.operands[0]), op.result.type)


@LOWERINGS.of("arith.extsi", "arith.extui", "arith.index_cast", "arith.index_castui")
def _resize(e: Emitter, op: Operation) -> Any:
    return lanes.resize(
        e.builder, e.value(op.operands[0]), op.result.type.bits, not op.name.endswith("ui")
    )


@LOWERINGS.of("arith.trunci")
def _truncate(e: Emitter, op: Operation) -> Any:
    """A vector leaves through an accumulator, so it saturates if the core is set to."""
    (value,), bits = e.operands(op), op.result.type.bits
    source = op.operands[0].owner
    if op.result.type.kind == "vector" and source and source.name == "arith.shrsi":
        raise _miscompiled(op, "arith.trunci of arith.shrsi")
    if op.result.type.kind == "vector" and e.mode.saturates:
        value = lanes.saturate(e.builder, value, bits, signed=True)
    return lanes.resize(e.builder, value, bits, signed=True)


@LOWERINGS.of("arith.sitofp", "arith.uitofp")
def _integer_to_float(e: Emitter, op: Operation) -> Any:
    (value,), type_ = e.operands(op), op.result.type
    e.pending["scalar_elements"] += type_.count  # The targets convert one lane at a time.
    wide = llvm_type(type_) if type_.element == "f64" else like(value, F32)
    return float_to(e, op, getattr(e.builder, _short(op))(value, wide), type_)


@LOWERINGS.of("arith.fptosi", "arith.fptoui")
def _float_to_integer(e: Emitter, op: Operation) -> Any:
    e.pending["scalar_elements"] += op.result.type.count
    value, type_ = float_of(e, op, op.operands[0]), llvm_type(op.result.type)
    prefix = f"v{type_.count}" if isinstance(type_, ir.VectorType) else ""
    suffixes = [prefix + lanes.element_of(t).intrinsic_name for t in (type_, value.type)]
    return call_named(e.builder, f"llvm.{_short(op)}.sat.{'.'.join(suffixes)}", type_, [value])


@LOWERINGS.of("arith.bitcast", "vector.bitcast", "vector.shape_cast")
def _bitcast(e: Emitter, op: Operation) -> Any:
    return e.builder.bitcast(*e.operands(op), llvm_type(op.result.type))


@LOWERINGS.of("ub.poison")
def _poison(e: Emitter, op: Operation) -> Any:
    return llvm_type(op.result.type)(None)
