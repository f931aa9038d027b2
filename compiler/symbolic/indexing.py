"""Subscripts of tensors: slices, elements, and assignment to a slice."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from npuc.compiler.symbolic import arithmetic, broadcasting, scalars
from npuc.compiler.symbolic.broadcasting import UNIT, Extent, extents
from npuc.compiler.symbolic.builder import Builder, Text
from npuc.compiler.symbolic.integers import Integer, all_of, any_of
from npuc.compiler.symbolic.scalars import describe
from npuc.compiler.symbolic.tensor import Tensor, contents, copy, permute, store
from npuc.dialect import tensors
from npuc.dialect.dtypes import i32
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.dialect.ops.mixed_types import MAX_TYPE_RUNS
from npuc.dialect.tensors import with_size


def subscript(b: Builder, tensor: Tensor, key: object) -> Tensor:
    """`tensor[key]` with no tensor of indices. A slice shares memory; an element is a copy."""
    items = expand(tensor, key)
    part = select(b, tensor, items)
    if part.rank or not tensor.rank:
        return part
    value = copy(b, part)
    if part.dtype.kind != "int":
        return value
    storage = part.storage
    on_host = storage.argument is not None and not storage.written and part.dtype == i32
    element = scalars.element(b, contents(b, part), part.window.offsets)
    return replace(value, integer=element, on_host=on_host)


def assign(b: Builder, tensor: Tensor, key: object, value: object) -> None:
    """`tensor[key] = value`. A slice with a start and no stop fills as far as the value reaches."""
    items = expand(tensor, key)
    target = select(b, tensor, items)
    if not isinstance(value, Tensor) or not value.rank:
        store(b, target, arithmetic.converted(b, value, target.dtype, extents(target)))
        return
    mismatch = Text.format(
        "cannot assign a value of shape {} to a slice of shape {}", value.shape, target.shape
    )
    extra = max(value.rank - target.rank, 0)
    b.require(all(axis == UNIT for axis in extents(value)[:extra]), "{}", mismatch)
    value = broadcasting.with_rank(permute(value, range(extra, value.rank)), target.rank)
    axes = []
    kept = [item for item in items if item is None or isinstance(item, slice)]
    for item, room, given in zip(kept, extents(target), extents(value), strict=True):
        if item is not None and item.start is not None and item.stop is None:
            b.require(b.le(given.valid, room.valid), "{}: it reaches past the end", mismatch)
            if given == UNIT and isinstance(item.start, int) and not b.proves_le(room.valid, 1):
                b.warn(
                    f"assigning to [{item.start}:] writes one element along that axis, where NumPy "
                    f"would fill it; write [{item.start}:{item.start + 1 or ''}] for one, or give "
                    "the stop to fill"
                )
            axes.append(given)
        elif given == UNIT:
            axes.append(room)
        else:
            axes.append(broadcasting.common(b, room, given, mismatch))
    target = broadcasting.cut(b, target, [axis.valid for axis in axes])
    store(b, target, arithmetic.converted(b, value, target.dtype, axes))


def box(
    b: Builder, tensor: Tensor, offsets: Sequence[Integer], axes: Sequence[Extent], what: str
) -> Tensor:
    """The part of a tensor at these offsets, whose valid region must lie inside it."""
    valid = tuple(axis.valid for axis in axes)
    for axis, (offset, extent) in enumerate(zip(offsets, axes, strict=True)):
        inside = all_of(b.le(0, offset), b.le(offset + extent.valid, tensor.valid[axis]))
        b.require(
            any_of(inside, b.eq(extent.valid, 0)),
            "{} of valid shape {} at offsets {} lies outside the tensor of shape {}",
            what,
            valid,
            tuple(offsets),
            tensor.valid,
        )
    for axis, (offset, extent) in enumerate(zip(offsets, axes, strict=True)):
        tensor = _narrow(b, tensor, axis, offset, extent, 1)
    return tensor


def joined(b: Builder, parts: list[ir.Value], lengths: list[Integer], axis: int) -> ir.Value:
    """The concatenation of IR tensors, in halves if one op cannot take so many."""
    if len(parts) >= MAX_TYPE_RUNS:
        halves = slice(len(parts) // 2), slice(len(parts) // 2, None)
        parts = [joined(b, parts[half], lengths[half], axis) for half in halves]
    return tensors.concatenate(parts, axis, b.size(sum(lengths))) if parts[1:] else parts[0]


def is_gather(item: object) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, Tensor) and item.rank > 0)


def expand(tensor: Tensor, key: object) -> list[Any]:
    """One item for each axis, with the Nones between them."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    count = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise NpuError("an index may have only one '...'")
    if count > tensor.rank:
        raise NpuError(f"{count} indices are too many for {describe(tensor)}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (tensor.rank - count)
    return items


def select(b: Builder, tensor: Tensor, items: list[Any]) -> Tensor:
    kept: list[int | None] = []
    axis = 0
    for item in items:
        if item is None:
            kept.append(None)
            continue
        extent = extents(tensor)[axis]
        if isinstance(item, slice):
            kept.append(axis)
            tensor = _narrow(b, tensor, axis, *_slice(b, item, extent))
        else:
            tensor = _narrow(b, tensor, axis, _position(b, item, extent, axis), UNIT, 1)
        axis += 1
    return permute(tensor, kept)


def _position(b: Builder, item: object, extent: Extent, axis: int) -> Integer:
    """A negative index counts from the end only if its sign is known: -1 in a table is a fault."""
    if isinstance(item, bool):
        raise NpuError("an index must be an integer, not a bool")
    given = scalars.integer(b, item, "an index")
    position = given + extent.size if b.proves_le(given, -1) else given
    b.require(
        all_of(b.le(0, position), b.lt(position, extent.valid)),
        "index {} is out of range for axis {}, of size {}",
        given,
        axis,
        extent.valid,
    )
    return position


def _slice(b: Builder, item: slice, extent: Extent) -> tuple[Integer, Extent, int]:
    """A slice's offset, extent and step. Its stop is clamped to the axis, as in NumPy."""
    step = 1 if item.step is None else scalars.static_integer(item.step, "a slice's step")
    if step <= 0:
        raise NpuError(f"a slice's step must be positive, not {step}")
    step = min(step, 2**62)
    start = 0 if item.start is None else _bound(b, item.start, extent.size)
    stop = extent.size if item.stop is None else _bound(b, item.stop, extent.size)
    if item.stop is not None and not isinstance(start, int) and stop - start == 1:
        message = "the slice {}:{} is out of range for an axis of size {}"
        b.require(b.le(stop, extent.size), message, start, stop, extent.size)
    if isinstance(start, int) and isinstance(extent.size, int):
        start = min(start, extent.size)
    size, valid = (
        b.ceildiv(b.maximum(b.minimum(stop - start, end - start), 0), step) for end in extent
    )
    return start, Extent(size, valid), step


def _bound(b: Builder, item: object, size: Integer) -> Integer:
    bound = scalars.integer(b, item, "a slice's bound")
    if b.proves_le(0, bound):
        return bound
    if b.proves_le(bound, 0):
        return b.select(b.lt(bound, 0), b.maximum(size + bound, 0), 0)
    b.require(b.le(0, bound), "a run-time slice bound must not be negative, but is {}", bound)
    return bound


def _narrow(
    b: Builder, tensor: Tensor, axis: int, offset: Integer, extent: Extent, step: int
) -> Tensor:
    if tensor.window.axes[axis] is None and extent.valid != 1:
        tensor = copy(b, tensor)  # An added axis has no memory behind it to narrow.
    window, inner = tensor.window, tensor.window.axes[axis]
    if inner is not None:
        old = window.steps[inner]
        window = window._replace(
            offsets=with_size(window.offsets, inner, window.offsets[inner] + offset * old),
            sizes=with_size(window.sizes, inner, extent.valid),
            steps=with_size(window.steps, inner, 1 if extent.valid in (0, 1) else old * step),
        )
    return Tensor(tensor.storage, window, with_size(tensor.shape, axis, extent.size))
