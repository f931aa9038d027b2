"""What Python's own functions mean when they meet a tensor or a run-time integer."""

import ast
import math
import types
import typing
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

from npuc.compiler import limits
from npuc.compiler.language import elementwise, methods
from npuc.compiler.language.registry import Builtin
from npuc.compiler.language.tiles import LoopRange
from npuc.compiler.symbolic import arithmetic, indexing, operators, scalars
from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.integers import Condition, Polynomial, all_of, any_of
from npuc.compiler.symbolic.scalars import describe
from npuc.compiler.symbolic.tensor import Tensor
from npuc.dialect import arguments
from npuc.dialect.dtypes import f32
from npuc.dialect.errors import NpuError

MEANINGS: dict[object, Builtin] = {}
"""For a Python function, what a call of it does when a run-time value is among the arguments."""


def items_of(b: Builder, value: Any) -> list[Any]:
    """What unrolling a loop over the value, or unpacking it, gives."""
    if isinstance(value, LoopRange):
        raise NpuError("npu.loop works only directly in a `for` statement; range unrolls")
    if isinstance(value, Tensor):
        if not value.rank or not isinstance(value.shape[0], int):
            raise NpuError(f"cannot unroll over {describe(value)}; index it inside npu.loop")
        return [indexing.subscript(b, value, n) for n in items_of(b, range(value.shape[0]))]
    if isinstance(value, Iterator):
        b.check_changeable(value)
    try:
        is_plain = type(value) in (list, tuple, range)
        iterator = iter(value) if is_plain else b.captures.call(iter, value)
    except TypeError:
        hint = "; loop over range(n) or npu.loop(n)" if scalars.is_integer(value) else ""
        raise NpuError(f"cannot iterate over {describe(value)}{hint}") from None
    items = [item for _, item in zip(range(limits.MAX_ITEMS + 1), iterator, strict=False)]
    if len(items) > limits.MAX_ITEMS:
        raise NpuError(f"cannot unroll more than {limits.MAX_ITEMS} iterations; use npu.loop")
    return [operators.plain(item) for item in items]


def _means(function: Any) -> Callable[[Callable[..., Any]], None]:
    def register(build: Callable[..., Any]) -> None:
        MEANINGS[function] = Builtin(build, function.__name__)

    return register


def _extreme(b: Builder, name: str, values: tuple[Any, ...]) -> Any:
    items = values if len(values) != 1 or isinstance(values[0], Tensor) else items_of(b, values[0])
    if any(isinstance(item, Tensor) and item.rank for item in items):
        raise NpuError(
            f"Python's {name} takes numbers; npu.{name} reduces a tensor, and npu.{name}imum "
            "compares two"
        )
    if not items:
        raise NpuError(f"{name} needs at least one value")
    function = elementwise.maximum if name == "max" else elementwise.minimum
    return reduce(lambda left, right: function.build(b, left, right), items)


@_means(max)
def _max(b: Builder, first: Any, *others: Any) -> Any:
    return _extreme(b, "max", (first, *others))


@_means(min)
def _min(b: Builder, first: Any, *others: Any) -> Any:
    return _extreme(b, "min", (first, *others))


@_means(sum)
def _sum(b: Builder, values: Any, start: Any = 0) -> Any:
    if isinstance(values, Tensor):
        raise NpuError("Python's sum adds up a list; npu.sum reduces a tensor")
    return reduce(lambda x, y: operators.binary(b, ast.Add, x, y), items_of(b, values), start)


@_means(math.prod)
def _prod(b: Builder, values: Any, start: Any = 1) -> Any:
    return reduce(lambda x, y: operators.binary(b, ast.Mult, x, y), items_of(b, values), start)


@_means(all)
def _all(b: Builder, values: Any) -> Any:
    return all_of(*(operators.truth(b, item) for item in items_of(b, values)))


@_means(any)
def _any(b: Builder, values: Any) -> Any:
    return any_of(*(operators.truth(b, item) for item in items_of(b, values)))


@_means(len)
def _len(b: Builder, value: Any) -> Any:
    if isinstance(value, Tensor) and value.rank:
        return value.shape[0]
    if isinstance(value, operators.RUN_TIME):
        raise NpuError(f"{describe(value)} has no length")
    return len(value)


@_means(int)
def _int(b: Builder, value: Any) -> Any:
    return scalars.integer(b, value, "the argument of int")


@_means(float)
def _float(b: Builder, value: Any) -> Any:
    tensor = arithmetic.as_tensor(b, value)
    if tensor.rank:
        raise NpuError(f"float takes one number, not {describe(value)}; use .astype(npu.f32)")
    return replace(arithmetic.cast(b, tensor, f32), weak=True)


@_means(bool)
def _bool(b: Builder, value: Any) -> Any:
    return operators.truth(b, value)


@_means(divmod)
def _divmod(b: Builder, x: Any, y: Any) -> Any:
    return operators.binary(b, ast.FloorDiv, x, y), operators.binary(b, ast.Mod, x, y)


@_means(pow)
def _pow(b: Builder, x: Any, y: Any) -> Any:
    return operators.binary(b, ast.Pow, x, y)


@_means(range)
def _range(b: Builder, *bounds: Any) -> Any:
    raise NpuError("range is unrolled and needs compile-time bounds; npu.loop takes run-time ones")


@_means(math.ceil)
def _ceil(b: Builder, value: Any) -> Any:
    if scalars.is_integer(value):
        return value
    raise NpuError("math.ceil needs a compile-time number; write ceil(n / t) as (n + t - 1) // t")


@_means(isinstance)
def _isinstance(b: Builder, value: Any, kinds: Any) -> bool:
    if isinstance(kinds, tuple) or typing.get_origin(kinds) in (typing.Union, types.UnionType):
        listed = kinds if isinstance(kinds, tuple) else typing.get_args(kinds)
        return any(MEANINGS[isinstance].build(b, value, kind) for kind in listed)
    if isinstance(value, Tensor):
        return kinds is arguments.Tensor
    if isinstance(value, Polynomial):
        return kinds is int or kinds is arguments.Index
    return kinds in (int, bool) if isinstance(value, Condition) else isinstance(value, kinds)


@_means(hasattr)
def _hasattr(b: Builder, value: Any, name: Any) -> bool:
    if isinstance(value, Tensor):
        return name in methods.NAMES
    return hasattr(0 if isinstance(value, operators.RUN_TIME) else value, name)


_IN_MATH = ("exp", "log", "sin", "cos", "tanh", "sqrt", "log1p", "expm1", "erf")

MEANINGS |= {
    abs: elementwise.abs_,
    round: elementwise.round_,
    math.isnan: elementwise.isnan,
    math.isinf: elementwise.isinf,
    **{getattr(math, n): elementwise.UNARY[n] for n in _IN_MATH},
}
