"""Lowers object FIFOs to buffers, locks, flows and descriptors.

Depths, channels and the choice between shared memory and DMA follow mlir-aie's lowering. Each end
of a FIFO is one buffer that holds all its objects, and a core finds its place there at run time.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any

from npuc.dialect.generic.attributes import Dense
from npuc.dialect.generic.tree import DYNAMIC, Block, Operation, Type, Value, parse_type
from npuc.dialect.rounding import round_up
from npuc.dialect.target import FIRST_CORE_ROW, MEMTILE_ROW, SHIM_ROW, Direction, Tile
from npuc.simulator.design import ACQUIRE_AT_LEAST, CORE_REACH, RELEASE
from npuc.simulator.errors import DesignError
from npuc.simulator.foreign.building import Builder
from npuc.simulator.transfers import number_pairs

_REFUSED = ("plio", "disable_synchronization", "aie_stream", "iter_count", "consumerElemType")
_OBJECT_ALIGNMENT = 64
_HELD, _OLDEST = 0, 1  # A core's two words of state for each end.
_PRODUCER = 0  # Ends are numbered from the producer, through the consumers.


@dataclass
class _Ring:
    """The objects at one end. A join or a split cuts each into parts with their own locks."""

    buffer: Value
    depth: int
    pitch: int  # In elements, like the bounds of the parts.
    bounds: list[int]
    free: list[Value]
    full: list[Value]


@dataclass
class _Fifo:
    op: Operation
    name: str
    type: Type
    # For each end that is no shim, its ring and the parts of that which it moves.
    ends: dict[int, tuple[_Ring, Sequence[int]]] = field(default_factory=dict)


def lower_fifos(device: Operation, tiles: Mapping[Value, Tile]) -> None:
    """Rewrites the device in place."""
    _Lowering(device, tiles).run()


class _Lowering:
    def __init__(self, device: Operation, tiles: Mapping[Value, Tile]) -> None:
        self.device, self.tiles = device, tiles
        self.fifos: dict[str, _Fifo] = {}
        self.added: list[Operation] = []
        self.cores = [op for op in device.body if op.name == "aie.core"]
        self.channels: dict[tuple[Tile, Direction], set[int]] = defaultdict(set)
        self.states: dict[tuple[str, Value, int], Value] = {}
        self.acquires: dict[Value, Operation] = {}

    def run(self) -> None:
        body = self.device.body
        for op in body:
            if op.name == "aie.objectfifo":
                self.declare(op)
            elif op.name == "aie.flow":
                source, destination = (self.tiles[operand] for operand in op.operands)
                self.channels[source, Direction.MM2S].add(op.attributes["source_channel"])
                self.channels[destination, Direction.S2MM].add(op.attributes["dest_channel"])
        for op in body:
            if op.name == "aie.objectfifo.link":
                self.link(op)
        for fifo in self.fifos.values():
            self.connect(fifo)
        for core in self.cores:
            for op in list(core.walk()):
                for block in (block for region in op.regions for block in region):
                    block.operations = list(self.rewrite(core, block.operations))
        gone = ("aie.objectfifo", "aie.objectfifo.link")
        body[:] = [op for op in body if op.name not in gone] + self.added

    def declare(self, op: Operation) -> None:
        for name in _REFUSED:
            if op.attributes.get(name, False) is not False:
                raise DesignError(f"the simulator does not support a FIFO's {name}", op.line)
        type_ = parse_type(op.attributes["elemType"].partition("<")[2][:-1])
        self.fifos[op.attributes["sym_name"]] = _Fifo(op, op.attributes["sym_name"], type_)

    def end_at(self, fifo: _Fifo, tile: Value, produces: bool) -> int:
        ends = [
            end
            for end, place in enumerate(fifo.op.operands)
            if self.tiles[place] == self.tiles[tile] and (end == _PRODUCER) == produces
        ]
        if not ends:
            role = "producer" if produces else "consumer"
            raise DesignError(f"{self.tiles[tile]} is no {role} of {fifo.name}", fifo.op.line)
        return ends[0]

    def depth(self, fifo: _Fifo, end: int, shared: bool = False) -> int:
        """With one depth for all ends, a core gets one object more than it ever holds."""
        depths, tile = fifo.op.attributes["elemNumber"], fifo.op.operands[end]
        if isinstance(depths, tuple):
            return int(depths[end])
        held = [
            op.attributes["size"]
            for core in self.cores
            if core.operands[0] is tile
            for op in core.walk()
            if op.name == "aie.objectfifo.acquire" and op.attributes["objFifo_name"] == fifo.name
        ]
        if shared or not held or max(held) == depths == 1 or "initValues" in fifo.op.attributes:
            return int(depths)
        return int(max(held)) + 1

    def ring(self, fifo: _Fifo, end: int, depth: int, offsets: Sequence[int] = (0,)) -> _Ring:
        b, tile, type_ = Builder(self.added, fifo.op.line), fifo.op.operands[end], fifo.type
        if depth < 1:
            raise DesignError(f"{fifo.name} has no room in {self.tiles[tile]}", fifo.op.line)
        pitch = round_up(type_.bytes, _OBJECT_ALIGNMENT) // type_.element_bytes
        whole = parse_type(f"memref<{depth * pitch}x{type_.element}>")
        name = fifo.name if end == _PRODUCER else f"{fifo.name}_cons"
        attributes: dict[str, Any] = {"sym_name": name, "alignment": _OBJECT_ALIGNMENT}
        initial = fifo.op.attributes.get("initValues", ()) if end == _PRODUCER else ()
        if initial:
            patterns = [bits for each in initial for bits in (*each.patterns, *[0] * pitch)[:pitch]]
            patterns += [0] * (whole.count - len(patterns))
            attributes["initial_value"] = Dense(whole, tuple(patterns))
        free, full = (
            [
                b.value("aie.lock", [tile], "index", init=value, sym_name=f"{name}_{role}")
                for _ in offsets
            ]
            for role, value in (("free", depth - len(initial)), ("full", len(initial)))
        )
        buffer = b.value("aie.buffer", [tile], whole.text, **attributes)
        return _Ring(buffer, depth, pitch, [*offsets, type_.count], free, full)

    def link(self, op: Operation) -> None:
        """The FIFOs share the ring of the one with the largest objects."""
        sources, sinks = (
            [self.fifos[n] for n in op.attributes[k]] for k in ("fifoIns", "fifoOuts")
        )
        tile = sinks[0].op.operands[_PRODUCER]
        ends = [(fifo, self.end_at(fifo, tile, False)) for fifo in sources]
        ends += [(fifo, _PRODUCER) for fifo in sinks]
        owner, end = max(ends, key=lambda pair: pair[0].type.bytes)
        if len(ends) == 2 and "padDimensions" in sinks[0].op.attributes:
            owner, end = ends[0]
        offsets = op.attributes["src_offsets"] or op.attributes["dst_offsets"] or (0,)
        if len(offsets) != len(ends) - 1 or list(offsets) != sorted(offsets):
            raise DesignError("a link needs one rising offset for each part", op.line)
        ring = self.ring(owner, end, self.depth(owner, end), offsets)
        for group in (ends[: len(sources)], ends[len(sources) :]):
            for part, (fifo, end) in enumerate(group):
                fifo.ends[end] = ring, [part] if len(group) > 1 else range(len(offsets))

    def shared_end(self, fifo: _Fifo) -> int | None:
        """The end whose memory both cores reach, if the FIFO needs no DMA."""
        tiles, get = [self.tiles[operand] for operand in fifo.op.operands], fifo.op.attributes.get
        shaped = number_pairs(
            get("dimensionsToStream", "") + get("dimensionsFromStreamPerConsumer", "")
        )
        if len(tiles) != 2 or shaped or fifo.ends or get("via_DMA") or get("repeat_count"):
            return None
        for end, (home, other) in enumerate((tiles, tiles[::-1])):
            step = (home.column - other.column, home.row - other.row)
            if step in CORE_REACH and min(home.row, other.row) >= FIRST_CORE_ROW:
                return end
        return None

    def channel(self, tile: Value, direction: Direction, pinned: int | None) -> int:
        used = self.channels[self.tiles[tile], direction]
        if pinned is None or pinned < 0:
            pinned = next(number for number in count() if number not in used)
        used.add(pinned)
        return pinned

    def connect(self, fifo: _Fifo) -> None:
        op, b = fifo.op, Builder(self.added, fifo.op.line)
        if (home := self.shared_end(fifo)) is not None:
            ring = self.ring(fifo, home, self.depth(fifo, _PRODUCER, shared=True))
            fifo.ends = dict.fromkeys((0, 1), (ring, [0]))
            return
        get = op.attributes.get
        shapes = re.findall(r"\[([^\[\]]*)\]", get("dimensionsFromStreamPerConsumer", ""))
        pinned = [get("prod_dma_channel"), *get("cons_dma_channels", [None] * len(op.operands))]
        channels = []
        for end, tile in enumerate(op.operands):
            direction = Direction.MM2S if end == _PRODUCER else Direction.S2MM
            channels.append(self.channel(tile, direction, pinned[end]))
            port = {"channel_dir": direction, "channel_index": channels[-1]}
            if end != _PRODUCER:
                bundles = {"source_bundle": 1, "dest_bundle": 1}
                numbers = {"source_channel": channels[0], "dest_channel": channels[-1]}
                b.add("aie.flow", [op.operands[0], tile], **bundles, **numbers)
            if self.tiles[tile].row == SHIM_ROW:
                b.add("aie.shim_dma_allocation", [tile], sym_name=fifo.name, **port)
                continue
            if end not in fifo.ends:
                fifo.ends[end] = self.ring(fifo, end, self.depth(fifo, end)), [0]
            shape = get("dimensionsToStream", "") if end == _PRODUCER else [*shapes, ""][end - 1]
            program = Builder([], op.line)
            chain = program.add("aie.dma", [], pad_value=get("padValue", 0), **port)
            chain.regions = [[block] for block in self.descriptors(fifo, end, shape)]
            name = "aie.memtile_dma" if self.tiles[tile].row == MEMTILE_ROW else "aie.mem"
            b.add(name, [tile]).regions = [[Block([], program.operations)]]

    def descriptors(self, fifo: _Fifo, end: int, shape: str) -> Iterator[Block]:
        (ring, parts), sends, get = fifo.ends[end], end == _PRODUCER, fifo.op.attributes.get
        dimensions, repeats = number_pairs(shape), get("repeat_count", 1) if sends else 1
        for slot in range(ring.depth):
            for repeat in range(repeats):
                for part in parts:
                    start, stop = list(pairwise(ring.bounds))[part]
                    attributes = {
                        "operandSegmentSizes": (1, 0, 0, 0, 0),
                        "static_offset": slot * ring.pitch + start,
                        "static_len": stop - start,
                        "static_sizes": [size for size, _ in dimensions],
                        "static_strides": [stride for _, stride in dimensions],
                    }
                    if sends and get("padDimensions"):
                        attributes["pad_dimensions"] = get("padDimensions")
                        attributes["static_len"] = fifo.type.count
                    b = Builder([], fifo.op.line)
                    first, then = (ring.full, ring.free) if sends else (ring.free, ring.full)
                    if repeat == 0:
                        b.add("aie.use_lock", [first[part], b.constant(1)], action=ACQUIRE_AT_LEAST)
                    b.add("aie.dma_bd", [ring.buffer], **attributes)
                    if repeat == repeats - 1:
                        b.add("aie.use_lock", [then[part], b.constant(1)], action=RELEASE)
                    yield Block([], b.operations)

    def rewrite(self, core: Operation, operations: list[Operation]) -> Iterator[Operation]:
        for op in operations:
            b = Builder([], op.line)
            if op.name == "aie.objectfifo.subview.access":
                self.access(b, core, op)
            elif op.name in ("aie.objectfifo.acquire", "aie.objectfifo.release"):
                self.exchange(b, core, op)
            yield from b.operations or [op]

    def end_of(self, core: Operation, op: Operation) -> tuple[_Ring, Value]:
        """The ring that an acquire or a release means, and the core's state for it."""
        fifo, tile = self.fifos[op.attributes["objFifo_name"]], core.operands[0]
        end = self.end_at(fifo, tile, op.attributes["port"] == _PRODUCER)
        if (fifo.name, tile, end) not in self.states:
            type_ = parse_type("memref<2xi32>")
            self.states[fifo.name, tile, end] = Builder(self.added, op.line).value(
                "aie.buffer",
                [tile],
                type_.text,
                sym_name=f"{fifo.name}_state",
                initial_value=Dense(type_, (0, 0)),
            )
        return fifo.ends[end][0], self.states[fifo.name, tile, end]

    def exchange(self, b: Builder, core: Operation, op: Operation) -> None:
        """An acquire asks only for the objects that the core does not hold yet."""
        ring, state = self.end_of(core, op)
        held_at, oldest_at = (b.constant(word, "index") for word in (_HELD, _OLDEST))
        held, oldest = (b.value("memref.load", [state, at], "i32") for at in (held_at, oldest_at))
        size = b.constant(op.attributes["size"])
        produces = op.attributes["port"] == _PRODUCER
        taken, given = (ring.free, ring.full) if produces else (ring.full, ring.free)
        if op.name.endswith("acquire"):
            total = b.arith("maxsi", held, size)
            b.add("aie.use_lock", [taken[0], b.arith("subi", total, held)], action=ACQUIRE_AT_LEAST)
            b.add("memref.store", [total, state, held_at])
            b.redefine(op.result, b.value("arith.index_cast", [oldest], "index"))
            self.acquires[op.result] = op
        else:
            b.add("aie.use_lock", [given[0], size], action=RELEASE)
            b.add("memref.store", [b.arith("subi", held, size), state, held_at])
            following = b.arith("remui", b.arith("addi", oldest, size), b.constant(ring.depth))
            b.add("memref.store", [following, state, oldest_at])

    def access(self, b: Builder, core: Operation, op: Operation) -> None:
        ring, _ = self.end_of(core, self.acquires[op.operands[0]])
        depth, pitch, step = (
            b.constant(number, "index")
            for number in (ring.depth, ring.pitch, op.attributes["index"])
        )
        offset = b.arith(
            "muli", b.arith("remui", b.arith("addi", op.operands[0], step), depth), pitch
        )
        sizes = op.result.type.sizes
        view = b.value(
            "memref.reinterpret_cast",
            [ring.buffer, offset],
            op.result.type.text,
            operandSegmentSizes=(1, 1, 0, 0),
            static_offsets=(DYNAMIC,),
            static_sizes=sizes,
            static_strides=tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))),
        )
        b.redefine(op.result, view)
