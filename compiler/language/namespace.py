"""The names that a `.npu` file starts with. Nothing else of Python can be reached from one."""

import math
import types
from typing import Any

from npuc.compiler.language import (
    aliases,
    creation,
    elementwise,
    layout,
    reductions,
    tiles,
    windows,
)
from npuc.compiler.language.python_builtins import MEANINGS
from npuc.compiler.language.registry import Builtin
from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.tensor import Tensor
from npuc.dialect import arguments
from npuc.dialect.formats import ELEMENT_TYPES

FUNCTIONS: dict[str, Builtin] = {
    value.__name__: value
    for module in (aliases, elementwise, reductions, layout, creation, tiles, windows)
    for value in vars(module).values()
    if isinstance(value, Builtin)
} | elementwise.UNARY

_MATH = "ceil cos e exp floor inf log log2 nan pi prod sin sqrt tanh"
_PYTHON = (divmod, enumerate, float, int, len, list, range, reversed, tuple, zip)


def _either(reduction: Builtin, python: object) -> Builtin:
    """Unqualified, one name serves for a tensor's reduction and for Python's function."""

    def build(b: Builder, first: Any, *others: Any, **keywords: Any) -> Any:
        reduces = isinstance(first, Tensor) and (first.rank > 0 or not others)
        # Of a vector of integers that the host holds, `all` and `any` are conditions.
        if python in (all, any) and reduces and first.rank == 1 and first.dtype.kind == "int":
            reduces = bool(others or keywords) or not isinstance(first.shape[0], int)
        return (reduction if reduces else MEANINGS[python]).build(b, first, *others, **keywords)

    return Builtin(build, reduction.__name__)


def text_namespace() -> dict[str, object]:
    small_math = types.ModuleType("math")
    vars(small_math).update({name: getattr(math, name) for name in _MATH.split()})
    return {
        **FUNCTIONS,
        **ELEMENT_TYPES,
        **{function.__name__: function for function in _PYTHON},
        **{f.__name__: _either(FUNCTIONS[f.__name__], f) for f in (all, any, max, min, sum)},
        "math": small_math,
        "inf": math.inf,
        "pi": math.pi,
        "DYNAMIC": arguments.DYNAMIC,
        "STATIC": arguments.STATIC,
        "Index": arguments.Index,
        "index": arguments.Index,
        "Tensor": arguments.Tensor,
    }
