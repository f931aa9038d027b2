"""What casts, products and reductions mean, in NumPy, and how each result is rounded."""

import math

import numpy as np

from npuc.dialect.dtypes import Array, DType, f32, i32
from npuc.dialect.elementwise import FUNCTIONS


def is_float(x: Array) -> bool:
    return x.dtype.kind not in "iub"


def widen(x: Array) -> Array:
    """Floats as f64 and integers as i32. Booleans stay."""
    if x.dtype == np.bool_:
        return x
    return x.astype(np.float64 if is_float(x) else np.int32, copy=False)


def narrow(x: Array, dtype: DType) -> Array:
    """Round to f32 and then to a float type, or wrap to an integer type."""
    x = np.asarray(x)
    if dtype.kind == "float":
        x = x.astype(f32.numpy, copy=False)
    return x.astype(dtype.numpy, copy=False)


def elementwise(function: str, operands: list[Array], dtype: DType) -> Array:
    return narrow(FUNCTIONS[function].meaning(*map(widen, operands)), dtype)


def cast(x: Array, dtype: DType) -> Array:
    """A float becomes an integer by truncation and saturation, and NaN becomes 0."""
    if dtype.kind == "int" and is_float(x):
        limits = np.iinfo(dtype.numpy)
        x = np.clip(np.nan_to_num(widen(x)), limits.min, limits.max)
    return narrow(x, dtype)


def matmul(a: Array, b: Array, dtype: DType) -> Array:
    if is_float(a) or is_float(b):
        return cast(a.astype(f32.numpy, copy=False) @ b.astype(f32.numpy, copy=False), dtype)
    if a.itemsize == b.itemsize == 1:  # Exact in f64, for which there is BLAS.
        product = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    else:
        product = a.astype(np.int64) @ b.astype(np.int64)
    return cast(product.astype(i32.numpy), dtype)


def reduce(kind: str, x: Array, axis: int, dtype: DType) -> Array:
    """Reduce one axis to length 1. An empty axis gives the reduction's identity."""
    wide = widen(x) if is_float(x) else x.astype(i32.numpy)
    if kind == "sum":
        return narrow(wide.sum(axis, wide.dtype, keepdims=True), dtype)
    if kind == "argmax":
        return narrow(wide.argmax(axis, keepdims=True), dtype)
    least, most = _extremes(x)
    if kind == "max":
        return narrow(wide.max(axis, keepdims=True, initial=least), dtype)
    return narrow(wide.min(axis, keepdims=True, initial=most), dtype)


def _extremes(x: Array) -> tuple[float, float]:
    if is_float(x):
        return -math.inf, math.inf
    if x.dtype == np.bool_:
        return 0, 1
    return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max


def cumulate(kind: str, x: Array, axis: int, dtype: DType) -> Array:
    wide = widen(x)
    return narrow((np.cumsum if kind == "sum" else np.cumprod)(wide, axis, wide.dtype), dtype)


def softmax(x: Array, axis: int, dtype: DType, plain: bool = False) -> Array:
    """A row that is all -inf gives zeros, unless it is `plain`."""
    x = widen(x)
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    weights = np.exp(x - np.where(peak == -np.inf, 0, peak))
    total = weights.sum(axis, keepdims=True)
    return narrow(weights / np.where(total == 0, not plain, total), dtype)


def topk(x: Array, k: int, axis: int) -> tuple[Array, Array]:
    """The k largest in falling order. NaN is the largest, and ties go to the lowest index."""
    wide = x.astype(np.float64)
    nan = np.isnan(wide)
    order = np.lexsort((-np.where(nan, 0, wide), ~nan), axis).take(np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order.astype(i32.numpy)


def scalar(value: int, dtype: DType) -> Array:
    """A run-time integer as an element: in i32 its low bits, and in f32 the nearest number."""
    if dtype == i32:
        return np.array(value % 2**32).astype(i32.numpy)
    with np.errstate(over="ignore"):
        return np.array(float(max(-(2**128), min(value, 2**128))), f32.numpy)
