"""Where each value of a routine lies in a core, while the routine's code is written."""

from dataclasses import dataclass, field

from npuc.dialect.core_code import (
    FIRST_FREE,
    TURN_COUNTER,
    Acquire,
    AddToRegister,
    Code,
    Counter,
    Pointer,
    Release,
    Segment,
    slot_register,
)
from npuc.dialect.isa import BLOCK, GROUP, LANES, VECTOR_BYTES
from npuc.dialect.rounding import round_up
from npuc.dialect.routine import Node
from npuc.dialect.skeleton import Ring
from npuc.passes.schedule.code import packing, products
from npuc.passes.schedule.code.packing import MicroTiles
from npuc.passes.schedule.code.products import Panels
from npuc.passes.schedule.code.workspace import Workspace, WorkTile, bits_of
from npuc.passes.schedule.tiling.image import Image
from npuc.passes.schedule.tiling.tiling import DoesNotFit, Tiling

BOTH = (True, True)  # The spans of a value that varies along its rows and its columns.


@dataclass
class Draft:
    """A `Segment` that is being written."""

    size: int = 0
    first: int = 0
    count: int = 1
    turns: int = 1
    code: Code = field(default_factory=list)
    transfers: list[int] = field(default_factory=list)
    counters: dict[int, int] = field(default_factory=dict)  # The stride of each register.

    def finished(self) -> Segment:
        counters = tuple(map(Counter._make, self.counters.items()))
        slabs = self.size, self.first, self.count, self.turns
        return Segment(tuple(self.code), tuple(self.transfers), *slabs, counters)


class Values:
    """The work area, the slots that the core holds, and the registers that follow loops."""

    def __init__(self, tiling: Tiling, kept: frozenset[Node]) -> None:
        self.tiling, self.nest, self.kept = tiling, tiling.nest, kept
        self.work = Workspace(tiling.configuration.skeleton)
        self.segments: list[Draft] = []
        self.sizes = list(tiling.tiles)  # Of the tile at hand, in each loop.
        self.row_multiple = (
            BLOCK if self.nest.routine.contracts or self.nest.routine.of_kind("scatter") else 1
        )
        self.tiles: dict[Node, WorkTile] = {}
        self.panels: dict[Node, Panels] = {}
        self.packed: dict[Node, MicroTiles] = {}
        self.blocks: dict[Node, Pointer] = {}  # Memory that is freed with the node's value.
        self.arrays: dict[Node, tuple[Pointer, int]] = {}  # Kept values: where, and bytes a tile.
        self.held: dict[Ring, Node] = {}  # Loads whose value still lies in a slot.
        routine = self.nest.routine
        counted = routine.counted - {routine.sequential}
        self.indices = {loop: FIRST_FREE + i for i, loop in enumerate(sorted(counted))}

    @property
    def segment(self) -> Draft:
        return self.segments[-1]

    def begin(self, segment: Draft) -> None:
        self.segments.append(segment)
        self.work.code = segment.code

    def counter(self, stride: int) -> int:
        """A register that grows by `stride` with each run of this segment."""
        counters = self.segment.counters
        for register, known in counters.items():
            if known == stride:
                return register
        register = FIRST_FREE + len(self.indices) + len(counters)
        if register >= TURN_COUNTER:
            raise DoesNotFit("a routine needs too many registers")
        counters[register] = stride
        return register

    def size(self, node: Node, spans: tuple[bool, bool] | None = None) -> tuple[int, int]:
        """The valid rows and columns of a node's tile."""
        spans = spans or self.nest.spans[node]
        rows, columns = self.nest.frame(node)
        sizes = self.sizes
        if node.op == "load":
            index = self.nest.transfer_of[node]
            sizes = [size + self.nest.halo(index, loop) for loop, size in enumerate(sizes)]
        return sizes[rows] if spans[0] else 1, sizes[columns] if spans[1] else 1

    def geometry(self, node: Node, spans: tuple[bool, bool] | None = None) -> tuple[WorkTile, int]:
        """A dense tile that is not yet placed, and its bytes. Products read whole blocks."""
        spans = spans or self.nest.spans[node]
        rows, columns = self.size(node, spans)
        vectors = round_up(columns, GROUP) // LANES if spans[1] else 1
        row = vectors * VECTOR_BYTES
        turned = node.op == "load" and self.image(node).turned
        padded = round_up(rows, LANES if turned else self.row_multiple) if spans[0] else rows
        tile = WorkTile(Pointer(0), rows, vectors, row * spans[0], VECTOR_BYTES * spans[1])
        return tile, padded * row

    def new(self, node: Node) -> WorkTile:
        if node in self.kept:
            return self.tile(node)
        tile, size = self.geometry(node)
        self.blocks[node] = self.work.allocate(size, overrun=VECTOR_BYTES * (node.op == "load"))
        self.tiles[node] = tile._replace(at=self.blocks[node])
        return self.tiles[node]

    def new_filled(self, node: Node, value: float) -> None:
        tile = self.new(node)
        self.work.fill(tile.at, tile.rows * tile.vectors, bits_of(value, node.dtype))

    def tile(self, node: Node) -> WorkTile:
        if node not in self.kept:
            return self.tiles[node]
        start, size = self.arrays[node]
        return self.geometry(node)[0]._replace(at=Pointer(start.address, self.counter(size)))

    def first_index(self, loop: int) -> Pointer:
        """Of the tile at hand, as a number in the place of an address."""
        return Pointer(0, self.indices.get(loop) or self.counter(self.tiling.tiles[loop]))

    def free(self, *nodes: Node) -> None:
        for node in nodes:
            for ring in [ring for ring, holder in self.held.items() if holder is node]:
                self.work.code.append(Release(ring))
                del self.held[ring]
            if node in self.blocks:
                self.work.free(self.blocks.pop(node))

    def image(self, transfer: Node) -> Image:
        return self.tiling.images[self.nest.transfer_of[transfer]]

    def acquire(self, transfer: Node, strip: int = 0) -> None:
        image = self.image(transfer)
        self.vacate(image.ring)
        self.work.code.append(Acquire(image.ring))
        if image.core_offset:
            self.work.code.append(AddToRegister(slot_register(image.ring), 0, image.core_offset))
        if not strip:
            self.segment.transfers.append(self.nest.transfer_of[transfer])

    def vacate(self, ring: Ring) -> None:
        """A core holds one slot of a ring at a time, so what is still needed has to move."""
        holder = self.held.get(ring)
        if holder is None:
            return
        if holder in self.packed:
            self.packed[holder] = packing.moved_to_work_area(self.work, self.packed[holder])
        else:
            self.panels[holder] = products.moved_to_work_area(self.work, self.panels[holder])
        self.free(holder)
        self.blocks[holder] = (self.packed.get(holder) or self.panels[holder]).at
