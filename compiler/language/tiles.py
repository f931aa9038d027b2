"""The functions of the tile style: loops, views, write-back and hints."""

import re
from dataclasses import dataclass
from typing import Any

from npuc.compiler.language.registry import Builtin
from npuc.compiler.symbolic import arithmetic, indexing, scalars
from npuc.compiler.symbolic.broadcasting import Extent, extents
from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.integers import Integer, Shape
from npuc.compiler.symbolic.tensor import Tensor, copy, load, store
from npuc.dialect import records, tensors
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.dialect.ops.schedule import ScheduleHintOp
from npuc.dialect.schedule import Schedule
from npuc.dialect.structures import Opaque

# Short, and of few characters, since MLIR's parser has no limits of its own.
_SCHEDULE = re.compile(r'\s*#npu\.schedule<[\w\s{}=,":.-]{0,400}>\s*', re.ASCII)


@dataclass(frozen=True)
class LoopRange(Opaque):
    """What `loop` gives to a `for` statement."""

    start: Integer
    stop: Integer
    step: Integer
    name: str


@Builtin
def loop(
    b: Builder, start: Any, stop: Any = None, step: Any = 1, name: Any = None, idx_name: Any = None
) -> LoopRange:
    """`for i in loop([start,] stop[, step])` runs at run time. A name labels it in reports."""
    name = idx_name if name is None else name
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
    """Suggest a core's tile sizes for the ops after this.

    `vector` is [rows, columns] and `matrix` [m, k, n], though the search still picks k. It changes
    no result beyond the order of sums, and gathers, scatters, scans and `topk` take none. A hint
    that does not fit is dropped with a `HintWarning` that says why.
    """
    tensors.tile_hint(_hint(vector, "vector"), _hint(matrix, "matrix"))


@Builtin
def schedule_hint(b: Builder, text: Any = None) -> None:
    """Pin a schedule, as `explain` prints it, for the ops after this. None frees them again.

    It holds in its block and below, and a step takes it if any of its ops does. It serves every
    dynamic size, and changes no result beyond the order of sums. Only the first three fields are
    needed.

    - `tiles`: a core's `m` rows, `n` columns, and `k` elements of the summed axis at a time. `n` is
      a multiple of 32. A size above the loop's extent covers the loop.
    - `across`, `down`: the loop that goes over the array's columns, and the one over a column's
      four cores: "m", "n", a batch loop as `explain` names it, such as "d0", or "none".
    - `row_depth`, `column_depth`: 4, 8 or 16, for how many slots of each stream a memtile may read
      ahead.
    - `resident`: an operand that several rounds read stays in the memtiles, if it can.
    - `keep`: a row that several passes need, as in a softmax, stays in the core, if it can.
    - `piece`: a reduction or an attention runs in pieces of this length, a multiple of 8, which are
      then merged.
    - `columns`: the most columns of the array to use, since each one costs time to set up.
    - `direct`: a copy goes through the memtiles alone, if it can, so many tiles at a time.
    """
    attributes = {} if text is None else {"schedule": records.attribute_of(_schedule(text))}
    ir.Operation.create(ScheduleHintOp.OPERATION_NAME, attributes=attributes)


def _schedule(text: object) -> Schedule:
    if not isinstance(text, str) or not _SCHEDULE.fullmatch(text):
        raise NpuError(
            "schedule_hint takes the text `#npu.schedule<{...}>` that explain prints, or None; "
            f"not {scalars.describe(text)}"
        )
    try:
        schedule = records.record_of(Schedule, ir.Attribute.parse(text))
        schedule.check()
    except ir.MLIRError as error:
        reason = (
            error.error_diagnostics[0].message if error.error_diagnostics else "it is malformed"
        )
        raise NpuError(f"cannot read the schedule: {reason}") from None
    except records.Invalid as error:
        raise NpuError(f"the schedule {error}") from None
    return schedule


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
