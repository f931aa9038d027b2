"""Python's operators on compile-time values, run-time integers and tensors."""

import ast
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from npuc.compiler import limits
from npuc.compiler.symbolic import arithmetic, scalars
from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.integers import (
    Condition,
    Integer,
    Polynomial,
    Truth,
    all_of,
    any_of,
    negation,
    product,
)
from npuc.compiler.symbolic.scalars import describe
from npuc.compiler.symbolic.tensor import Tensor, copy
from npuc.dialect.arguments import find_dtype
from npuc.dialect.dtypes import DType
from npuc.dialect.errors import NpuError
from npuc.dialect.structures import leaves

RUN_TIME = (Tensor, Polynomial, Condition)


class Operator(NamedTuple):
    symbol: str
    python: Callable[..., Any]
    elementwise: str | None = None


OPERATORS: dict[type[ast.AST], Operator] = {
    ast.Add: Operator("+", operator.add, "add"),
    ast.Sub: Operator("-", operator.sub, "sub"),
    ast.Mult: Operator("*", operator.mul, "mul"),
    ast.Div: Operator("/", operator.truediv, "div"),
    ast.FloorDiv: Operator("//", operator.floordiv, "floordiv"),
    ast.Mod: Operator("%", operator.mod, "mod"),
    ast.Pow: Operator("**", operator.pow),
    ast.MatMult: Operator("@", operator.matmul),
    ast.BitAnd: Operator("&", operator.and_, "and"),
    ast.BitOr: Operator("|", operator.or_, "or"),
    ast.BitXor: Operator("^", operator.xor, "xor"),
    ast.LShift: Operator("<<", operator.lshift, "shift_left"),
    ast.RShift: Operator(">>", operator.rshift, "shift_right"),
    ast.Eq: Operator("==", operator.eq, "eq"),
    ast.NotEq: Operator("!=", operator.ne, "ne"),
    ast.Lt: Operator("<", operator.lt, "lt"),
    ast.LtE: Operator("<=", operator.le, "le"),
    ast.Gt: Operator(">", operator.gt, "gt"),
    ast.GtE: Operator(">=", operator.ge, "ge"),
    ast.USub: Operator("-", operator.neg, "neg"),
    ast.UAdd: Operator("+", operator.pos),
    ast.Invert: Operator("~", operator.invert, "not"),
}
_WHOLE = (ast.FloorDiv, ast.Mod, ast.BitXor, ast.LShift, ast.RShift)


def binary(b: Builder, kind: type[ast.AST], left: Any, right: Any) -> Any:
    """An arithmetic operator or a comparison."""
    if kind in (ast.Is, ast.IsNot):
        return (left is right) == (kind is ast.Is)
    if kind in (ast.In, ast.NotIn):
        found = _contains(b, right, left)
        return found if kind is ast.In else negation(found)
    entry = OPERATORS[kind]
    for operand in (left, right):
        _check_operand(operand)
    if kind in (ast.Eq, ast.NotEq) and not (_is_numeric(left) and _is_numeric(right)):
        equal = _equal(b, left, right)
        return equal if kind is ast.Eq else negation(equal)
    if not isinstance(left, RUN_TIME) and not isinstance(right, RUN_TIME):
        return _compile_time(b, entry, left, right)
    if kind is ast.MatMult:
        return arithmetic.matmul(b, left, right)
    if kind in (ast.BitAnd, ast.BitOr) and all(isinstance(v, Truth) for v in (left, right)):
        return (all_of if kind is ast.BitAnd else any_of)(left, right)
    if all(scalars.is_integer(value) or isinstance(value, Condition) for value in (left, right)):
        integers = (scalars.integer(b, value, "an operand") for value in (left, right))
        result = _on_integers(b, entry, *integers)
        if result is not None:
            return result
    if not (_is_numeric(left) and _is_numeric(right)):
        raise _unsupported(entry, left, right)
    if kind is ast.Pow:
        return arithmetic.power(b, left, right)
    if kind in (ast.FloorDiv, ast.Mod) and all(map(_is_whole_scalar, (left, right))):
        return _on_integers(b, entry, *(scalars.integer(b, v, "an operand") for v in (left, right)))
    assert entry.elementwise is not None
    if kind in _WHOLE and arithmetic.promote([left, right]).kind == "float":
        hint = "; use floor(x / y)" if kind in (ast.FloorDiv, ast.Mod) else ""
        raise NpuError(f"{_unsupported(entry, left, right).message}: it takes integers{hint}")
    return arithmetic.apply(b, entry.elementwise, left, right)


def unary(b: Builder, kind: type[ast.AST], operand: Any) -> Any:
    if kind is ast.Not:
        return negation(truth(b, operand))
    entry = OPERATORS[kind]
    _check_operand(operand)
    if not isinstance(operand, RUN_TIME):
        return _compile_time(b, entry, operand)
    if entry.elementwise is None:
        return copy(b, operand) if isinstance(operand, Tensor) and operand.rank else operand
    if isinstance(operand, Condition) and kind is ast.Invert:
        return negation(operand)
    if isinstance(operand, Condition) or scalars.is_integer(operand):
        return -scalars.integer(b, operand, "an operand") - (kind is ast.Invert)
    return arithmetic.apply(b, entry.elementwise, operand)


def truth(b: Builder, value: object) -> Truth:
    if isinstance(value, Condition):
        return value
    if isinstance(value, RUN_TIME) and scalars.is_integer(value):
        return negation(b.eq(scalars.integer(b, value, "a condition"), 0))
    if isinstance(value, Tensor):
        raise NpuError(
            f"{describe(value)} is not true or false at compile time; select with npu.where, "
            "and combine masks with &, | and ~"
        )
    _check_operand(value)
    return bool(value if isinstance(value, int | None) else b.captures.call(bool, value))


def plain(value: Any) -> Any:
    """A NumPy scalar as a Python number, and any other value as it is."""
    return value.item() if isinstance(value, np.generic) else value


def _is_numeric(value: object) -> bool:
    return isinstance(value, (int, float, *RUN_TIME))


def _is_whole_scalar(value: object) -> bool:
    on_device = isinstance(value, Tensor) and not value.rank and value.dtype.kind == "int"
    return on_device or scalars.is_integer(value)


def _check_operand(value: object) -> None:
    scalars.refuse_dim(value)
    if isinstance(value, np.ndarray):
        raise NpuError("a NumPy array cannot be captured by a kernel; pass it as an argument")


def _unsupported(entry: Operator, *operands: object) -> NpuError:
    return NpuError(f"cannot apply {entry.symbol} to {' and '.join(map(describe, operands))}")


def _compile_time(b: Builder, entry: Operator, *operands: Any) -> Any:
    _check_growth(entry.symbol, operands[0], operands[-1])
    try:
        is_plain = all(type(each) in (int, float) for each in operands)
        result = entry.python(*operands) if is_plain else b.captures.call(entry.python, *operands)
    except TypeError:
        raise _unsupported(entry, *operands) from None
    except (ArithmeticError, ValueError) as error:
        raise NpuError(f"cannot compute {entry.symbol} here: {error.args[-1]}") from None
    if isinstance(result, complex):
        raise NpuError("the result is a complex number")
    return plain(result)


def _check_growth(symbol: str, left: object, right: object) -> None:
    """Refuse a huge result before Python spends minutes or gigabytes on it."""
    if isinstance(left, int) and isinstance(right, int):
        bits = {
            "**": (left.bit_length() - 1) * right,
            "<<": right,
            "*": left.bit_length() + right.bit_length(),
        }
        if bits.get(symbol, 0) > limits.MAX_INTEGER_BITS:
            raise NpuError(f"a compile-time integer has at most {limits.MAX_INTEGER_BITS} bits")
    lengths = [len(each) for each in (left, right) if isinstance(each, list | tuple | str)]
    counts = [each for each in (left, right) if isinstance(each, int) and symbol == "*"]
    if symbol == "%" and isinstance(left, str):
        raise NpuError("format strings with an f-string, not with %")
    if symbol in "+*" and sum(lengths) * max(counts, default=1) > limits.MAX_ITEMS:
        raise NpuError(f"a compile-time list or string has at most {limits.MAX_ITEMS} items")


def _on_integers(b: Builder, entry: Operator, left: Integer, right: Integer) -> Any:
    """The result, or None if it is no integer or condition."""
    match entry.symbol:
        case "+" | "-" | "*":
            return entry.python(left, right)
        case "//":
            return _floordiv(b, left, right)
        case "%":
            return left - right * _floordiv(b, left, right)
        case "**" if isinstance(right, int) and 0 <= right <= 16:
            return product([left] * right)
        case "<<" | ">>" if isinstance(right, int) and 0 <= right < 63:
            return left * (1 << right) if entry.symbol == "<<" else b.floordiv(left, 1 << right)
        case "==" | "!=":
            return b.eq(left, right) if entry.symbol == "==" else negation(b.eq(left, right))
        case "<" | ">":
            return b.lt(left, right) if entry.symbol == "<" else b.lt(right, left)
        case "<=" | ">=":
            return b.le(left, right) if entry.symbol == "<=" else b.le(right, left)
    return None


def _floordiv(b: Builder, dividend: Integer, divisor: Integer) -> Integer:
    if b.proves_le(divisor, -1):
        return b.floordiv(-dividend, -divisor)
    b.require(b.lt(0, divisor), "cannot divide by {}: the divisor must be positive", divisor)
    return b.floordiv(dividend, divisor)


def _equal(b: Builder, left: Any, right: Any) -> Truth:
    """Equality of values that are not both numbers. Shapes may hold run-time integers."""
    if _is_numeric(left) and _is_numeric(right):
        return truth(b, binary(b, ast.Eq, left, right))
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        if isinstance(left, list) != isinstance(right, list) or len(left) != len(right):
            return False
        return all_of(*(_equal(b, *pair) for pair in zip(left, right, strict=True)))
    if isinstance(left, DType) or isinstance(right, DType):
        return find_dtype(left) == find_dtype(right)
    return bool(b.captures.call(operator.eq, left, right))


def _contains(b: Builder, container: Any, item: Any) -> Truth:
    if isinstance(container, list | tuple):
        return any_of(*(_equal(b, item, each) for each in container))
    if any(isinstance(each, RUN_TIME) for each in (container, *leaves(item))):
        raise NpuError(f"cannot look for {describe(item)} in {describe(container)}")
    return bool(_compile_time(b, Operator("in", operator.contains), container, item))
