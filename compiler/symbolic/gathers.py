"""Subscripts with tensors or lists of indices: gathers, and the writes that scatter."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from npuc.compiler.symbolic import arithmetic, broadcasting, indexing, scalars
from npuc.compiler.symbolic.broadcasting import UNIT, Extent, extents, wrap_extents
from npuc.compiler.symbolic.builder import Builder, Scope, Text
from npuc.compiler.symbolic.integers import Integer, product
from npuc.compiler.symbolic.scalars import describe
from npuc.compiler.symbolic.tensor import Tensor, copy, load, permute, store, to_buffer, wrap
from npuc.dialect import tensors
from npuc.dialect.dtypes import bool_, i32, widest
from npuc.dialect.errors import NpuError
from npuc.dialect.index_ranges import is_within, moves_as_rows
from npuc.dialect.tensors import with_size


def subscript(b: Builder, tensor: Tensor, key: object) -> Tensor:
    """`tensor[key]`, for any key. A gather is a copy."""
    items = indexing.expand(tensor, key)
    if not any(map(indexing.is_gather, items)):
        return indexing.subscript(b, tensor, key)
    rest, indices, axis = _indexed(b, tensor, items)
    if len(indices) == 1:
        return take(b, rest, indices[0], axis)
    common, flat = _flattened(b, indices)
    result = take(b, rest, flat[0], axis)
    for each in flat[1:]:
        placed = permute(each, [*[None] * axis, 0, *[None] * (result.rank - axis - 1)])
        result = along(b, result, placed, axis + 1)
        result = permute(result, [n for n in range(result.rank) if n != axis + 1])
    return _reshaped(b, result, [*extents(result)[:axis], *common, *extents(result)[axis + 1 :]])


def assign(b: Builder, tensor: Tensor, key: object, value: object) -> None:
    """`tensor[key] = value`, for any key. Of repeated indices, the last one counts."""
    items = indexing.expand(tensor, key)
    if any(isinstance(item, Tensor) and item.dtype.kind == "bool" for item in items):
        raise NpuError("cannot assign through a mask; write x[...] = npu.where(mask, value, x)")
    if not any(map(indexing.is_gather, items)):
        indexing.assign(b, tensor, key, value)
        return
    target, indices, axis = _indexed(b, tensor, items)
    common, flat = _flattened(b, indices)
    before, after = extents(target)[:axis], extents(target)[axis + len(flat) :]
    given = _spread(b, value, target, [*before, *common, *after])
    rows = _reshaped(b, given, [*before, *extents(flat[0]), *after])
    for each, size in zip(flat, target.valid[axis:], strict=False):
        _check(b, each, size, "assignment")
    trailing = b.sizes([extent.valid for extent in after])
    if len(flat) > 1 or moves_as_rows(trailing, target.dtype) or rows.valid[axis] == 1:
        _write_rows(b, target, flat, rows, axis)
        return
    # Each place takes the element of its last index, which is put after the target's own.
    length, count = target.valid[axis], rows.valid[axis]
    both = indexing.joined(b, [load(b, target), load(b, rows)], [length, count], axis)
    own, order = (wrap(b, tensors.iota(b.sizes([n]), 0), [n]) for n in (length, count))
    later = load(b, arithmetic.apply(b, "add", order, length))
    last = wrap(
        b, tensors.scatter("max", later, load(b, flat[0]), 0, b.size(length), i32), [length]
    )
    places = permute(arithmetic.apply(b, "maximum", last, own), _only(axis, target.rank))
    store(b, target, tensors.gather(both, load(b, places), axis, wraps=False))


def add_at(b: Builder, target: Tensor, indices: Tensor, value: object, axis: int) -> None:
    if arithmetic.dtype_of(target) == bool_:
        raise NpuError("scatter_add needs a float or integer tensor to add to, not a bool one")
    if indices.rank <= 1:
        indices = permute(_flattened(b, [indices])[1][0], _only(axis, target.rank))
    if indices.rank != target.rank:
        raise NpuError(
            f"scatter_add needs indices with 1 or {target.rank} axes, not {describe(indices)}"
        )
    axes = _off_axis(b, extents(target), indices, axis, "scatter_add")
    wide = widest(target.dtype)
    if arithmetic.promote([target, value]).kind != wide.kind:
        raise NpuError(f"cannot add {describe(value)} to a tensor of {target.dtype}")
    kept = isinstance(value, Tensor) and value.dtype.kind == wide.kind
    like = value if kept and isinstance(value, Tensor) else arithmetic.cast(b, target, wide)
    terms, length = _spread(b, value, like, axes), target.valid[axis]
    indices = broadcasting.fit(b, indices, axes)
    _check(b, indices, length, "scatter_add")
    sums = tensors.scatter("sum", load(b, terms), load(b, indices), axis, b.size(length), wide)
    total = wrap(b, sums, with_size(terms.valid, axis, length))
    b.require(all(map(b.proves_eq, total.valid, target.valid)), "scatter_add cannot take a tile")
    store(b, target, load(b, arithmetic.apply(b, "add", target, total, dtype=target.dtype)))


def take(b: Builder, tensor: Tensor, indices: object, axis: int) -> Tensor:
    """`numpy.take` along an axis, with one index, a list of them, or a tensor of any rank."""
    if not isinstance(indices, Tensor | list | tuple):
        position = scalars.integer(b, indices, "an index")
        position = b.select(b.lt(position, 0), position + tensor.valid[axis], position)
        return copy(b, indexing.subscript(b, tensor, (*[slice(None)] * axis, position)))
    common, (flat,) = _flattened(b, [as_indices(b, indices)])
    before, after = extents(tensor)[:axis], extents(tensor)[axis + 1 :]
    value = tensors.take(load(b, tensor), load(b, flat), axis)
    taken = wrap_extents(b, value, [*before, *extents(flat), *after])
    return _reshaped(b, taken, [*before, *common, *after])


def along(b: Builder, tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`numpy.take_along_axis`."""
    arithmetic.dtype_of(tensor)
    if indices.rank != tensor.rank:
        raise NpuError(
            f"take_along_axis needs indices with {tensor.rank} axes, not {describe(indices)}"
        )
    mismatch = _mismatch("take_along_axis", tensor.shape, indices, axis)
    shapes = [with_size(extents(each), axis, UNIT) for each in (tensor, indices)]
    axes = broadcasting.broadcast_extents(b, shapes, mismatch)
    table, indices = (
        broadcasting.fit(b, each, with_size(axes, axis, extents(each)[axis]))
        for each in (tensor, indices)
    )
    _check(b, indices, table.valid[axis], "take_along_axis")
    value = tensors.gather(load(b, table), load(b, indices), axis)
    return wrap_extents(b, value, with_size(axes, axis, extents(indices)[axis]))


def as_indices(b: Builder, given: object) -> Tensor:
    if isinstance(given, list | tuple):
        parts = [as_indices(b, _checked_index(item)) for item in given]
        if len({part.valid for part in parts}) > 1:
            raise NpuError("the lists in a list of indices differ in length")
        if not parts:
            return wrap(b, tensors.full([0], 0, i32), [0])
        values = [load(b, permute(part, [None, *range(part.rank)])) for part in parts]
        return wrap(
            b, indexing.joined(b, values, [1] * len(parts), 0), (len(parts), *parts[0].valid)
        )
    if not isinstance(given, Tensor):
        return wrap(b, arithmetic.converted(b, scalars.integer(b, given, "an index"), i32, []), ())
    if given.dtype.kind != "int":
        hint = "; select with npu.where" if given.dtype.kind == "bool" else ""
        raise NpuError(f"indices must be integers, not {describe(given)}{hint}")
    return arithmetic.cast(b, given, i32)


def _checked_index(item: object) -> object:
    if isinstance(item, bool) or not (scalars.is_integer(item) or isinstance(item, list | tuple)):
        raise NpuError(f"a list of indices holds integers, not {describe(item)}")
    return item


class _Indexed(NamedTuple):
    """A tensor whose axes from `axis` on are those that the `indices` pick from."""

    tensor: Tensor
    indices: list[Tensor]
    axis: int


def _indexed(b: Builder, tensor: Tensor, items: list[Any]) -> _Indexed:
    """As in NumPy, the gathered axes come first if a slice stands between any two indices."""
    kept = [item for item in items if isinstance(item, slice | None) or indexing.is_gather(item)]
    axes = [n for n, item in enumerate(kept) if indexing.is_gather(item)]
    rest = indexing.select(b, tensor, [slice(None) if indexing.is_gather(i) else i for i in items])
    indices = [as_indices(b, kept[n]) for n in axes]
    advanced = [n for n, item in enumerate(items) if not isinstance(item, slice | None)]
    if advanced[-1] - advanced[0] < len(advanced):
        return _Indexed(rest, indices, axes[0])
    return _Indexed(
        permute(rest, [*axes, *(n for n in range(rest.rank) if n not in axes)]), indices, 0
    )


def _flattened(b: Builder, indices: Sequence[Tensor]) -> tuple[list[Extent], list[Tensor]]:
    """The shape to which the indices broadcast, and each of them in that shape, along one axis."""
    listed = " and ".join(["{}"] * len(indices))
    mismatch = Text.format(
        f"indices of the shapes {listed} do not broadcast", *(i.shape for i in indices)
    )
    common = broadcasting.broadcast_extents(b, [extents(each) for each in indices], mismatch)
    count = product(extent.valid for extent in common)
    spread = (wrap_extents(b, broadcasting.expand(b, each, common), common) for each in indices)
    line = common if len(common) == 1 else [Extent(count, count)]
    return common, [_reshaped(b, each, line) for each in spread]


def _reshaped(b: Builder, tensor: Tensor, axes: Sequence[Extent]) -> Tensor:
    value = load(b, tensor)
    if tensor.valid != tuple(axis.valid for axis in axes):
        value = tensors.reshape(value, broadcasting.valid_sizes(b, axes))
    return wrap_extents(b, value, axes)


def _only(axis: int, rank: int) -> list[int | None]:
    return [0 if n == axis else None for n in range(rank)]


def _mismatch(name: str, shape: Sequence[Integer], indices: Tensor, axis: int) -> Text:
    template = "{}: the shapes {} and {} of the tensor and the indices differ off axis {}"
    return Text.format(template, name, tuple(shape), indices.shape, axis)


def _off_axis(
    b: Builder, axes: list[Extent], indices: Tensor, axis: int, name: str
) -> list[Extent]:
    """`axes`, which the indices must fit, with the indices' own extent along the axis."""
    mismatch = _mismatch(name, [extent.size for extent in axes], indices, axis)
    for n, (own, wanted) in enumerate(zip(extents(indices), axes, strict=True)):
        b.require(n == axis or own == UNIT or b.eq(own.valid, wanted.valid), "{}", mismatch)
    return [*axes[:axis], extents(indices)[axis], *axes[axis + 1 :]]


def _spread(b: Builder, value: object, like: Tensor, axes: Sequence[Extent]) -> Tensor:
    """The value in the dtype of `like`, broadcast to these extents."""
    if isinstance(value, Tensor):
        wanted = tuple(axis.valid for axis in axes)
        mismatch = Text.format(
            "cannot write a value of shape {} to {} indexed elements", value.shape, wanted
        )
        extra = max(value.rank - len(axes), 0)
        b.require(all(axis == UNIT for axis in extents(value)[:extra]), "{}", mismatch)
        value = permute(value, range(extra, value.rank))
        for own, size in zip(extents(value)[::-1], wanted[::-1], strict=False):
            b.require(own == UNIT or b.eq(own.valid, size), "{}", mismatch)
    return wrap_extents(b, arithmetic.converted(b, value, like.dtype, axes), axes)


def _check(b: Builder, indices: Tensor, length: Integer, user: str) -> None:
    if not is_within(load(b, indices), b.size(length)):
        tensors.require_indices(load(b, indices), b.size(length), user)


def _write_rows(b: Builder, target: Tensor, indices: list[Tensor], rows: Tensor, axis: int) -> None:
    """A loop that writes slice after slice. Its trips run at once where the indices differ."""
    to_buffer(b, target)
    values, rows = [load(b, each) for each in indices], copy(b, rows)
    loop = tensors.loop(0, b.index(rows.valid[axis]), 1, name="scatter")
    with b.inside(scope := Scope(loop), loop.body):
        trip = scope.induction = b.adopt(loop.induction, "trip")
        b.assume(b.le(0, trip))
        b.assume(b.lt(trip, rows.valid[axis]))
        places = []
        for value, length in zip(values, target.valid[axis:], strict=False):
            given = scalars.element(b, value, (trip,))
            places.append(b.select(b.lt(given, 0), given + length, given))
            b.assume(b.le(0, places[-1]))
            b.assume(b.lt(places[-1], length))
        leading = [slice(None)] * axis
        row = indexing.select(b, rows, indexing.expand(rows, (*leading, trip)))
        place = indexing.select(b, target, indexing.expand(target, (*leading, *places)))
        store(b, place, load(b, row))
        tensors.yield_()
