"""Elementwise functions, casts and products, with torch's promotion of types."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npuc.compiler.symbolic import broadcasting
from npuc.compiler.symbolic.broadcasting import Extent, extents, wrap_extents
from npuc.compiler.symbolic.builder import Builder, Text
from npuc.compiler.symbolic.integers import Condition, Integer, Polynomial, all_of
from npuc.compiler.symbolic.scalars import describe, integer
from npuc.compiler.symbolic.tensor import Tensor, load, permute, wrap
from npuc.dialect import tensors
from npuc.dialect.dtypes import DType, bf16, bool_, f16, f32, i8, i32, u8
from npuc.dialect.elementwise import FUNCTIONS
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir

_KINDS = ("bool", "int", "float")  # From the lowest to the highest.
_WIDEST = {"bool": bool_, "int": i32, "float": f32}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_MAX_MULTIPLIED_POWER = 16


def is_packed(dtype: DType) -> bool:
    """Whether it is a block format, whose elements cannot be computed on one by one."""
    return dtype.kind not in _KINDS


def refuse_to_pack(dtype: DType) -> None:
    if is_packed(dtype):
        raise NpuError(f"a kernel cannot make a {dtype} tensor; npu.quantize packs weights")


def dtype_of(operand: object) -> DType:
    """The type of a tensor, or the one that a scalar has by itself."""
    if isinstance(operand, Tensor):
        if is_packed(operand.dtype):
            raise NpuError(f"a {operand.dtype} tensor must be unpacked with .astype first")
        return operand.dtype
    if isinstance(operand, bool | Condition):
        return bool_
    if isinstance(operand, int | Polynomial):
        return i32
    if isinstance(operand, float):
        return f32
    raise NpuError(f"expected a tensor or a number, not {describe(operand)}")


def promote(operands: Sequence[object]) -> DType:
    """Of the highest kind, tensors with axes decide, then those without, and last the scalars."""
    ranked = [((_KINDS.index(dtype_of(each).kind), _strength(each)), each) for each in operands]
    top = max(rank for rank, _ in ranked)
    deciding = {dtype_of(each) for rank, each in ranked if rank == top}
    return deciding.pop() if len(deciding) == 1 else _WIDEST[_KINDS[top[0]]]


def _strength(operand: object) -> int:
    if not isinstance(operand, Tensor) or operand.weak:
        return 0
    return 2 if operand.rank else 1


def apply(b: Builder, fn: str, *operands: object, dtype: DType | None = None) -> Tensor:
    """An elementwise function of tensors and scalars. `dtype` overrides the promoted type."""
    function = FUNCTIONS[fn]
    conditions, values = operands[: function.conditions], operands[function.conditions :]
    for condition in conditions:
        if dtype_of(condition) != bool_:
            raise NpuError(f"the condition must be bool, not {describe(condition)}")
    promoted = promote(values)
    if promoted == bool_ and fn in _ON_BOOLS:
        return apply(b, _ON_BOOLS[fn], *operands)
    if promoted.kind not in function.kinds:
        promoted = _raise_kind(fn, promoted)
    shaped = [each for each in operands if isinstance(each, Tensor)]
    shapes = [each.shape for each in shaped]
    listed = " and ".join(["{}"] * len(shapes))
    mismatch = Text.format(f"the shapes {listed} do not broadcast together", *shapes)
    axes = broadcasting.broadcast_extents(b, [extents(each) for each in shaped], mismatch)
    inputs = [operand_value(b, each, "bool", axes) for each in conditions]
    if promoted in (i8, u8):
        _check_range(b, fn, values, promoted)
    if function.form == "compare" and promoted in (bf16, f16):
        inputs += [_compared(b, each, promoted, axes) for each in values]
    else:
        inputs += [operand_value(b, each, promoted.kind, axes) for each in values]
    of = bool_ if function.form == "compare" else dtype or promoted
    result = wrap_extents(b, tensors.elementwise(fn, inputs, of), axes)
    return replace(result, weak=True) if all(each.weak for each in shaped) else result


def _check_range(b: Builder, fn: str, values: Sequence[object], dtype: DType) -> None:
    """Sums and products wrap, but no scalar may be picked, or shape a result, beyond the type."""
    for position, value in enumerate(values):
        value = value.integer if isinstance(value, Tensor) and value.on_host else value
        if isinstance(value, int | Polynomial):
            picked = fn in ("where", "mod") or (fn in ("floordiv", "shift_right") and not position)
            require_fit(
                b, value, dtype, low=picked or fn == "minimum", high=picked or fn == "maximum"
            )


def require_fit(
    b: Builder, value: Integer, dtype: DType, low: bool = True, high: bool = True
) -> None:
    limits = np.iinfo(dtype.numpy)
    fits = all_of(not low or b.le(limits.min, value), not high or b.le(value, limits.max))
    b.require(fits, "the integer {} does not fit in {}", value, dtype)


def _compared(b: Builder, operand: object, dtype: DType, axes: Sequence[Extent]) -> ir.Value:
    """As in torch and NumPy, what is compared with a narrow float is first rounded to its type."""
    if isinstance(operand, Tensor) and operand.on_host:
        operand = operand.integer
    with np.errstate(over="ignore"):
        if isinstance(operand, float):
            operand = float(np.float32(operand).astype(dtype.numpy))
    return converted(b, operand, dtype, axes)


def _raise_kind(fn: str, dtype: DType) -> DType:
    function = FUNCTIONS[fn]
    if function.kinds == ("int",):
        return i32
    if "float" not in function.kinds:
        raise NpuError(
            f"&, | and ~ need bool or integer operands, not {dtype}; is a comparison "
            "missing its parentheses?"
        )
    if function.kinds == ("float",):
        return f32
    if function.form == "compare":
        return i32
    raise NpuError(f"cannot apply {fn} to bool tensors; use ~, & and |, or .astype(i32)")


def operand_value(b: Builder, operand: Any, kind: str, axes: Sequence[Extent]) -> ir.Value:
    """A tensor or a scalar as an IR tensor with these extents, of its own kind or a higher one."""
    wide = _WIDEST[kind]
    if isinstance(operand, Tensor) and operand.on_host:
        operand = operand.integer
    if isinstance(operand, Tensor):
        operand = operand if operand.dtype.kind == kind else cast(b, operand, wide)
        return broadcasting.expand(b, operand, axes)
    sizes = broadcasting.valid_sizes(b, axes)
    if isinstance(operand, Polynomial | Condition):
        number = integer(b, operand, "a scalar")
        if kind == "int":
            require_fit(b, number, i32)
        if kind == "bool":
            return tensors.cast(tensors.splat(b.index(number), sizes), wide)
        return tensors.splat(b.index(number), sizes, wide)
    if kind == "int":
        require_fit(b, operand, i32)
    try:
        return tensors.full(sizes, operand, wide)
    except OverflowError:
        raise NpuError("the integer is too large for a float") from None


def as_tensor(b: Builder, operand: object) -> Tensor:
    """A tensor as it is, or a scalar as a tensor without axes."""
    if isinstance(operand, Tensor):
        return operand
    return wrap(b, operand_value(b, operand, dtype_of(operand).kind, []), ())


def converted(b: Builder, operand: object, dtype: DType, axes: Sequence[Extent]) -> ir.Value:
    """A tensor or a scalar as an IR tensor of exactly this dtype, with these extents."""
    if isinstance(operand, Tensor):
        return broadcasting.expand(b, cast(b, operand, dtype), axes)
    refuse_to_pack(dtype)
    kind = dtype_of(operand).kind
    if isinstance(operand, int | Polynomial) and dtype.kind == "int":
        require_fit(b, operand, dtype)
    if isinstance(operand, Polynomial) and dtype.kind != "int":
        kind = "float"  # No integer but 0 becomes 0 in f32, so this serves for bool too.
    fits_kind = _KINDS.index(kind) <= _KINDS.index(dtype.kind)
    if fits_kind and (
        isinstance(operand, float) or (isinstance(operand, int) and abs(operand) < 2**64)
    ):
        return tensors.full(broadcasting.valid_sizes(b, axes), operand, dtype)
    value = operand_value(b, operand, kind, axes)
    return value if _WIDEST[kind] == dtype else tensors.cast(value, dtype)


def cast(b: Builder, tensor: Tensor, dtype: DType, always: bool = False) -> Tensor:
    """`always` casts to the tensor's own type too, which rounds a value that was kept wider."""
    if tensor.dtype == dtype and not always:
        return tensor
    refuse_to_pack(dtype)
    return wrap(b, tensors.cast(load(b, tensor), dtype), tensor.valid, tensor.shape)


def power(b: Builder, base: object, exponent: object) -> Tensor:
    """Small whole powers are products, which are exact for integers and negative bases."""
    dtype = promote([base, exponent])
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return apply(b, "sqrt" if exponent > 0 else "rsqrt", base)
    whole = isinstance(exponent, int) or (isinstance(exponent, float) and exponent.is_integer())
    count = int(exponent) if whole and isinstance(exponent, int | float) else None
    if dtype.kind != "float" and (count is None or count < 0):
        raise NpuError("an integer's power must be a constant from 0 up; use .astype(f32) first")
    if count is None or (dtype.kind == "float" and abs(count) > _MAX_MULTIPLIED_POWER):
        return apply(b, "pow", base, exponent)
    factor = as_tensor(b, base)
    dtype = i32 if dtype == bool_ else dtype
    wide = _WIDEST[dtype.kind]
    if count == 0:
        return wrap_extents(b, converted(b, 1, dtype, extents(factor)), extents(factor))
    result = factor = factor if factor.dtype.kind == dtype.kind else cast(b, factor, wide)
    factors = [kind for bit in bin(abs(count))[3:] for kind in ("square", "times")[: 1 + int(bit)]]
    for left, kind in zip(range(len(factors) - 1, -1, -1), factors, strict=True):
        of = dtype if left == 0 and count > 0 else wide
        result = apply(b, "mul", result, result if kind == "square" else factor, dtype=of)
    if count < 0:
        result = apply(b, "div", 1.0, result, dtype=dtype)
    elif count == 1:
        result = cast(b, result, dtype, always=True)
    return replace(result, weak=_strength(base) == 0)


def matmul(b: Builder, lhs: object, rhs: object, out_dtype: DType | None = None) -> Tensor:
    """NumPy's `matmul`. An operand with one axis is a vector."""
    if not (isinstance(lhs, Tensor) and isinstance(rhs, Tensor) and lhs.rank and rhs.rank):
        raise NpuError(
            f"a product needs two tensors with axes, not {describe(lhs)} and {describe(rhs)}; "
            "`*` scales"
        )
    dtype = product_dtype(lhs.dtype, rhs.dtype)
    left = permute(lhs, [None, 0]) if lhs.rank == 1 else lhs
    right = permute(rhs, [0, None]) if rhs.rank == 1 else rhs
    *left_batch, rows, depth = extents(left)
    *right_batch, right_depth, columns = extents(right)
    start = Text.format("cannot multiply the shapes {} and {}", lhs.shape, rhs.shape)
    inner = Text.format("{}: the inner sizes {} and {} differ", start, depth.size, right_depth.size)
    if right_depth.size != depth.size and columns.size == depth.size and rhs.rank > 1:
        inner = Text.format("{}; is a transpose missing?", inner)
    depth = broadcasting.common(b, depth, right_depth, inner)
    outer = Text.format("{}: the batch axes do not broadcast together", start)
    batch = broadcasting.broadcast_extents(b, [left_batch, right_batch], outer)
    operands = []
    for operand, matrix in ((left, [rows, depth]), (right, [depth, columns])):
        operand = broadcasting.fit(b, operand, batch + matrix)
        valid = [*operand.valid[:-2], *(axis.valid for axis in matrix)]
        operands.append(load(b, broadcasting.cut(b, operand, valid)))
    direct = out_dtype is not None and out_dtype.kind == dtype.kind == "float"
    of = out_dtype if direct and out_dtype else _WIDEST[dtype.kind] if out_dtype else dtype
    result = wrap_extents(b, tensors.matmul(operands[0], operands[1], of), [*batch, rows, columns])
    result = cast(b, result, out_dtype or dtype)
    kept = [*range(len(batch)), *[len(batch)] * (lhs.rank > 1), *[len(batch) + 1] * (rhs.rank > 1)]
    return permute(result, kept)


def product_dtype(lhs: DType, rhs: DType) -> DType:
    floats = {dtype for dtype in (lhs, rhs) if dtype.kind == "float"}
    others = {lhs, rhs} - floats
    if floats and all(dtype in (i8, u8) or is_packed(dtype) for dtype in others):
        return floats.pop() if len(floats) == 1 else f32
    if others <= {i8, u8}:
        return i32
    if all(dtype in (i8, u8) or is_packed(dtype) for dtype in others):
        return f32
    raise NpuError(
        f"cannot multiply {lhs} by {rhs}: a product takes floats, i8, u8 or block formats; "
        "convert with .astype"
    )
