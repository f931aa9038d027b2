"""Reads the static descriptor chains of core tiles and memtiles."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from npuc.dialect.generic.tree import Block, Operation, Value
from npuc.dialect.target import MEMTILE_ROW, WORD, Direction, Tile
from npuc.simulator.design import (
    ACQUIRE_AT_LEAST,
    RELEASE,
    Buffer,
    Descriptor,
    Design,
    Lock,
    Port,
    Task,
)
from npuc.simulator.errors import DesignError
from npuc.simulator.registers import LAYOUTS, pack_descriptor
from npuc.simulator.transfers import Transfer

_IN_A_DESCRIPTOR = (
    "aie.use_lock",
    "aie.dma_bd",
    "aie.dma_bd_packet",
    "aie.next_bd",
    "aie.end",
    "arith.constant",
)


def read_dma_programs(design: Design, programs: list[tuple[Tile, Operation]]) -> None:
    for tile, program in programs:
        try:
            _Chains(design, tile).read(program)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise DesignError(f"{program.name} is malformed ({error!r})", program.line) from None


def _transfer_in(block: Block) -> Operation | None:
    return next((op for op in block.operations if op.name == "aie.dma_bd"), None)


def _constant(value: Value) -> int:
    if value.constant is None:
        raise ValueError("a static descriptor needs constants")
    return value.constant


def channel_of(start: Operation) -> int:
    """mlir-aie has had two names for it."""
    attributes = start.attributes
    number = attributes.get("channel_index", attributes.get("channel"))
    if not isinstance(number, int):
        raise DesignError(f"{start.name} has no channel number", start.line)
    return number


class _Chains:
    def __init__(self, design: Design, tile: Tile) -> None:
        self.design, self.tile = design, tile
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
        port = Port(self.tile, direction, channel_of(op))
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
            taken += [number for tile, number in self.design.descriptors if tile == self.tile]
            free = [number for number in allowed if number not in taken]
            if not free or ids.setdefault(block, free[0]) not in free:
                raise DesignError(f"{self.ports[block]} has no such free descriptor", op.line)
        return ids

    def descriptor(self, block: Block, following: int | None) -> Descriptor:
        op = _transfer_in(block)
        assert op is not None
        buffer = self.design.resources.get(op.operands[0])
        if not isinstance(buffer, Buffer):
            raise DesignError("a static descriptor needs an aie.buffer", op.line)
        try:
            transfer = Transfer.of(op, _constant)
            parts = descriptor_parts(self.design, self.tile, block, _constant)
            descriptor = replace(transfer.descriptor(self.tile.kind), next=following, **parts)
            descriptor = place_in(buffer, self.tile, transfer, descriptor)
            pack_descriptor(descriptor, self.tile.kind)
        except ValueError as error:
            raise DesignError(str(error), op.line) from None
        return descriptor


def _window(home: Tile, tile: Tile) -> int:
    """How the DMA of `tile` numbers the tile `home`: 1 for itself, 0 and 2 for west and east."""
    distance = home.column - tile.column
    if home.row != tile.row or abs(distance) > (tile.row == MEMTILE_ROW):
        raise ValueError(f"the DMA of {tile} cannot reach {home}")
    return 1 + distance


def descriptor_parts(
    design: Design, tile: Tile, block: Block, value: Callable[[Value], int]
) -> dict[str, Any]:
    """The fields of a `Descriptor` that the ops around an `aie.dma_bd` give."""
    parts: dict[str, Any] = {}
    for op in block.operations:
        if op.name == "aie.use_lock":
            lock = design.resources.get(op.operands[0])
            if not isinstance(lock, Lock):
                raise DesignError("aie.use_lock needs an aie.lock", op.line)
            number = lock.id + LAYOUTS[tile.kind].own_locks * _window(lock.tile, tile)
            action, amount = op.attributes["action"], value(op.operands[1])
            if action == RELEASE:
                parts["release"] = (number, amount)
            elif op.attributes.get("acq_en", True):
                parts["acquire"] = (number, -amount if action == ACQUIRE_AT_LEAST else amount)
        elif op.name == "aie.dma_bd_packet":
            parts["packet"] = (op.attributes["packet_id"], op.attributes["packet_type"])
        elif op.name not in _IN_A_DESCRIPTOR and not op.name.startswith("arith."):
            raise DesignError(f"the simulator does not support {op.name} here", op.line)
    return parts


def place_in(buffer: Buffer, tile: Tile, transfer: Transfer, descriptor: Descriptor) -> Descriptor:
    """The descriptor, with its offset into the buffer made an address for the DMA of `tile`."""
    if transfer.offset < 0 or transfer.end > buffer.type.bytes:
        raise ValueError(
            f"the descriptor reaches byte {transfer.end} of buffer {buffer.name} in "
            f"{buffer.tile}, which has {buffer.type.bytes}"
        )
    base = LAYOUTS[tile.kind].own_memory * _window(buffer.tile, tile) + buffer.address // WORD
    return replace(descriptor, address=base + descriptor.address)
