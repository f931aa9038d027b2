"""Writes a routine's contractions: gets their operands into panels, and multiplies those."""

from npuc.dialect.core_code import Release
from npuc.dialect.routine import Node
from npuc.passes.schedule.code import packing, products, slots
from npuc.passes.schedule.code.products import Panels
from npuc.passes.schedule.code.values import BOTH, Values


class Contractions:
    def __init__(self, values: Values) -> None:
        self._values, self._work = values, values.work
        self._hoisted: dict[tuple[Node, int], Panels] = {}

    def begin(self, node: Node) -> None:
        values = self._values
        values.tiles[node] = products.new_accumulator(self._work, *values.size(node))
        values.blocks[node] = values.tiles[node].at

    def add(self, node: Node) -> None:
        """Adds the product of the operands' tiles to the accumulator."""
        values = self._values
        in_strips = [x.side and values.image(x).strips > 1 for x in node.operands]
        if gemv := packing.gemv_of(values.nest, node):
            self._add_packed(node, gemv)
        elif any(in_strips):
            self._add_strips(node, in_strips.index(True))
        else:
            self._add_terms(node)

    def complete(self, node: Node) -> None:
        if not packing.gemv_of(self._values.nest, node):
            products.unblock(self._work, node.required("unblock"), self._values.tiles[node])

    def hoist(self, node: Node) -> None:
        """Before a loop, makes the panels of an operand that is the same in every iteration."""
        routine = self._values.nest.routine
        if len(node.terms) > 1:
            return
        for position, operand in enumerate(node.operands):
            steady = "k" not in operand.frame and operand not in routine.varying
            ready = operand.side or (node, position) in self._hoisted
            if steady and not ready and routine.users(operand) == (node,):
                panels = self._panels(node, position, node.terms[0][position])
                self._hoisted[node, position] = panels
                self._values.free(operand)
                self._values.blocks[operand] = panels.at

    def slot_panels(self, load: Node, size: tuple[int, int]) -> Panels:
        """Readies so many rows and columns of an operand that has just arrived in panels."""
        image = self._values.image(load)
        stride = image.slot_rows * image.panel
        panels = Panels(slots.slot_of(image), load.side, image.element, *size, stride)
        products.prepare(self._work, panels, load.function("arrange"))
        return panels

    def _add_terms(self, node: Node) -> None:
        current: dict[int, tuple[str, Panels]] = {}
        for parts in node.terms:
            for position, part in enumerate(parts):
                if position in current and current[position][0] != part:
                    self._drop(node, position, current.pop(position)[1])
                if position not in current:
                    current[position] = (part, self._panels(node, position, part))
            result, a, b = self._values.tiles[node], current[0][1], current[1][1]
            products.multiply(self._work, node.required("mma"), result, a, b)
        for position, (_, panels) in current.items():
            self._drop(node, position, panels)

    def _add_strips(self, node: Node, position: int) -> None:
        """An operand's strips are taken here, one after the other, and not by its load."""
        values, load = self._values, node.operands[position]
        image, (rows, columns) = values.image(load), values.size(load, BOTH)
        values.vacate(image.ring)
        other = self._panels(node, 1 - position, node.terms[0][1 - position])
        for number in range(image.strips):
            values.acquire(load, number)
            if (first := number * image.rows) < rows:
                strip = self.slot_panels(load, (min(image.rows, rows - first), columns))
                operands = products.with_strip(values.tiles[node], other, strip, first)
                products.multiply(self._work, node.required("mma"), *operands)
            self._work.code.append(Release(image.ring))
        self._drop(node, 1 - position, other)

    def _add_packed(self, node: Node, function: str) -> None:
        result, right = self._values.tiles[node], self._values.packed[node.operands[1]]
        if expand := node.function("expand"):
            right = packing.expanded(self._work, expand, right)
        for part in dict.fromkeys(part for part, _ in node.terms):
            panels = self._panels(node, 0, part)
            packing.multiply(self._work, function, result, panels, right)
            self._drop(node, 0, panels)
        if expand:
            self._work.free(right.at)

    def _panels(self, node: Node, position: int, part: str) -> Panels:
        values, operand = self._values, node.operands[position]
        if operand.side:
            return values.panels[operand]
        if (node, position) in self._hoisted:
            return self._hoisted[node, position]
        if position and (function := node.function("decode")):
            return packing.decoded(self._work, function, values.packed[operand])
        side, size = node.side_of(position), values.size(operand, BOTH)
        panels = products.from_tile(self._work, values.tile(operand), part, side, size)
        products.prepare(self._work, panels, node.function(f"arrange.{side}_"))
        return panels

    def _drop(self, node: Node, position: int, panels: Panels) -> None:
        """Frees panels that were made for one product."""
        if not node.operands[position].side and (node, position) not in self._hoisted:
            self._work.free(panels.at)
