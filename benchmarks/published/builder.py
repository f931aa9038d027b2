"""Builds a design from rings of buffers, as mlir-aie's object FIFOs would, and its stream."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from npuc.dialect.aie import configuration_text, ops
from npuc.dialect.aie.ops import LockAction
from npuc.dialect.mlir import arith, func, ir, scf
from npuc.dialect.target import (
    DEFAULT_STACK_BYTES,
    MEMTILE_ROW,
    SHIM,
    SHIM_ROW,
    WORD,
    Direction,
    Target,
    Tile,
)
from npuc.runtime.stream import encoder
from npuc.runtime.stream.commands import (
    Command,
    Dimension,
    PatchAddress,
    PushTask,
    Sync,
    WriteDescriptor,
)
from npuc.simulator.design import Port

_ALIGNMENT = 64


class Rebuilt(NamedTuple):
    """What the timing model takes."""

    text: str
    stream: bytes
    kernel_cycles: dict[str, int]


@dataclass(frozen=True)
class Ring:
    """`depth` slots of `size` bytes in one buffer. One lock counts the empty, and one the full."""

    tile: Tile
    buffer: ir.Value
    size: int
    depth: int
    empty: ir.Value
    full: ir.Value

    def transfer(self, slot: int, fills: bool) -> ops.Transfer:
        locks = (self.empty, self.full) if fills else (self.full, self.empty)
        return ops.Transfer(self.buffer, slot * self.size, self.size, *locks)


@dataclass
class Builder:
    """Use it inside `building`."""

    target: Target
    text: str = ""
    kernel_cycles: dict[str, int] = field(default_factory=dict)
    commands: list[Command] = field(default_factory=list)
    _tiles: dict[Tile, ir.Value] = field(default_factory=dict)
    _taken: Counter[object] = field(default_factory=Counter)
    _channels: dict[Tile, list[ops.Channel]] = field(default_factory=lambda: defaultdict(list))

    def tile(self, place: Tile) -> ir.Value:
        if place not in self._tiles:
            self._tiles[place] = ops.tile(*place)
        return self._tiles[place]

    def _take(self, resource: object, amount: int = 1) -> int:
        self._taken[resource] += amount
        return self._taken[resource] - amount

    def ring(self, place: Tile, size: int, depth: int = 2) -> Ring:
        tile, first = self.tile(place), self._take((place, "locks"), 2)
        address = self._take((place, "bytes"), -(-size * depth // _ALIGNMENT) * _ALIGNMENT)
        address += 0 if place.row == MEMTILE_ROW else DEFAULT_STACK_BYTES
        buffer = ops.buffer(tile, f"ring_{place.column}_{place.row}_{first}", address, size * depth)
        locks = ops.lock(tile, first, depth), ops.lock(tile, first + 1, 0)
        return Ring(place, buffer, size, depth, *locks)

    def shim(self, column: int, direction: Direction) -> Port:
        return self._port(Tile(column, SHIM_ROW), direction, [])

    def fill(self, ring: Ring) -> Port:
        transfers = [ring.transfer(slot, fills=True) for slot in range(ring.depth)]
        return self._port(ring.tile, Direction.S2MM, transfers)

    def drain(self, *rings: Ring) -> Port:
        """A channel that sends a slot of each ring in turn."""
        slots = range(rings[0].depth)
        transfers = [ring.transfer(slot, fills=False) for slot in slots for ring in rings]
        return self._port(rings[0].tile, Direction.MM2S, transfers)

    def endless(self, place: Tile, direction: Direction, size: int) -> Port:
        """A channel that fills or sends one buffer again and again."""
        ring = self.ring(place, size, depth=1)
        transfer = ops.Transfer(ring.buffer, 0, size, ring.empty, ring.empty)
        return self._port(place, direction, [transfer])

    def _port(self, place: Tile, direction: Direction, transfers: list[ops.Transfer]) -> Port:
        port = Port(place, direction, self._take((place, direction)))
        if transfers:
            self._channels[place].append(ops.Channel(direction, port.channel, transfers))
        return port

    def connect(self, source: Port, *sinks: Port) -> None:
        for sink in sinks:
            ops.flow(self.tile(source.tile), source.channel, self.tile(sink.tile), sink.channel)

    def kernel(self, name: str, cycles: float) -> str:
        """Declares a C++ kernel. The model needs only its cycles, so it takes no arguments."""
        if name not in self.kernel_cycles:
            func.FuncOp(name, ([], []), visibility="private")
            self.kernel_cycles[name] = round(cycles)
        return name

    @contextmanager
    def core(self, place: Tile) -> Iterator[None]:
        """What is built inside runs for ever."""
        with ops.core(self.tile(place), DEFAULT_STACK_BYTES), repeat(2**31 - 1):
            yield

    def task(
        self,
        port: Port,
        buffer: int,
        offset: int,
        walk: Sequence[tuple[int, int]],
        runs: tuple[int, int] = (1, 0),
        token: bool = False,
    ) -> None:
        """Starts a shim task. `walk` is (count, stride) in bytes, innermost first; so is `runs`."""
        (run, _), *outer = walk
        length = run // WORD
        for count, _ in outer:
            length *= count
        steps = [Dimension(count, stride // WORD) for count, stride in outer]
        dimensions = (Dimension(run // WORD, 1), *steps) if outer else ()
        iteration = Dimension(runs[0], runs[1] // WORD) if runs[0] > 1 and runs[1] else None
        column, id = port.tile.column, self._take((port.tile, "descriptors")) % SHIM.descriptors
        self.commands += [
            WriteDescriptor(column, SHIM_ROW, id, length, 0, dimensions, iteration),
            PatchAddress(column, id, buffer, offset),
            PushTask(column, SHIM_ROW, port.direction, port.channel, id, runs[0], token),
        ]

    def wait(self, ports: Sequence[Port]) -> None:
        self.commands += [Sync(port.tile.column, port.direction, port.channel) for port in ports]

    def add_dma_programs(self) -> None:
        for place, channels in self._channels.items():
            name = "aie.memtile_dma" if place.row == MEMTILE_ROW else "aie.mem"
            ops.core_dma(self.tile(place), channels, name)

    @property
    def rebuilt(self) -> Rebuilt:
        stream = encoder.stream_bytes(self.commands, self.target)
        return Rebuilt(self.text, stream, self.kernel_cycles)


@contextmanager
def building(target: Target) -> Iterator[Builder]:
    builder = Builder(target)
    with ir.Context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            device = ops.device(target)
        with ops.inside(device):
            yield builder
            builder.add_dma_programs()
        builder.text = configuration_text(module.operation)


def index(value: int) -> ir.Value:
    return arith.constant(ir.IndexType.get(), value)


@contextmanager
def repeat(stop: int, step: int = 1) -> Iterator[ir.Value]:
    loop = scf.ForOp(index(0), index(stop), index(step))
    with ir.InsertionPoint(loop.body):
        yield loop.induction_variable
        scf.YieldOp([])


@contextmanager
def holding(reads: Sequence[Ring] = (), writes: Sequence[Ring] = ()) -> Iterator[None]:
    """The core has the next slot of each ring while the code inside runs."""
    locks = [(r.full, r.empty) for r in reads] + [(r.empty, r.full) for r in writes]
    for lock, _ in locks:
        ops.use_lock(lock, LockAction.ACQUIRE, ops.constant(1))
    yield
    for _, lock in locks:
        ops.use_lock(lock, LockAction.RELEASE, ops.constant(1))
