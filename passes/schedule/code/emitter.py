"""Writes the code that a core runs for one tile of a part's parallel loops: its passes and loops.

`operations` writes the nodes inside them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from npuc.dialect.core_code import (
    SLAB_COUNTER,
    TURN_COUNTER,
    AddToRegister,
    Code,
    Pointer,
    Position,
    Repeat,
    Segment,
    SetRegister,
    TileCode,
)
from npuc.dialect.isa import BLOCK
from npuc.dialect.routine import Node
from npuc.passes.schedule.code.assembler import ending_with
from npuc.passes.schedule.code.operations import Operations
from npuc.passes.schedule.code.values import Draft, Values
from npuc.passes.schedule.tiling.phases import phases_of
from npuc.passes.schedule.tiling.tiling import Tiling


@lru_cache(maxsize=64)
def emit(tiling: Tiling) -> TileCode:
    """Raises DoesNotFit."""
    return TileCode((Segment((), (0, 1)),)) if tiling.direct else _Emitter(tiling).run()


class _Emitter:
    def __init__(self, tiling: Tiling) -> None:
        self._tiling, self._nest, self._routine = tiling, tiling.nest, tiling.nest.routine
        self._phases, kept = phases_of(self._routine, tiling.keep)
        self._values = Values(tiling, kept)
        self._operations = Operations(self._values)

    def run(self) -> TileCode:
        values = self._values
        last_phase = {
            operand: number
            for number, phase in enumerate(self._phases)
            for node in phase.nodes
            for operand in node.operands
        }
        values.begin(Draft())
        for number, phase in enumerate(self._phases):
            expiring = {node for node, last in last_phase.items() if last == number}
            if phase.looped:
                self._loop(phase.nodes)
            else:
                self._straight(phase.nodes, expiring)
            values.free(*expiring)
            if values.segment.transfers:
                values.begin(Draft())
        used = tuple(segment.finished() for segment in values.segments if segment.code)
        positions = tuple(Position(register, loop) for loop, register in values.indices.items())
        return TileCode(used, positions, values.work.peak)

    def _straight(self, nodes: Sequence[Node], expiring: set[Node]) -> None:
        if nodes and nodes[-1].op == "store" and self._values.image(nodes[-1]).strips > 1:
            wide = [n for n in nodes if n.op in ("map", "store") and all(self._nest.spans[n])]
            wide = [
                n for n in nodes if n in wide or (n.op == "load" and self._values.image(n).streamed)
            ]
            inputs = {operand for node in wide for operand in node.operands}
            self._operations.emit([node for node in nodes if node not in wide], expiring - inputs)
            self._in_strips(wide, expiring)
        else:
            self._operations.emit(nodes, expiring)

    def _loop(self, nodes: Sequence[Node]) -> None:
        """The partial tile goes first if it may: its transfers can join those before the loop."""
        values, loop = self._values, self._routine.sequential
        whole, partial = self._tiling.slabs
        self._operations.before_loop(nodes, whole + bool(partial))
        local = {node for node in nodes if node in self._routine.varying} - values.kept
        kinds = (partial, whole, 1), (self._tiling.tiles[loop], 0, whole)
        for size, first, count in kinds[::-1] if self._routine.keeps_order else kinds:
            if size and count:
                values.begin(Draft(size=size, first=first, count=count))
                values.sizes[loop] = size
                if count > 1 and (lasting := self._tiling.lasting) is not None:
                    self._in_turns(nodes, local, self._routine.transfers[lasting.transfer])
                else:
                    self._operations.emit(nodes, local)
        values.sizes[loop] = self._tiling.tiles[loop]
        values.begin(Draft())
        self._operations.after_loop(nodes)

    def _in_turns(self, nodes: Sequence[Node], expiring: set[Node], left: Node) -> None:
        """Takes the slot of `left` once, and moves through it from slab to slab."""
        values = self._values
        values.segment.turns = turns = self._tiling.turns(self._nest.transfer_of[left])
        self._operations.emit([left], ())
        with self._apart() as body:
            self._operations.emit([node for node in nodes if node is not left], expiring - {left})
        panels = values.panels[left]
        advance = AddToRegister(panels.at.register, panels.columns // BLOCK * panels.stride)
        values.work.code.append(Repeat(TURN_COUNTER, turns, ending_with(body, [advance])))
        values.free(left)

    def _in_strips(self, nodes: Sequence[Node], expiring: set[Node]) -> None:
        """Runs `nodes`, which end in a store, on as many rows at a time as fill a result slot."""
        values = self._values
        image, whole = values.image(nodes[-1]), dict(values.tiles)
        inputs = {operand for node in nodes for operand in node.operands} - set(nodes)
        blocks = {node: values.blocks.pop(node) for node in inputs if node in values.blocks}
        for node in inputs:
            tile = whole[node]
            if tile.row:
                at = Pointer(tile.at.address, values.counter(tile.row * image.rows))
                values.tiles[node] = tile._replace(at=at, rows=image.rows)
        counters, values.segment.counters = values.segment.counters, {}
        values.sizes[self._nest.axis("m")], values.row_multiple = image.rows, 1
        with self._apart() as body:
            own = {node for node in expiring if node in nodes or all(self._nest.spans[node])}
            self._operations.emit(nodes, own)
        values.sizes, values.row_multiple = list(self._tiling.tiles), BLOCK
        advance: Code = [AddToRegister(*counter) for counter in counters.items()]
        values.work.code += [SetRegister(register, 0) for register in counters]
        values.work.code.append(Repeat(SLAB_COUNTER, image.strips, ending_with(body, advance)))
        values.tiles = whole
        values.blocks.update(blocks)

    @contextmanager
    def _apart(self) -> Iterator[Code]:
        """Collects the code that is written inside, for the body of a loop."""
        work = self._values.work
        outer, work.code = work.code, []
        yield work.code
        work.code = outer
