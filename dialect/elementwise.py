"""The functions that `npu.elementwise` applies: the one table of their arities and types."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from npuc.dialect.dtypes import DType, bool_, f32, i32

FLOATS = ("float",)
NUMBERS = ("float", "int")
BITS = ("bool", "int")
ANY = ("float", "int", "bool")


@dataclass(frozen=True)
class Function:
    """An elementwise function. Its value operands are all of one of the `kinds` of dtype.

    `form` is "map" if the result is of that kind too, "compare" if it is bool, and "select" if a
    bool condition comes before the value operands.
    """

    name: str
    arity: int
    kinds: tuple[str, ...]
    form: Literal["map", "compare", "select"] = "map"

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
        return f32 if first.kind == "float" else i32


_FLOAT_UNARY = "exp log sin cos tanh sqrt rsqrt round sigmoid silu gelu gelu_tanh"

FUNCTIONS = {
    function.name: function
    for function in (
        *(Function(name, 2, NUMBERS) for name in ("add", "sub", "mul", "maximum", "minimum")),
        *(Function(name, 2, FLOATS) for name in ("div", "pow")),
        *(Function(name, 1, NUMBERS) for name in ("neg", "abs")),
        *(Function(name, 1, FLOATS) for name in _FLOAT_UNARY.split()),
        *(Function(name, 2, ANY, "compare") for name in ("eq", "ne")),
        *(Function(name, 2, NUMBERS, "compare") for name in ("lt", "le", "gt", "ge")),
        *(Function(name, 2, BITS) for name in ("and", "or")),  # Bitwise on integers.
        Function("not", 1, BITS),
        Function("where", 3, ANY, "select"),
    )
}
