"""Writes the calls for each kind of node in a routine."""

from collections.abc import Collection, Sequence

from npuc.dialect.blocks import BlockFormat
from npuc.dialect.core_code import Call, Immediate, Pointer, Release
from npuc.dialect.isa import COPY, LANES
from npuc.dialect.rounding import ceil_div
from npuc.dialect.routine import NO_LOOP, Node, Routine
from npuc.dialect.target import WORD
from npuc.passes.schedule.code import packing, slots
from npuc.passes.schedule.code.contractions import Contractions
from npuc.passes.schedule.code.packing import MicroTiles
from npuc.passes.schedule.code.streams import Streams
from npuc.passes.schedule.code.values import BOTH, Values
from npuc.passes.schedule.code.workspace import FILL, WorkTile, bits_of, identity


class Operations:
    def __init__(self, values: Values) -> None:
        self._values, self._work, self._nest = values, values.work, values.nest
        self._contractions = Contractions(values)
        self._streams = Streams(values)
        self._homes = _computed_in_carries(values.nest.routine)
        self._dying: list[Node] = []  # The operands that nothing needs after the node at hand.

    def emit(self, nodes: Sequence[Node], expiring: Collection[Node]) -> None:
        """Emits nodes in order, and frees each expiring value after its last use."""
        last_user = {operand: node for node in nodes for operand in node.operands}
        for node in nodes:
            operands = dict.fromkeys(node.operands)
            self._dying = [x for x in operands if x in expiring and last_user[x] is node]
            if node.op in Streams.OPS:
                getattr(self._streams, node.op)(node)
            else:
                getattr(self, f"_{node.op}")(node)
            self._values.free(*self._dying)

    def before_loop(self, nodes: Sequence[Node], tiles: int) -> None:
        """Makes what outlives an iteration of a loop over `nodes` that has so many."""
        values = self._values
        for node in nodes:
            if node.op in ("load", "store"):
                values.vacate(values.image(node).ring)
            elif node.op == "contract":
                self._contractions.hoist(node)
        for node in nodes:
            if node in values.kept:
                size = values.geometry(node)[1]
                values.arrays[node] = (self._work.allocate(size * max(tiles, 1)), size)
            elif node.op == "contract" and node.accumulates:
                self._contractions.begin(node)
            elif node.op == "carry":
                for first in node.operands:
                    self._work.apply(COPY, values.new(node), values.tile(first))
                if not node.operands:
                    values.new_filled(node, node.value)
                del values.blocks[node]  # It lasts until the tile is done.
            elif node.op == "reduce" and node.accumulates:
                values.new_filled(node, identity(node))
            if node.op in Streams.OPS:
                self._streams.begin(node)

    def after_loop(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op == "contract" and node.accumulates:
                self._contractions.complete(node)
            elif node.op == "reduce" and node.accumulates:
                self._across(node)

    # One method for each kind of node.

    def _constant(self, node: Node) -> None:
        self._values.new_filled(node, node.value)

    def _scalar(self, node: Node) -> None:
        arguments = (self._values.new(node).at, 1, 0, 0)
        self._work.code.append(Call(FILL, arguments, Immediate(node.argument, node.dtype)))

    def _iota(self, node: Node) -> None:
        values = self._values
        tile = values.new(node)
        function = "iota.lanes" if tile.stride else "iota.rows"
        self._work.call(function, tile.at, values.first_index(node.loop), tile.rows * tile.vectors)

    def _carry(self, node: Node) -> None:
        """Its tile was made before the loop."""

    def _update(self, node: Node) -> None:
        tiles = [self._values.tiles[operand] for operand in node.operands]
        for state, new in zip(tiles[::2], tiles[1::2], strict=True):
            if state.at != new.at:
                self._work.apply(COPY, state, new)

    def _final(self, node: Node) -> None:
        tiles = self._values.tiles
        (source,) = node.operands
        if source.op == "select":
            tiles[node] = self._streams.selected(source, node)
        else:
            tiles[node] = tiles[source.operands[2 * node.argument]]

    def _map(self, node: Node) -> None:
        values, spans = self._values, self._nest.spans[node]
        operands = [values.tile(operand) for operand in node.operands]
        reusable = [
            operand
            for operand in self._dying
            if self._nest.spans[operand] == spans and (operand in values.blocks or all(spans))
        ]
        if node in self._homes:
            values.tiles[node] = result = values.tiles[self._homes[node]]
        elif reusable and node not in values.kept:
            values.tiles[node] = result = values.tiles[reusable[0]]
            if reusable[0] in values.blocks:
                values.blocks[node] = values.blocks.pop(reusable[0])
        else:
            result = values.new(node)
        self._work.apply(node.functions[0], result, *operands)

    def _reduce(self, node: Node) -> None:
        values = self._values
        if node.local:
            values.new_filled(node, identity(node))
        (operand,), temporaries = node.operands, list[Pointer]()
        total = values.tiles[node]
        tile = self._full(operand, temporaries) if node.summed is not None else values.tile(operand)
        if node.summed is not None:
            rows, columns = values.size(operand, BOTH)
            total = total._replace(rows=rows, vectors=ceil_div(columns, LANES))
            if node.summed == 1 and columns % LANES:
                edge = tile.at.moved(columns // LANES * tile.stride + columns % LANES * WORD)
                bits = bits_of(identity(node), node.dtype)
                self._work.overwrite(edge, WORD, bits, rows, tile.row, -columns % LANES)
        self._work.apply(node.required("binary"), total, total, tile)
        for block in temporaries:
            self._work.free(block)
        if node.local:
            self._across(node)

    def _contract(self, node: Node) -> None:
        if node.local:
            self._contractions.begin(node)
        self._contractions.add(node)
        if node.local:
            self._contractions.complete(node)

    def _load(self, node: Node) -> None:
        values, image = self._values, self._values.image(node)
        if image.strips > 1 and not image.streamed:
            return
        values.acquire(node)
        layout = self._nest.layouts[self._nest.transfer_of[node]]
        if node.tiled_loops:
            rows, run = (1 if a == NO_LOOP else values.sizes[a] for a in (layout.rows, layout.run))
            assert isinstance(node.dtype, BlockFormat)
            source = MicroTiles(
                slots.slot_of(image), rows, run, image.slot_pitch, image.pitch, node.dtype
            )
            if not packing.stays_packed(self._nest, node):
                (function,) = node.functions
                packing.unpack(self._work, function, source, values.new(node), layout.transposed)
                self._work.code.append(Release(image.ring))
                return
            values.packed[node] = source
        elif node.side:
            values.panels[node] = self._contractions.slot_panels(node, values.size(node, BOTH))
        elif node.functions:
            slots.load(self._work, node, self._placed(node), values.new(node), values.size(node))
            self._work.code.append(Release(image.ring))
            return
        values.held[image.ring] = node

    def _store(self, node: Node) -> None:
        values = self._values
        (operand,), size = node.operands, values.size(node)
        placed = self._placed(node)
        values.acquire(node)
        if node.functions:
            slots.store(self._work, node, placed, values.tile(operand), size)
        else:
            source = self._placed(operand)
            slots.pass_through(self._work, node.dtype.size, size, source, placed)
            values.free(operand)
        self._work.code.append(Release(placed.image.ring))

    def _placed(self, node: Node) -> slots.Placed:
        image, index = self._values.image(node), self._nest.transfer_of[node]
        strides = slots.slot_strides(image, self._nest.layouts[index], self._nest.spans[node])
        return slots.Placed(image, strides, self._nest.skews[index])

    def _across(self, reduction: Node) -> None:
        if reduction.summed == 1:
            self._work.across(reduction.required("across"), self._values.tiles[reduction])

    def _full(self, node: Node, temporaries: list[Pointer]) -> WorkTile:
        """A node's value with every element in memory, even along axes that it is broadcast on."""
        tile = self._values.tile(node)
        shape, size = self._values.geometry(node, BOTH)
        if tile.stride and (tile.row or shape.rows == 1):
            return tile
        temporaries.append(self._work.allocate(size))
        full = shape._replace(at=temporaries[-1])
        self._work.apply(COPY, full, tile)
        return full


def _computed_in_carries(routine: Routine) -> dict[Node, Node]:
    """The nodes that can overwrite a carry: a chain from it to its next value, with no branch."""
    homes: dict[Node, Node] = {}
    for update in routine.of_kind("update"):
        for carry, node in zip(update.operands[::2], update.operands[1::2], strict=True):
            chain = []
            while node.op == "map" and len(routine.users(node)) == 1:
                chain.append(node)
                node = node.operands[0]
            if node is carry and len(routine.users(carry)) == 2:
                homes |= dict.fromkeys(chain, carry)
    return homes
