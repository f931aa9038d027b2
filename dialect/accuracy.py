"""How far a function of the cores may be from the true result.

`check=True` derives its bounds from those in `elementwise`, and the tests hold the code to them.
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
    only shows below 2^-103. The bound holds for operands up to `domain` in magnitude,
    and beyond it the result is NaN.
    """

    relative: float
    absolute: float = 8 * SMALLEST_NORMAL
    domain: float = math.inf
    of_operands: bool = False  # Whether `relative` is of the largest operand, and not the result.


EXACT = Accuracy(0.0, 0.0)
