"""Writes the nodes whose tile functions have loops of their own: over taps, rows or indices."""

from npuc.dialect.core_code import Pointer
from npuc.dialect.isa import COPY, GROUP, LANES, NO_LABEL, VECTOR_BYTES, WIDEST
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.routine import Node
from npuc.dialect.target import WORD
from npuc.passes.schedule.code.values import BOTH, Values
from npuc.passes.schedule.code.workspace import WorkTile, bits_of, identity, in_groups


class Streams:
    OPS = ("window", "cumulate", "gather", "scatter", "select")

    def __init__(self, values: Values) -> None:
        self._values, self._work, self._nest = values, values.work, values.nest
        self._states: dict[Node, WorkTile] = {}  # What lasts from slab to slab, beside a result.

    def begin(self, node: Node) -> None:
        """Before the sequential loop."""
        values, work = self._values, self._work
        tile, size = values.geometry(node)
        if node.op == "cumulate":
            state = tile._replace(at=work.allocate(tile.vectors * VECTOR_BYTES), rows=1, row=0)
            work.fill(state.at, state.vectors, bits_of(identity(node), node.dtype))
            self._states[node] = state
        elif node.op == "gather":
            values.new_filled(node, 0)
        elif node.op == "scatter":  # One more row takes what belongs to other tiles.
            values.blocks[node] = work.allocate(size + tile.row)
            values.tiles[node] = tile._replace(at=values.blocks[node])
            vectors = (tile.rows + 1) * tile.vectors
            work.fill(values.blocks[node], vectors, bits_of(identity(node), node.dtype))
        elif node.op == "select":  # Each row has the keys, and then their labels.
            vectors = round_up(node.argument, GROUP) // LANES
            at = work.allocate(tile.rows * 2 * vectors * VECTOR_BYTES)
            work.fill(at, tile.rows * 2 * vectors, NO_LABEL)
            self._states[node] = WorkTile(
                at, tile.rows, vectors, 2 * vectors * VECTOR_BYTES, VECTOR_BYTES
            )

    def window(self, node: Node) -> None:
        values, nest = self._values, self._nest
        result, x, *weights = (values.new(node), *map(values.tile, node.operands))
        self._work.fill(
            result.at, result.rows * result.vectors, bits_of(identity(node), node.dtype)
        )
        taps, index = nest.extents[nest.axis("d")], nest.transfer_of[node.operands[0]]
        below, beyond = (nest.halo(index, loop) // (taps - 1) for loop in nest.frame(node))
        b, strides = x, (0, 0, 0)
        for b in weights:
            strides = (0, b.stride, b.row) if below else (b.row, 0, WORD)
        vectors = ceil_div(values.size(node)[1], LANES)
        if vectors % WIDEST == WIDEST - 1:
            vectors += 1
        for start, count in in_groups(vectors):
            tiles = (result, VECTOR_BYTES), (x, VECTOR_BYTES), (b, strides[1])
            self._work.call(
                node.functions[0],
                *(tile.at.moved(start * stride) for tile, stride in tiles),
                *(
                    result.rows,
                    count,
                    taps,
                    result.row,
                    x.row,
                    below * x.row + beyond * WORD,
                    *strides,
                ),
            )

    def cumulate(self, node: Node) -> None:
        """A call goes row by row, so each can take the one before as its operand."""
        values, function, state = self._values, node.functions[0], self._states[node]
        x, result = values.tile(node.operands[0]), values.new(node)
        self._work.apply(function, result._replace(rows=1), state, x)
        for start, count in in_groups(result.vectors) if result.rows > 1 else ():
            before = result.at.moved(start * result.stride)
            pointers = before.moved(result.row), before, x.at.moved(x.row + start * x.stride)
            strides = (result.row, result.stride) * 2 + (x.row, x.stride)
            self._work.call(function, *pointers, result.rows - 1, count, *strides)
        self._work.apply(
            COPY, state, result._replace(at=result.at.moved((result.rows - 1) * result.row))
        )

    def gather(self, node: Node) -> None:
        values, loop = self._values, self._nest.routine.sequential
        result, (indices, table) = values.tiles[node], map(values.tile, node.operands)
        pointers = result.at, table.at, indices.at, values.first_index(loop)
        counts = (*values.size(node), values.sizes[loop])
        self._work.call(node.functions[0], *pointers, *counts, result.row, table.row, indices.row)

    def scatter(self, node: Node) -> None:
        values = self._values
        result, (indices, terms) = values.tiles[node], map(values.tile, node.operands)
        pointers = result.at, terms.at, indices.at, values.first_index(node.loop)
        counts = values.sizes[self._nest.routine.sequential], result.rows, result.vectors
        self._work.call(node.functions[0], *pointers, *counts, result.row, terms.row, terms.stride)

    def select(self, node: Node) -> None:
        """The picks so far and the new candidates are put side by side, and picked from again."""
        values, work, state = self._values, self._work, self._states[node]
        rows, columns = values.size(node.operands[0], BOTH)
        each, together = ceil_div(columns, LANES), node.operands[0].frame == "kd"
        kept = ceil_div(node.argument, LANES)
        vectors = round_up(kept + each * (rows if together else 1), WIDEST)
        half = vectors * VECTOR_BYTES
        both, ramp, scratch = map(work.allocate, (state.rows * 2 * half, half, half + VECTOR_BYTES))
        work.fill(both, state.rows * 2 * vectors, NO_LABEL)
        work.call("iota.lanes", ramp, Pointer(0), vectors)
        row = each * VECTOR_BYTES if together else 2 * half
        for number, operand in enumerate(node.operands):
            start = both.moved(number * half)
            old = state._replace(at=state.at.moved(number * state.row // 2))
            work.apply(COPY, WorkTile(start, state.rows, kept, 2 * half, VECTOR_BYTES), old)
            new = WorkTile(start.moved(kept * VECTOR_BYTES), rows, each, row, VECTOR_BYTES)
            work.apply(COPY, new, values.tile(operand))
        work.overwrite(new.at.moved(columns * WORD), WORD, NO_LABEL, rows, row, -columns % LANES)
        counts = state.rows, vectors, node.argument
        work.call(node.functions[0], state.at, both, ramp, scratch, *counts, state.row // 2, half)
        for block in (both, ramp, scratch):
            work.free(block)

    def selected(self, selection: Node, final: Node) -> WorkTile:
        """The keys or the labels of as many of the last picks as the result has."""
        state, (tile, _) = self._states[selection], self._values.geometry(final)
        skipped = selection.argument - self._values.size(final)[1]
        at = state.at.moved(final.argument * state.row // 2 + skipped * WORD)
        return tile._replace(at=at, row=state.row)
