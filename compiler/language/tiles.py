"""The functions of the tile style: loops, views, write-back and hints."""

from dataclasses import dataclass
from typing import Any

from npuc.compiler.elaborate import arithmetic, indexing, scalars
from npuc.compiler.elaborate.broadcasting import Extent, extents
from npuc.compiler.elaborate.builder import Builder
from npuc.compiler.elaborate.integers import Integer, Shape
from npuc.compiler.elaborate.tensor import Tensor, copy, load, store
from npuc.compiler.language.registry import Builtin
from npuc.dialect import tensors
from npuc.dialect.errors import NpuError
from npuc.dialect.structures import Opaque


@dataclass(frozen=True)
class LoopRange(Opaque):
    """What `loop` gives to a `for` statement."""

    start: Integer
    stop: Integer
    step: Integer
    name: str


@Builtin
def loop(b: Builder, start: Any, stop: Any = None, step: Any = 1, name: Any = None) -> LoopRange:
    """`for i in loop([start,] stop[, step])` runs at run time. `name` labels it in reports."""
    if stop is None:
        start, stop = 0, start
    if not isinstance(name, str | None):
        raise NpuError(f"a loop's name must be a string, not {scalars.describe(name)}")
    start, stop = (scalars.integer(b, bound, "a loop's bound") for bound in (start, stop))
    step = scalars.integer(b, step, "a loop's step")
    b.require(b.lt(0, step), "a loop's step must be positive, not {}", step)
    return LoopRange(start, stop, step, (name or "").encode(errors="backslashreplace").decode())


@Builtin
def view(b: Builder, x: Any, shape: Any, offsets: Any, valid_shape: Any = None) -> Tensor:
    """The tile of this shape at these offsets, of which only `valid_shape` holds elements."""
    x = scalars.tensor(x, "view")
    tile = _per_axis(x, scalars.shape(b, shape, "the view's shape"), "shape")
    valid = tile
    if valid_shape is not None:
        valid = _per_axis(x, scalars.shape(b, valid_shape, "the valid_shape"), "valid_shape")
    for size, extent in zip(tile, valid, strict=True):
        b.require(b.le(extent, size), "the valid_shape {} is larger than its tile {}", valid, tile)
    origin = _per_axis(x, scalars.integers(b, offsets, "the offsets"), "offsets")
    axes = [Extent(*pair) for pair in zip(tile, valid, strict=True)]
    result = copy(b, indexing.box(b, x, origin, axes, "the view"))
    result.storage.read_only = "a view"
    return result


@Builtin
def assemble(b: Builder, tile: Any, offsets: Any, out: Any) -> None:
    """Write the tile's valid elements into `out` at these offsets, in the dtype of `out`."""
    if not isinstance(tile, Tensor) or not isinstance(out, Tensor):
        given = ", ".join(map(scalars.describe, (tile, offsets, out)))
        raise NpuError(f"assemble takes a tile, its offsets and the tensor to write; got {given}")
    if tile.rank != out.rank:
        raise NpuError(f"cannot assemble a tile {tile} into {out}: their ranks differ")
    origin = _per_axis(out, scalars.integers(b, offsets, "the offsets"), "offsets")
    target = indexing.box(b, out, origin, extents(tile), "the assembled tile")
    store(b, target, load(b, arithmetic.cast(b, tile, out.dtype)))


@Builtin
def tile_hint(b: Builder, vector: Any = None, matrix: Any = None) -> None:
    """Suggest a core's tile sizes for the ops after this. A hint never changes a result."""
    tensors.tile_hint(_hint(vector, "vector"), _hint(matrix, "matrix"))


def _hint(sizes: object, name: str) -> list[int]:
    items = [] if sizes is None else sizes if isinstance(sizes, list | tuple) else [sizes]
    numbers = [scalars.static_integer(size, f"each size of the {name} hint") for size in items]
    if not all(0 < number < 2**31 for number in numbers):
        raise NpuError(f"the sizes of the {name} hint must be positive i32s, not {numbers}")
    return numbers


def _per_axis(tensor: Tensor, values: Shape, name: str) -> Shape:
    if len(values) != tensor.rank:
        raise NpuError(
            f"{name} needs an entry for each of the {tensor.rank} axes of {tensor}, "
            f"but has {len(values)}"
        )
    return values
