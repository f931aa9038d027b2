"""A configuration of the array as plain data. `reader.read_design` makes one from aie.mlir."""

from dataclasses import dataclass, field
from typing import NamedTuple

from npuc.dialect.generic.tree import Operation, Type, Value
from npuc.dialect.target import Direction, Target, Tile

ACQUIRE_EQUAL, RELEASE, ACQUIRE_AT_LEAST = 0, 1, 2  # The actions of `aie.use_lock`.
CORE_REACH = ((0, 0), (0, 1), (0, -1), (-1, 0))  # A core's own tile, north, south and west.


class Port(NamedTuple):
    """A DMA channel."""

    tile: Tile
    direction: Direction
    channel: int

    def __str__(self) -> str:
        return f"{self.tile} {self.direction.name} {self.channel}"


@dataclass(eq=False)
class Buffer:
    """A range of a tile's memory. `address` counts bytes from the start of that memory."""

    tile: Tile
    name: str
    type: Type
    address: int
    initial: bytes | None = None
    alignment: int = 32  # If the simulator places it. It is all that aiecc keeps, even on npu2.

    @property
    def end(self) -> int:
        return self.address + self.type.bytes


@dataclass(eq=False)
class Lock:
    tile: Tile
    id: int
    name: str = ""
    initial: int = 0


@dataclass(frozen=True)
class Flow:
    """A route. One with a packet id carries only the packets that have it."""

    source: Port
    destination: Port
    packet_id: int | None = None
    keeps_header: bool = False


@dataclass(frozen=True)
class Descriptor:
    """A buffer descriptor, as the values of its registers' fields. Units are words.

    `dimensions` are (wrap, stride), innermost first; a wrap of 0 never wraps, and so ends the
    list. `padding` is (before, after) for each dimension. Locks are (id, value), with the id and
    `address` as the tile's DMA sees them: a memtile's own come after those of its west neighbour.
    Acquiring -n waits for at least n and takes it; acquiring n >= 0 waits for exactly n.
    """

    length: int
    address: int = 0
    dimensions: tuple[tuple[int, int], ...] = ((0, 1),)
    iteration: tuple[int, int] = (1, 1)  # (count, stride)
    iteration_start: int = 0
    next: int | None = None
    acquire: tuple[int, int] | None = None
    release: tuple[int, int] | None = None
    packet: tuple[int, int] | None = None  # (id, type)
    padding: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Task:
    """A chain of descriptors that starts when the configuration is loaded."""

    port: Port
    descriptor: int
    runs: int = 1
    pad_value: int = 0


@dataclass(eq=False)
class Core:
    tile: Tile
    program: Operation  # The `aie.core`.
    stack_bytes: int


@dataclass(eq=False)
class Design:
    """One `aie.device`."""

    name: str
    target: Target
    columns: int
    buffers: list[Buffer] = field(default_factory=list)
    locks: list[Lock] = field(default_factory=list)
    flows: list[Flow] = field(default_factory=list)
    token_tiles: set[Tile] = field(default_factory=set)  # Beside the shims, whose tokens arrive.
    descriptors: dict[tuple[Tile, int], Descriptor] = field(default_factory=dict)
    tasks: list[Task] = field(default_factory=list)
    cores: list[Core] = field(default_factory=list)
    functions: dict[str, Operation] = field(default_factory=dict)
    globals: dict[str, Operation] = field(default_factory=dict)
    sequences: dict[str, Operation] = field(default_factory=dict)
    # The shim channels that a sequence may name, and the packet id and type that each sends with.
    allocations: dict[str, tuple[Port, tuple[int, int] | None]] = field(default_factory=dict)
    has_object_fifos: bool = False
    tiles: dict[Value, Tile] = field(default_factory=dict)
    resources: dict[Value, Buffer | Lock] = field(default_factory=dict)  # By their SSA values.
