"""Code that brings a tile out of its slot into the work area, and a result back into one."""

from npuc.dialect.core_code import Pointer, slot_register
from npuc.dialect.isa import GROUP, LANES, VECTOR_BYTES
from npuc.dialect.rounding import ceil_div
from npuc.dialect.routine import Node
from npuc.dialect.target import WORD
from npuc.passes.schedule.code.workspace import COPY, Workspace, WorkTile
from npuc.passes.schedule.tiling.nest import Layout
from npuc.passes.schedule.tiling.tiling import Image


def slot_of(image: Image) -> Pointer:
    return Pointer(0, slot_register(image.ring))


def slot_strides(image: Image, layout: Layout, spans: tuple[bool, bool]) -> tuple[int, int]:
    """Bytes in the slot from row to row and from column to column of the node's frame."""
    strides = (image.slot_pitch, image.element)
    row, column = reversed(strides) if layout.transposed else strides
    return row * spans[0], column * spans[1]


def load(
    work: Workspace, node: Node, image: Image, layout: Layout, tile: WorkTile, size: tuple[int, int]
) -> None:
    """Widens the `size` valid rows and columns in the slot into `tile`."""
    rows, columns = size
    row, column = slot_strides(image, layout, (tile.row != 0, tile.stride != 0))
    if tile.stride:
        _widen(work, node, image, tile.at, (rows, columns), (row, column), tile.row)
        return
    # One value for each row: gather them as a run, then give each a vector of its own.
    pitch = ceil_div(rows, GROUP) * GROUP * WORD
    words = work.allocate(pitch)
    _widen(work, node, image, words, (1, rows), (0, row), pitch)
    work.call("splat.word", tile.at, words, rows)
    work.free(words)


def _widen(
    work: Workspace,
    node: Node,
    image: Image,
    to: Pointer,
    size: tuple[int, int],
    strides: tuple[int, int],
    pitch: int,
) -> None:
    (rows, columns), element = size, node.dtype.size
    groups = ceil_div(columns, GROUP)
    source, convert = slot_of(image), node.function("load")
    if image.direct and convert:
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


def store(
    work: Workspace,
    node: Node,
    image: Image,
    strides: tuple[int, int],
    tile: WorkTile,
    size: tuple[int, int],
) -> None:
    """Narrows the `size` valid rows and columns of `tile` into the slot, at `strides`."""
    (rows, columns), element = size, node.dtype.size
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
    work: Workspace,
    element: int,
    size: tuple[int, int],
    source: tuple[Image, tuple[int, int]],
    result: tuple[Image, tuple[int, int]],
) -> None:
    """Copies from slot to slot, bit for bit. Each side comes with its strides."""
    (rows, columns), (from_row, from_column), (to_row, to_column) = size, source[1], result[1]
    slots = slot_of(result[0]), slot_of(source[0])
    if (
        from_column == to_column == element
        and not (source[0].pitch | result[0].pitch) % VECTOR_BYTES
    ):
        vectors = ceil_div(columns * element, VECTOR_BYTES)
        pairs = zip(slots, (to_row, from_row), strict=True)
        work.apply(COPY, *(WorkTile(at, rows, vectors, row, VECTOR_BYTES) for at, row in pairs))
        return
    if from_column == to_column == element:
        columns = ceil_div(columns * element, WORD)
        element = from_column = to_column = WORD
    work.call(f"move.{element}", *slots, rows, columns, to_row, to_column, from_row, from_column)
