"""Turns an op's sizes and strides, which count elements, into a descriptor's, which count words."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from npuc.dialect.generic.tree import DYNAMIC, Operation, Type, Value
from npuc.dialect.target import WORD, TileKind
from npuc.simulator.design import Descriptor
from npuc.simulator.errors import DesignError


def number_pairs(attribute: str | None) -> list[tuple[int, int]]:
    """Those of a list of dimensions, or of paddings, outermost first."""
    numbers = [int(text) for text in re.findall(r"= (\d+)", attribute or "")]
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def mixed(
    static: Sequence[int], dynamic: Sequence[Value], value: Callable[[Value], int]
) -> list[int]:
    if list(static).count(DYNAMIC) != len(dynamic):
        raise ValueError("the dynamic sizes do not match the operands")
    rest = iter(dynamic)
    return [value(next(rest)) if number == DYNAMIC else number for number in static]


@dataclass(frozen=True)
class Transfer:
    """As written: in elements of `type`, and outermost dimension first."""

    op: Operation
    type: Type
    offset: int
    length: int
    dimensions: Sequence[tuple[int, int]] = ()
    padding: Sequence[tuple[int, int]] = ()
    iteration: tuple[int, int] = (1, 0)

    @staticmethod
    def of(op: Operation, value: Callable[[Value], int]) -> "Transfer":
        """That of an `aie.dma_bd`. `value` evaluates its operands."""
        get, type_ = op.attributes.get, op.operands[0].type
        _, offsets, lengths, sizes, strides = op.segments()
        dimensions = zip(
            mixed(get("static_sizes", ()), sizes, value),
            mixed(get("static_strides", ()), strides, value),
            strict=True,
        )
        iteration = get("iteration", {})
        return Transfer(
            op,
            type_,
            value(offsets[0]) if offsets else get("static_offset", 0),
            value(lengths[0]) if lengths else get("static_len", type_.count),
            list(dimensions),
            number_pairs(get("pad_dimensions")),
            (iteration.get("size", 1), iteration.get("stride", 0)),
        )

    def for_task(self) -> "Transfer":
        """In a run-time task a fourth dimension is the iteration, and contiguous data is linear."""
        result = self
        if len(self.dimensions) == 4:
            size, stride = self.dimensions[0]
            iteration = (size if stride else 1, stride)
            result = replace(self, dimensions=self.dimensions[1:], iteration=iteration)
        moving = [(size, stride) for size, stride in result.dimensions if size > 1]
        sizes = [size for size, _ in moving]
        dense = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        if not self.padding and [stride for _, stride in moving] == dense:
            return replace(result, dimensions=())
        return result

    def words(self, elements: int) -> int:
        if elements * self.type.element_bytes % WORD:
            message = f"{elements} elements of {self.type.element} are not whole words"
            raise DesignError(message, self.op.line)
        return elements * self.type.element_bytes // WORD

    def descriptor(self, kind: TileKind) -> Descriptor:
        """Its address is the offset."""
        attributes: Mapping[str, Any] = self.op.attributes
        if "offset_parameter" in attributes or "offset_state_table_idx" in attributes:
            raise DesignError("the simulator does not support scratchpad offsets", self.op.line)
        dimensions: list[tuple[int, int]] = []
        for size, stride in reversed(self.dimensions):
            if dimensions or self.type.element_bytes == WORD:
                dimensions.append((size, self.words(stride) if size > 1 else 1))
            elif stride == 1 or size == 1:
                dimensions.append((self.words(size), 1))
            else:
                raise DesignError("only 32-bit elements may have an inner stride", self.op.line)
        if dimensions and (not self.padding or len(dimensions) == kind.dimensions):
            dimensions[-1] = (0, dimensions[-1][1])  # The length ends it.
        padding = list(reversed(self.padding))
        padding[:1] = [(self.words(before), self.words(after)) for before, after in padding[:1]]
        packet, (steps, step) = attributes.get("packet"), self.iteration
        return Descriptor(
            length=self.words(self.length),
            address=self.words(self.offset),
            dimensions=tuple(dimensions) or ((0, 1),),
            iteration=(steps, self.words(step) if steps > 1 else 1),
            iteration_start=attributes.get("iteration", {}).get("current", 0),
            packet=(packet["pkt_id"], packet["pkt_type"]) if packet else None,
            padding=tuple(padding),
        )

    @property
    def end(self) -> int:
        """The byte after the highest that it reaches."""
        steps = [*self.dimensions, self.iteration]
        last = sum((size - 1) * stride for size, stride in steps)
        return (
            self.offset + last + (1 if self.dimensions else self.length)
        ) * self.type.element_bytes
