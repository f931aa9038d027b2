"""The integer functions that the vector unit lacks, from sums, masks and constant shifts."""

from npuc.passes.core.lanes import SIGN, Ints, repeat

_BITS = 32
_STEPS = (1, 2, 4, 8, 16)  # Any shift is a sum of these.


def multiply(a: Ints, b: Ints) -> Ints:
    """The low 32 bits, by shifts and sums: `muli` fails on npu2, and saturates on npu1."""

    def next_bit(total: Ints, bits: Ints) -> tuple[Ints, Ints]:
        return total.doubled() + (bits < 0).choose(a, 0), bits.doubled()

    total, _ = repeat(_BITS, next_bit, Ints.of(a.code, 0), b)
    return total.bits


def _divide(a: Ints, b: Ints) -> tuple[Ints, Ints]:
    """The quotient and the rest of the magnitudes, by long division."""
    divisor, flip = b.maximum(-b), b.hidden(SIGN)  # Adding `flip` turns the order unsigned.

    def next_bit(rest: Ints, bits: Ints) -> tuple[Ints, Ints]:
        """The dividend's bits leave at the top as the quotient's enter at the bottom."""
        rest = rest.doubled() + (bits < 0).choose(1, 0)
        short = rest + flip < divisor + flip
        return short.choose(rest, rest - divisor), bits.doubled() + short.choose(0, 1)

    rest, whole = repeat(_BITS, next_bit, Ints.of(a.code, 0), a.maximum(-a))
    return whole.bits, rest.bits


def floor_divide(a: Ints, b: Ints) -> Ints:
    """A zero divisor gives 0, here and in `remainder`."""
    whole, rest = _divide(a, b)
    whole = (a + (b & SIGN) < 0).choose(rest.equals(0).choose(0, -1) - whole, whole)
    return b.equals(0).choose(0, whole)


def remainder(a: Ints, b: Ints) -> Ints:
    _, rest = _divide(a, b)
    rest = (a + (b & SIGN) < 0).choose(rest.equals(0).choose(0, b.maximum(-b) - rest), rest)
    return b.equals(0).choose(0, (b < 0).choose(-rest, rest))


def xor(a: Ints, b: Ints) -> Ints:
    return (a | b) - (a & b).opaque()


def shift_left(x: Ints, count: Ints) -> Ints:
    for step in _STEPS:
        half = 1 << _BITS - 1 - step
        fitting = ((x + half) & x.hidden(2 * half - 1)) - half
        x = ((count & step) > 0).choose(fitting << step, x)
    return (count & -_BITS).equals(0).choose(x, 0)


def shift_right(x: Ints, count: Ints) -> Ints:
    count = (count & -_BITS).equals(0).choose(count, _BITS - 1)
    for step in _STEPS:
        x = ((count & step) > 0).choose((x & -(1 << step)) >> step, x)
    return x
