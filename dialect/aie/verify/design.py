"""An `aie.device` read into plain data, for the rules to look at."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from npuc.dialect.aie import ops
from npuc.dialect.mlir import ir
from npuc.dialect.target import DEFAULT_STACK_BYTES, Direction, Target, Tile

DMA_OPS = ("aie.mem", "aie.memtile_dma", "aie.shim_dma")


class Port(NamedTuple):
    """One DMA channel."""

    tile: Tile
    direction: Direction
    channel: int

    def __str__(self) -> str:
        return f"{self.direction.name} {self.channel} of {self.tile}"


@dataclass(frozen=True)
class Buffer:
    tile: Tile
    name: str
    address: int | None
    size: int

    def __str__(self) -> str:
        return f"buffer {self.name} of {self.tile}"


@dataclass(frozen=True, eq=False)
class Lock:
    tile: Tile
    number: int | None
    initial: int

    def __str__(self) -> str:
        return f"lock {self.number} of {self.tile}"


@dataclass(frozen=True)
class Chain:
    """The static descriptors of one channel, a block each, in the order in which they run."""

    port: Port
    repeats: int
    blocks: list[list[ir.Operation]]
    circular: bool


@dataclass(frozen=True)
class Core:
    tile: Tile
    op: ir.Operation
    body: list[ir.Operation]  # Every op inside, in the order of the text.

    @property
    def stack_bytes(self) -> int:
        return integer(self.op, "stack_size", DEFAULT_STACK_BYTES)


@dataclass
class Design:
    device: ir.Operation
    target: Target
    by_name: dict[str, list[ir.Operation]] = field(default_factory=dict)
    tiles: dict[ir.Value, Tile] = field(default_factory=dict)
    buffers: dict[ir.Value, Buffer] = field(default_factory=dict)
    locks: dict[ir.Value, Lock] = field(default_factory=dict)
    chains: list[Chain] = field(default_factory=list)
    cores: list[Core] = field(default_factory=list)

    def named(self, name: str) -> list[ir.Operation]:
        """The device's own ops of one kind."""
        return self.by_name.get(name, [])

    def tile_of(self, op: ir.Operation, operand: int = 0) -> Tile:
        return self.tiles[op.operands[operand]]


def read_design(device: ir.Operation, target: Target) -> Design:
    design = Design(device, target)
    for op in ops.children(device):
        design.by_name.setdefault(op.name, []).append(op)
    for op in design.named("aie.tile"):
        design.tiles[op.result] = Tile(integer(op, "col"), integer(op, "row"))
    for op in design.named("aie.buffer"):
        name = ops.symbol(op) if "sym_name" in op.attributes else "(unnamed)"
        address, size = optional_integer(op, "address"), size_in_bytes(op.result.type)
        design.buffers[op.result] = Buffer(design.tile_of(op), name, address, size)
    for op in design.named("aie.lock"):
        number, initial = optional_integer(op, "lockID"), integer(op, "init", 0)
        design.locks[op.result] = Lock(design.tile_of(op), number, initial)
    for op in (op for name in DMA_OPS for op in design.named(name)):
        design.chains += _chains(op, design.tile_of(op))
    for op in design.named("aie.core"):
        design.cores.append(Core(design.tile_of(op), op, ops.walk(op)[1:]))
    return design


def _chains(dma: ir.Operation, tile: Tile) -> list[Chain]:
    contents = {block: [op.operation for op in block] for block in dma.regions[0].blocks}
    chains = []
    for start in (body[-1] for body in contents.values() if body[-1].name == "aie.dma_start"):
        seen, block = [], start.successors[0]
        while block not in seen and contents[block][-1].name == "aie.next_bd":
            seen.append(block)
            block = contents[block][-1].successors[0]
        circular = block in seen
        if not circular and len(contents[block]) > 1:
            seen.append(block)
        port = Port(tile, Direction(integer(start, "channel_dir")), integer(start, "channel_index"))
        repeats = integer(start, "repeat_count", 0)
        chains.append(Chain(port, repeats, [contents[block] for block in seen], circular))
    return chains


def optional_integer(op: ir.Operation, name: str) -> int | None:
    return int(op.attributes[name].value) if name in op.attributes else None


def integer(op: ir.Operation, name: str, default: int | None = None) -> int:
    if default is not None and name not in op.attributes:
        return default
    return int(op.attributes[name].value)


def size_in_bytes(kind: ir.Type) -> int:
    """Of a memref or a vector."""
    return int(math.prod(kind.shape) * element_bits(kind) // 8)


def element_bits(kind: ir.Type) -> int:
    return 32 if isinstance(kind.element_type, ir.IndexType) else int(kind.element_type.width)
