"""Arithmetic on sizes and offsets, which folds what is known at compile time."""

from npuc.dialect import ops
from npuc.dialect.evaluation.control import INTEGER_OPS, PREDICATES
from npuc.dialect.mlir import arith, ir
from npuc.dialect.tensors import Size, constant_of, index, producer
from npuc.passes.rewriting import same_block, users


def add(a: Size, b: Size) -> Size:
    left, right = constant_of(a), constant_of(b)
    if left is not None and right is not None:
        return left + right
    if left == 0 or right == 0:
        return b if left == 0 else a
    return arith.addi(index(a), index(b))


def multiply(a: Size, factor: int) -> Size:
    known = constant_of(a)
    if known is not None:
        return known * factor
    return a if factor == 1 else arith.muli(a, index(factor))


def divide(a: Size, divisor: int) -> Size:
    """Rounds down. A product by the divisor gives its other factor back, as the same value."""
    if isinstance(a, int):
        return a // divisor
    op = producer(a)
    if isinstance(op, arith.MulIOp):
        for kept, factor in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
            if constant_of(factor) == divisor:
                return kept
    return arith.floordivsi(a, index(divisor))


def fold(name: str, a: Size, b: Size) -> Size:
    """The op of `arith` with this name, on indices or on conditions. A known condition is 0 or
    1.
    """
    left, right = constant_of(a), constant_of(b)
    if left is not None and right is not None:
        return int(INTEGER_OPS[f"arith.{name}"](left, right))
    if right is not None and right == _NEUTRAL.get(name):
        return a
    if left is not None and left == _NEUTRAL.get(name) and name not in ("subi", "floordivsi"):
        return b
    if (name in ("muli", "andi") and 0 in (left, right)) or (name == "subi" and equal(a, b)):
        return 0
    if name in ("minsi", "maxsi") and equal(a, b):
        return a
    typed = _condition if name in ("andi", "ori", "xori") else index
    return getattr(arith, name)(typed(a), typed(b))


_NEUTRAL = {"addi": 0, "subi": 0, "muli": 1, "floordivsi": 1, "ori": 0, "andi": 1}


def compare(predicate: arith.CmpIPredicate, a: Size, b: Size) -> Size:
    left, right = constant_of(a), constant_of(b)
    if left is not None and right is not None:
        return int(PREDICATES[predicate](left, right))
    return arith.cmpi(predicate, index(a), index(b))


def choose(condition: Size, a: Size, b: Size) -> Size:
    if (known := constant_of(condition)) is not None or equal(a, b):
        return b if known == 0 else a
    return arith.select(condition, index(a), index(b))


def _condition(value: Size) -> ir.Value:
    return (
        arith.constant(ir.IntegerType.get_signless(1), value) if isinstance(value, int) else value
    )


def equal(a: Size, b: Size) -> bool:
    """Whether the two are known to be equal."""
    known = constant_of(a)
    return bool(a == b) or (known is not None and known == constant_of(b))


def checked_equal(a: Size, b: Size, at: ir.OpView) -> bool:
    """Whether an `npu.require` earlier in the block of `at` has found the two equal."""
    a, b = (b, a) if isinstance(a, int) else (a, b)
    return not isinstance(a, int) and any(
        isinstance(check, ops.RequireOp)
        and check.operands[0] == test.result
        and same_block(check, at)
        and check.is_before_in_block(at)
        for test in users(a)
        if isinstance(test, arith.CmpIOp)
        and ir.IntegerAttr(test.predicate).value == arith.CmpIPredicate.eq
        and equal(test.rhs if test.lhs == a else test.lhs, b)
        for check in users(test.result)
    )
