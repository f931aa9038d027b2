"""Code for operands in block formats, whose slots hold micro-tiles (see `dialect.formats`)."""

from typing import NamedTuple

from npuc.dialect.formats import TILE
from npuc.dialect.isa import BLOCK, FEW_ROWS, VECTOR_BYTES
from npuc.dialect.routine import Node
from npuc.dialect.target import WORD
from npuc.runtime.plan.code.instructions import Pointer
from npuc.runtime.plan.code.products import Panels
from npuc.runtime.plan.code.workspace import COPY, Tile, Workspace
from npuc.runtime.plan.tiles.nest import Nest
from npuc.runtime.plan.trace.views import ceil_div


class MicroTiles(NamedTuple):
    """Valid `rows` and `columns` of a matrix. Each 32 rows have `width` bytes, `pitch` apart."""

    at: Pointer
    rows: int
    columns: int
    pitch: int
    width: int


def gemv_of(nest: Nest, contraction: Node) -> str | None:
    """The function that multiplies by micro-tiles as they lie, if this launch has few rows.

    It goes by the launch and not by the tile, so that a hint cannot change a result.
    """
    few = nest.extents[nest.frame(contraction)[0]] <= FEW_ROWS
    return contraction.function("gemv") if few or not contraction.function("mma") else None


def stays_packed(nest: Nest, load: Node) -> bool:
    return all(gemv_of(nest, u) and u.operands[1] is load for u in nest.routine.users(load))


def moved_to_work_area(work: Workspace, source: MicroTiles) -> MicroTiles:
    """A copy of micro-tiles that lie in a slot."""
    groups, vectors = ceil_div(source.rows, TILE), source.width // VECTOR_BYTES
    at = work.allocate(groups * source.width)
    work.apply(
        COPY,
        Tile(at, groups, vectors, source.width, VECTOR_BYTES),
        Tile(source.at, groups, vectors, source.pitch, VECTOR_BYTES),
    )
    return source._replace(at=at, pitch=source.width)


def multiply(work: Workspace, function: str, result: Tile, a: Panels, b: MicroTiles) -> None:
    """result += a @ b.T"""
    counts = result.rows, ceil_div(b.rows, TILE), ceil_div(a.depth, BLOCK)
    work.call(function, result.at, a.at, b.at, *counts, result.step, a.strides[1], b.pitch)


def unpack(work: Workspace, function: str, source: MicroTiles, tile: Tile, turned: bool) -> None:
    """Widens into `tile`. It is fast if that is `turned`: if its rows are the matrix's columns."""
    groups, depth = ceil_div(source.rows, TILE), ceil_div(source.columns, BLOCK)
    pitch = groups * TILE * WORD
    if turned and tile.row == pitch and tile.step and tile.rows == depth * BLOCK:
        work.call(function, tile.at, source.at, groups, depth, source.pitch)
        return
    wide = work.allocate(depth * BLOCK * pitch)
    work.call(function, wide, source.at, groups, depth, source.pitch)
    size, strides = (source.rows, source.columns), (WORD, pitch)
    if turned:
        size, strides = (source.columns, source.rows), (pitch, WORD)
    work.call(f"move.{WORD}", tile.at, wide, *size, tile.row, WORD, *strides)
    work.free(wide)
