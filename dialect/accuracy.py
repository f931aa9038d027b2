"""How far the cores' f32 functions may be from the true result.

`check=True` derives its bounds from this table, and the tests hold every function to it.
"""

import math
from dataclasses import dataclass

HALF_ULP = 2.0**-24  # The relative error of rounding to f32.
SMALLEST_NORMAL = 2.0**-126


@dataclass(frozen=True)
class Accuracy:
    """The error is at most `relative * abs(exact) + absolute`.

    The cores flush subnormals, also among the parts into which a product cuts its operands. So
    `exact` is the true result for some operands within `SMALLEST_NORMAL` of those given, which
    only shows below 2^-103. The bound holds for operands up to `domain` in magnitude.
    """

    relative: float
    absolute: float = 8 * SMALLEST_NORMAL
    domain: float = math.inf


EXACT = Accuracy(0.0, 0.0)

FULL = {
    **dict.fromkeys(("neg", "abs", "maximum", "minimum", "round", "where"), EXACT),
    "add": Accuracy(HALF_ULP),
    "sub": Accuracy(HALF_ULP),
    "mul": Accuracy(1.125 * HALF_ULP),
    "div": Accuracy(1.25 * HALF_ULP),
    "reciprocal": Accuracy(1.25 * HALF_ULP),
    "sqrt": Accuracy(1.25 * HALF_ULP),
    "rsqrt": Accuracy(2 * HALF_ULP),
    "exp": Accuracy(2.5 * HALF_ULP),
    "log": Accuracy(1.25 * HALF_ULP),
    "pow": Accuracy(10 * HALF_ULP),
    "sin": Accuracy(3.5 * HALF_ULP, 2.0**-35, domain=2e5),
    "cos": Accuracy(3.5 * HALF_ULP, 2.0**-35, domain=2e5),
    "tanh": Accuracy(3 * HALF_ULP),
    "sigmoid": Accuracy(4 * HALF_ULP),
    "gelu": Accuracy(12 * HALF_ULP, 2.0**-28),
    "gelu_tanh": Accuracy(12 * HALF_ULP, 2.0**-28),
}

# Cheaper variants, for results that end as bf16. Other functions have only the full one.
ROUGH = {
    "mul": Accuracy(2.0**-14),
    "reciprocal": Accuracy(2.0**-13),
    "exp": Accuracy(2.0**-13),
    "sigmoid": Accuracy(2.0**-12),
}


def accuracy_of(fn: str, rough: bool = False) -> Accuracy:
    """The bound of an elementwise function on f32. Integer functions and comparisons are exact."""
    if fn == "silu":  # It runs as a sigmoid and a product.
        sigmoid, product = accuracy_of("sigmoid", rough), accuracy_of("mul", rough)
        relative = (1 + sigmoid.relative) * (1 + product.relative) - 1
        return Accuracy(relative, 128 * sigmoid.absolute)
    return ROUGH[fn] if rough and fn in ROUGH else FULL[fn]
