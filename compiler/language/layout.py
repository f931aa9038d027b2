"""The functions that move elements without computing on them."""

from typing import Any

from npuc.compiler.language.registry import Builtin
from npuc.compiler.symbolic import arithmetic, broadcasting, gathers, indexing, scalars
from npuc.compiler.symbolic.broadcasting import UNIT, Extent, extents, wrap_extents
from npuc.compiler.symbolic.builder import Builder, Text
from npuc.compiler.symbolic.integers import Integer, Shape, product
from npuc.compiler.symbolic.solver import divide
from npuc.compiler.symbolic.tensor import Tensor, check_shape, copy, load, permute, wrap
from npuc.dialect import tensors
from npuc.dialect.errors import NpuError


@Builtin
def reshape(b: Builder, x: Any, shape: Any) -> Tensor:
    """The same elements in row-major order under another shape. One size may be -1."""
    x = scalars.tensor(x, "reshape")
    asked = scalars.integers(b, shape, "the shape")
    mismatch = Text.format("cannot reshape {} to {}", x.shape, asked)
    if asked.count(-1) > 1:
        raise NpuError(f"{mismatch}: only one size may be -1")
    known = scalars.shape(b, [size for size in asked if size != -1])
    missing = _missing_size(b, x.shape, known, mismatch) if -1 in asked else 1
    sizes = check_shape(tuple(missing if size == -1 else size for size in asked))
    b.require(b.eq(product(x.shape), product(sizes)), "{}: the element counts differ", mismatch)
    valid = sizes if x.valid == x.shape else _reshape_valid(b, x, sizes, mismatch)
    value = load(b, x)
    if valid != x.valid:
        value = tensors.reshape(value, b.sizes(valid))
    result = wrap(b, value, valid, sizes)
    if x.storage.buffer is not None or x.storage.read_only:
        result.storage.read_only = "the result of reshape"
    return result


def _missing_size(b: Builder, before: Shape, known: Shape, mismatch: Text) -> Integer:
    """Equal sizes cancel first, so that a dynamic size of 0 leaves the answer clear."""
    left, divisors = list(before), []
    for size in known:
        if size in left:
            left.remove(size)
        else:
            divisors.append(size)
    divisor = product(divisors)
    whole, rest = divide(product(left), divisor)
    if rest == 0 and divisor != 0:
        return whole
    b.require(b.lt(0, divisor), "{}: beside a size of 0, the -1 is ambiguous", mismatch)
    return b.floordiv(product(left), divisor)


def _reshape_valid(b: Builder, x: Tensor, sizes: Shape, mismatch: Text) -> Shape:
    """Where the valid region goes. It stays a box if each partial axis leads its group of axes."""
    valid, axes, free = list(sizes), extents(x), 0
    refusal = Text.format("{}: its valid part {} would not stay a box", mismatch, x.valid)
    for axis, extent in enumerate(axes):
        if not extent.partial:
            continue
        before = product(x.shape[:axis])
        starts = [n for n in range(free, len(sizes)) if product(sizes[:n]) == before]
        if not starts:
            raise NpuError(str(refusal))
        start = next((n for n in starts if sizes[n] == extent.size), starts[-1])
        end, free = next(
            (
                (old, new)
                for old in range(axis + 1, x.rank + 1)
                for new in range(start + 1, len(sizes) + 1)
                if product(x.shape[axis:old]) == product(sizes[start:new])
            ),
            (x.rank, len(sizes)),
        )
        count, inner = product(x.valid[axis:end]), product(sizes[start + 1 : free])
        b.require(not any(other.partial for other in axes[axis + 1 : end]), "{}", refusal)
        valid[start] = _missing_size(b, (count,), (inner,), mismatch)
        b.require(b.eq(valid[start] * inner, count), "{}", refusal)
    return tuple(valid)


def flatten(b: Builder, x: Tensor) -> Tensor:
    """The valid elements in one axis."""
    if x.rank == 1:
        return x
    count = product(x.valid)
    return wrap(b, tensors.reshape(load(b, x), b.sizes([count])), [count], [product(x.shape)])


@Builtin
def transpose(b: Builder, x: Any, axes: Any = None, other: Any = None) -> Tensor:
    """The tensor with its axes in this order, by default reversed. Given two, it swaps those."""
    if other is not None:
        swapped: Tensor = swapaxes.build(b, x, axes, other)
        return swapped
    x = scalars.tensor(x, "transpose")
    order = list(reversed(range(x.rank))) if axes is None else scalars.axes(axes, x.rank)
    if len(order) != x.rank:
        raise NpuError(f"transpose needs all {x.rank} axes in their new order; swapaxes swaps two")
    return permute(x, order)


@Builtin
def swapaxes(b: Builder, x: Any, axis1: int, axis2: int) -> Tensor:
    """The tensor with two axes exchanged."""
    x = scalars.tensor(x, "swapaxes")
    first, second = scalars.axis(axis1, x.rank), scalars.axis(axis2, x.rank)
    return permute(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)])


@Builtin
def broadcast_to(b: Builder, x: Any, shape: Any) -> Tensor:
    """The tensor with its axes of size 1 expanded, and new ones in front."""
    x, sizes = arithmetic.as_tensor(b, x), scalars.shape(b, shape)
    mismatch = Text.format("cannot broadcast {} to {}", x.shape, sizes)
    b.require(x.rank <= len(sizes), "{}", mismatch)
    own = extents(broadcasting.with_rank(x, len(sizes)))
    axes = [
        Extent(size, size)
        if old == UNIT
        else broadcasting.common(b, Extent(size, size), old, mismatch)
        for old, size in zip(own, sizes, strict=True)
    ]
    return wrap_extents(b, broadcasting.expand(b, x, axes), axes)


@Builtin
def repeat(b: Builder, x: Any, repeats: Any, axis: Any = None) -> Tensor:
    """Each element `repeats` times along an axis, by default of the flattened tensor."""
    x = scalars.tensor(x, "repeat")
    if axis is None:
        x, axis = flatten(b, x), 0
    axis, count = scalars.axis(axis, x.rank), scalars.integer(b, repeats, "repeats")
    b.require(b.le(0, count), "repeats must not be negative, but is {}", count)
    if count == 1:
        return copy(b, x)
    axes = extents(x)
    old = axes[axis]
    axes[axis] = Extent(old.size * count, old.valid * count)
    check_shape((count,))
    check_shape(tuple(extent.size for extent in axes))
    if isinstance(count, int) and count > 0:
        value = tensors.repeat(load(b, x), axis, count, b.size(axes[axis].valid))
    else:
        split = permute(x, [*range(axis + 1), None, *range(axis + 1, x.rank)])
        spread = [*axes[:axis], old, Extent(count, count), *axes[axis + 1 :]]
        value = broadcasting.expand(b, split, spread)
        value = tensors.reshape(value, broadcasting.valid_sizes(b, axes))
    return wrap_extents(b, value, axes)


@Builtin
def concatenate(b: Builder, parts: Any, axis: Any = 0) -> Tensor:
    """The tensors' valid elements, joined along an axis."""
    parts = _parts(b, parts, "concatenate")
    if axis is None:
        parts, axis = [flatten(b, part) for part in parts], 0
    return _join(b, parts, scalars.axis(axis, parts[0].rank), parts, "concatenate")


@Builtin
def stack(b: Builder, parts: Any, axis: int = 0) -> Tensor:
    """The tensors, joined along a new axis."""
    parts = _parts(b, parts, "stack")
    axis = scalars.axis(axis, parts[0].rank + 1)
    raised = [permute(p, [*range(p.rank)[:axis], None, *range(axis, p.rank)]) for p in parts]
    return _join(b, raised, axis, parts, "stack")


def _parts(b: Builder, parts: object, name: str) -> list[Tensor]:
    if not isinstance(parts, list | tuple) or not parts:
        raise NpuError(f"{name} needs a list of tensors, not {scalars.describe(parts)}")
    return [arithmetic.as_tensor(b, part) for part in parts]


def _join(b: Builder, parts: list[Tensor], axis: int, given: list[Tensor], name: str) -> Tensor:
    axes = extents(parts[0])
    for part, shown in zip(parts[1:], given[1:], strict=True):
        mismatch = Text.format("cannot {} the shapes {} and {}", name, given[0].shape, shown.shape)
        b.require(part.rank == len(axes), "{}", mismatch)
        for position, (own, other) in enumerate(zip(axes, extents(part), strict=True)):
            if position == axis:
                axes[position] = Extent(own.size + other.size, own.valid + other.valid)
            else:
                axes[position] = broadcasting.common(b, own, other, mismatch)
    dtype = arithmetic.promote(parts)
    values = []
    for part in parts:
        valid = [part.valid[n] if n == axis else each.valid for n, each in enumerate(axes)]
        values.append(load(b, arithmetic.cast(b, broadcasting.cut(b, part, valid), dtype)))
    lengths = [part.valid[axis] for part in parts]
    return wrap_extents(b, indexing.joined(b, values, lengths, axis), axes)


@Builtin
def take(b: Builder, x: Any, indices: Any, axis: Any = None) -> Tensor:
    """The elements at these indices along an axis, by default of the flattened tensor."""
    x = scalars.tensor(x, "take")
    if axis is None:
        x, axis = flatten(b, x), 0
    return gathers.take(b, x, indices, scalars.axis(axis, x.rank))


@Builtin
def take_along_axis(b: Builder, x: Any, indices: Any, axis: Any = -1) -> Tensor:
    """For each index, the element at that place along the axis. The other axes broadcast."""
    x = scalars.tensor(x, "take_along_axis")
    if axis is None:
        x, axis = flatten(b, x), 0
    return gathers.along(b, x, gathers.as_indices(b, indices), scalars.axis(axis, x.rank))


@Builtin
def scatter_add(b: Builder, out: Any, ids: Any, v: Any, axis: int = 0) -> Tensor:
    """Adds `v` into `out` at the indices `ids` along an axis, and gives `out`.

    `ids` has an index for each slice of `v` along the axis, or with the rank of `out` for each
    element. The terms of a repeated index are summed in their order.

    The time grows with the length of that axis of `out`.
    """
    target = scalars.tensor(out, "scatter_add")
    gathers.add_at(b, target, gathers.as_indices(b, ids), v, scalars.axis(axis, target.rank))
    return target
