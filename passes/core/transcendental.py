"""exp, log, sin and the functions built on them.

The targets' own versions err by several percent. These reduce the argument and evaluate a
polynomial. The coefficients, constant term first, are minimax fits of the relative error.
"""

import math

import numpy as np

from npuc.dialect.elementwise import LARGEST_ANGLE
from npuc.passes.core.arithmetic import (
    ONE,
    divide,
    divide_rough,
    fma,
    guard_positive,
    multiply,
    polynomial,
    reciprocal_rough,
    scale,
    times,
)
from npuc.passes.core.conversions import round_small, round_to_integer, small_to_float
from npuc.passes.core.lanes import (
    EXPONENT,
    FRACTION_BITS,
    INFINITY,
    MIN_NORMAL,
    NAN,
    SIGN,
    Bf16s,
    Floats,
    Ints,
    bf16_parts,
    bits_of,
    subroutine,
)

# (exp(r) - 1 - r) / r^2, for |r| <= 0.352
_EXP = (0.49999994, 0.16666514, 0.041668285, 0.008369617, 0.0013821301)
# (exp(r) - 1 - r - r^2 / 2) / r^3, likewise
_EXP_ROUGH = (0.16752546, 0.041669298)
# The same, to 2^-33 of exp(r)
_EXP_FINE = (0.16666667, 0.041666448, 0.008333271, 0.0013936833, 0.0001991538)
# (exp(r) - 1 - r) / r^2, for |r| <= 0.7
_EXPM1 = (0.5, 0.16666673, 0.041666687, 0.008332591, 0.0013887557, 0.00020102192, 2.5133122e-05)
# erf(x) / x - 1 in x^2, for |x| <= 1
_ERF = (
    *(0.12837917, -0.37612626, 0.112836, -0.026854444),
    *(0.0051895357, -0.0008020842, 7.889123e-05),
)
# (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 0.1717
_LOG = (0.6666666, 0.40000972, 0.28498784, 0.24279211)
# (sin(r) / r - 1) / r^2 and (cos(r) - 1) / r^2 in r^2, for |r| <= 0.81
_SIN = (-0.16666652, 0.0083320085, -0.00019494398)
_COS = (-0.5, 0.04166664, -0.001388712, 2.441006e-05)
# (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.625
_TANH = (-0.33333284, 0.13331485, -0.05374299, 0.02064901, -0.005715355)
# The normal distribution's tail beyond x, over t exp(-x^2 / 2), in t - 1/2 with t = 4 / (4 + x)
_TAIL = (
    *(0.18882129, 0.30394837, 0.3871349, 0.37303612, 0.24173348),
    *(0.060446084, -0.05849348, -0.050473094, 0.026177654),
)

_LN2 = bf16_parts(math.log(2), 4)
# pi / 2 in bf16 parts, to more bits than a Python float has
_QUARTER_TURN = [
    float.fromhex(part)
    for part in "1.92p+0 1.fcp-12 -1.58p-21 1.10p-30 1.68p-39 1.84p-48 1.a6p-58".split()  # noqa: SIM905
]


def _clamp(x: Floats, limit: float) -> Floats:
    """Bound the magnitude, also that of a NaN."""
    return (x.magnitude.minimum(bits_of(limit)) | x.sign).floats


def _octaves(x: Floats) -> tuple[Floats, Bf16s, Ints]:
    """x bounded, and the whole number nearest to x / ln 2: it has 8 bits, so bf16 holds it."""
    bounded = _clamp(x, 89.0)
    (x0, x1), (c0, c1) = bounded.parts(2), bf16_parts(math.log2(math.e), 2)
    rounded, n = round_small(x0 * c1 + x0 * c0 + x1 * c0)
    return bounded, rounded.head(), n


def _reduced(x: Floats) -> tuple[Floats, Floats, Ints]:
    """n, and x - n ln 2 as an exact part and a small one."""
    bounded, whole, n = _octaves(x)
    high = bounded.less((whole * _LN2[0]).floats) + whole * -_LN2[1]
    return high, whole * -_LN2[3] + whole * -_LN2[2], n


def _scaled(x: Floats, near_one: Floats, n: Ints) -> Floats:
    """exp(x) = 2^n exp(x - n ln 2)."""
    return (x.magnitude > INFINITY).choose(NAN, scale(near_one, n << FRACTION_BITS)).floats


def _one_plus(small: Floats) -> Floats:
    return Floats.of(small.code, 1.0).nearest_sum(small)


@subroutine
def exp(x: Floats) -> Floats:
    high, low, n = _reduced(x)
    r = high + low
    return _scaled(x, _one_plus(high + fma(times(r, r), polynomial(r, _EXP), low)), n)


@subroutine
def exp_rough(x: Floats) -> Floats:
    r, whole, n = _octaves(x)
    for part in _LN2[:3]:
        r += whole * -part
    # With r = h + d this is 1 + r + h^2 / 2 + h (d + h^2 (c3 + c4 h)). Only the last term, which
    # is below 0.008, meets the rounding of bf16.
    h = r.nearest()
    w = (h * (_EXP_ROUGH[0] + h * _EXP_ROUGH[1]).nearest()).floats.nearest()
    small = (r - h + h * w).nearest()
    return _scaled(x, r + h * small + h * (h * 0.5).floats.head() + 1.0, n)


def _exp_of_sum(x: Floats, error: Floats) -> Floats:
    """exp(x + error), good to 2^-27 before its one rounding, so that exact results come out."""
    high, low, n = _reduced(x)
    h = (high + (low + error)).head()
    wide, half_square = (h * 1.0).floats, (h * (h * 0.5).floats.head()).floats
    d = high.less(wide) + (low + error)
    cubic = times(times(half_square + half_square, wide), polynomial(wide, _EXP_FINE))
    growth = fma(times(d, d), fma(d, 1 / 6, 0.5), d)  # exp(d) - 1
    rest = half_square + (fma(wide + (half_square + cubic), growth, growth) + cubic)
    first = wide + rest + 1.0
    return _scaled(x, first + ((1.0 - first) + wide + rest), n)


def expm1(x: Floats) -> Floats:
    small = x + times(times(x, x), polynomial(x, _EXPM1))
    return ((x.magnitude < bits_of(0.7)).choose(small, exp(x) - 1.0) | x.sign).floats


@subroutine
def sigmoid(x: Floats) -> Floats:
    return divide(1.0, exp(-x) + 1.0)


def sigmoid_rough(x: Floats) -> Floats:
    return reciprocal_rough(exp_rough(-x) + 1.0)


def silu_rough(x: Floats) -> Floats:
    quotient = divide_rough(x, exp_rough(-x) + 1.0)
    return (x.bits > bits_of(32.0)).choose(x, quotient.bits | x.sign).floats


def tanh(x: Floats) -> Floats:
    magnitude = x.magnitude.floats
    square = times(magnitude, magnitude)
    small = magnitude + times(times(magnitude, square), polynomial(square, _TANH))
    large = _one_plus(divide(-2.0, exp(magnitude + magnitude) + 1.0))
    return ((magnitude.bits < bits_of(0.625)).choose(small, large) | x.sign).floats


def _normal_tail(distance: Floats, exponent: Floats) -> Floats:
    """The normal distribution beyond a distance of at most 16. `exponent` is -distance^2 / 2."""
    t = divide(4.0, distance + 4.0)
    return times(exp(exponent), times(t, polynomial(t - 0.5, _TAIL)))


def gelu(x: Floats) -> Floats:
    distance = x.magnitude.minimum(bits_of(16.0)).floats
    tail = _normal_tail(distance, times(times(distance, -0.5), distance))
    return multiply(x, (x.bits < 0).choose(tail, 1.0 - tail).floats)


def erf(x: Floats) -> Floats:
    size = x.magnitude.minimum(bits_of(8.0)).floats
    square = times(size, size)
    small = size + times(size, polynomial(square, _ERF))
    tail = _normal_tail(times(size, math.sqrt(2)), -square)
    bits = (size.bits < ONE).choose(small, _one_plus(-(tail + tail))) | x.sign
    return (x.magnitude > INFINITY).choose(NAN, bits).floats


def gelu_tanh(x: Floats) -> Floats:
    """x (1 + tanh(u)) / 2, computed as x sigmoid(2 u), which does not cancel."""
    bounded, slope = _clamp(x, 16.0), 2 * math.sqrt(2 / math.pi)
    factor = times(times(bounded, bounded), 0.044715 * slope) + slope
    return multiply(x, sigmoid(times(bounded, factor)))


def _log_parts(x: Floats) -> tuple[Floats, Floats]:
    """Two numbers whose sum is log |x| to about 29 bits, for a normal x.

    With |x| = 2^n m and s = (m - 1) / (m + 1), that is n ln 2 + 2 atanh(s).
    """
    exponent = (x.magnitude - bits_of(math.sqrt(0.5))) & (SIGN | EXPONENT)
    top = (x.magnitude - exponent).floats.less(1.0)
    n = small_to_float(exponent >> FRACTION_BITS).head()
    bottom = top + 2.0
    s = divide(top, bottom).shortened()
    remainder = fma(-s, bottom, top) + times(s, (bottom - 2.0) - top)
    square = times(s, s)
    tail = times(times(s, square), polynomial(square, _LOG)) + times(remainder, 1.0 - s + square)
    octaves, twice = n * _LN2[0] + n * _LN2[1], s + s
    high = (octaves + twice).shortened()
    return high, (octaves - high) + twice + (tail + n * _LN2[3] + n * _LN2[2])


def log(x: Floats) -> Floats:
    high, low = _log_parts(x)
    return guard_positive(high.nearest_sum(low).bits, x, SIGN | INFINITY, INFINITY)


def log1p(x: Floats) -> Floats:
    """The logarithm of the rounded 1 + x, and what the rounding took from it."""
    moderate = x.magnitude < bits_of(2.0**24)
    whole = moderate.choose(x.less(-1.0), x).floats
    gap = moderate.choose(x.less(whole.less(1.0)), 0)
    lost = (whole.bits < bits_of(0.5)).choose(0, gap).floats
    high, low = _log_parts(whole)
    result = high.nearest_sum(low + divide(lost, whole)).bits | x.sign
    return guard_positive(result, whole, SIGN | INFINITY, INFINITY)


def power(a: Floats, b: Floats) -> Floats:
    """exp(b log |a|), with the exponent in two parts since exp magnifies its error."""
    high, low = _log_parts(a)
    logarithm = (high + low).shortened()
    low = (high - logarithm) + low
    logarithm = guard_positive(logarithm.bits, a.magnitude.floats, SIGN | INFINITY, INFINITY)
    exponent = multiply(b, logarithm)
    moderate = exponent.magnitude < bits_of(128.0)
    exponent = moderate.choose(exponent.shortened(), exponent).floats
    error = moderate.choose(fma(b, logarithm, -exponent) + times(b, low), 0).floats
    bits = _exp_of_sum(exponent, error).bits
    # 1 ** b and a ** 0 are 1 even for NaN, and so is (-1) ** inf.
    bits = a.magnitude.equals(ONE).choose((b.magnitude > INFINITY).choose(NAN, ONE), bits)
    bits = (a.bits < 0).choose(_power_of_negative(bits, a, b), bits)
    return a.bits.equals(ONE).choose(ONE, (b.magnitude < MIN_NORMAL).choose(ONE, bits)).floats


def _power_of_negative(magnitude: Ints, a: Floats, b: Floats) -> Ints:
    """An odd b keeps the sign. A fractional b has no result, unless a is zero or infinite."""
    half = (b.magnitude - MIN_NORMAL).floats
    signed = round_to_integer(half).bits.equals(half.bits).choose(magnitude, magnitude | SIGN)
    finite = (a.magnitude < MIN_NORMAL).choose(magnitude, NAN)
    fractional = (a.magnitude < INFINITY).choose(finite, magnitude)
    return round_to_integer(b).bits.equals(b.bits).choose(signed, fractional)


def _less_quarter_turns(x: Floats) -> tuple[Floats, Floats, Ints]:
    """The nearest whole n, and x - n pi / 2 as a large and a small part.

    n and pi / 2 are cut into bf16 numbers. Their large products are taken off largest first, which
    is exact, and the others are summed smallest first.
    """
    inverse = float(np.float32(2 / math.pi))
    estimate = round_small(times(x, inverse))[0]
    n0 = estimate.head()
    n1 = (estimate - n0).head()
    coarse = n0 * 1.0 + n1 * 1.0
    n2 = round_small(fma(x, inverse, -coarse) + x.head() * (2 / math.pi - inverse))[0].head()
    n, c = (n0, n1, n2), _QUARTER_TURN

    def add(total: Floats, *orders: int) -> Floats:
        for order in orders:
            for i in range(min(order + 1, len(n))):
                total += n[i] * -c[order - i]
        return total

    zero = Floats.of(x.code, 0.0)
    exact, middle = add(x.less((n0 * c[0]).floats), 1, 2), add(zero, 3)
    high = (exact + middle).shortened()
    low = exact.less(high) + middle + add(zero, 6, 5, 4)
    return high, low, round_small(coarse + n2 * 1.0)[1]


@subroutine
def _sine(x: Floats, phase: Floats) -> Floats:
    """sin(x + q pi / 2) for x >= 0, where the bits of `phase` are the integer q."""
    high, low, quarters = _less_quarter_turns(x)
    r = high + low
    square = times(r, r)
    sine = high + fma(times(r, square), polynomial(square, _SIN), low)
    cosine = _one_plus(times(square, polynomial(square, _COS)))
    quarters += phase.bits
    bits = ((quarters & 1) > 0).choose(cosine, sine) + ((quarters & 2) > 0).choose(SIGN, 0)
    return (x.bits > bits_of(LARGEST_ANGLE)).choose(NAN, bits).floats


def sin(x: Floats) -> Floats:
    return (_sine(x.magnitude.floats, 0.0).bits + x.sign).floats


def cos(x: Floats) -> Floats:
    return _sine(x.magnitude.floats, Ints.of(x.code, 1).floats)
