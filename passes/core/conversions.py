"""Conversions between number formats, lane by lane.

The targets convert only between f32 and bf16. The rest rely on one fact: adding a large constant
to a float rounds it to that constant's last place, and leaves it as an integer in the low bits.
"""

from npuc.passes.core.arithmetic import rank
from npuc.passes.core.lanes import (
    EXPONENT,
    FRACTION_BITS,
    HIGH_HALF,
    INFINITY,
    MAGNITUDE,
    NAN,
    SIGN,
    Floats,
    Ints,
    bits_of,
    subroutine,
)

UNITS = 1.5 * 2.0**23  # Its last place is 1, and stays so if up to 2^22 is added or taken.
_SIXTEEN_BITS = UNITS * 2.0**16

_F16_SHIFT = FRACTION_BITS - 10
_F16_REBIAS = (127 - 15) << FRACTION_BITS
_F16_MIN_NORMAL = 2.0**-14
_F16_INFINITY, _F16_NAN, _F16_SIGN = 0x7C00, 0x7E00, 0x8000
_F16_OVERFLOW = bits_of(65520.0)  # The smallest number that rounds to infinity.


def small_to_float(x: Ints, unit: float = UNITS) -> Floats:
    """An integer below 2^22 in magnitude, counted in last places of `unit`."""
    return (x + bits_of(unit)).floats - unit


def round_small(x: Floats, unit: float = UNITS) -> tuple[Floats, Ints]:
    """The nearest multiple of the last place of `unit`, and which multiple, below 2^22, it is."""
    shifted = x + unit
    return shifted - unit, shifted.bits - bits_of(unit)


def i32_to_f32(x: Ints) -> Floats:
    """The two halves of the magnitude never carry, so their sum is rounded once."""
    size = x.maximum(-x)
    total = small_to_float((size & HIGH_HALF) >> 16, _SIXTEEN_BITS) + small_to_float(size & 0xFFFF)
    return (total.bits | (x & SIGN)).floats


def f32_to_i32(x: Floats) -> Ints:
    """Rounds towards zero and saturates. NaN becomes 0."""
    magnitude, limit = x.magnitude, bits_of(2.0**31)
    bounded = magnitude.minimum(limit).floats
    high, high_count = round_small(bounded, _SIXTEEN_BITS)
    rest = bounded.less(high)
    low, low_count = round_small(rest)
    half = high_count << 15  # 2^31 itself would not fit the shift.
    whole = half.doubled() + low_count + (rank(low) > rank(rest)).choose(-1, 0)
    positive = (magnitude < limit).choose(whole, MAGNITUDE)
    return (magnitude > INFINITY).choose(0, (x.bits < 0).choose(-whole, positive))


def wrap_i8(x: Ints) -> Ints:
    return ((x + 128) & x.hidden(0xFF)) - 128


def wrap_u8(x: Ints) -> Ints:
    return x & x.hidden(0xFF)


def round_to_integer(x: Floats) -> Floats:
    """Ties go to even."""
    magnitude, whole = x.magnitude, 2.0**FRACTION_BITS
    rounded = (magnitude.floats + whole) - whole
    return (magnitude < bits_of(whole)).choose(rounded.bits | x.sign, x).floats


def floor(x: Floats) -> Floats:
    nearest = round_to_integer(x)
    return (rank(nearest) > rank(x)).choose(nearest - 1.0, nearest).floats


def ceil(x: Floats) -> Floats:
    return -floor(-x)


def round_to_bf16(x: Floats) -> Floats:
    # mlir-aie folds `extf(truncf(x))` to x, so this rounds the bits.
    bias = ((x.bits & 0x1_0000) > 0).choose(0x8000, 0x7FFF)
    return (x.magnitude > INFINITY).choose(NAN, (x.bits + bias) & HIGH_HALF).floats


def round_to_f16(x: Floats) -> Floats:
    magnitude = x.magnitude
    exponent = (magnitude & EXPONENT).maximum(bits_of(_F16_MIN_NORMAL))
    unit = (exponent + (_F16_SHIFT << FRACTION_BITS)).floats
    rounded = (magnitude.floats + unit) - unit
    bits = (magnitude < _F16_OVERFLOW).choose(rounded, magnitude.maximum(INFINITY))
    return (bits | x.sign).floats


def from_f16(x: Ints) -> Floats:
    """From the bits of f16, sign-extended."""
    magnitude = x & (_F16_SIGN - 1)
    normal = (magnitude << _F16_SHIFT) + _F16_REBIAS
    subnormal = small_to_float(magnitude, 0.5)  # The last place of 0.5 is that of f16's subnormals.
    bits = (normal < bits_of(_F16_MIN_NORMAL)).choose(subnormal, normal)
    bits = (magnitude < _F16_INFINITY).choose(bits, normal + _F16_REBIAS)
    return (bits | (x & SIGN)).floats


def from_finite_f16(x: Ints) -> Floats:
    """With a leading one that it does not have, a subnormal is half way to the least normal."""
    normal = (((x & (_F16_SIGN - 1)) << _F16_SHIFT) + _F16_REBIAS).floats
    subnormal = normal + (normal - _F16_MIN_NORMAL)
    return (normal.bits.minimum(subnormal.bits) | (x & SIGN)).floats


def to_f16(x: Floats) -> Ints:
    """The bits of the nearest f16, in the low half of each lane."""
    magnitude = x.magnitude
    normal = ((magnitude - _F16_REBIAS) >> _F16_SHIFT).minimum(_F16_INFINITY)
    subnormal = (magnitude.floats + 0.5).bits - bits_of(0.5)
    bits = (magnitude < bits_of(_F16_MIN_NORMAL)).choose(subnormal, normal)
    return (magnitude > INFINITY).choose(_F16_NAN, bits) | (x.bits < 0).choose(_F16_SIGN, 0)


@subroutine
def beyond_bf16(x: Floats) -> Floats:
    """What is left of x after the nearest finite bf16, or 0 if x is not finite."""
    magnitude = x.magnitude
    nearest = ((magnitude + 0x8000).minimum(0x7F7F_0000) & HIGH_HALF) | x.sign
    return (magnitude < INFINITY).choose(x.less(nearest.floats), 0).floats


@subroutine
def high_part(x: Floats) -> Floats:
    return x - beyond_bf16(x)


@subroutine
def finite_part(x: Floats) -> Floats:
    return (x.magnitude < INFINITY).choose(high_part(x), 0).floats


def middle_part(x: Floats) -> Floats:
    return high_part(beyond_bf16(x))


def low_part(x: Floats) -> Floats:
    return beyond_bf16(beyond_bf16(x))
