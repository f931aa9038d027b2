"""Elementwise ATen operators that are a few of the language's, on the terms of `operators`."""

import math
from typing import Any

import npuc as npu

_HUGE = 2.0**20  # From here on, 1 is lost beside a number's square.


def _wide(x: Any) -> Any:
    return x if x.dtype == npu.f32 else x.astype(npu.f32)


def _with_sign(size: Any, x: Any) -> Any:
    return npu.where(x < 0, -size, npu.where(x == 0, x, size))


def sign(x: Any) -> Any:
    """torch gives 0 for NaN."""
    return x if x.dtype == npu.bool else (x > 0).astype(npu.i32) - (x < 0).astype(npu.i32)


def trunc(x: Any) -> Any:
    return npu.where(x < 0, npu.ceil(x), npu.floor(x))


def exp2(x: Any) -> Any:
    return 2.0 ** _wide(x)


def tan(x: Any) -> Any:
    return npu.sin(_wide(x)) / npu.cos(_wide(x))


def cosh(x: Any) -> Any:
    root = npu.exp(npu.abs(_wide(x)) * 0.5)  # exp(x) itself overflows before cosh(x) does.
    return root * 0.5 * root + 0.5 / (root * root)


def sinh(x: Any) -> Any:
    half = npu.expm1(npu.abs(_wide(x)) * 0.5)
    root = half + 1
    return _with_sign(half * (1 + 1 / root) * (0.5 * root + 0.5 / root), _wide(x))


def asinh(x: Any) -> Any:
    size = npu.abs(_wide(x))
    near = size + size * size / (1 + npu.sqrt(1 + size * size))
    far = size > _HUGE
    return _with_sign(npu.log1p(npu.where(far, size - 1, near)) + far * math.log(2), _wide(x))


def acosh(x: Any) -> Any:
    above = npu.where(x < 1, math.nan, _wide(x) - 1)
    far = above > _HUGE
    near = above + npu.sqrt(above * (above + 2))
    return npu.log1p(npu.where(far, above, near)) + far * math.log(2)


def atanh(x: Any) -> Any:
    return (npu.log1p(_wide(x)) - npu.log1p(-_wide(x))) * 0.5


def elu(x: Any, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    return npu.where(x > 0, _wide(x), npu.expm1(_wide(x) * input_scale) * alpha) * scale


def _check_division(x: Any, y: Any) -> None:
    """torch fails on a divisor of 0, and its rounding of floats takes an exact remainder."""
    whole = isinstance(y, int) and y != 0 and x.dtype.kind == "int"
    assert whole, "npuc's division that rounds takes integers and a constant divisor"


def floor_divide(x: Any, y: Any) -> Any:
    _check_division(x, y)
    return (x[None] // y)[0]  # With no axis, the host would have to read it.


def remainder(x: Any, y: Any) -> Any:
    _check_division(x, y)
    return (x[None] % y)[0]


def fmod(x: Any, y: Any) -> Any:
    rest = remainder(x, y)
    return npu.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)
