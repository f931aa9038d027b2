"""Products, quotients, roots and order in f32, from bf16 products and integer operations."""

from collections.abc import Sequence

from npuc.passes.core.lanes import (
    EXPONENT,
    FRACTION,
    INFINITY,
    MIN_NORMAL,
    NAN,
    SIGN,
    Floats,
    Ints,
    Lanes,
    Product,
    bits_of,
    repeat,
    subroutine,
)

ONE = bits_of(1.0)
_HUGE = bits_of(2.0**124)

# The bits of a positive float are roughly its logarithm. Subtracting them, or half of them, from
# these constants gives the reciprocal within 5.1%, and the reciprocal root within 3.5%.
_RECIPROCAL_GUESS = 0x7EF3_11C7
_ROOT_GUESS = 0x5F37_5A86


def _product_terms(a: Floats, b: Floats) -> tuple[Product, Floats]:
    """The leading product of parts, which is exact, and the sum of the others."""
    (a0, a1, a2), (b0, b1, b2) = a.parts(3), b.parts(3)
    return a0 * b0, a1 * b2 + a2 * b1 + a0 * b2 + a2 * b0 + a1 * b1 + a0 * b1 + a1 * b0


@subroutine
def fma(a: Floats, b: Floats, c: Floats) -> Floats:
    """a * b + c for finite operands.

    `c` meets the leading product first. If the two cancel, the result is good to 2^-30 of the
    product, which makes residuals.
    """
    leading, rest = _product_terms(a, b)
    return (c + leading) + rest


def times(a: Floats, b: Floats | float) -> Floats:
    """The product of finite operands, within three quarters of its last place."""
    return fma(a, b, 0.0)


def polynomial(x: Floats, coefficients: Sequence[float]) -> Floats:
    """Horner's rule. The constant term comes first."""
    *others, second, leading = coefficients
    total = fma(x, leading, second)
    for coefficient in reversed(others):
        total = fma(x, total, coefficient)
    return total


def _with_sign_of_product(result: Lanes, a: Floats, b: Floats) -> Floats:
    """Give the sign to a result that has it already or is positive. Sums lose that of a zero."""
    return (result.bits | ((a.bits + b.sign) & SIGN)).floats


def _guard_product(product: Floats, a: Floats, b: Floats) -> Floats:
    """An infinity has no parts, and an overflow leaves no residual: both give NaN for no reason.

    The true result is infinite there, or NaN if the leading product is.
    """
    leading = (a.head() * b.head()).floats
    fails = product.magnitude > INFINITY
    return _with_sign_of_product(
        unless_nan(a, b, fails.choose(leading.magnitude.maximum(INFINITY), product), NAN), a, b
    )


@subroutine
def multiply(a: Floats, b: Floats) -> Floats:
    leading, rest = _product_terms(a, b)
    return _guard_product(leading.floats.nearest_sum(rest), a, b)


def multiply_rough(a: Floats, b: Floats) -> Floats:
    """Six of the nine products of parts. If bf16 holds `b`, that is all of them."""
    (a0, a1, a2), (b0, b1, b2) = a.parts(3), b.parts(3)
    return _guard_product(a1 * b1 + a0 * b1 + a0 * b2 + a2 * b0 + a1 * b0 + a0 * b0, a, b)


def multiply_bf16(a: Floats, b: Floats) -> Floats:
    """The exact product of operands that bf16 can hold."""
    return _with_sign_of_product((a.head() * b.head()).floats, a, b)


def scale(x: Floats, exponent: Ints) -> Ints:
    """A positive x times a power of two, given in the exponent's place. It may end in 0 or inf."""
    bits = x.bits + exponent.minimum(INFINITY - x.bits)
    return (bits < MIN_NORMAL).choose(0, bits)


@subroutine
def divide(a: Floats, b: Floats) -> Floats:
    top, bottom = a.magnitude, b.magnitude
    quotient = _long_division(((top & FRACTION) | ONE).floats, ((bottom & FRACTION) | ONE).floats)
    bits = scale(quotient, (top & EXPONENT) - (bottom & EXPONENT))
    bits = (top < MIN_NORMAL).choose(0, (bottom < INFINITY).choose(bits, 0))
    # An infinite top or a zero bottom gives infinity, unless the line above had reason to give 0.
    pole = (bits < MIN_NORMAL).choose(NAN, INFINITY)
    bits = (top < INFINITY).choose((bottom < MIN_NORMAL).choose(pole, bits), pole)
    bits = (top.maximum(bottom) > INFINITY).choose(NAN, bits)
    return _with_sign_of_product(bits, a, b)


def _long_division(a: Floats, b: Floats) -> Floats:
    """a / b for operands in [1, 2), in five bf16 digits that each gain about 6 bits."""
    b0, b1, b2 = (-b).parts(3)
    guess = (_RECIPROCAL_GUESS - b.bits).floats.head()
    error = (1.0 + guess * b0 + guess * b1).head()
    inverse = (guess * 1.0 + guess * error).nearest()

    def next_digit(remainder: Floats, high: Floats, low: Floats) -> tuple[Floats, Floats, Floats]:
        digit = (remainder.head() * inverse).floats.head()
        # The first digit stays apart from the others, so that the sum is rounded only once.
        first = high.bits < MIN_NORMAL
        total = low + digit * 1.0
        remainder = remainder + digit * b0 + digit * b1 + digit * b2
        return remainder, first.choose(total, high).floats, first.choose(0, total).floats

    zero = Ints.of(a.code, 0).floats
    _, high, low = repeat(5, next_digit, a, zero, zero)
    return high.floats.nearest_sum(low.floats)


def reciprocal(x: Floats) -> Floats:
    return divide(1.0, x)


@subroutine
def reciprocal_rough(x: Floats) -> Floats:
    """Two steps of Newton's method in bf16."""
    magnitude = x.magnitude
    x0, x1 = (magnitude | SIGN).floats.parts(2)

    def refine(y: Floats) -> Floats:
        guess = y.nearest()
        return guess * 1.0 + guess * (1.0 + guess * x0 + guess * x1).nearest()

    bits = refine(refine((_RECIPROCAL_GUESS - magnitude).floats)).bits
    bits = (magnitude < bits_of(2.0**125)).choose(bits, (magnitude > INFINITY).choose(NAN, 0))
    return ((magnitude < MIN_NORMAL).choose(INFINITY, bits) | x.sign).floats


def divide_rough(a: Floats, b: Floats) -> Floats:
    """a / b for b >= 1 and a below 2^127. From 2^124 on, b counts as infinite."""
    bounded = b.bits.minimum(_HUGE)
    b0, b1 = (bounded | SIGN).floats.parts(2)
    guess = (_RECIPROCAL_GUESS - bounded).floats.head()
    better = guess * 1.0 + guess * (1.0 + guess * b0 + guess * b1).nearest()
    inverse = (bounded < _HUGE).choose(better, 0).floats.nearest()
    a0, a1 = a.parts(2)
    quotient = a1 * inverse + a0 * inverse
    return quotient + quotient.nearest() * (1.0 + inverse * b0 + inverse * b1).nearest()


@subroutine
def _reciprocal_root(x: Floats) -> Floats:
    """1 / sqrt(x) for x in [1, 4), by Newton's method."""
    minus_half_x = ((x.bits - MIN_NORMAL) | SIGN).floats

    def refine(y: Floats) -> tuple[Floats]:
        return (y + times(y, fma(times(y, minus_half_x), y, 0.5)),)

    (root,) = repeat(3, refine, (_ROOT_GUESS - (x.bits >> 1)).floats)
    return root.floats


def _split_square(x: Floats) -> tuple[Floats, Ints]:
    """A factor in [1, 4), and the exponent of the root of the other factor."""
    exponent = (x.magnitude - ONE) & (SIGN | EXPONENT - MIN_NORMAL)
    return (x.magnitude - exponent).floats, exponent >> 1


def guard_positive(bits: Ints, x: Floats, at_zero: Ints | int, at_infinity: int) -> Floats:
    """Complete a function that has been computed for positive, normal operands."""
    bits = (x.bits < INFINITY).choose(bits, (x.bits > INFINITY).choose(NAN, at_infinity))
    return (x.magnitude < MIN_NORMAL).choose(at_zero, (x.bits < 0).choose(NAN, bits)).floats


def rsqrt(x: Floats) -> Floats:
    factor, exponent = _split_square(x)
    return guard_positive(_reciprocal_root(factor).bits - exponent, x, x.sign | INFINITY, 0)


def rsqrt_rough(x: Floats) -> Floats:
    """Two steps of Newton's method in bf16."""
    factor, exponent = _split_square(x)

    def refine(y: Floats) -> tuple[Floats]:
        guess, (x0, x1) = y.nearest(), (factor.bits | SIGN).floats.parts(2)
        r0, r1 = (x1 * guess + x0 * guess).parts(2)
        error = (1.0 + r0 * guess + r1 * guess).nearest()
        return (guess * 1.0 + (guess * 0.5).floats.head() * error,)

    (root,) = repeat(2, refine, (_ROOT_GUESS - (factor.bits >> 1)).floats)
    return guard_positive(root.bits - exponent, x, x.sign | INFINITY, 0)


def sqrt(x: Floats) -> Floats:
    factor, exponent = _split_square(x)
    inverse = _reciprocal_root(factor)
    root = times(factor, inverse)
    root += fma(-root, root, factor).head() * (inverse.bits - MIN_NORMAL).floats.head()
    return guard_positive(root.bits + exponent, x, x.sign, INFINITY)


def peak(a: Floats, b: Floats) -> Floats:
    """It may drop a NaN. As integers, floats have the right order unless both are negative."""
    larger = a.bits.maximum(b.bits)
    return (larger < 0).choose(a.bits.minimum(b.bits), larger).floats


def maximum(a: Floats, b: Floats) -> Floats:
    return unless_nan(a, b, peak(a, b).bits, NAN).floats


def minimum(a: Floats, b: Floats) -> Floats:
    larger = a.bits.maximum(b.bits)
    return unless_nan(a, b, (larger < 0).choose(larger, a.bits.minimum(b.bits)), NAN).floats


def unless_nan(a: Floats, b: Floats, result: Ints, otherwise: int) -> Ints:
    return (a.magnitude.maximum(b.magnitude) > INFINITY).choose(otherwise, result)


def rank(x: Floats) -> Ints:
    """Integers in the order of the numbers, with both zeros equal."""
    return (x.bits < 0).choose(SIGN - x.bits, x)
