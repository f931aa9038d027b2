"""The functions that make a tensor from nothing."""

import math
from typing import Any

from npuc.compiler.language.registry import Builtin
from npuc.compiler.symbolic import arithmetic, scalars
from npuc.compiler.symbolic.broadcasting import Extent, wrap_extents
from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.integers import Integer
from npuc.compiler.symbolic.tensor import Storage, Tensor, Window, check_shape, wrap
from npuc.dialect import tensors
from npuc.dialect.arguments import as_dtype
from npuc.dialect.dtypes import f32, i32
from npuc.dialect.errors import NpuError


@Builtin
def full(b: Builder, shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """A tensor of one value. By default it is f32, i32 or bool, as the value is."""
    if isinstance(fill_value, Tensor) and fill_value.rank:
        raise NpuError(f"full needs one value, not {scalars.describe(fill_value)}")
    axes = [Extent(size, size) for size in scalars.shape(b, shape)]
    of = arithmetic.dtype_of(fill_value) if dtype is None else as_dtype(dtype)
    return wrap_extents(b, arithmetic.converted(b, fill_value, of, axes), axes)


@Builtin
def zeros(b: Builder, shape: Any, dtype: Any = f32) -> Any:
    """A tensor of zeros."""
    return full.build(b, shape, False, _dtype(dtype))


@Builtin
def ones(b: Builder, shape: Any, dtype: Any = f32) -> Any:
    """A tensor of ones."""
    return full.build(b, shape, True, _dtype(dtype))


@Builtin
def empty(b: Builder, shape: Any, dtype: Any = f32) -> Tensor:
    """A tensor to write into, whose elements are undefined until then."""
    sizes, of = scalars.shape(b, shape), as_dtype(_dtype(dtype))
    arithmetic.refuse_to_pack(of)
    storage = Storage(of, sizes, b.current, buffer=tensors.alloc(b.sizes(sizes), of))
    return Tensor(storage, Window.whole(sizes), sizes)


def _dtype(dtype: object) -> object:
    if isinstance(dtype, Integer):
        raise NpuError("the shape is one list, as in zeros([2, 3]); then comes the dtype")
    return f32 if dtype is None else dtype


@Builtin
def arange(b: Builder, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    """`start`, `start + step`, ... up to `stop`: i32 for integers, and f32 for floats."""
    if stop is None:
        start, stop = 0, start
    if any(isinstance(bound, float) for bound in (start, stop, step)):
        count: Integer = _float_count(start, stop, step)
        start, step = float(start), float(step)
    else:
        start, stop, step = scalars.integers(b, [start, stop, step], "arange's bounds")
        stride = b.maximum(step, -step)
        b.require(b.lt(0, stride), "arange cannot take a step of {}", step)
        distance = b.select(b.lt(0, step), stop - start, start - stop)
        count = b.maximum(b.ceildiv(distance, stride), 0)
        last = b.select(b.lt(0, count), start + (count - 1) * step, start)
        if step != 1 or start != 0 or isinstance(count, int):
            arithmetic.require_fit(b, last, i32)
    result = wrap(b, tensors.iota(b.sizes(check_shape((count,))), 0), [count])
    if step != 1 or isinstance(step, float):
        result = arithmetic.apply(b, "mul", result, step)
    if start != 0:
        result = arithmetic.apply(b, "add", result, start)
    return result if dtype is None else arithmetic.cast(b, result, as_dtype(dtype))


def _float_count(start: Any, stop: Any, step: Any) -> int:
    if not all(isinstance(bound, int | float) for bound in (start, stop, step)):
        raise NpuError("arange with run-time bounds takes integers only; scale its result")
    try:
        return max(math.ceil((stop - start) / step), 0)
    except (ArithmeticError, ValueError):
        raise NpuError(f"arange({start}, {stop}, {step}) has no finite length") from None
