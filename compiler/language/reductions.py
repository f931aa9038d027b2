"""Reductions, softmax and top-k. All leave out the elements beyond a tile's valid extents."""

from typing import Any

from npuc.compiler import limits
from npuc.compiler.language.layout import flatten
from npuc.compiler.language.registry import Builtin
from npuc.compiler.symbolic import arithmetic, scalars
from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.integers import product
from npuc.compiler.symbolic.tensor import Tensor, copy, load, permute, wrap
from npuc.dialect import tensors
from npuc.dialect.dtypes import DType, bool_, f32, i8, i32
from npuc.dialect.errors import NpuError
from npuc.dialect.tensors import with_size


@Builtin
def sum_(b: Builder, x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The sum over the axes, by default all. Integers and bools give i32."""
    x, axes = _operand(b, x, axis, "sum")
    dtype = x.dtype if x.dtype.kind == "float" else i32
    return _finish(b, _reduce(b, "sum", x, axes, dtype), axes, keepdims)


@Builtin
def mean(b: Builder, x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The mean of the valid elements over the axes, by default all. Integers give f32."""
    x, axes = _operand(b, x, axis, "mean")
    x = x if x.dtype.kind == "float" else arithmetic.cast(b, x, f32)
    count = product(x.valid[axis] for axis in axes)
    total = _reduce(b, "sum", x, axes, f32)
    return _finish(b, arithmetic.apply(b, "div", total, count, dtype=x.dtype), axes, keepdims)


@Builtin
def max_(b: Builder, x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The largest element over the axes, by default all."""
    return _extreme(b, "max", x, axis, keepdims)


@Builtin
def min_(b: Builder, x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The smallest element over the axes, by default all."""
    return _extreme(b, "min", x, axis, keepdims)


@Builtin
def any_(b: Builder, x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Whether some element over the axes, by default all, is not zero."""
    return _has(b, "any", x, axis, keepdims)


@Builtin
def all_(b: Builder, x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Whether every element over the axes, by default all, is not zero."""
    return _has(b, "all", x, axis, keepdims)


def _has(b: Builder, name: str, x: Any, axis: Any, keepdims: bool) -> Tensor:
    """Counts the elements that decide. Unlike an extreme, a count has a value over no elements."""
    flags = arithmetic.cast(b, scalars.tensor(x, name), bool_)
    deciding = flags if name == "any" else arithmetic.apply(b, "not", flags)
    count = sum_.build(b, deciding, axis, keepdims)
    return arithmetic.apply(b, "ne" if name == "any" else "eq", count, 0)


@Builtin
def argmax(b: Builder, x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The i32 index of the first largest element along an axis, or in the flattened tensor."""
    rank = scalars.tensor(x, "argmax").rank
    if axis is None:
        flat = argmax.build(b, flatten(b, x), 0)
        return copy(b, permute(flat, [None] * rank)) if keepdims else flat
    x, axes = _operand(b, x, scalars.axis(axis, rank), "argmax")
    return _finish(b, _reduce(b, "argmax", x, axes, i32), axes, keepdims)


@Builtin
def softmax(b: Builder, x: Any, axis: int = -1) -> Tensor:
    """Softmax along an axis. A row that is all -inf gives zeros."""
    x = scalars.tensor(x, "softmax")
    x = x if arithmetic.dtype_of(x).kind == "float" else arithmetic.cast(b, x, f32)
    return wrap(b, tensors.softmax(load(b, x), scalars.axis(axis, x.rank)), x.valid, x.shape)


@Builtin
def cumsum(b: Builder, x: Any, axis: Any = None) -> Tensor:
    """The running sum along an axis, or of the flattened tensor. Integers and bools give i32."""
    return _cumulate(b, "sum", x, axis)


@Builtin
def cumprod(b: Builder, x: Any, axis: Any = None) -> Tensor:
    """The running product along an axis, or of the flattened tensor. Integers give i32."""
    return _cumulate(b, "prod", x, axis)


def _cumulate(b: Builder, kind: str, x: Any, axis: Any) -> Tensor:
    x = scalars.tensor(x, f"cum{kind}")
    x = x if arithmetic.dtype_of(x).kind == "float" else arithmetic.cast(b, x, i32)
    if axis is None or not x.rank:
        x, axis = flatten(b, x), axis or 0
    value = tensors.cumulate(kind, load(b, x), scalars.axis(axis, x.rank), x.dtype)
    return wrap(b, value, x.valid, x.shape)


@Builtin
def topk(b: Builder, x: Any, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along an axis, largest first, and their i32 indices.

    Of equals, the lowest index comes first.
    """
    x, k = scalars.tensor(x, "topk"), scalars.static_integer(k, "k")
    axis = scalars.axis(axis, x.rank)
    if arithmetic.dtype_of(x) == bool_:
        raise NpuError("topk needs a float or integer tensor, not a bool one")
    b.require(0 < k <= limits.MAX_TOP, "k must be from 1 to {}, not {}", limits.MAX_TOP, k)
    b.require(b.le(k, x.valid[axis]), "cannot take the top {} of {} elements", k, x.valid[axis])
    valid, shape = with_size(x.valid, axis, k), with_size(x.shape, axis, k)
    values, indices = tensors.topk(load(b, x), k, axis)
    return wrap(b, values, valid, shape), wrap(b, indices, valid, shape)


def _operand(b: Builder, x: Any, axis: Any, name: str) -> tuple[Tensor, list[int]]:
    """The tensor as numbers, and the axes to reduce, the last first."""
    tensor = scalars.tensor(x, name)
    if isinstance(axis, Tensor | float) and name in ("max", "min"):
        raise NpuError(f"{name} reduces one tensor over axes; {name}imum compares two operands")
    axes = range(tensor.rank) if axis is None else scalars.axes(axis, tensor.rank)
    if arithmetic.dtype_of(tensor) == bool_:
        tensor = arithmetic.cast(b, tensor, i32 if name in ("sum", "mean") else i8)
    return tensor, sorted(axes, reverse=True)


def _extreme(b: Builder, kind: str, x: Any, axis: Any, keepdims: bool) -> Tensor:
    numbers, axes = _operand(b, x, axis, kind)
    result = _reduce(b, kind, numbers, axes, numbers.dtype)
    return _finish(b, arithmetic.cast(b, result, x.dtype), axes, keepdims)


def _reduce(b: Builder, kind: str, x: Tensor, axes: list[int], dtype: DType) -> Tensor:
    """Reduce one axis at a time. A sum is rounded only after the last."""
    for axis in axes:
        if kind != "sum":
            b.require(b.lt(0, x.valid[axis]), "{} over axis {}, which is empty", kind, axis)
        partial_sum = kind == "sum" and dtype.kind == "float" and axis != axes[-1]
        value = tensors.reduce(kind, load(b, x), axis, f32 if partial_sum else dtype)
        x = wrap(b, value, with_size(x.valid, axis, 1), with_size(x.shape, axis, 1))
    return x if axes else copy(b, arithmetic.cast(b, x, dtype))


def _finish(b: Builder, x: Tensor, axes: list[int], keepdims: object) -> Tensor:
    if not isinstance(keepdims, int):
        raise NpuError(f"keepdims must be True or False, not {scalars.describe(keepdims)}")
    if keepdims:
        return x
    return copy(b, permute(x, [axis for axis in range(x.rank) if axis not in axes]))
