"""What each ATen operator means, written in the kernel language.

A function takes the operator's own arguments. Its result is converted to the dtype that torch gives
it, so it may compute in a wider one. An `assert` that fails leaves that call in torch, with the
assertion's message as the reason. Of several results, one that is None must have no use.
"""

import math
from collections.abc import Callable
from typing import Any

import npuc as npu
from npuc.torch import composites, indexed, layers, windows
from npuc.torch.axes import at

Meaning = Callable[..., Any]

# By overload, as in "aten.max.dim", or for all overloads, as in "aten.add".
MEANINGS: dict[str, Meaning] = {
    "aten.abs": npu.abs,
    "aten.bmm.default": npu.matmul,
    "aten.clamp": npu.clip,
    "aten.ceil": npu.ceil,
    "aten.cos": npu.cos,
    "aten.erf": npu.erf,
    "aten.expm1": npu.expm1,
    "aten.floor": npu.floor,
    "aten.isinf": npu.isinf,
    "aten.isnan": npu.isnan,
    "aten.log1p": npu.log1p,
    "aten.exp": npu.exp,
    "aten.flip": lambda x, dims: npu.flip(x, dims) if x.ndim else x,
    "aten._int_mm": npu.matmul,
    "aten.gelu": npu.gelu,
    "aten.log": npu.log,
    "aten.matmul": npu.matmul,
    "aten.maximum": npu.maximum,
    "aten.minimum": npu.minimum,
    "aten.mm.default": npu.matmul,
    "aten.permute": npu.transpose,
    "aten.round.default": npu.round,
    "aten.rsqrt": npu.rsqrt,
    "aten.sigmoid": npu.sigmoid,
    "aten.silu": npu.silu,
    "aten.sin": npu.sin,
    "aten.sqrt": npu.sqrt,
    "aten.tanh": npu.tanh,
    "aten.view.default": npu.reshape,
    "aten.where.self": npu.where,
    "aten.mul": lambda x, y: x * y,
    "aten.pow": lambda x, y: x**y,
    "aten.neg": lambda x: -x,
    "aten.reciprocal": lambda x: 1 / x,
    "aten.relu": lambda x: npu.maximum(x, 0),
    "aten.hardtanh": lambda x, low=-1.0, high=1.0: npu.clip(x, low, high),
    "aten.leaky_relu": lambda x, slope=0.01: npu.where(x > 0, x, x * slope),
    "aten.eq": lambda x, y: x == y,
    "aten.ne": lambda x, y: x != y,
    "aten.lt": lambda x, y: x < y,
    "aten.le": lambda x, y: x <= y,
    "aten.gt": lambda x, y: x > y,
    "aten.ge": lambda x, y: x >= y,
    "aten.bitwise_and": lambda x, y: x & y,
    "aten.bitwise_or": lambda x, y: x | y,
    "aten.bitwise_xor": lambda x, y: x ^ y,
    "aten.bitwise_left_shift": lambda x, y: x << y,
    "aten.bitwise_right_shift": lambda x, y: x >> y,
    "aten.__lshift__": lambda x, y: x << y,
    "aten.__rshift__": lambda x, y: x >> y,
    "aten.logical_xor": lambda x, y: x.astype(npu.bool) ^ y.astype(npu.bool),
    "aten.bitwise_not": lambda x: ~x,
    "aten.logical_and": lambda x, y: x.astype(npu.bool) & y.astype(npu.bool),
    "aten.logical_or": lambda x, y: x.astype(npu.bool) | y.astype(npu.bool),
    "aten.logical_not": lambda x: ~x.astype(npu.bool),
    "aten.masked_fill": lambda x, mask, value: npu.where(mask, value, x),
    "aten.cat": lambda parts, dim=0: npu.concatenate(parts, dim),
    "aten.full": lambda size, value, dtype, **placing: npu.full(size, value, dtype),
    "aten.full_like": lambda x, value, dtype, **placing: npu.full(x.shape, value, dtype),
    "aten.scalar_tensor": lambda value, dtype, **placing: npu.full([], value, dtype),
    "aten.arange": lambda *bounds, dtype=None, **placing: _arange(bounds, dtype),
    "aten.triu": lambda x, diagonal=0: npu.where(_above(x, diagonal), x, _zero(x)),
    "aten.tril": lambda x, diagonal=0: npu.where(_above(x, diagonal + 1), _zero(x), x),
    "aten.argmax": lambda x, dim=None, keepdim=False: npu.argmax(x, dim, keepdim),
    "aten.argmin": lambda x, dim=None, keepdim=False: npu.argmax(_reversed(x), dim, keepdim),
    "aten.any": lambda x, dim=None, keepdim=False: npu.any(x, dim, keepdim),
    "aten.all": lambda x, dim=None, keepdim=False: npu.all(x, dim, keepdim),
    "aten.amax": lambda x, dim=(), keepdim=False: npu.max(x, dim or None, keepdim),
    "aten.amin": lambda x, dim=(), keepdim=False: npu.min(x, dim or None, keepdim),
    "aten.max.default": npu.max,
    "aten.min.default": npu.min,
    "aten.acosh": composites.acosh,
    "aten.asinh": composites.asinh,
    "aten.atanh": composites.atanh,
    "aten.cosh": composites.cosh,
    "aten.elu": composites.elu,
    "aten.exp2": composites.exp2,
    "aten.floor_divide": composites.floor_divide,
    "aten.fmod": composites.fmod,
    "aten.remainder": composites.remainder,
    "aten.sign": composites.sign,
    "aten.sinh": composites.sinh,
    "aten.tan": composites.tan,
    "aten.trunc": composites.trunc,
    "aten.diagonal.default": indexed.diagonal,
    "aten.embedding": indexed.embedding,
    "aten.gather": indexed.gather,
    "aten.index.Tensor": indexed.index,
    "aten._unsafe_index.Tensor": indexed.index,
    "aten.index_add": indexed.index_add,
    "aten.index_copy": indexed.index_copy,
    "aten.index_put": indexed.index_put,
    "aten.index_select": indexed.index_select,
    "aten.scatter.src": indexed.scatter,
    "aten.scatter.value": indexed.scatter,
    "aten.scatter_add": indexed.scatter_add,
    "aten._adaptive_avg_pool2d": windows.adaptive_avg_pool,
    "aten._adaptive_avg_pool3d": windows.adaptive_avg_pool,
    "aten.adaptive_max_pool2d": windows.adaptive_max_pool,
    "aten.adaptive_max_pool3d": windows.adaptive_max_pool,
    "aten.avg_pool2d": windows.avg_pool2d,
    "aten.avg_pool3d": windows.avg_pool3d,
    "aten.constant_pad_nd": windows.pad,
    "aten.convolution": windows.convolution,
    "aten.max_pool2d_with_indices": windows.max_pool2d,
    "aten.max_pool3d_with_indices": windows.max_pool3d,
    "aten.unfold.default": windows.unfold,
    **{f"aten.reflection_pad{rank}d": windows.reflect for rank in (1, 2, 3)},
    **{f"aten.replication_pad{rank}d": windows.replicate for rank in (1, 2, 3)},
    "aten.linear.default": layers.linear,
    "aten.native_layer_norm": layers.layer_norm,
    "aten._native_batch_norm_legit_no_training": layers.batch_norm,
    "aten._scaled_dot_product_flash_attention_for_cpu": layers.attention,
    "aten._native_multi_head_attention": layers.multi_head_attention,
    "aten._transformer_encoder_layer_fwd": layers.encoder_layer,
}

# These are told the dtype of their result, by keyword, even where the graph leaves it out.
TAKE_DTYPE = {
    *("aten.full", "aten.full_like", "aten.scalar_tensor", "aten._to_copy"),
    *("aten.sum", "aten.mean", "aten.prod", "aten.cumsum", "aten.cumprod"),
}


def _means(*names: str) -> Callable[[Meaning], Meaning]:
    def register(function: Meaning) -> Meaning:
        MEANINGS.update(dict.fromkeys(names, function))
        return function

    return register


def _as(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def _zero(x: Any) -> Any:
    return npu.zeros([], x.dtype)


def _arange(bounds: tuple[Any, ...], dtype: Any) -> Any:
    whole = not any(isinstance(bound, float) for bound in bounds)
    assert whole or dtype is None or dtype.kind == "float", (
        "torch has rules of its own for such bounds"
    )
    return npu.arange(*bounds)


def _above(x: Any, diagonal: Any) -> Any:
    return npu.arange(x.shape[-1]) >= npu.arange(x.shape[-2])[:, None] + diagonal


def _reversed(x: Any) -> Any:
    """In the opposite order, with NaN still the largest."""
    return -x if x.dtype.kind == "float" else ~x


@_means("aten.alias", "aten.clone", "aten.lift_fresh_copy")
def _same(x: Any, memory_format: Any = None) -> Any:
    return x


@_means("aten._to_copy", "prims.convert_element_type")
def _convert(x: Any, dtype: Any, **placing: Any) -> Any:
    return x.astype(dtype)


@_means("aten.copy")
def _copy(x: Any, source: Any, non_blocking: bool = False) -> Any:
    return npu.broadcast_to(source, x.shape)


@_means("aten.add")
def _add(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x + (y if alpha == 1 else y * alpha)


@_means("aten.sub")
def _subtract(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x - (y if alpha == 1 else y * alpha)


@_means("aten.div")
def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / y
    return composites.floor_divide(x if rounding_mode == "floor" else x - composites.fmod(x, y), y)


@_means("aten.addmm.default")
def _addmm(bias: Any, x: Any, y: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    if alpha == beta == 1:
        return x @ y + bias
    product = npu.matmul(x, y, out_dtype=npu.f32)
    if alpha == 0:  # torch then reads neither factor, so a NaN in one is not passed on.
        product = npu.zeros(product.shape)
    product = product if alpha in (0, 1) else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@_means("aten.unsqueeze")
def _unsqueeze(x: Any, dim: int) -> Any:
    return x[(*[slice(None)] * (dim % (x.ndim + 1)), None)]


@_means("aten.squeeze.dims")
def _squeeze(x: Any, dims: list[int]) -> Any:
    axes = [dim % max(x.ndim, 1) for dim in dims]
    units = [isinstance(size, int) and size == 1 for size in x.shape]
    return x[tuple([0 if unit and n in axes else slice(None) for n, unit in enumerate(units)])]


@_means("aten.expand")
def _expand(x: Any, sizes: list[Any], implicit: bool = False) -> Any:
    own = [*[1] * (len(sizes) - x.ndim), *x.shape]
    kept = [isinstance(size, int) and size == -1 for size in sizes]
    return npu.broadcast_to(x, [own[n] if kept[n] else size for n, size in enumerate(sizes)])


@_means("aten.repeat")
def _tile(x: Any, counts: list[Any]) -> Any:
    own = [*[1] * (len(counts) - x.ndim), *x.shape]
    pairs = list(zip(counts, own, strict=True))
    spread = x.reshape([each for size in own for each in (1, size)])
    spread = npu.broadcast_to(spread, [each for pair in pairs for each in pair])
    return spread.reshape([count * size for count, size in pairs])


def _is_static(index: Any) -> bool:
    """`isinstance` takes a run-time integer for an int too."""
    return index is None or type(index) is int


def _from_start(index: Any, size: Any) -> Any:
    """The language counts from the end only for an index that is known at compile time."""
    return index if _is_static(index) else index + (size if index < 0 else 0)


@_means("aten.select.int")
def _select(x: Any, dim: int, index: Any) -> Any:
    return x[at(x, dim, _from_start(index, x.shape[dim]))]


def _range(x: Any, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Any:
    if isinstance(stop, int) and stop >= 2**62:  # How torch writes "to the end".
        stop = None
    size = x.shape[dim]
    return at(x, dim, slice(_bound(start, size), _bound(stop, size), step))


def _bound(index: Any, size: Any) -> Any:
    """A slice's bound stops at either end of its axis."""
    if _is_static(index):
        return index
    return min(max(_from_start(index, size), 0), size)


@_means("aten.slice.Tensor")
def _slice(x: Any, *bounds: Any) -> Any:
    return x[_range(x, *bounds)]


@_means("aten.slice_scatter")
def _replace_slice(x: Any, part: Any, *bounds: Any) -> Any:
    result = x.copy()
    result[_range(x, *bounds)] = part
    return result


@_means("aten.select_scatter")
def _replace_element(x: Any, part: Any, dim: int, index: Any) -> Any:
    result = x.copy()
    result[at(x, dim, _from_start(index, x.shape[dim]))] = part
    return result


@_means("aten.split_with_sizes")
def _split(x: Any, sizes: list[Any], dim: int = 0) -> Any:
    starts = [sum(sizes[:n]) for n in range(len(sizes) + 1)]
    return [x[at(x, dim, slice(starts[n], starts[n + 1]))] for n in range(len(sizes))]


def _along(scan: Meaning, x: Any, dim: int, dtype: Any) -> Any:
    return scan(_as(x, dtype), dim) if x.ndim else x


@_means("aten.cumsum")
def _cumsum(x: Any, dim: int, dtype: Any = None) -> Any:
    return _along(npu.cumsum, x, dim, dtype)


@_means("aten.cumprod")
def _cumprod(x: Any, dim: int, dtype: Any = None) -> Any:
    return _along(npu.cumprod, x, dim, dtype)


@_means("aten.prod")
def _product(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if dim is None or not x.ndim:
        x, dim, keepdim = x.reshape(-1), 0, False
    ones = npu.full([1 if n == dim % x.ndim else each for n, each in enumerate(x.shape)], 1, dtype)
    products = npu.cumprod(npu.concatenate([ones, _as(x, dtype)], dim), dim)
    return products[at(x, dim, slice(-1, None) if keepdim else -1)]


@_means("aten.sum")
def _sum(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return npu.sum(_as(x, dtype), dim or None, keepdim)


@_means("aten.mean")
def _mean(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return npu.mean(_as(x, dtype), dim or None, keepdim)


@_means("aten.max.dim")
def _max(x: Any, dim: int, keepdim: bool = False) -> Any:
    return npu.max(x, dim, keepdim), npu.argmax(x, dim, keepdim)


@_means("aten.min.dim")
def _min(x: Any, dim: int, keepdim: bool = False) -> Any:
    return npu.min(x, dim, keepdim), npu.argmax(_reversed(x), dim, keepdim)


@_means("aten.topk")
def _topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    assert largest or x.dtype.kind == "int", "npuc's topk finds only the largest of floats"
    values, indices = npu.topk(x if largest else ~x, k, dim)
    return values if largest else ~values, indices


@_means("aten.var.correction")
def _variance(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    wide, axes = _as(x, npu.f32), dim or list(range(x.ndim))
    centred = wide - npu.mean(wide, axes, keepdims=True)
    count = math.prod([x.shape[axis] for axis in axes]) - (1 if correction is None else correction)
    return npu.sum(centred * centred, axes, keepdim) / npu.maximum(count, 0)


@_means("aten.var_mean.correction")
def _moments(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return _variance(x, dim, correction, keepdim), npu.mean(_as(x, npu.f32), dim or None, keepdim)


@_means("aten._softmax")
def _softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    return npu.softmax(_as(x, npu.f32) if half_to_float else x, dim)


@_means("aten._safe_softmax")
def _safe_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    return npu.softmax(_as(x, dtype or x.dtype), dim)


@_means("aten._log_softmax")
def _log_softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    shifted = _as(x, npu.f32) - npu.max(x, dim, keepdims=True)
    return shifted - npu.log(npu.sum(npu.exp(shifted), dim, keepdims=True))
