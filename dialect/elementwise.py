"""The functions that `npu.elementwise` applies, and all that is true of each but its vector code.

The verifier, the language, fusion, the interpreter and `check=True` read this table. The cores'
code stands in `passes/core/elementwise.py`, and never uses a function's `meaning`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from npuc.dialect.accuracy import EXACT, HALF_ULP, Accuracy
from npuc.dialect.dtypes import Array, DType, bool_, widest

FLOATS = ("float",)
NUMBERS = ("float", "int")
INTEGERS = ("int",)
BITS = ("bool", "int")  # Bitwise on integers.
ANY = ("float", "int", "bool")


@dataclass(frozen=True)
class Valley:
    """The curve of a function that falls to its one minimum, and then rises."""

    at: float


Curve = Literal["monotonic", "monotonic from zero", "monotonic from minus one", "wave"] | Valley


@dataclass(frozen=True)
class Function:
    """An elementwise function. Its value operands are all of one of the `kinds` of dtype.

    `form` is "map" if the result is of that kind too, "compare" if it is bool, and "select" if a
    bool condition comes before the value operands.
    """

    name: str
    arity: int
    kinds: tuple[str, ...]
    meaning: Callable[..., Array]  # Floats come as f64, so a result is the nearest f32 to the true.
    accuracy: Accuracy | None = None  # Of the cores' code, if it gives floats.
    curve: Curve | None = None  # How it maps a range. Otherwise `bounds/ranges.py` has its rule.
    _: KW_ONLY
    form: Literal["map", "compare", "select"] = "map"
    rough: Accuracy | None = None  # Of a cheaper variant, for results that end as bf16.
    large: bool = False  # Whether its code fills a good part of a core's program memory.
    doc: str = ""  # With this, the language has it as a function of one operand.

    @property
    def conditions(self) -> int:
        """How many leading operands are conditions and not values."""
        return int(self.form == "select")

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        """The narrowest result type that holds every value operand."""
        if self.form == "compare":
            return bool_
        first, *others = operands[self.conditions :]
        if all(other == first for other in others):
            return first
        return widest(first)


_erfc = np.frompyfunc(math.erfc, 1, 1)


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu(x: Array) -> Array:
    return np.asarray(x * np.asarray(_erfc(-x / math.sqrt(2)), np.float64) / 2)


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))


def _beyond_bf16(x: Array) -> Array:
    """What is left after the nearest finite bf16, with ties away from 0. 0 if x is not finite."""
    single = np.nan_to_num(np.asarray(x, np.float32), nan=0, posinf=0, neginf=0)
    nearest = np.minimum(np.abs(single).view(np.uint32) + 0x8000, 0x7F7F_0000) >> 16 << 16
    return np.asarray(single - np.copysign(nearest.view(np.float32), single), np.float64)


def _transcendental(
    name: str,
    meaning: Callable[[Array], Array],
    accuracy: Accuracy,
    curve: Curve,
    doc: str = "",
    rough: Accuracy | None = None,
) -> Function:
    return Function(name, 1, FLOATS, meaning, accuracy, curve, rough=rough, large=True, doc=doc)


LARGEST_ANGLE = 2.0**22  # Beyond it, where f32 has steps of half a radian, sin and cos are NaN.
_WAVE = Accuracy(3.5 * HALF_ULP, 2.0**-35, domain=LARGEST_ANGLE)
_SUM = Accuracy(3 * HALF_ULP, of_operands=True)  # One u to align a term, and two if it carries.
_GELU = Accuracy(12 * HALF_ULP, 2.0**-28)
_ROUGH, _ROUGH_GELU = Accuracy(2.0**-11), Accuracy(2.0**-11, 2.0**-22)

_TABLE = (
    Function("add", 2, NUMBERS, np.add, _SUM, "monotonic"),
    Function("sub", 2, NUMBERS, np.subtract, _SUM, "monotonic"),
    Function("mul", 2, NUMBERS, np.multiply, Accuracy(1.125 * HALF_ULP), rough=Accuracy(2.0**-20)),
    Function("div", 2, FLOATS, np.divide, Accuracy(1.25 * HALF_ULP)),
    Function("pow", 2, FLOATS, np.power, Accuracy(5 * HALF_ULP), large=True),
    Function("maximum", 2, NUMBERS, np.maximum, EXACT, "monotonic"),
    Function("minimum", 2, NUMBERS, np.minimum, EXACT, "monotonic"),
    Function("neg", 1, NUMBERS, np.negative, EXACT, "monotonic"),
    Function("abs", 1, NUMBERS, np.abs, EXACT, Valley(0.0)),
    Function("round", 1, FLOATS, np.round, EXACT, "monotonic"),
    Function("beyond_bf16", 1, FLOATS, _beyond_bf16, Accuracy(0.0)),
    Function("floor", 1, FLOATS, np.floor, EXACT, "monotonic"),
    Function("ceil", 1, FLOATS, np.ceil, EXACT, "monotonic"),
    _transcendental(
        "sqrt",
        np.sqrt,
        Accuracy(1.25 * HALF_ULP),
        "monotonic from zero",
        "The square root of each element.",
    ),
    _transcendental(
        "rsqrt",
        lambda x: 1 / np.sqrt(x),
        Accuracy(2 * HALF_ULP),
        "monotonic from zero",
        "`1 / sqrt(x)`.",
        rough=Accuracy(2.0**-13),
    ),
    _transcendental(
        "exp",
        np.exp,
        Accuracy(2.5 * HALF_ULP),
        "monotonic",
        "e to the power of each element.",
        rough=Accuracy(2.0**-13),
    ),
    _transcendental(
        "log",
        np.log,
        Accuracy(1.25 * HALF_ULP),
        "monotonic from zero",
        "The natural logarithm of each element.",
    ),
    _transcendental(
        "log1p",
        np.log1p,
        Accuracy(2.5 * HALF_ULP),
        "monotonic from minus one",
        "`log(1 + x)`, accurate near 0 too.",
    ),
    _transcendental(
        "expm1",
        np.expm1,
        Accuracy(3.5 * HALF_ULP),
        "monotonic",
        "`exp(x) - 1`, accurate near 0 too.",
    ),
    _transcendental(
        "erf",
        _erf,
        Accuracy(2.5 * HALF_ULP),
        "monotonic",
        "The error function of each element.",
        _ROUGH,
    ),
    _transcendental("sin", np.sin, _WAVE, "wave", "The sine of each element, in radians."),
    _transcendental("cos", np.cos, _WAVE, "wave", "The cosine of each element, in radians."),
    _transcendental(
        "tanh",
        np.tanh,
        Accuracy(3 * HALF_ULP),
        "monotonic",
        "The hyperbolic tangent of each element.",
        rough=_ROUGH,
    ),
    _transcendental(
        "sigmoid",
        _sigmoid,
        Accuracy(4 * HALF_ULP),
        "monotonic",
        "`1 / (1 + exp(-x))`.",
        rough=Accuracy(2.0**-12),
    ),
    _transcendental("gelu", _gelu, _GELU, Valley(-0.7517915246935645), rough=_ROUGH_GELU),
    _transcendental("gelu_tanh", _gelu_tanh, _GELU, Valley(-0.7524614220710), rough=_ROUGH_GELU),
    # It runs as a sigmoid and a product, and has their accuracy.
    Function(
        "silu",
        1,
        FLOATS,
        lambda x: x * _sigmoid(x),
        curve=Valley(-1.2784645427610738),
        doc="`x * sigmoid(x)`.",
    ),
    Function("eq", 2, ANY, np.equal, form="compare"),
    Function("ne", 2, ANY, np.not_equal, form="compare"),
    Function("lt", 2, NUMBERS, np.less, form="compare"),
    Function("le", 2, NUMBERS, np.less_equal, form="compare"),
    Function("gt", 2, NUMBERS, np.greater, form="compare"),
    Function("ge", 2, NUMBERS, np.greater_equal, form="compare"),
    Function("and", 2, BITS, np.bitwise_and),
    Function("or", 2, BITS, np.bitwise_or),
    Function("xor", 2, BITS, np.bitwise_xor),
    Function("floordiv", 2, INTEGERS, np.floor_divide),
    Function("mod", 2, INTEGERS, np.remainder),
    Function("shift_left", 2, INTEGERS, np.left_shift),
    Function("shift_right", 2, INTEGERS, np.right_shift),
    Function("not", 1, BITS, np.invert),
    Function("where", 3, ANY, np.where, EXACT, form="select"),
)
FUNCTIONS = {function.name: function for function in _TABLE}

# The bounds of the cores' f32 code, by name. Only routines use `reciprocal`.
FULL = {f.name: f.accuracy for f in _TABLE if f.accuracy} | {
    "reciprocal": Accuracy(1.25 * HALF_ULP)
}
# Near 0 the rough `exp` is better: its error is at most the full one's, and this times abs(x).
ROUGH_EXP_SLOPE = 2.0**-11
WEIGHT = _ROUGH  # Of the `exp` that gives the bf16 weights of an online softmax.
WEIGHT_STEP, WEIGHT_SLOPE = (
    2.0**-15,
    2.0**-8,
)  # Near 0 it errs by the first, plus abs(x) times this.
SHORT_MUL = Accuracy(2.0**-14)  # At fast precision, in a step that gives bf16.
ROUGH = {f.name: f.rough for f in _TABLE if f.rough} | {"reciprocal": Accuracy(2.0**-13)}


def accuracy_of(fn: str, rough: bool = False, fast: bool = False) -> Accuracy:
    """The bound of an elementwise function on f32. Integer functions and comparisons are exact."""
    if fn == "mul" and rough and fast:
        return SHORT_MUL
    if fn == "silu":  # It runs as a sigmoid and a product.
        sigmoid, product = accuracy_of("sigmoid", rough), accuracy_of("mul", rough)
        relative = (1 + sigmoid.relative) * (1 + product.relative) - 1
        return Accuracy(relative, 128 * sigmoid.absolute)
    return ROUGH[fn] if rough and fn in ROUGH else FULL[fn]
