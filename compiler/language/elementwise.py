"""The elementwise functions, casts and the product."""

import math
import sys
from typing import Any

import numpy as np

from npuc.compiler.language.registry import Builtin
from npuc.compiler.symbolic import arithmetic, scalars
from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.integers import Truth
from npuc.compiler.symbolic.tensor import Tensor, copy
from npuc.dialect.arguments import as_dtype
from npuc.dialect.dtypes import u8
from npuc.dialect.elementwise import FUNCTIONS, Function
from npuc.dialect.errors import NpuError


def _unary(function: Function) -> Builtin:
    def build(b: Builder, x: Any) -> Any:
        if isinstance(x, int | float):
            return _fold(function, x)
        return arithmetic.apply(b, function.name, x)

    build.__doc__ = function.doc
    return Builtin(build, function.name)


def _fold(function: Function, x: float) -> float:
    """The function of a compile-time number."""
    if isinstance(x, int) and abs(x) > sys.float_info.max:
        raise NpuError("the integer is too large for a float")
    with np.errstate(all="ignore"):
        result = float(function.meaning(np.float64(x)))
    if (math.isnan(result) and not math.isnan(x)) or (math.isinf(result) and math.isfinite(x)):
        raise NpuError(f"{function.name}({x}) has no finite value")
    return result


UNARY = {name: _unary(function) for name, function in FUNCTIONS.items() if function.doc}
"""The float functions of one operand, which need nothing but their entry in the table."""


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
    return _to_whole(b, "round", x)


def _to_whole(b: Builder, name: str, x: Any) -> Any:
    if isinstance(x, float) and math.isfinite(x):
        return round(x) if name == "round" else getattr(math, name)(x)
    if arithmetic.dtype_of(x).kind != "float":
        return copy(b, x) if isinstance(x, Tensor) else x
    return arithmetic.apply(b, name, x)


@Builtin
def floor(b: Builder, x: Any) -> Any:
    """The largest whole number that is not above each element. It keeps its dtype."""
    return _to_whole(b, "floor", x)


@Builtin
def ceil(b: Builder, x: Any) -> Any:
    """The smallest whole number that is not below each element. It keeps its dtype."""
    return _to_whole(b, "ceil", x)


@Builtin
def sign(b: Builder, x: Any) -> Any:
    """-1, 0 or 1 for each element, in its dtype. NaN stays NaN."""
    if isinstance(x, int | float):
        return x if x != x else type(x)((x > 0) - (x < 0))
    if arithmetic.dtype_of(x).kind == "bool":
        raise NpuError("sign needs a float or integer tensor, not a bool one")
    if arithmetic.dtype_of(x) == u8:
        return arithmetic.apply(b, "minimum", x, 1)
    below = arithmetic.apply(b, "where", arithmetic.apply(b, "lt", x, 0), -1, x)
    return arithmetic.apply(b, "where", arithmetic.apply(b, "gt", x, 0), 1, below)


@Builtin
def isnan(b: Builder, x: Any) -> Any:
    """Whether each element is NaN."""
    return x != x if isinstance(x, int | float) else arithmetic.apply(b, "ne", x, x)


@Builtin
def isinf(b: Builder, x: Any) -> Any:
    """Whether each element is infinite, with either sign."""
    if isinstance(x, int | float):
        return abs(x) == math.inf
    if arithmetic.dtype_of(x).kind != "float":
        return arithmetic.apply(b, "ne", x, x)
    return arithmetic.apply(b, "eq", arithmetic.apply(b, "abs", x), math.inf)


def _extreme(b: Builder, name: str, x: Any, y: Any) -> Any:
    if isinstance(x, int | float) and isinstance(y, int | float):
        return y if y != y else (max if name == "maximum" else min)(x, y)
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
    if min is None and max is None and isinstance(x, Tensor):
        return copy(b, x)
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
