"""The elementwise functions, casts and the product."""

import math
from collections.abc import Callable
from typing import Any

from npuc.compiler.elaborate import arithmetic, scalars
from npuc.compiler.elaborate.builder import Builder
from npuc.compiler.elaborate.integers import Truth
from npuc.compiler.elaborate.tensor import Tensor, copy
from npuc.compiler.language.registry import Builtin
from npuc.dialect.arguments import as_dtype
from npuc.dialect.errors import NpuError


def _unary(name: str, summary: str, fold: Callable[[float], float] | None = None) -> Builtin:
    """A float function of one operand. `fold` computes it for a compile-time number."""

    def build(b: Builder, x: Any) -> Any:
        if fold is None or not isinstance(x, int | float):
            return arithmetic.apply(b, name, x)
        try:
            return fold(x)
        except (ArithmeticError, ValueError):
            raise NpuError(f"{name}({x}) has no finite value") from None

    build.__doc__ = summary
    return Builtin(build, name)


exp = _unary("exp", "e to the power of each element.", math.exp)
log = _unary("log", "The natural logarithm of each element.", math.log)
sin = _unary("sin", "The sine of each element, in radians.", math.sin)
cos = _unary("cos", "The cosine of each element, in radians.", math.cos)
tanh = _unary("tanh", "The hyperbolic tangent of each element.", math.tanh)
sqrt = _unary("sqrt", "The square root of each element.", math.sqrt)
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.", lambda x: 1 / math.sqrt(x))
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
silu = _unary("silu", "`x * sigmoid(x)`.")


@Builtin
def gelu(b: Builder, x: Any, approximate: str = "none") -> Tensor:
    """torch's GELU: exact, or with `approximate="tanh"`."""
    if approximate not in ("none", "tanh"):
        raise NpuError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return arithmetic.apply(b, "gelu" if approximate == "none" else "gelu_tanh", x)


@Builtin
def abs_(b: Builder, x: Any) -> Any:
    """The magnitude of each element."""
    if isinstance(x, int | float):
        return abs(x)
    if scalars.is_integer(x):
        value = scalars.integer(b, x, "the operand")
        magnitude = b.maximum(value, -value)
        b.assume(b.le(0, magnitude))
        return magnitude
    return arithmetic.apply(b, "abs", x)


@Builtin
def round_(b: Builder, x: Any) -> Any:
    """Each element rounded to the nearest whole number, and ties to even. It keeps its dtype."""
    if isinstance(x, float) and math.isfinite(x):
        return round(x)
    if arithmetic.dtype_of(x).kind != "float":
        return copy(b, x) if isinstance(x, Tensor) else x
    return arithmetic.apply(b, "round", x)


def _extreme(b: Builder, name: str, x: Any, y: Any) -> Any:
    if isinstance(x, int | float) and isinstance(y, int | float):
        return (max if name == "maximum" else min)(x, y)
    if scalars.is_integer(x) and scalars.is_integer(y):
        return getattr(b, name)(*scalars.integers(b, [x, y], "the operands"))
    return arithmetic.apply(b, name, x, y)


@Builtin
def maximum(b: Builder, x: Any, y: Any) -> Any:
    """The larger of each pair of elements."""
    return _extreme(b, "maximum", x, y)


@Builtin
def minimum(b: Builder, x: Any, y: Any) -> Any:
    """The smaller of each pair of elements."""
    return _extreme(b, "minimum", x, y)


@Builtin
def clip(b: Builder, x: Any, min: Any = None, max: Any = None) -> Any:
    """Each element, brought between the bounds. A bound of None is no bound."""
    if min is not None:
        x = _extreme(b, "maximum", x, min)
    return x if max is None else _extreme(b, "minimum", x, max)


@Builtin
def where(b: Builder, condition: Any, x: Any, y: Any) -> Any:
    """`x` where the condition holds, and `y` elsewhere."""
    if isinstance(condition, Truth) and scalars.is_integer(x) and scalars.is_integer(y):
        return b.select(condition, *scalars.integers(b, [x, y], "the choices"))
    return arithmetic.apply(b, "where", condition, x, y)


@Builtin
def astype(b: Builder, x: Any, dtype: Any) -> Tensor:
    """The tensor in another dtype. It always rounds, and saturates from float to integer."""
    x, dtype = arithmetic.as_tensor(b, x), as_dtype(dtype)
    if x.dtype == dtype and dtype.kind != "float":
        return copy(b, x)
    return arithmetic.cast(b, x, dtype, always=True)


@Builtin
def matmul(b: Builder, x: Any, y: Any, /, out_dtype: Any = None) -> Tensor:
    """`x @ y`, accumulated in f32 or i32 and then given in `out_dtype`."""
    return arithmetic.matmul(b, x, y, None if out_dtype is None else as_dtype(out_dtype))
