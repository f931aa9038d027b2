"""Bounds on sums, extremes and softmax along one axis."""

from collections.abc import Callable

import numpy as np

from npuc.dialect.accuracy import SMALLEST_NORMAL
from npuc.dialect.dtypes import Array, f32
from npuc.runtime.bounds.interval import LARGEST, Interval, accumulated, roundoff


def total(x: Interval, axis: int, exact: bool) -> Interval:
    """A sum in any order: in f32, or `exact` for integers."""
    return summed(x, lambda values: values.sum(axis, keepdims=True), x.low.shape[axis], exact)


def summed(
    x: Interval, add: Callable[[Array], Array], length: int | Array, exact: bool
) -> Interval:
    """`add` makes each sum of a result, which has `length` terms."""

    def some(mask: Array) -> Array:
        return np.asarray(add(mask) > 0)

    low, high = add(x.low), add(x.high)
    if exact:
        return Interval.between(low, high)
    mass = add(np.maximum(*(np.nan_to_num(np.abs(end), posinf=0) for end in (x.low, x.high))))
    error = np.vectorize(accumulated, otypes=[float])(length) * mass + np.where(
        mass > 0, length * SMALLEST_NORMAL, 0
    )
    cancels = some(x.low == -np.inf) & some(x.high == np.inf)
    low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
    result = Interval(low, high, some(x.nan) | cancels).widened(0, error)
    only_nan = some(x.only_nan) | (some(x.high == -np.inf) & some(x.low == np.inf))
    return result.unknown_where(mass + error > LARGEST).nan_where(only_nan)


def extreme(kind: str, x: Interval, axis: int) -> Interval:
    """The `max` or the `min`, which is exact and keeps NaN."""
    function, identity = (np.max, -np.inf) if kind == "max" else (np.min, np.inf)
    low, high = (function(end, axis, keepdims=True, initial=identity) for end in (x.low, x.high))
    return Interval(low, high, np.asarray(x.nan.any(axis, keepdims=True)))


def softmax(x: Interval, axis: int, relative: float, slope: float) -> Interval:
    """`relative` is the device's error in one weight, apart from that of its argument.

    Rescaling adds `slope` for each unit by which the running maximum grows.
    """
    peak = extreme("max", x, axis)
    shift = np.where(np.isfinite(peak.high), peak.high, 0)
    # An argument is rounded as the running maximum is taken off, and as that maximum grows. Where
    # the two lie in different binades, the smaller is first rounded to the larger one's last place.
    slack = 3 * roundoff(f32) + slope
    least = np.exp((x.low - shift) * (1 + slack) - _alignment(x.low, shift))
    most = np.exp((x.high - shift) * (1 - slack) + _alignment(x.high, shift))
    low = np.nan_to_num(least / most.sum(axis, keepdims=True))
    high = np.where(x.high == -np.inf, 0, np.fmin(most / least.sum(axis, keepdims=True), 1))
    nan = np.broadcast_to(peak.nan | (peak.high == np.inf), low.shape)
    relative += accumulated(x.low.shape[axis])
    underflow = np.where(x.high == -np.inf, 0, 2 * SMALLEST_NORMAL)
    weights = Interval(low, high, nan).widened(relative, underflow)
    weights = Interval(np.maximum(weights.low, 0), weights.high, nan)
    # A row with NaN or +inf in it has no meaning, but its masked elements may still give zero.
    broken = np.broadcast_to(peak.only_nan | (peak.low == np.inf), low.shape)
    unsure = np.broadcast_to(peak.high == np.inf, low.shape)
    return weights.unknown_where(unsure | broken).nan_where(broken & (x.high != -np.inf))


def _alignment(x: Array, peak: Array) -> Array:
    """The most that aligning loses on the way from `x` to `peak`: once at each power of two."""
    largest = np.fmax(np.nan_to_num(np.abs(x), posinf=0), np.abs(peak))
    return np.asarray(
        np.where(x == peak, 0, np.fmin(2 * roundoff(f32) * largest, np.abs(peak - x)))
    )
