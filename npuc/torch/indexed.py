"""The ATen operators that gather and scatter, on the terms of `operators`."""

from typing import Any

import npuc as npu
from npuc.torch.axes import at


def _from_zero(indices: Any, size: Any) -> Any:
    """Unlike a subscript, most of these operators take no index from the end."""
    flat = indices.reshape(-1)
    for n in npu.loop(flat.shape[0]):
        assert 0 <= flat[n] < size, f"index {flat[n]} is out of range for an axis of size {size}"
    return indices


def _with_axis(x: Any) -> Any:
    return x if x.ndim else x[None]


def _corner(index: Any, dim: int | None = None) -> tuple[Any, ...]:
    """An operand may be larger than the indices, and then only its corner counts."""
    whole = None if dim is None else dim % index.ndim
    return tuple([slice(None if n == whole else size) for n, size in enumerate(index.shape)])


def index_select(x: Any, dim: int, index: Any) -> Any:
    table = _with_axis(x)
    taken = npu.take(table, _from_zero(index, table.shape[dim]).reshape(-1), dim)
    return taken if x.ndim else taken[0]


def embedding(table: Any, ids: Any, *for_gradients: Any) -> Any:
    return npu.take(table, _from_zero(ids, table.shape[0]), 0)


def gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    table, places = _with_axis(x), _with_axis(index)
    places = _from_zero(places, table.shape[dim])
    return npu.take_along_axis(table[_corner(places, dim)], places, dim).reshape(index.shape)


def _key(indices: list[Any]) -> tuple[Any, ...]:
    masks = [each for each in indices if each is not None and each.dtype.kind != "int"]
    assert not masks, "how many elements a mask picks depends on the data"
    return tuple([slice(None) if each is None else each for each in indices])


def index(x: Any, indices: list[Any]) -> Any:
    return x[_key(indices)]


def index_put(
    x: Any, indices: list[Any], values: Any, accumulate: bool = False, in_place: bool = False
) -> Any:
    if len(indices) == 1 and indices[0].dtype == npu.bool and not values.ndim:
        mask = indices[0][(..., *[None] * (x.ndim - indices[0].ndim))]
        chosen = npu.where(mask, x + values if accumulate else values, x)
        if in_place:
            x[...] = chosen
        return chosen
    result, key = x if in_place else x.copy(), _key(indices)
    if not accumulate:
        result[key] = values
        return result
    assert len(key) == 1 and key[0].ndim == 1, "npuc adds at only one list of indices"
    return npu.scatter_add(result, key[0], values)


def index_copy(x: Any, dim: int, index: Any, source: Any, in_place: bool = False) -> Any:
    result = _with_axis(x) if in_place else _with_axis(x).copy()
    result[at(result, dim, _from_zero(index, result.shape[dim]).reshape(-1))] = source
    return result if x.ndim else result[0]


def index_add(x: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> Any:
    result = _with_axis(x).copy()
    places = _from_zero(index, result.shape[dim]).reshape(-1)
    terms = _with_axis(source if alpha == 1 else source * alpha)
    shape = [
        places.shape[0] if n == dim % result.ndim else each for n, each in enumerate(result.shape)
    ]
    assert terms.ndim == len(shape), "the source has another rank than the tensor"
    for given, wanted in zip(terms.shape, shape, strict=True):
        assert given == wanted, f"the source has the shape {terms.shape}, and not {tuple(shape)}"
    return npu.scatter_add(result, places, terms, dim).reshape(x.shape)


def scatter_add(x: Any, dim: int, index: Any, source: Any) -> Any:
    result, places = _with_axis(x).copy(), _with_axis(index)
    places = _from_zero(places, result.shape[dim])
    terms = _with_axis(source)[_corner(places)]
    npu.scatter_add(result[_corner(places, dim)], places, terms, dim)
    return result.reshape(x.shape)


def scatter(x: Any, dim: int, index: Any, source: Any) -> Any:
    """Each place finds the last index that names it, and takes that one's element."""
    result, places = _with_axis(x).copy(), _with_axis(index)
    places, axis = _from_zero(places, result.shape[dim]), dim % result.ndim
    target = result[_corner(places, dim)]
    own = npu.arange(target.shape[axis])[(slice(None), *[None] * (result.ndim - 1 - axis))]
    order = npu.arange(places.shape[axis])
    named = npu.swapaxes(places[..., None], axis, -1) == own[..., None]
    last = npu.max(npu.where(named, order, -1), -1)
    if not isinstance(source, int | float):
        source = npu.take_along_axis(_with_axis(source)[_corner(places)], npu.maximum(last, 0), dim)
    target[...] = npu.where(last < 0, target, source)
    return result.reshape(x.shape)


def diagonal(x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    others = [n for n in range(x.ndim) if n not in (dim1 % x.ndim, dim2 % x.ndim)]
    x = npu.transpose(x, [*others, dim1, dim2])
    row, column = max(-offset, 0), max(offset, 0)
    count = max(min(x.shape[-2] - row, x.shape[-1] - column), 0)
    start, step = row * x.shape[-1] + column, x.shape[-1] + 1
    flat = x.reshape([*x.shape[:-2], x.shape[-2] * x.shape[-1]])
    return npu.take(flat, npu.arange(count) * step + start, -1)
