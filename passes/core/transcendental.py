"""exp, log, sin and the functions built on them.

The targets' own versions err by several percent. These reduce the argument and evaluate a
polynomial. The coefficients, constant term first, are minimax fits of the relative error.
"""

import math
from collections.abc import Callable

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


def _clamp(x: Floats, limit: float) -> Floats:
    """Bound the magnitude, also that of a NaN."""
    return (x.magnitude.minimum(bits_of(limit)) | x.sign).floats


def _exp_with(x: Floats, near_zero: Callable[[Floats], Floats], ln2_parts: int) -> Floats:
    """exp(x) = 2^n exp(r), where r = x - n ln 2. n has at most 8 bits, so bf16 holds it."""
    r = _clamp(x, 89.0)
    (r0, r1), (c0, c1) = r.parts(2), bf16_parts(math.log2(math.e), 2)
    rounded, n = round_small(r0 * c1 + r0 * c0 + r1 * c0)
    whole = rounded.head()
    for part in bf16_parts(-math.log(2), ln2_parts):
        r += whole * part
    return (x.magnitude > INFINITY).choose(NAN, scale(near_zero(r), n << FRACTION_BITS)).floats


@subroutine
def exp(x: Floats) -> Floats:
    def near_zero(r: Floats) -> Floats:
        return times(times(r, r), polynomial(r, _EXP)) + r + 1.0

    return _exp_with(x, near_zero, ln2_parts=4)


@subroutine
def exp_rough(x: Floats) -> Floats:
    def near_zero(r: Floats) -> Floats:
        # With r = h + d this is 1 + r + h^2 / 2 + h (d + h^2 (c3 + c4 h)). Only the last term,
        # which is below 0.008, meets the rounding of bf16.
        h = r.nearest()
        w = (h * (_EXP_ROUGH[0] + h * _EXP_ROUGH[1]).nearest()).floats.nearest()
        small = (r - h + h * w).nearest()
        return r + 1.0 + h * small + h * (h * 0.5).floats.head()

    return _exp_with(x, near_zero, ln2_parts=3)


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
    large = 1.0 - divide(2.0, exp(magnitude + magnitude) + 1.0)
    return ((magnitude.bits < bits_of(0.625)).choose(small, large) | x.sign).floats


def gelu(x: Floats) -> Floats:
    distance = x.magnitude.minimum(bits_of(16.0)).floats
    t = divide(4.0, distance + 4.0)
    bell = exp(times(times(distance, -0.5), distance))
    tail = times(bell, times(t, polynomial(t - 0.5, _TAIL)))
    return multiply(x, (x.bits < 0).choose(tail, 1.0 - tail).floats)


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
    m = (x.magnitude - exponent).floats
    n = small_to_float(exponent >> FRACTION_BITS).head()
    top, bottom = m - 1.0, m + 1.0
    s = divide(top, bottom)
    remainder = fma(-s, bottom, top) + times(s, (bottom - 1.0) - m)
    square = times(s, s)
    tail = times(times(s, square), polynomial(square, _LOG)) + times(remainder, 1.0 - s)
    c0, c1, c2, c3 = bf16_parts(math.log(2), 4)
    octaves, twice = n * c0 + n * c1, s + s
    high = octaves + twice
    return high, (octaves - high) + twice + (tail + n * c3 + n * c2)


def log(x: Floats) -> Floats:
    high, low = _log_parts(x)
    return guard_positive((high + low).bits, x, SIGN | INFINITY, INFINITY)


def power(a: Floats, b: Floats) -> Floats:
    """exp(b log |a|), with the exponent in two parts since exp magnifies its error."""
    high, low = _log_parts(a)
    logarithm = high + low
    low = (high - logarithm) + low
    logarithm = guard_positive(logarithm.bits, a.magnitude.floats, SIGN | INFINITY, INFINITY)
    exponent = multiply(b, logarithm)
    error = fma(b, logarithm, -exponent) + times(b, low)
    error = (exponent.magnitude < bits_of(128.0)).choose(error, 0).floats
    bits = multiply(exp(exponent), error + 1.0).bits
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


@subroutine
def _sine(x: Floats, phase: Floats) -> Floats:
    """sin(x + q pi / 2) for x >= 0, where the bits of `phase` are the integer q."""
    rounded, quarters = round_small(times(x, 2 / math.pi))
    n0 = rounded.nearest()
    n1 = (rounded - n0).head()  # Together they are exact up to 2^17.
    c0, c1, c2, c3, c4, c5 = bf16_parts(-math.pi / 2, 6)
    exact = x + n0 * c0 + n1 * c0 + n0 * c1 + n1 * c1 + n0 * c2
    r = _clamp(exact + (n0 * c5 + n1 * c4 + n0 * c4 + n1 * c3 + n0 * c3 + n1 * c2), 1.0)
    square = times(r, r)
    sine = r + times(times(r, square), polynomial(square, _SIN))
    cosine = times(square, polynomial(square, _COS)) + 1.0
    quarters += phase.bits
    bits = ((quarters & 1) > 0).choose(cosine, sine) + ((quarters & 2) > 0).choose(SIGN, 0)
    return (x.bits < INFINITY).choose(bits, NAN).floats


def sin(x: Floats) -> Floats:
    return (_sine(x.magnitude.floats, 0.0).bits + x.sign).floats


def cos(x: Floats) -> Floats:
    return _sine(x.magnitude.floats, Ints.of(x.code, 1).floats)
