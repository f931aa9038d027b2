"""The set of values that a right device may hold, for each element of a tensor."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from npuc.dialect.accuracy import SMALLEST_NORMAL
from npuc.dialect.dtypes import Array, DType, bf16, f16, f32
from npuc.runtime.interpreter.functions import narrow

LARGEST = float(np.finfo(np.float32).max)
_SIGNIFICANT_BITS = {bf16: 8, f16: 11, f32: 24}


def roundoff(dtype: DType) -> float:
    """The largest relative error of rounding to a float type."""
    return 2.0 ** -_SIGNIFICANT_BITS[dtype]


def accumulated(sums: int) -> float:
    """The largest error of so many f32 sums in a row, relative to the terms' magnitudes together.

    One that carries errs by a quarter of its last place as it aligns, and by half as it rounds.
    """
    return float(np.expm1(1.5 * sums * roundoff(f32)))


@dataclass(frozen=True)
class Interval:
    """Every value from `low` to `high`, both f64, and NaN as well where `nan` is set.

    Both ends are NaN where the value can be nothing else. Booleans are 0 and 1.
    """

    low: Array
    high: Array
    nan: Array

    @staticmethod
    def of(value: "Array | Interval") -> "Interval":
        """An array stands for exactly its values, but that subnormals may be flushed."""
        if isinstance(value, Interval):
            return value
        wide = value.astype(np.float64)
        return Interval(wide, wide, np.isnan(wide)).flushed()

    @staticmethod
    def between(low: Array, high: Array) -> "Interval":
        """For integers and booleans, which are never NaN."""
        return Interval(low.astype(np.float64), high.astype(np.float64), np.zeros(low.shape, bool))

    @property
    def only_nan(self) -> Array:
        return np.asarray(np.isnan(self.low))

    @property
    def never_finite(self) -> Array:
        return np.asarray(self.only_nan | (self.low == np.inf) | (self.high == -np.inf))

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))

    def map(self, function: Callable[[Array], Array]) -> "Interval":
        """Move the elements about."""
        return Interval(function(self.low), function(self.high), function(self.nan))

    def reaches(self, value: float | Array) -> Array:
        return np.asarray((self.low <= value) & (value <= self.high))

    def holds(self, values: Array) -> Array:
        return np.where(np.isnan(values), self.nan, self.reaches(values))

    def hull(self, other: "Interval") -> "Interval":
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return Interval(low, high, self.nan | other.nan)

    def where(self, keep: Array, other: "Interval") -> "Interval":
        return Interval(
            np.where(keep, self.low, other.low),
            np.where(keep, self.high, other.high),
            np.where(keep, self.nan, other.nan),
        )

    def unknown_where(self, mask: Array) -> "Interval":
        return self.where(~mask, ANYTHING)

    def nan_where(self, mask: Array) -> "Interval":
        return self.where(~mask, ONLY_NAN)

    def or_nan(self, mask: Array) -> "Interval":
        return Interval(self.low, self.high, self.nan | mask)

    def widened(self, relative: float | Array, absolute: float | Array = 0.0) -> "Interval":
        """Allow an error. Infinite ends stay as they are."""

        def error(end: Array) -> Array:
            bound = np.where(end == 0, 0, relative * np.abs(end)) + absolute
            return np.where(np.isfinite(end), bound, 0)

        return Interval(self.low - error(self.low), self.high + error(self.high), self.nan)

    def flushed(self) -> "Interval":
        """Allow zero in place of a subnormal."""
        low = np.where((self.low > 0) & (self.low < SMALLEST_NORMAL), 0, self.low)
        high = np.where((self.high < 0) & (self.high > -SMALLEST_NORMAL), 0, self.high)
        return Interval(low, high, self.nan)

    def rounded(self, dtype: DType) -> "Interval":
        """Round to nearest even. That is monotonic, so the ends give the new ends."""
        source = self.flushed()
        low, high = (narrow(end, dtype).astype(np.float64) for end in (source.low, source.high))
        return Interval(low, high, self.nan)

    def perhaps_rounded(self, dtype: DType) -> "Interval":
        """A value inside a step may be rounded to its type, or kept wider.

        This adds no value of that type beyond those of `rounded`, so a step's result, which is
        stored in its type, is allowed half a unit in the last place and no more.
        """
        held = self.hull(self.rounded(f32))
        return held if dtype == f32 else held.hull(self.rounded(dtype))


ANYTHING = Interval(np.array(-np.inf), np.array(np.inf), np.array(True))
ONLY_NAN = Interval(np.array(np.nan), np.array(np.nan), np.array(True))
