"""Arithmetic on sizes and offsets, which folds what is known at compile time."""

from npuc.dialect.mlir import arith
from npuc.dialect.tensors import Size, constant_of, index, producer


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


def equal(a: Size, b: Size) -> bool:
    """Whether the two are known to be equal."""
    known = constant_of(a)
    return bool(a == b) or (known is not None and known == constant_of(b))
