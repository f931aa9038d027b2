"""Bringing operands to one shape: NumPy's broadcasting, and the common valid extent of tiles."""

from collections.abc import Sequence
from typing import NamedTuple

from npuc.compiler.symbolic.builder import Builder, Text
from npuc.compiler.symbolic.integers import Integer, any_of, sort_key
from npuc.compiler.symbolic.tensor import Tensor, load, permute, wrap
from npuc.dialect import tensors
from npuc.dialect.mlir import ir


class Extent(NamedTuple):
    """One axis of a tensor: its size, and how much of that is valid."""

    size: Integer
    valid: Integer

    @property
    def partial(self) -> bool:
        return self.size != self.valid


UNIT = Extent(1, 1)
_DYNAMIC = "{} (a dynamic size, here {}, does not broadcast even where it is 1)"


def extents(tensor: Tensor) -> list[Extent]:
    return [Extent(*pair) for pair in zip(tensor.shape, tensor.valid, strict=True)]


def wrap_extents(b: Builder, value: ir.Value, axes: Sequence[Extent]) -> Tensor:
    return wrap(b, value, [axis.valid for axis in axes], [axis.size for axis in axes])


def valid_sizes(b: Builder, axes: Sequence[Extent]) -> tensors.Shape:
    return b.sizes([axis.valid for axis in axes])


def common(b: Builder, first: Extent, second: Extent, mismatch: Text) -> Extent:
    """The extent of two axes that must agree. A tile also agrees with its own valid part."""
    if first == second:
        return first
    agree = [b.eq(first.size, second.size)]
    if first.partial != second.partial:
        agree.append(b.eq(first.valid, second.valid))
    b.require(any_of(*agree), "{}", mismatch)
    tiles = [axis.size for axis in (first, second) if axis.partial]
    if not tiles:
        size = min(first.size, second.size, key=sort_key)
        return Extent(size, size)
    return Extent(tiles[0], b.minimum(first.valid, second.valid))


def broadcast_extents(
    b: Builder, shapes: Sequence[Sequence[Extent]], mismatch: Text
) -> list[Extent]:
    result = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        axes = [shape[-back] for shape in shapes if len(shape) >= back]
        merged, *others = (
            [axis for axis in axes if axis.size != 1]
            or [axis for axis in axes if axis != UNIT]
            or [UNIT]
        )
        for other in others:
            dynamic = [axis.size for axis in (merged, other) if not isinstance(axis.size, int)]
            why = (
                mismatch
                if not dynamic
                else Text.format(_DYNAMIC, mismatch, " or ".join(map(str, dynamic)))
            )
            merged = common(b, merged, other, why)
        result.append(merged)
    return result


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """The tensor with axes of size 1 put in front."""
    added = rank - tensor.rank
    return permute(tensor, [*[None] * added, *range(tensor.rank)]) if added else tensor


def cut(b: Builder, tensor: Tensor, valid: Sequence[Integer]) -> Tensor:
    """The same memory, with no more of it valid than this."""
    if tuple(valid) == tensor.valid:
        return tensor
    window = tensor.window
    if any(axis is None and size != 1 for axis, size in zip(window.axes, valid, strict=True)):
        return cut(b, wrap(b, load(b, tensor), tensor.valid, tensor.shape), valid)
    sizes = list(window.sizes)
    for axis, size in zip(window.axes, valid, strict=True):
        if axis is not None:
            sizes[axis] = size
    return Tensor(tensor.storage, window._replace(sizes=tuple(sizes)), tensor.shape)


def fit(b: Builder, tensor: Tensor, axes: Sequence[Extent]) -> Tensor:
    """The tensor at this rank, cut to these extents but on the axes along which it broadcasts."""
    tensor = with_rank(tensor, len(axes))
    valid: list[Integer] = []
    for own, wanted in zip(extents(tensor), axes, strict=True):
        if own == UNIT or (own.size == 1 and wanted.size != 1):
            b.require(b.eq(own.valid, 1), "cannot broadcast an axis that has no valid element")
            valid.append(1)
        else:
            valid.append(wanted.valid)
    return cut(b, tensor, valid)


def expand(b: Builder, tensor: Tensor, axes: Sequence[Extent]) -> ir.Value:
    """The tensor's value, cut and broadcast to extents that it is known to fit."""
    tensor = fit(b, tensor, axes)
    value = load(b, tensor)
    if tensor.valid == tuple(axis.valid for axis in axes):
        return value
    return tensors.broadcast(value, valid_sizes(b, axes))
