"""Float64 values with a bound on how far a right evaluation may be from them.

This shares nothing with npuc: it is the independent reference.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

NUMPY = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "i8": np.int8,
    "i32": np.int32,
    "bool": np.bool_,
}
FLOATS = ("bf16", "f16", "f32")
INTEGERS = ("i8", "i32")
# A format's block, the range of its codes, and a first code from which it finds the scale again.
FORMATS = {
    "q8_0": (32, range(-127, 128), 127),
    "q4_0": (32, range(-8, 8), -8),
    "bfloat8_b": (16, range(-127, 128), 100),
}
GRID, GRID_LIMIT = 16, 4  # Sixteenths below 4 have 7 bits, so they lose nothing in a fast product.

ROUNDOFF = {"bf16": 2.0**-8, "f16": 2.0**-11, "f32": 2.0**-24}
UNDERFLOW = {"bf16": 1e-30, "f16": 2.0**-24, "f32": 1e-30}
FUNCTION_ERROR = 2.0**-20  # Of an f32 function.
ROUGH_ERROR = 2.0**-11  # Of one in a program that has bf16 in it.


class Unsuitable(Exception):
    """The op cannot be applied to these values, or its result could not be judged."""


class Estimate(NamedTuple):
    value: Floats
    error: Floats

    @staticmethod
    def exact(value: object) -> "Estimate":
        array = np.asarray(value).astype(np.float64)
        return Estimate(array, np.zeros_like(array))

    def moved(self, function: Callable[[Floats], Floats]) -> "Estimate":
        return Estimate(np.asarray(function(self.value)), np.asarray(function(self.error)))

    def loosened(self, relative: float, absolute: float | Floats = 0.0) -> "Estimate":
        finite = np.isfinite(self.value)
        size = np.where(finite, np.abs(self.value), 0) + self.error
        return Estimate(self.value, np.asarray(self.error + finite * (relative * size + absolute)))

    def stored(self, dtype: str) -> "Estimate":
        """A float may or may not be rounded to its type. An integer wraps."""
        if dtype in FLOATS:
            return self.loosened(ROUNDOFF[dtype], UNDERFLOW[dtype])
        if dtype == "bool":
            return self
        limit = np.iinfo(NUMPY[dtype]).max
        if not np.isfinite(self.value).all():
            raise Unsuitable
        if ((self.error > 0) & (np.abs(self.value) + self.error > limit)).any():
            raise Unsuitable
        return Estimate(self.value.astype(np.int64).astype(NUMPY[dtype]).astype(float), self.error)


def pointwise(function: Callable[..., Floats], *operands: Estimate) -> Estimate:
    """Bounds a function that is monotonic between its operands' bounds, by its corners."""
    value = np.asarray(function(*(x.value for x in operands))).astype(np.float64)
    error = np.zeros_like(value)
    ends = [
        (x.value - x.error, x.value + x.error) if x.error.any() else (x.value,) for x in operands
    ]
    for corner in itertools.product(*ends):
        error = np.maximum(error, distance(np.asarray(function(*corner)).astype(np.float64), value))
    return Estimate(value, np.asarray(error))


def alignment_error(*terms: Estimate) -> Floats:
    """The adder rounds the smaller term to the larger one's last place, even if the sum cancels."""
    sizes = [np.where(np.isfinite(x.value), np.abs(x.value), 0) + x.error for x in terms]
    return np.asarray(ROUNDOFF["f32"] * np.max(np.broadcast_arrays(*sizes), 0))


def distance(a: Floats, b: Floats) -> Floats:
    """0 between two NaNs, or between equal infinities."""
    with np.errstate(invalid="ignore"):
        apart = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | np.isnan(a) & np.isnan(b), 0, apart)


def cast(x: Estimate, source: str, dtype: str) -> Estimate:
    if dtype in FLOATS:
        return pointwise(lambda v: np.asarray(v).astype(np.float32).astype(NUMPY[dtype]), x)
    if source not in FLOATS:
        return x.stored(dtype)
    limits = np.iinfo(NUMPY[dtype])
    return pointwise(lambda v: np.trunc(np.clip(np.nan_to_num(v), limits.min, limits.max)), x)


def total(x: Estimate, axis: int, keepdims: bool, exact: bool) -> Estimate:
    x = x.loosened(0 if exact else x.value.shape[axis] * ROUNDOFF["f32"])
    return x.moved(lambda v: v.sum(axis, keepdims=keepdims))


def in_fast_product(x: Estimate, axis: int) -> Estimate:
    """An operand is rounded to bf16, and then to 7 bits of the largest of 8 along the axis."""
    size = np.abs(x.value) + x.error
    if not x.error.any() and (size < GRID_LIMIT).all() and not (x.value * GRID % 1).any():
        return x
    peak = np.max([np.roll(size, shift, axis) for shift in range(-7, 8)], 0)
    return x.loosened(ROUNDOFF["bf16"], (2.0**-7 + 2.0**-13) * peak)


def product(a: Estimate, b: Estimate, exact: bool) -> Estimate:
    a_size, b_size = np.abs(a.value) + a.error, np.abs(b.value) + b.error
    accumulation = 0 if exact else (6 * a.value.shape[-1] + 8) * ROUNDOFF["f32"]
    error = a.error @ b_size + a_size @ b.error + accumulation * (a_size @ b_size)
    return Estimate(np.asarray(a.value @ b.value), np.asarray(error))


def softmax(x: Estimate, axis: int, keep: NDArray[np.bool_] | bool = True) -> Estimate:
    scores = np.where(keep, x.value, -np.inf)
    shifted = scores - scores.max(axis, keepdims=True, initial=-np.inf)
    weights = np.exp(shifted) / np.exp(shifted).sum(axis, keepdims=True)
    slack = x.error + 2 * ROUNDOFF["f32"] * np.where(keep, -shifted, 0)
    spread = np.exp(slack) * (weights * np.exp(slack)).sum(axis, keepdims=True)
    result = Estimate(weights, weights * (spread - 1))
    return result.loosened(2 * x.value.shape[axis] * ROUNDOFF["f32"] + 4 * FUNCTION_ERROR)


def ranking(x: Estimate, axis: int, count: int) -> tuple[Estimate, Estimate]:
    """The largest values and their indices. Where the order is in doubt, an index is anything."""
    ranks = np.nan_to_num(x.value, nan=2e300, posinf=1e300, neginf=-1e300)
    order = np.argsort(-ranks, axis, kind="stable")
    falling = np.take_along_axis(x.value, order, axis)
    noise = x.error.max(axis, keepdims=True)
    ranks = np.take_along_axis(ranks, order, axis)
    gaps = -np.diff(ranks, axis=axis, append=-np.inf).take(range(count), axis)
    doubt = ((gaps <= 2 * noise) & (noise > 0)).any(axis, keepdims=True)
    values, indices = falling.take(range(count), axis), order.take(range(count), axis)
    return (
        Estimate(values, noise + np.zeros_like(values)),
        Estimate(indices.astype(float), doubt * x.value.shape[axis] + np.zeros_like(values)),
    )
