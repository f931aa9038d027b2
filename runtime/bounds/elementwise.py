"""Bounds on elementwise functions and casts as the cores compute them."""

import functools

import numpy as np

from npuc.dialect.accuracy import EXACT, SMALLEST_NORMAL, Accuracy
from npuc.dialect.dtypes import Array, DType, i32
from npuc.dialect.elementwise import accuracy_of
from npuc.runtime.bounds.interval import Interval
from npuc.runtime.bounds.ranges import RANGES
from npuc.runtime.interpreter import functions

_BITWISE = ("and", "or", "xor", "not")  # `RANGES` has their rules for booleans only.


def elementwise(
    name: str, operands: list[Interval], dtype: DType, rough: bool, fast: bool = False
) -> Interval:
    """`rough` allows the cheaper variants of the functions."""
    if dtype.kind == "bool":
        return RANGES[name](*operands)
    if dtype.kind == "int":
        return _of_integers(name, operands, dtype)
    accuracy = _accuracy(name, rough, fast)
    if accuracy.of_operands:
        operands = _aligned(*operands)
    if accuracy == EXACT or accuracy.of_operands:
        return RANGES[name](*operands).perhaps_rounded(dtype)
    # The small parts into which a product cuts its operands may be flushed.
    operands = [x.widened(0, np.where(x.magnitude > 0, SMALLEST_NORMAL, 0)) for x in operands]
    absolute: float | Array = accuracy.absolute
    if name == "div":  # So may a reciprocal.
        absolute = absolute + 8 * SMALLEST_NORMAL * np.nan_to_num(operands[0].magnitude, posinf=0)
    result = RANGES[name](*operands).widened(accuracy.relative, absolute)
    return result.or_nan(operands[0].magnitude > accuracy.domain).perhaps_rounded(dtype)


def _aligned(x: Interval, y: Interval) -> list[Interval]:
    """The terms of a sum, each perhaps rounded to the larger one's last place.

    An exact term that lies on that grid stays exact, so exact sums do too.
    """
    largest = np.nan_to_num(np.fmax(x.magnitude, y.magnitude), posinf=0)
    grid = np.ldexp(1.0, np.frexp(largest)[1] - 24)

    def either(term: Interval) -> Interval:
        stays = (term.low == term.high) & (term.low % grid == 0)
        return term.widened(0, np.where(stays, 0, grid / 2))

    return [either(x), either(y)]


def _accuracy(name: str, rough: bool, fast: bool) -> Accuracy:
    if name != "div":
        return accuracy_of(name, rough, fast)
    steps = (1 + accuracy_of("reciprocal", rough).relative) * (
        1 + accuracy_of("mul", rough, fast).relative
    )
    return Accuracy(max(accuracy_of(name).relative, steps - 1))


def _of_integers(name: str, operands: list[Interval], dtype: DType) -> Interval:
    known = functools.reduce(np.logical_and, [x.low == x.high for x in operands])
    exact = functions.elementwise(name, [x.low.astype(i32.numpy) for x in operands], dtype)
    if name in _BITWISE or name not in RANGES:
        return Interval.of(exact).where(known, _whole_range(dtype))
    return Interval.of(exact).where(known, wrapped(RANGES[name](*operands), dtype))


def wrapped(x: Interval, dtype: DType) -> Interval:
    """Integers wrap round to their type. An interval that straddles the wrap may be anything."""
    whole = _whole_range(dtype)
    period = whole.high - whole.low + 1
    shift = np.floor((x.low - whole.low) / period) * period
    fits = (x.high - shift <= whole.high) & (x.magnitude < 2.0**53)
    return Interval.between(x.low - shift, x.high - shift).where(fits, whole)


def _whole_range(dtype: DType) -> Interval:
    limits = np.iinfo(dtype.numpy)
    return Interval.between(np.array(limits.min), np.array(limits.max))


def cast(x: Interval, source: DType, dtype: DType) -> Interval:
    if dtype.kind == "bool":
        return RANGES["ne"](x, Interval.of(np.zeros(x.low.shape)))
    if dtype.kind == "float":
        return x.rounded(dtype)
    if source.kind in ("int", "bool"):
        return wrapped(x, dtype)
    ends = Interval.between(functions.cast(x.low, dtype), functions.cast(x.high, dtype))
    return ends.hull(Interval.of(np.zeros(x.low.shape))).where(x.nan, ends)
