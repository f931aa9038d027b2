"""Writes the code that a core runs for one tile of a launch's parallel loops."""

import math
from dataclasses import dataclass, field

from npuc.dialect.isa import BLOCK, GROUP, LANES, REGISTERS, VECTOR_BYTES
from npuc.dialect.routine import NO_LOOP, Node
from npuc.dialect.skeleton import Ring
from npuc.dialect.target import WORD
from npuc.runtime.plan import packing, products, slots
from npuc.runtime.plan.code import (
    FIRST_FREE,
    SLOT_REGISTERS,
    STEP_COUNTER,
    Code,
    Pointer,
    Repeat,
    acquire,
    add_to_register,
    call,
    release,
    set_register,
)
from npuc.runtime.plan.packing import MicroTiles
from npuc.runtime.plan.phases import Phase, phases_of
from npuc.runtime.plan.products import Panels
from npuc.runtime.plan.tiling import DoesNotFit, Image, Tiling
from npuc.runtime.plan.views import ceil_div, round_up
from npuc.runtime.plan.workspace import COPY, FILL, Tile, Workspace, bits_of


@dataclass
class Segment:
    """Code, and the transfers that each run of it takes or gives, in order.

    A segment with a `size` runs for tiles of the sequential loop, from `first` on, that have so
    many valid elements. Each of its `counters` (register: step) holds the tile's number times its
    step. Cores keep their state from one segment to the next, so a wave may end between any two.
    """

    code: Code = field(default_factory=list)
    transfers: list[int] = field(default_factory=list)
    size: int = 0
    first: int = 0
    count: int = 1
    counters: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class TileCode:
    """`indices` names the register that must hold each counted parallel loop's first index."""

    segments: tuple[Segment, ...]
    indices: dict[int, int]


def emit(tiling: Tiling, keep: bool) -> TileCode:
    return _Emitter(tiling, keep).run()


def identity(node: Node) -> float:
    """The value that a reduction starts from."""
    if node.fn == "add":
        return 0
    limit = math.inf if node.dtype.kind == "float" else 2**31 - 1
    return limit if node.fn == "minimum" else -limit - 1


class _Emitter:
    def __init__(self, tiling: Tiling, keep: bool) -> None:
        self.tiling, self.nest, self.routine = tiling, tiling.nest, tiling.nest.routine
        self.phases, self.kept = phases_of(self.routine, keep)
        self.work = Workspace()
        self.sizes = list(tiling.tiles)
        self.row_multiple = BLOCK if self.routine.contracts else 1
        self.segments: list[Segment] = []
        self.tiles: dict[Node, Tile] = {}
        self.panels: dict[Node, Panels] = {}
        self.packed: dict[Node, MicroTiles] = {}
        self.blocks: dict[Node, Pointer] = {}  # Memory that is freed with the node's value.
        self.arrays: dict[Node, tuple[Pointer, int]] = {}  # Kept values: where, and bytes a tile.
        self.held: dict[Ring, Node] = {}  # Loads whose value still lies in a slot.
        counted = {node.loop for node in self.routine.of_kind("iota")} - {self.routine.sequential}
        self.indices = {loop: FIRST_FREE + i for i, loop in enumerate(sorted(counted))}
        self.last_phase = {
            operand: number
            for number, phase in enumerate(self.phases)
            for node in phase.nodes
            for operand in node.operands
        }

    def run(self) -> TileCode:
        self._begin(Segment())
        for number, phase in enumerate(self.phases):
            expiring = {node for node, last in self.last_phase.items() if last == number}
            if phase.looped:
                self._loop(phase)
            else:
                self._straight(phase, expiring)
            self._free(*expiring)
            if self.segment.transfers:
                self._begin(Segment())
        used = [segment for segment in self.segments if segment.code]
        return TileCode(tuple(used), self.indices)

    @property
    def segment(self) -> Segment:
        return self.segments[-1]

    def _begin(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.work.code = segment.code

    # The three shapes of code.

    def _straight(self, phase: Phase, expiring: set[Node]) -> None:
        nodes = phase.nodes
        if nodes and nodes[-1].op == "store" and self._strips(nodes[-1]) > 1:
            wide = [n for n in nodes if n.op in ("map", "store") and all(self.nest.spans[n])]
            inputs = {operand for node in wide for operand in node.operands}
            self._nodes([node for node in nodes if node not in wide], expiring - inputs)
            self._in_strips(wide, expiring)
        else:
            self._nodes(list(nodes), expiring)

    def _loop(self, phase: Phase) -> None:
        """The partial tile goes first, where its transfers can join those before the loop."""
        loop = self.routine.sequential
        whole, partial = self.tiling.steps
        for node in phase.nodes:
            self._initialise(node, whole + bool(partial))
        local = {node for node in phase.nodes if node in self.routine.varying} - self.kept
        for size, first, count in ((partial, whole, 1), (self.tiling.tiles[loop], 0, whole)):
            if size and count:
                self._begin(Segment(size=size, first=first, count=count))
                self.sizes[loop] = size
                self._nodes(list(phase.nodes), local)
        self.sizes[loop] = self.tiling.tiles[loop]
        self._begin(Segment())
        for node in phase.nodes:
            self._finish(node)

    def _in_strips(self, nodes: list[Node], expiring: set[Node]) -> None:
        """Runs `nodes`, which end in a store, on as many rows at a time as fill a result slot."""
        image = self.tiling.images[self.nest.transfer_of[nodes[-1]]]
        outer, whole = self.work.code, dict(self.tiles)
        inputs = {operand for node in nodes for operand in node.operands} - set(nodes)
        blocks = {node: self.blocks.pop(node) for node in inputs if node in self.blocks}
        for node in inputs:
            tile = whole[node]
            if tile.row:
                at = Pointer(tile.at.address, self._counter(tile.row * image.rows))
                self.tiles[node] = tile._replace(at=at, rows=image.rows)
        counters, self.segment.counters = self.segment.counters, {}
        self.work.code = []
        self.sizes[self.nest.axis("m")], self.row_multiple = image.rows, 1
        self._nodes(nodes, {n for n in expiring if n in nodes or all(self.nest.spans[n])})
        self.sizes, self.row_multiple = list(self.tiling.tiles), BLOCK
        body = self.work.code + [add_to_register(*counter) for counter in counters.items()]
        outer += [set_register(register, 0) for register in counters]
        outer.append(Repeat(STEP_COUNTER, image.strips, body))
        self.work.code, self.tiles = outer, whole
        self.blocks.update(blocks)

    def _nodes(self, nodes: list[Node], expiring: set[Node]) -> None:
        """Emits nodes in order, and frees each expiring value after its last use."""
        last_user = {operand: node for node in nodes for operand in node.operands}
        for node in nodes:
            dying = [
                o for o in dict.fromkeys(node.operands) if o in expiring and last_user[o] is node
            ]
            getattr(self, f"_{node.op}")(node, dying)
            self._free(*dying)

    # Memory and registers.

    def _strips(self, transfer: Node) -> int:
        return self.tiling.images[self.nest.transfer_of[transfer]].strips

    def _size(self, node: Node, spans: tuple[bool, bool] | None = None) -> tuple[int, int]:
        """The valid rows and columns of a node's tile."""
        spans = spans or self.nest.spans[node]
        rows, columns = self.nest.frame(node)
        return self.sizes[rows] if spans[0] else 1, self.sizes[columns] if spans[1] else 1

    def _geometry(self, node: Node, spans: tuple[bool, bool]) -> tuple[Tile, int]:
        """A dense tile that is not yet placed, and its bytes. Products read whole blocks."""
        rows, columns = self._size(node, spans)
        vectors = round_up(columns, GROUP) // LANES if spans[1] else 1
        row = vectors * VECTOR_BYTES
        padded = round_up(rows, self.row_multiple) if spans[0] else rows
        tile = Tile(Pointer(0), rows, vectors, row * spans[0], VECTOR_BYTES * spans[1])
        return tile, padded * row

    def _new(self, node: Node, spans: tuple[bool, bool] | None = None) -> Tile:
        tile, size = self._geometry(node, spans or self.nest.spans[node])
        if node in self.kept:
            return self._value(node)
        self.blocks[node] = self.work.allocate(size)
        self.tiles[node] = tile._replace(at=self.blocks[node])
        return self.tiles[node]

    def _value(self, node: Node) -> Tile:
        if node not in self.kept:
            return self.tiles[node]
        start, size = self.arrays[node]
        tile, _ = self._geometry(node, self.nest.spans[node])
        return tile._replace(at=Pointer(start.address, self._counter(size)))

    def _free(self, *nodes: Node) -> None:
        for node in nodes:
            for ring in [ring for ring, holder in self.held.items() if holder is node]:
                self.work.code.append(release(ring))
                del self.held[ring]
            if node in self.blocks:
                self.work.free(self.blocks.pop(node))

    def _counter(self, step: int) -> int:
        counters = self.segment.counters
        for register, known in counters.items():
            if known == step:
                return register
        register = FIRST_FREE + len(self.indices) + len(counters)
        if register >= REGISTERS:
            raise DoesNotFit("a routine needs too many registers")
        counters[register] = step
        return register

    def _acquire(self, node: Node) -> None:
        index = self.nest.transfer_of[node]
        image = self.tiling.images[index]
        if image.ring in self.held:  # A core holds one slot of a ring at a time.
            holder = self.held[image.ring]
            if holder in self.packed:
                self.packed[holder] = packing.moved_to_work_area(self.work, self.packed[holder])
            else:
                self.panels[holder] = products.moved_to_work_area(self.work, self.panels[holder])
            self._free(holder)
            self.blocks[holder] = (self.packed.get(holder) or self.panels[holder]).at
        self.work.code.append(acquire(image.ring))
        if image.core_offset:
            self.work.code.append(add_to_register(SLOT_REGISTERS[image.ring], 0, image.core_offset))
        self.segment.transfers.append(index)

    def _full(self, node: Node, temporaries: list[Pointer]) -> Tile:
        """A node's value with every element in memory, even along axes that it is broadcast on."""
        tile = self._value(node)
        shape, size = self._geometry(node, (True, True))
        if tile.step and (tile.row or shape.rows == 1):
            return tile
        temporaries.append(self.work.allocate(size))
        full = shape._replace(at=temporaries[-1])
        self.work.apply(COPY, full, tile)
        return full

    # State that outlives an iteration of the sequential loop.

    def _initialise(self, node: Node, tiles: int) -> None:
        if node in self.kept:
            size = self._geometry(node, self.nest.spans[node])[1]
            self.arrays[node] = (self.work.allocate(size * max(tiles, 1)), size)
        elif node.op == "contract" and node.accumulates:
            self._new_accumulator(node)
        elif node.op == "carry":
            self._new_filled(node, node.value)
            del self.blocks[node]  # It lasts until the tile is done.
        elif node.op == "reduce" and node.accumulates:
            self._new_filled(node, identity(node))

    def _finish(self, node: Node) -> None:
        if node.accumulates and node.op != "update":
            self._complete(node)

    def _complete(self, node: Node) -> None:
        tile = self.tiles[node]
        if node.op == "contract":
            if not packing.gemv_of(self.nest, node):
                products.unblock(self.work, self._function(node, "unblock"), tile)
        elif node.frame[1] == "k":
            self.work.across(self._function(node, "across"), tile)

    def _new_accumulator(self, node: Node) -> None:
        self.tiles[node] = products.new_accumulator(self.work, *self._size(node))
        self.blocks[node] = self.tiles[node].at

    def _new_filled(self, node: Node, value: float) -> None:
        tile = self._new(node)
        self.work.fill(tile.at, tile.rows * tile.vectors, bits_of(value, node.dtype))

    @staticmethod
    def _function(node: Node, family: str) -> str:
        function = node.function(family)
        assert function is not None, f"{node.op} has no {family} function"
        return function

    # One method for each kind of node. `dying` are the operands that nothing needs afterwards.

    def _constant(self, node: Node, dying: list[Node]) -> None:
        self._new_filled(node, node.value)

    def _scalar(self, node: Node, dying: list[Node]) -> None:
        fill = call(FILL, self._new(node).at, 1, 0, 0)
        self.work.code.append(fill._replace(scalar=node.argument))

    def _iota(self, node: Node, dying: list[Node]) -> None:
        tile = self._new(node)
        register = self.indices.get(node.loop) or self._counter(self.tiling.tiles[node.loop])
        function = "iota.lanes" if tile.step else "iota.rows"
        self.work.call(function, tile.at, Pointer(0, register), tile.rows * tile.vectors)

    def _carry(self, node: Node, dying: list[Node]) -> None:
        """Its tile was made before the loop."""

    def _update(self, node: Node, dying: list[Node]) -> None:
        tiles = [self.tiles[operand] for operand in node.operands]
        for state, new in zip(tiles[::2], tiles[1::2], strict=True):
            if state.at != new.at:
                self.work.apply(COPY, state, new)

    def _final(self, node: Node, dying: list[Node]) -> None:
        self.tiles[node] = self.tiles[node.operands[0].operands[2 * node.argument]]

    def _map(self, node: Node, dying: list[Node]) -> None:
        operands = [self._value(operand) for operand in node.operands]
        spans = self.nest.spans[node]
        reusable = [
            operand
            for operand in dying
            if self.nest.spans[operand] == spans and (operand in self.blocks or all(spans))
        ]
        if reusable and node not in self.kept:
            self.tiles[node] = result = self.tiles[reusable[0]]
            if reusable[0] in self.blocks:
                self.blocks[node] = self.blocks.pop(reusable[0])
        else:
            result = self._new(node)
        self.work.apply(node.functions[0], result, *operands)

    def _reduce(self, node: Node, dying: list[Node]) -> None:
        if node.local:
            self._new_filled(node, identity(node))
        (operand,), temporaries = node.operands, list[Pointer]()
        total, function = self.tiles[node], self._function(node, "binary")
        tile = self._full(operand, temporaries) if "k" in node.frame else self._value(operand)
        if "k" in node.frame:
            rows, columns = self._size(operand, (True, True))
            total = total._replace(rows=rows, vectors=ceil_div(columns, LANES))
            if node.frame[1] == "k" and columns % LANES:
                edge = tile.at.moved(columns // LANES * tile.step + columns % LANES * WORD)
                bits = bits_of(identity(node), node.dtype)
                self.work.overwrite(edge, WORD, bits, rows, tile.row, -columns % LANES)
        self.work.apply(function, total, total, tile)
        for block in temporaries:
            self.work.free(block)
        if node.local:
            self._complete(node)

    def _contract(self, node: Node, dying: list[Node]) -> None:
        if node.local:
            self._new_accumulator(node)
        if gemv := packing.gemv_of(self.nest, node):
            self._gemv(node, gemv)
            return
        if node.operands[0].side and self._strips(node.operands[0]) > 1:
            self._multiply_strips(node)
        else:
            self._multiply(node)
        if node.local:
            self._complete(node)

    def _multiply(self, node: Node) -> None:
        current: list[tuple[str, Panels] | None] = [None, None]
        for parts in node.terms:
            for position, part in enumerate(parts):
                known = current[position]
                if known is None or known[0] != part:
                    if known is not None:
                        self.work.free(known[1].at)
                    current[position] = (part, self._panels(node, position, part))
            a, b = (entry[1] for entry in current if entry is not None)
            products.multiply(self.work, self._function(node, "mma"), self.tiles[node], a, b)
        for operand, entry in zip(node.operands, current, strict=True):
            if entry is not None and not operand.side:
                self.work.free(entry[1].at)

    def _multiply_strips(self, node: Node) -> None:
        """The left operand's strips are taken here, one after the other, and not by its load."""
        (left, right), ((_, part),) = node.operands, node.terms
        image, b = self.tiling.images[self.nest.transfer_of[left]], self._panels(node, 1, part)
        rows, depth = self._size(left, (True, True))
        self._acquire(left)
        for first in range(0, rows, image.rows):
            if first:
                self.work.code.append(acquire(image.ring))
            a = self._slot_panels(left, image, (min(image.rows, rows - first), depth))
            result = products.rows_of(self.tiles[node], first, a.rows)
            products.multiply(self.work, self._function(node, "mma"), result, a, b)
            self.work.code.append(release(image.ring))
        if not right.side:
            self.work.free(b.at)

    def _slot_panels(self, node: Node, image: Image, size: tuple[int, int]) -> Panels:
        stride = image.slot_rows * image.panel
        panels = Panels(slots.slot_of(image), node.side, image.element, *size, stride)
        products.prepare(self.work, panels, node.function("arrange"))
        return panels

    def _gemv(self, node: Node, function: str) -> None:
        left, right = node.operands
        for part in dict.fromkeys(part for part, _ in node.terms):
            panels = self._panels(node, 0, part)
            packing.multiply(self.work, function, self.tiles[node], panels, self.packed[right])
            if not left.side:
                self.work.free(panels.at)

    def _panels(self, node: Node, position: int, part: str) -> Panels:
        operand = node.operands[position]
        if operand.side:
            return self.panels[operand]
        side = node.side_of(position)
        size = self._size(operand, (True, True))
        panels = products.from_tile(self.work, self._value(operand), part, side, size)
        products.prepare(self.work, panels, node.function(f"arrange.{side}_"))
        return panels

    def _load(self, node: Node, dying: list[Node]) -> None:
        index = self.nest.transfer_of[node]
        image = self.tiling.images[index]
        if image.strips > 1:
            return
        self._acquire(node)
        if node.tiled_loops:
            layout = self.nest.layouts[index]
            rows, run = (1 if a == NO_LOOP else self.sizes[a] for a in (layout.rows, layout.run))
            source = MicroTiles(slots.slot_of(image), rows, run, image.slot_pitch, image.pitch)
            if not packing.stays_packed(self.nest, node):
                function = self._function(node, "unpack")
                packing.unpack(self.work, function, source, self._new(node), layout.transposed)
                self.work.code.append(release(image.ring))
                return
            self.packed[node] = source
        elif node.side:
            self.panels[node] = self._slot_panels(node, image, self._size(node, (True, True)))
        elif node.functions:
            layout = self.nest.layouts[index]
            slots.load(self.work, node, image, layout, self._new(node), self._size(node))
            self.work.code.append(release(image.ring))
            return
        self.held[image.ring] = node

    def _store(self, node: Node, dying: list[Node]) -> None:
        (operand,), size = node.operands, self._size(node)
        image, strides = self._placed(node)
        self._acquire(node)
        if node.functions:
            slots.store(self.work, node, image, strides, self._value(operand), size)
        else:
            source = self._placed(operand)
            slots.pass_through(self.work, node.dtype.size, size, source, (image, strides))
            self._free(operand)
        self.work.code.append(release(image.ring))

    def _placed(self, node: Node) -> tuple[Image, tuple[int, int]]:
        index = self.nest.transfer_of[node]
        image = self.tiling.images[index]
        return image, slots.slot_strides(image, self.nest.layouts[index], self.nest.spans[node])
