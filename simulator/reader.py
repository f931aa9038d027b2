"""Reads aie.mlir, in generic form and at the level of locks and descriptors, into a `Design`."""

from collections.abc import Callable
from typing import Any

from npuc.dialect.generic.attributes import Dense
from npuc.dialect.generic.parser import parse
from npuc.dialect.generic.tree import Operation, Value
from npuc.dialect.target import (
    DEFAULT_STACK_BYTES,
    FIRST_CORE_ROW,
    MAX_LOCK_VALUE,
    MAX_PACKET_ID,
    ROWS,
    SHIM_ROW,
    TARGETS,
    Direction,
    Tile,
)
from npuc.simulator.chains import channel_of, read_dma_programs
from npuc.simulator.design import Buffer, Core, Design, Flow, Lock, Port
from npuc.simulator.errors import DesignError, UnloweredError
from npuc.simulator.foreign.fifos import lower_fifos
from npuc.simulator.placement import UNPLACED, number_locks, place_buffers

_BUNDLES = ("Core", "DMA", "FIFO", "South", "West", "North", "East", "PLIO", "NOC", "Trace")
_DMA, _TILE_CONTROL = 1, 10
_DECLARATIONS = ("aie.buffer", "aie.lock")
_DMA_PROGRAMS = ("aie.mem", "aie.memtile_dma")
# These say nothing about what the array does.
_INERT = ("aie.tile", "aie.end", "aie.bd_chain", "arith.constant")


def read_designs(text: str) -> list[Design]:
    """Every `aie.device` of the text, in order."""
    operations = parse(text)
    while len(operations) == 1 and operations[0].name == "builtin.module":
        operations = operations[0].body
    devices = [op for op in operations if op.name == "aie.device"]
    if not devices:
        raise DesignError("the text holds no aie.device")
    outside = [op for op in operations if op.name in ("func.func", "memref.global")]
    return [_Reader(device).read(outside) for device in devices]


def read_design(text: str) -> Design:
    """The text's only device, or the one named `main`."""
    return main_design(read_designs(text))


def main_design(designs: list[Design], name: str | None = None) -> Design:
    if name is None and len(designs) == 1:
        return designs[0]
    for design in designs:
        if design.name == (name or "main"):
            return design
    callable_ones = [design for design in designs if design.sequences]
    if name is None and len(callable_ones) == 1:
        return callable_ones[0]
    names = ", ".join(design.name for design in designs)
    raise DesignError(f"no device is named {name or 'main'}; the text has {names}")


def _hoist_declarations(device: Operation) -> None:
    """Buffers and locks may be declared inside a DMA program or a core."""
    declarations = []
    for op in device.body:
        for block in op.regions[0] if op.name in (*_DMA_PROGRAMS, "aie.core") else ():
            declarations += [inner for inner in block.operations if inner.name in _DECLARATIONS]
            block.operations = [inner for inner in block.operations if inner not in declarations]
    device.body.extend(declarations)


def _apply(reader: Callable[[Operation], None], op: Operation) -> None:
    try:
        reader(op)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DesignError(f"{op.name} is malformed ({error!r})", op.line) from None


class _Reader:
    def __init__(self, device: Operation) -> None:
        self.device = device
        code = device.attributes.get("device")
        for target in TARGETS.values():
            if isinstance(code, int) and 0 <= code - target.device_code < target.columns:
                name = device.attributes.get("sym_name", "main")
                self.design = Design(name, target, code - target.device_code or target.columns)
                break
        else:
            raise DesignError(f"device {code} is neither npu1 nor npu2", device.line)
        self.tiles = self.design.tiles
        self.banks: dict[Buffer, int] = {}
        self.programs: list[tuple[Tile, Operation]] = []

    def read(self, outside: list[Operation]) -> Design:
        readers: dict[str, Callable[[Operation], None]] = {
            "aie.shim_dma_allocation": self.allocation,
            "aie.buffer": self.buffer,
            "aie.lock": self.lock,
            "aie.flow": self.flow,
            "aie.packet_flow": self.packet_flow,
            "aie.core": self.core,
            "aie.runtime_sequence": self.sequence,
            "func.func": self.symbol,
            "memref.global": self.symbol,
            **dict.fromkeys(_DMA_PROGRAMS, self.dma_program),
        }
        for op in self.device.body:
            if op.name == "aie.tile":
                _apply(self.tile, op)
            elif op.name == "aie.logical_tile":
                raise UnloweredError("aie.logical_tile needs to be placed first", op.line)
        _apply(self.object_fifos, self.device)
        _apply(_hoist_declarations, self.device)
        for op in outside + self.device.body:
            if op.name in readers:
                _apply(readers[op.name], op)
            elif op.name not in _INERT:
                raise DesignError(f"the simulator does not support {op.name}", op.line)
        _apply(self.place, self.device)
        read_dma_programs(self.design, self.programs)
        return self.design

    def tile(self, op: Operation) -> None:
        tile = Tile(op.attributes["col"], op.attributes["row"])
        if not (0 <= tile.column < self.design.columns and 0 <= tile.row < ROWS):
            raise DesignError(f"the device has no tile {tuple(tile)}", op.line)
        self.tiles[op.result] = tile

    def buffer(self, op: Operation) -> None:
        tile, type_ = self.tiles[op.operands[0]], op.result.type
        if tile.row == SHIM_ROW or type_.kind != "memref" or None in type_.shape:
            raise DesignError(f"{tile} cannot hold a buffer of type {type_}", op.line)
        initial = op.attributes.get("initial_value")
        if initial is not None and not (
            isinstance(initial, Dense) and initial.type.bytes == type_.bytes
        ):
            raise DesignError(f"the initial value does not fit {type_}", op.line)
        name = op.attributes.get("sym_name", f"of line {op.line}")
        address = op.attributes.get("address", UNPLACED)
        buffer = Buffer(tile, name, type_, address, initial.to_bytes() if initial else None)
        buffer.alignment = op.attributes.get("alignment", buffer.alignment)
        if "mem_bank" in op.attributes:
            self.banks[buffer] = op.attributes["mem_bank"]
        self.design.buffers.append(buffer)
        self.design.resources[op.result] = buffer

    def place(self, _: Operation) -> None:
        number_locks(self.design)
        place_buffers(self.design, self.banks)

    def lock(self, op: Operation) -> None:
        get = op.attributes.get
        lock = Lock(self.tiles[op.operands[0]], get("lockID", UNPLACED), get("sym_name", ""))
        lock.initial = get("init", 0)
        if not 0 <= lock.initial <= MAX_LOCK_VALUE:
            raise DesignError(f"a lock cannot start at {lock.initial}", op.line)
        self.design.locks.append(lock)
        self.design.resources[op.result] = lock

    def port(self, op: Operation, tile: Value, side: str, direction: Direction) -> Port:
        bundle, channel = op.attributes[f"{side}bundle"], op.attributes[f"{side}channel"]
        if bundle != _DMA:
            name = (*_BUNDLES, "TileControl")[bundle]
            raise DesignError(f"the simulator does not support flows at a {name} port", op.line)
        port = Port(self.tiles[tile], direction, channel)
        if not 0 <= channel < port.tile.kind.channels:
            raise DesignError(f"there is no {port}", op.line)
        return port

    def connect(self, op: Operation, flow: Flow) -> None:
        for other in self.design.flows:
            mixed = (other.packet_id is None) != (flow.packet_id is None)
            if other.source == flow.source and mixed:
                raise DesignError(f"{flow.source} has both a circuit and a packet flow", op.line)
            if other.destination == flow.destination and (mixed or flow.packet_id is None):
                raise DesignError(f"a second flow leads to {flow.destination}", op.line)
        self.design.flows.append(flow)

    def flow(self, op: Operation) -> None:
        source = self.port(op, op.operands[0], "source_", Direction.MM2S)
        destination = self.port(op, op.operands[1], "dest_", Direction.S2MM)
        self.connect(op, Flow(source, destination, keeps_header=True))

    def packet_flow(self, op: Operation) -> None:
        sources, destinations = (
            [end for end in op.body if end.name == f"aie.packet_{name}"]
            for name in ("source", "dest")
        )
        keeps_header = bool(op.attributes.get("keep_pkt_header"))
        for start in sources:
            if start.attributes["bundle"] == _TILE_CONTROL:
                self.design.token_tiles.add(self.tiles[start.operands[0]])
                continue
            source = self.port(start, start.operands[0], "", Direction.MM2S)
            for end in destinations:
                destination = self.port(end, end.operands[0], "", Direction.S2MM)
                self.connect(
                    op, Flow(source, destination, op.attributes["ID"] & MAX_PACKET_ID, keeps_header)
                )

    def core(self, op: Operation) -> None:
        tile = self.tiles[op.operands[0]]
        if tile.row < FIRST_CORE_ROW or any(core.tile == tile for core in self.design.cores):
            raise DesignError(f"{tile} cannot hold this core", op.line)
        if "elf_file" in op.attributes:
            raise DesignError("the simulator cannot run a core given as an ELF file", op.line)
        stack_bytes = op.attributes.get("stack_size", DEFAULT_STACK_BYTES)
        if not 0 <= stack_bytes <= tile.kind.memory_bytes:
            raise DesignError(f"a stack of {stack_bytes} bytes does not fit {tile}", op.line)
        self.design.cores.append(Core(tile, op, stack_bytes))

    def allocation(self, op: Operation) -> None:
        attributes = op.attributes
        direction = Direction(attributes["channel_dir"])
        port = Port(self.tiles[op.operands[0]], direction, channel_of(op))
        info = attributes.get("packet")
        packet = (info["pkt_id"], info["pkt_type"]) if info else None
        self.design.allocations[attributes["sym_name"]] = port, packet

    def object_fifos(self, device: Operation) -> None:
        self.design.has_object_fifos = any(op.name == "aie.objectfifo" for op in device.body)
        if self.design.has_object_fifos:
            lower_fifos(device, self.tiles)

    def dma_program(self, op: Operation) -> None:
        self.programs.append((self.tiles[op.operands[0]], op))

    def sequence(self, op: Operation) -> None:
        self.design.sequences[op.attributes.get("sym_name", "sequence")] = op

    def symbol(self, op: Operation) -> None:
        table: dict[str, Any] = (
            self.design.functions if op.name == "func.func" else self.design.globals
        )
        table[op.attributes["sym_name"]] = op
