"""Code for operands in block formats, whose slots hold micro-tiles (see `dialect.blocks`)."""

from typing import NamedTuple

from npuc.dialect.blocks import TILE, BlockFormat
from npuc.dialect.core_code import Pointer
from npuc.dialect.dtypes import f32
from npuc.dialect.isa import BLOCK, COPY, EXPAND_SCRATCH, FEW_ROWS, VECTOR_BYTES
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.routine import Node
from npuc.dialect.target import WORD
from npuc.passes.schedule.code.products import BF16_BYTES, Panels
from npuc.passes.schedule.code.workspace import Workspace, WorkTile, bits_of
from npuc.passes.schedule.tiling.nest import Nest


class MicroTiles(NamedTuple):
    """Valid `rows` and `columns` of a matrix. Each 32 rows have `width` bytes, `pitch` apart."""

    at: Pointer
    rows: int
    columns: int
    pitch: int
    width: int
    format: BlockFormat


def gemv_of(nest: Nest, contraction: Node) -> str | None:
    """The function that multiplies by micro-tiles as they lie, if this part has few rows.

    It goes by the part and not by the tile, so that a hint cannot change a result.
    """
    few = nest.extents[nest.frame(contraction)[0]] <= FEW_ROWS
    return contraction.function("gemv") if few or not contraction.function("mma") else None


def stays_packed(nest: Nest, load: Node) -> bool:
    users = nest.routine.users(load)
    return all((gemv_of(nest, u) or u.function("decode")) and u.operands[1] is load for u in users)


def decoded(work: Workspace, function: str, source: MicroTiles) -> Panels:
    """BFP16 panels, in a new block of the work area."""
    groups, depth = ceil_div(source.rows, TILE), ceil_div(source.columns, BLOCK)
    stride = groups * TILE * BLOCK * BF16_BYTES
    at = work.allocate(depth * stride)
    work.call(function, at, source.at, groups, depth, source.pitch)
    return Panels(at, "bt", BF16_BYTES, source.rows, source.columns, stride)


def moved_to_work_area(work: Workspace, source: MicroTiles) -> MicroTiles:
    """A copy of micro-tiles that lie in a slot."""
    groups, vectors = ceil_div(source.rows, TILE), source.width // VECTOR_BYTES
    at = work.allocate(groups * source.width)
    work.apply(
        COPY,
        WorkTile(at, groups, vectors, source.width, VECTOR_BYTES),
        WorkTile(source.at, groups, vectors, source.pitch, VECTOR_BYTES),
    )
    return source._replace(at=at, pitch=source.width)


def expanded(work: Workspace, function: str, source: MicroTiles) -> MicroTiles:
    """Their transpose in f32, in a new block of the work area."""
    groups, depth = ceil_div(source.rows, TILE), ceil_div(source.columns, TILE)
    at = work.allocate(groups * depth * TILE * TILE * WORD)
    _widen(work, function, at, source)
    return source._replace(at=at, pitch=TILE * WORD)


def _widen(work: Workspace, function: str, at: Pointer, source: MicroTiles) -> None:
    counts = ceil_div(source.rows, TILE), ceil_div(source.columns, _granule(function))
    if function.startswith("unpack"):
        work.call(function, at, source.at, *counts, source.pitch)
        return
    scratch, form = work.allocate(EXPAND_SCRATCH), _description(source.format)
    work.call(function, at, source.at, scratch, *counts, source.pitch, *form)
    work.free(scratch)


def _description(format_: BlockFormat) -> tuple[int, ...]:
    """The last arguments of `expand`."""
    start = 0 if format_.bits == 8 else bits_of(-256 - format_.bias, f32) >> 16
    factors = 1 + format_.has_minimum, format_.fine_bits * format_.has_fine
    return format_.tile_bytes, *(*format_.planes, 0)[:2], format_.block // BLOCK, *factors, start


def _granule(function: str) -> int:
    """The columns that are widened at a time."""
    return BLOCK if function.startswith("unpack") else TILE


def multiply(work: Workspace, function: str, result: WorkTile, a: Panels, b: MicroTiles) -> None:
    """result += a @ b.T"""
    counts = result.rows, ceil_div(b.rows, TILE), ceil_div(a.depth, BLOCK)
    work.call(function, result.at, a.at, b.at, *counts, result.stride, a.strides[1], b.pitch)


def unpack(
    work: Workspace, function: str, source: MicroTiles, tile: WorkTile, turned: bool
) -> None:
    """Widens into `tile`. It is fast if that is `turned`: if its rows are the matrix's columns."""
    pitch, columns = (
        round_up(source.rows, TILE) * WORD,
        round_up(source.columns, _granule(function)),
    )
    if turned and tile.row == pitch and tile.stride and tile.rows == columns:
        _widen(work, function, tile.at, source)
        return
    wide = work.allocate(columns * pitch)
    _widen(work, function, wide, source)
    size, strides = (source.rows, source.columns), (WORD, pitch)
    if turned:
        size, strides = (source.columns, source.rows), (pitch, WORD)
    work.call(f"move.{WORD}", tile.at, wide, *size, tile.row, WORD, *strides)
    work.free(wide)
