"""Code for matrix products: operands in panels, and accumulators in blocks (see `isa`)."""

from typing import NamedTuple

from npuc.dialect.core_code import Pointer
from npuc.dialect.isa import BLOCK, COPY, GROUP, LANES, PIECE_BYTES, VECTOR_BYTES
from npuc.dialect.rounding import ceil_div, round_up
from npuc.passes.schedule.code.workspace import Workspace, WorkTile

BF16_BYTES = 2


class Panels(NamedTuple):
    """An operand with this many valid `rows` and `columns`, in panels `stride` bytes apart.

    `side` is `a` for a left operand stored as [m, k], `at` as [k, m], `b` for a right one stored as
    [k, n] and `bt` as [n, k].
    """

    at: Pointer
    side: str
    element: int
    rows: int
    columns: int
    stride: int

    @property
    def block_bytes(self) -> int:
        return BLOCK * BLOCK * self.element

    @property
    def summed_along_rows(self) -> bool:
        return self.side in ("at", "b")

    @property
    def depth(self) -> int:
        return self.rows if self.summed_along_rows else self.columns

    @property
    def strides(self) -> tuple[int, int]:
        """From block to block along the axis that stays, and along the one that is summed."""
        if self.summed_along_rows:
            return self.stride, self.block_bytes
        return self.block_bytes, self.stride


def prepare(work: Workspace, panels: Panels, arrange: str | None) -> None:
    """Zeroes what lies beyond the summed axis in its last block, and orders the blocks."""
    at, element, count = panels.at, panels.element, ceil_div(panels.columns, BLOCK)
    width, valid = BLOCK * element, panels.depth % BLOCK
    if valid and panels.summed_along_rows:
        edge = at.moved(panels.rows * width)
        work.overwrite(edge, element, 0, count, panels.stride, (BLOCK - valid) * BLOCK)
    elif valid:
        edge = at.moved((count - 1) * panels.stride + valid * element)
        work.overwrite(edge, element, 0, panels.rows, width, BLOCK - valid)
    blocks = ceil_div(panels.rows, BLOCK)
    if arrange and blocks * panels.block_bytes == panels.stride:
        work.call(arrange, at, 1, count * blocks, 0)
    elif arrange:
        work.call(arrange, at, count, blocks, panels.stride)


def moved_to_work_area(work: Workspace, panels: Panels) -> Panels:
    """A copy of panels that lie in a slot."""
    count = ceil_div(panels.columns, BLOCK)
    stride = ceil_div(panels.rows, BLOCK) * panels.block_bytes
    at = work.allocate(count * stride, overrun=stride)
    vectors = stride // VECTOR_BYTES
    work.apply(
        COPY,
        WorkTile(at, count, vectors, stride, VECTOR_BYTES),
        WorkTile(panels.at, count, vectors, panels.stride, VECTOR_BYTES),
    )
    return panels._replace(at=at, stride=stride)


def from_tile(
    work: Workspace, tile: WorkTile, part: str, side: str, size: tuple[int, int]
) -> Panels:
    """One bf16 part of a work tile, in a new block of the work area."""
    rows, groups = round_up(size[0], BLOCK), ceil_div(size[1], GROUP)
    stride = rows * BLOCK * BF16_BYTES
    at = work.allocate(groups * GROUP // BLOCK * stride, overrun=BLOCK * BLOCK * BF16_BYTES)
    work.call(f"panels.{part}", at, tile.at, rows, groups, tile.row, tile.stride)
    return Panels(at, side, BF16_BYTES, *size, stride)


def new_accumulator(work: Workspace, rows: int, columns: int) -> WorkTile:
    """Zeros, with the strides that they have after `unblock`."""
    row_blocks, vectors = ceil_div(rows, BLOCK), ceil_div(columns, GROUP) * GROUP // LANES
    at = work.allocate(row_blocks * vectors * PIECE_BYTES)
    work.fill(at, row_blocks * vectors * BLOCK, 0)
    return WorkTile(at, rows, vectors, VECTOR_BYTES, row_blocks * PIECE_BYTES)


def with_strip(
    result: WorkTile, other: Panels, strip: Panels, first: int
) -> tuple[WorkTile, Panels, Panels]:
    """The part of a product that the rows of an operand from `first` on take part in."""
    if strip.side == "a":
        rows = result._replace(at=result.at.moved(first * VECTOR_BYTES), rows=strip.rows)
        return rows, strip, other
    if strip.side == "bt":
        return result._replace(at=result.at.moved(first // LANES * result.stride)), other, strip
    return result, other._replace(at=other.at.moved(first // BLOCK * other.strides[1])), strip


def multiply(work: Workspace, function: str, result: WorkTile, a: Panels, b: Panels) -> None:
    columns = b.columns if b.summed_along_rows else b.rows
    counts = ceil_div(result.rows, BLOCK), ceil_div(columns, LANES), ceil_div(b.depth, BLOCK)
    work.call(function, result.at, a.at, b.at, *counts, result.stride, *a.strides, *b.strides)


def unblock(work: Workspace, function: str, result: WorkTile) -> None:
    work.call(function, result.at, ceil_div(result.rows, BLOCK) * result.vectors)
