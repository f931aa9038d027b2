"""Reads the static descriptor chains of core tiles and memtiles."""

import re
from dataclasses import replace
from typing import Any, TypeVar

from npuc.dialect.target import MEMTILE_ROW, WORD, Direction
from npuc.simulator.design import Buffer, Descriptor, Design, Lock, Port, Task, Tile
from npuc.simulator.errors import DesignError
from npuc.simulator.registers import LAYOUTS, Field, pack_descriptor
from npuc.simulator.text.tree import Block, Operation, Value

ACQUIRE_EQUAL, RELEASE, ACQUIRE_AT_LEAST = 0, 1, 2  # The actions of `aie.use_lock`.
_IN_A_DESCRIPTOR = (
    "aie.use_lock",
    "aie.dma_bd",
    "aie.dma_bd_packet",
    "aie.next_bd",
    "aie.end",
    "arith.constant",
)
_Resource = TypeVar("_Resource", Buffer, Lock)


def read_dma_programs(design: Design, programs: list[tuple[Tile, Operation]]) -> None:
    for tile, program in programs:
        try:
            _Chains(design, tile).read(program)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise DesignError(f"{program.name} is malformed ({error!r})", program.line) from None


def _transfer_in(block: Block) -> Operation | None:
    return next((op for op in block.operations if op.name == "aie.dma_bd"), None)


def _constant(value: Value, op: Operation) -> int:
    if value.constant is None:
        raise DesignError(f"in a static descriptor, {op.name} needs constants", op.line)
    return value.constant


class _Chains:
    def __init__(self, design: Design, tile: Tile) -> None:
        self.design, self.tile, self.layout = design, tile, LAYOUTS[tile.kind]
        self.following: dict[Block, Block | None] = {}
        self.ports: dict[Block, Port] = {}

    def read(self, program: Operation) -> None:
        starts = []
        for block in program.regions[0]:
            for op in block.operations:
                if op.name == "aie.dma_start":
                    starts.append((op, self.follow(op.successors[0], self.port(op))))
                elif op.name == "aie.dma":
                    starts.append((op, self.link(op)))
                elif op.name not in _IN_A_DESCRIPTOR:
                    raise DesignError(f"the simulator does not support {op.name} here", op.line)
        ids = self.number()
        for block, following in self.following.items():
            descriptor = self.descriptor(block, ids[following] if following else None)
            self.design.descriptors[self.tile, ids[block]] = descriptor
        for op, first in starts:
            if first is not None:
                runs = op.attributes.get("repeat_count", 0) + 1
                pad_value = op.attributes.get("pad_value", 0)
                self.design.tasks.append(Task(self.port(op), ids[first], runs, pad_value))

    def port(self, op: Operation) -> Port:
        direction = Direction(op.attributes["channel_dir"])
        port = Port(self.tile, direction, op.attributes["channel_index"])
        if not 0 <= port.channel < self.tile.kind.channels:
            raise DesignError(f"there is no {port}", op.line)
        return port

    def follow(self, first: Block, port: Port) -> Block | None:
        block = start = first if _transfer_in(first) else None
        while block is not None and block not in self.following:
            successors = [after for after in block.operations[-1].successors if _transfer_in(after)]
            self.ports[block] = port
            self.following[block] = successors[0] if successors else None
            block = self.following[block]
        return start

    def link(self, op: Operation) -> Block:
        """The chain of an `aie.dma`, which has a region for each descriptor."""
        blocks = [region[0] for region in op.regions]
        last = blocks[0] if op.attributes.get("loop", True) else None
        self.following.update(zip(blocks, [*blocks[1:], last], strict=True))
        self.ports.update(dict.fromkeys(blocks, self.port(op)))
        return blocks[0]

    def number(self) -> dict[Block, int]:
        transfers = {block: op for block in self.following if (op := _transfer_in(block))}
        ids = {
            block: op.attributes["bd_id"]
            for block, op in transfers.items()
            if "bd_id" in op.attributes
        }
        for block, op in transfers.items():
            allowed = range(self.tile.kind.descriptors)
            if self.tile.row == MEMTILE_ROW:
                half = len(allowed) // 2
                allowed = allowed[half:] if self.ports[block].channel % 2 else allowed[:half]
            taken = [number for other, number in ids.items() if other is not block]
            free = [number for number in allowed if number not in taken]
            if not free or ids.setdefault(block, free[0]) not in free:
                raise DesignError(f"{self.ports[block]} has no such free descriptor", op.line)
        return ids

    def resource(self, op: Operation, kind: type[_Resource]) -> tuple[_Resource, int]:
        """The op's buffer or lock, and how many columns to the east of this tile it lies."""
        resource = self.design.resources.get(op.operands[0])
        if not isinstance(resource, kind):
            raise DesignError(f"{op.name} needs an aie.{kind.__name__.lower()}", op.line)
        distance = resource.tile.column - self.tile.column
        if resource.tile.row != self.tile.row or abs(distance) > (self.tile.row == MEMTILE_ROW):
            raise DesignError(f"the DMA of {self.tile} cannot reach {resource.tile}", op.line)
        return resource, distance

    def descriptor(self, block: Block, following: int | None) -> Descriptor:
        transfer = _transfer_in(block)
        assert transfer is not None
        parts: dict[str, Any] = {"next": following}
        for op in block.operations:
            if op.name == "aie.use_lock":
                lock, distance = self.resource(op, Lock)
                number = lock.id + self.layout.own_locks * (1 + distance)
                action, value = op.attributes["action"], _constant(op.operands[1], op)
                if action == RELEASE:
                    parts["release"] = (number, value)
                elif op.attributes.get("acq_en", True):
                    parts["acquire"] = (number, -value if action == ACQUIRE_AT_LEAST else value)
            elif op.name == "aie.dma_bd_packet":
                parts["packet"] = (op.attributes["packet_id"], op.attributes["packet_type"])
        descriptor = replace(self.transfer(transfer), **parts)
        try:
            pack_descriptor(descriptor, self.tile.kind)
        except ValueError as error:
            raise DesignError(str(error), transfer.line) from None
        return descriptor

    def transfer(self, op: Operation) -> Descriptor:
        buffer, distance = self.resource(op, Buffer)
        get = op.attributes.get
        _, offsets, lengths, *dynamic = op.segments()
        if any(dynamic) or get("offset_parameter") or get("offset_state_table_idx") is not None:
            raise DesignError("a static descriptor cannot have run-time sizes or offsets", op.line)

        def words(elements: int) -> int:
            if elements * buffer.type.element_bytes % WORD:
                raise DesignError(f"{elements} of {buffer.type.element} is no whole word", op.line)
            return elements * buffer.type.element_bytes // WORD

        offset = words(_constant(offsets[0], op) if offsets else get("static_offset", 0))
        length = words(
            _constant(lengths[0], op) if lengths else get("static_len", buffer.type.count)
        )
        dimensions: list[tuple[int, int]] = []
        for size, stride in zip(
            get("static_sizes", ())[::-1], get("static_strides", ())[::-1], strict=True
        ):
            if not dimensions and stride == 1:
                dimensions.append((words(size), 1))
            elif not dimensions and buffer.type.element_bytes != WORD:
                raise DesignError("only 32-bit elements may have an inner stride", op.line)
            else:
                dimensions.append((size, words(stride) if size > 1 else 1))
        padding = _padding(get("pad_dimensions"))
        padding[:1] = [(words(before), words(after)) for before, after in padding[:1]]
        iteration = get("iteration", {})
        steps = (iteration.get("size", 1), words(iteration.get("stride", 0)) or 1)

        reach = sum((size - 1) * stride for size, stride in [*dimensions, steps])
        reach += 1 if dimensions else length
        if (offset + reach) * WORD > buffer.type.bytes + WORD - 1:
            raise DesignError(
                f"the descriptor reaches byte {(offset + reach) * WORD} of buffer {buffer.name} "
                f"in {buffer.tile}, which has {buffer.type.bytes}",
                op.line,
            )
        if dimensions and (
            not padding or Field.WRAP0 + len(dimensions) - 1 not in self.layout.fields
        ):
            dimensions[-1] = (0, dimensions[-1][1])
        packet = get("packet")
        return Descriptor(
            length=length,
            address=self.layout.own_memory * (1 + distance) + buffer.address // WORD + offset,
            dimensions=tuple(dimensions) or ((0, 1),),
            iteration=steps,
            iteration_start=iteration.get("current", 0),
            packet=(packet["pkt_id"], packet["pkt_type"]) if packet else None,
            padding=tuple(padding),
        )


def _padding(attribute: str | None) -> list[tuple[int, int]]:
    """(before, after) for each dimension, innermost first."""
    numbers = [int(text) for text in re.findall(r"= (\d+)", attribute or "")]
    return list(zip(numbers[::2], numbers[1::2], strict=True))[::-1]
