"""Code that brings a tile out of its slot into the work area, and a result back into one."""

from dataclasses import replace
from typing import NamedTuple

from npuc.dialect.core_code import Pointer, slot_register
from npuc.dialect.isa import COPY, GROUP, LANES, SHIFT, TRANSPOSE, VECTOR_BYTES
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.routine import Node
from npuc.dialect.target import WORD
from npuc.passes.schedule.code.workspace import Workspace, WorkTile
from npuc.passes.schedule.tiling.image import Image
from npuc.passes.schedule.tiling.nest import Layout


def slot_of(image: Image) -> Pointer:
    return Pointer(0, slot_register(image.ring))


def slot_strides(image: Image, layout: Layout, spans: tuple[bool, bool]) -> tuple[int, int]:
    """Bytes in the slot from row to row and from column to column of the node's frame."""
    strides = (image.slot_pitch, image.element)
    row, column = reversed(strides) if layout.transposed else strides
    return row * spans[0], column * spans[1]


class Placed(NamedTuple):
    """A tile in its slot, with `slot_strides`. Its elements start `skew` bytes in."""

    image: Image
    strides: tuple[int, int]
    skew: int = 0

    @property
    def at(self) -> Pointer:
        return slot_of(self.image).moved(self.skew)


def load(work: Workspace, node: Node, slot: Placed, tile: WorkTile, size: tuple[int, int]) -> None:
    """Widens the `size` valid rows and columns in the slot into `tile`."""
    rows = size[0]
    if slot.image.turned:
        _load_turned(work, node, slot, tile, size)
        return
    if tile.stride:
        _widen(work, node, slot, tile.at, size, tile.row)
        return
    # One value for each row: gather them as a run, then give each a vector of its own.
    pitch = ceil_div(rows, GROUP) * GROUP * WORD
    words = work.allocate(pitch)
    _widen(work, node, slot._replace(strides=(0, slot.strides[0])), words, (1, rows), pitch)
    work.call("splat.word", tile.at, words, rows)
    work.free(words)


def _load_turned(
    work: Workspace, node: Node, slot: Placed, tile: WorkTile, size: tuple[int, int]
) -> None:
    (rows, columns), (row, column) = size, slot.strides
    pitch = round_up(rows, GROUP) * WORD
    wide = work.allocate(round_up(columns, LANES) * pitch)
    as_it_lies = Placed(replace(slot.image, direct=True), (column, row))
    _widen(work, node, as_it_lies, wide, (columns, rows), pitch)
    blocks = ceil_div(columns, LANES), ceil_div(rows, LANES)
    work.call(TRANSPOSE, tile.at, wide, *blocks, tile.row, pitch, VECTOR_BYTES)
    work.free(wide)


def _widen(
    work: Workspace, node: Node, slot: Placed, to: Pointer, size: tuple[int, int], pitch: int
) -> None:
    (rows, columns), element, (image, strides, _) = size, node.dtype.size, slot
    groups = ceil_div(columns, GROUP)
    source, convert = slot.at, node.function("load")
    if image.direct and convert and slot.skew:
        narrow_pitch = round_up(groups * GROUP * element, VECTOR_BYTES)
        narrow = work.allocate(rows * narrow_pitch)
        work.call(
            SHIFT, narrow, source, rows, narrow_pitch // VECTOR_BYTES, narrow_pitch, strides[0]
        )
        work.call(convert, to, narrow, rows, groups, narrow_pitch)
        work.free(narrow)
    elif image.direct and convert:
        work.call(convert, to, source, rows, groups, strides[0])
    elif image.direct:
        vectors = ceil_div(columns, LANES)
        work.apply(
            COPY,
            WorkTile(to, rows, vectors, pitch, VECTOR_BYTES),
            WorkTile(source, rows, vectors, strides[0], VECTOR_BYTES),
        )
    elif convert:
        narrow_pitch = groups * GROUP * element
        narrow = work.allocate(rows * narrow_pitch)
        work.call(f"move.{element}", narrow, source, rows, columns, narrow_pitch, element, *strides)
        work.call(convert, to, narrow, rows, groups, narrow_pitch)
        work.free(narrow)
    else:
        work.call(f"move.{WORD}", to, source, rows, columns, pitch, WORD, *strides)


def store(work: Workspace, node: Node, slot: Placed, tile: WorkTile, size: tuple[int, int]) -> None:
    """Narrows the `size` valid rows and columns of `tile` into the slot."""
    (rows, columns), element, (image, strides, _) = size, node.dtype.size, slot
    if image.turned:
        pitch, blocks = (
            image.pitch // element * WORD,
            (ceil_div(rows, LANES), ceil_div(columns, LANES)),
        )
        wide = work.allocate(blocks[1] * LANES * pitch)
        work.reach(tile.at, (blocks[0] * LANES - 1) * tile.row + blocks[1] * tile.stride)
        work.call(TRANSPOSE, wide, tile.at, *blocks, pitch, tile.row, tile.stride)
        as_it_lies = Placed(replace(image, direct=True, turned=False), strides[::-1])
        turned = WorkTile(wide, columns, pitch // VECTOR_BYTES, pitch, VECTOR_BYTES)
        store(work, node, as_it_lies, turned, (columns, rows))
        work.free(wide)
        return
    groups = ceil_div(columns, GROUP)
    convert = node.function("store")
    if not image.direct and not convert and (tile.stride == VECTOR_BYTES or columns == 1):
        work.call(f"move.{WORD}", slot_of(image), tile.at, rows, columns, *strides, tile.row, WORD)
        return
    pitch = groups * GROUP * element
    dense = slot_of(image) if image.direct else work.allocate(rows * pitch)
    if image.direct:  # The slot's rows are as long as a whole tile's.
        pitch, groups = image.pitch, image.pitch // (GROUP * element)
    if convert:
        work.call(convert, dense, tile.at, rows, groups, tile.row, tile.stride)
    else:
        work.apply(COPY, WorkTile(dense, rows, ceil_div(columns, LANES), pitch, VECTOR_BYTES), tile)
    if not image.direct:
        work.call(f"move.{element}", slot_of(image), dense, rows, columns, *strides, pitch, element)
        work.free(dense)


def pass_through(
    work: Workspace, element: int, size: tuple[int, int], source: Placed, result: Placed
) -> None:
    """Copies from slot to slot, bit for bit."""
    (rows, columns), (from_row, from_column), (to_row, to_column) = size, source[1], result[1]
    slots, runs = (result.at, source.at), from_column == to_column == element
    vectors = ceil_div(columns * element, VECTOR_BYTES)
    if runs and source.skew and source.image.direct and not result.image.pitch % VECTOR_BYTES:
        work.call(SHIFT, *slots, rows, vectors, to_row, from_row)
        return
    if runs and not source.skew and not (source.image.pitch | result.image.pitch) % VECTOR_BYTES:
        pairs = zip(slots, (to_row, from_row), strict=True)
        work.apply(COPY, *(WorkTile(at, rows, vectors, row, VECTOR_BYTES) for at, row in pairs))
        return
    if runs and not source.skew:
        columns = ceil_div(columns * element, WORD)
        element = from_column = to_column = WORD
    work.call(f"move.{element}", *slots, rows, columns, to_row, to_column, from_row, from_column)
