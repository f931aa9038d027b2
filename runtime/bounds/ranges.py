"""The true range of each elementwise function over intervals, before any error of the device."""

import functools
from collections.abc import Callable

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.elementwise import FUNCTIONS, Function, Valley
from npuc.runtime.bounds.interval import ONLY_NAN, Interval


def _span(candidates: list[Array], *operands: Interval) -> Interval:
    """The hull of the candidates. One that is NaN makes NaN possible."""
    nans = [*map(np.isnan, candidates), *(operand.nan for operand in operands)]
    return Interval(
        functools.reduce(np.fmin, candidates),
        functools.reduce(np.fmax, candidates),
        functools.reduce(np.logical_or, nans),
    )


def _corners(name: str, a: Interval, b: Interval) -> Interval:
    """For a function that is monotonic in each operand."""
    function = FUNCTIONS[name].meaning
    return _span([function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)], a, b)


def _multiply(a: Interval, b: Interval) -> Interval:
    invalid = (a.reaches(0) & np.isinf(b.magnitude)) | (b.reaches(0) & np.isinf(a.magnitude))
    product = _corners("mul", a, b).or_nan(invalid)
    # Zero times the whole line has NaN in every corner, and zero between them.
    zero = np.where(invalid & ((a.low < a.high) | (b.low < b.high)), 0.0, np.nan)
    return product.hull(Interval(zero, zero, product.nan))


def _divide(a: Interval, b: Interval) -> Interval:
    """An interval does not know the sign of its zero, so a quotient by zero may have either."""
    quotient = _corners("div", a, b)
    pole = b.reaches(0) & ~a.only_nan
    both_infinite = np.isinf(a.magnitude) & np.isinf(b.magnitude)
    line = Interval(np.array(-np.inf), np.array(np.inf), quotient.nan | a.reaches(0))
    return quotient.where(~pole, line).unknown_where(both_infinite)


def _power(a: Interval, b: Interval) -> Interval:
    """A base that may be negative has a known power only for an exact exponent."""
    negative = a.low <= 0
    exact = b.low == b.high
    power = _corners("pow", a, b)
    at_zero = np.where(a.reaches(0), np.power(0.0, b.low), power.low)
    power = power.hull(_span([at_zero]))
    return power.unknown_where(negative & (~exact | (a.reaches(0) & (b.low < 0))))


def _monotonic(name: str, x: Interval) -> Interval:
    return _span([FUNCTIONS[name].meaning(x.low), FUNCTIONS[name].meaning(x.high)], x)


def _from(least: float, name: str, x: Interval) -> Interval:
    """For a monotonic function that is NaN below `least`."""
    valid = Interval(np.maximum(x.low, least) + 0.0, x.high + 0.0, x.nan | (x.low < least))
    result = _monotonic(name, valid).nan_where(x.high < least)
    if name == "rsqrt":  # That of -0 is -inf.
        return Interval(np.where(x.reaches(0), -np.inf, result.low), result.high, result.nan)
    return result


def _with_valley(name: str, at: float, x: Interval) -> Interval:
    function = FUNCTIONS[name].meaning
    # At -inf the activations are NaN by their formulas, and zero in the limit.
    finite_low = np.maximum(x.low, -1e100)
    points = (x.low, finite_low, np.clip(at, x.low, x.high), x.high)
    return _span([function(point) for point in points], x)


def _periodic(name: str, x: Interval) -> Interval:
    """The slope of sin and cos is at most 1."""
    middle, radius = FUNCTIONS[name].meaning((x.low + x.high) / 2), (x.high - x.low) / 2
    wave = Interval(np.fmax(middle - radius, -1), np.fmin(middle + radius, 1), x.nan)
    return wave.or_nan(np.isinf(x.magnitude)).nan_where(x.only_nan)


def _compare(name: str, a: Interval, b: Interval) -> Interval:
    """True for certain where every pair of values says so, and possibly where one does."""
    if name in ("gt", "ge"):
        return _compare("lt" if name == "gt" else "le", b, a)
    if name == "ne":
        return _not(_compare("eq", a, b))
    if name == "eq":
        certain = (a.high == b.low) & (a.low == b.high)
        possible = (a.low <= b.high) & (b.low <= a.high)
    else:
        certain, possible = (
            FUNCTIONS[name].meaning(a.high, b.low),
            FUNCTIONS[name].meaning(a.low, b.high),
        )
    return Interval.between(certain & ~a.nan & ~b.nan, possible)


def _not(x: Interval) -> Interval:
    return Interval.between(1 - x.high, 1 - x.low)


def _select(condition: Interval, a: Interval, b: Interval) -> Interval:
    chosen = a.where(condition.high != 0, ONLY_NAN).hull(b.where(condition.low == 0, ONLY_NAN))
    nan = (a.nan & (condition.high != 0)) | (b.nan & (condition.low == 0))
    return Interval(chosen.low, chosen.high, nan)


def _by_curve(function: Function) -> Callable[..., Interval]:
    if isinstance(function.curve, Valley):
        return functools.partial(_with_valley, function.name, function.curve.at)
    rules: dict[str | None, Callable[..., Interval]] = {
        "monotonic": _monotonic if function.arity == 1 else _corners,
        "monotonic from zero": functools.partial(_from, 0.0),
        "monotonic from minus one": functools.partial(_from, -1.0),
        "wave": _periodic,
    }
    return functools.partial(rules[function.curve], function.name)


def _beyond_bf16(x: Interval) -> Interval:
    exact, most = FUNCTIONS["beyond_bf16"].meaning(x.low), x.magnitude * 2.0**-7
    known = (x.low == x.high) | x.only_nan
    return Interval.between(np.where(known, exact, -most), np.where(known, exact, most))


# `and`, `or`, `xor` and `not` are those of booleans.
RANGES: dict[str, Callable[..., Interval]] = {
    **{name: _by_curve(function) for name, function in FUNCTIONS.items() if function.curve},
    **{n: functools.partial(_compare, n) for n, f in FUNCTIONS.items() if f.form == "compare"},
    "beyond_bf16": _beyond_bf16,
    "mul": _multiply,
    "div": _divide,
    "pow": _power,
    "and": functools.partial(_corners, "minimum"),
    "or": functools.partial(_corners, "maximum"),
    "xor": functools.partial(_compare, "ne"),
    "not": _not,
    "where": _select,
}
