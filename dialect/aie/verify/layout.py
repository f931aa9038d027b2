"""Rules for tiles, buffers and routes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from npuc.dialect.aie import ops
from npuc.dialect.aie.verify.design import Buffer, Design, Port, integer
from npuc.dialect.mlir import ir
from npuc.dialect.target import (
    CORE,
    MAX_HOST_BUFFERS,
    MAX_PACKET_ID,
    ROWS,
    STREAMS_DOWN,
    STREAMS_UP,
    WORD,
    Direction,
    Tile,
)


def columns_of(design: Design) -> int:
    """A device code is the target's for the whole array, and that plus n for n columns."""
    return integer(design.device, "device") - design.target.device_code or design.target.columns


def check_tiles(design: Design) -> Iterator[str]:
    target, columns = design.target, columns_of(design)
    if not 0 <= integer(design.device, "device") - target.device_code < target.columns:
        yield f"the aie.device is not an {target.name}"
        return
    for tile, count in Counter(design.tiles.values()).items():
        if not (0 <= tile.column < columns and 0 <= tile.row < ROWS):
            yield f"{tile} lies outside the {columns} columns and {ROWS} rows of the device"
        if count > 1:
            yield f"{tile} is declared {count} times"
    for core in design.cores:
        if core.tile.kind is not CORE:
            yield f"{core.tile} has no core to run an aie.core"


def check_buffers(design: Design) -> Iterator[str]:
    spans: dict[Tile, list[tuple[int, int, str]]] = defaultdict(list)
    for core in design.cores:
        spans[core.tile].append((0, core.stack_bytes, f"the stack of {core.tile}"))
    for buffer in design.buffers.values():
        if buffer.address is None:
            yield f"{buffer} has no address, and mlir-aie's allocator may misalign it"
            continue
        yield from _check_place(buffer, buffer.address, design)
        spans[buffer.tile].append((buffer.address, buffer.address + buffer.size, str(buffer)))
    for taken in spans.values():
        for (_, end, first), (start, _, second) in pairwise(sorted(taken)):
            if start < end:
                yield f"{second} overlaps {first} by {end - start} bytes"


def _check_place(buffer: Buffer, address: int, design: Design) -> Iterator[str]:
    kind = buffer.tile.kind
    if address < 0 or address + buffer.size > kind.memory_bytes:
        yield f"{buffer} ends at {address + buffer.size}, past its tile's {kind.memory_bytes} bytes"
    alignment = design.target.vector_alignment if kind is CORE else WORD
    if address % alignment:
        yield f"{buffer} at {address} is not aligned to {alignment} bytes"


def free_bytes(design: Design, tile: Tile, stack_bytes: int) -> int:
    """The largest gap in a core's memory: the linker puts the program's constants there."""
    own = [b for b in design.buffers.values() if b.tile == tile]
    spans = [(b.address, b.address + b.size) for b in own if b.address is not None]
    spans += [(0, stack_bytes), (CORE.memory_bytes, CORE.memory_bytes)]
    return max(0, *(start - end for (_, end), (start, _) in pairwise(sorted(spans))))


def circuits(design: Design) -> list[tuple[Port, Port]]:
    """The source and the sink of each flow from a DMA channel to another."""
    return [
        (
            Port(design.tile_of(op, 0), Direction.MM2S, integer(op, "source_channel")),
            Port(design.tile_of(op, 1), Direction.S2MM, integer(op, "dest_channel")),
        )
        for op in design.named("aie.flow")
        if integer(op, "source_bundle") == integer(op, "dest_bundle") == ops.DMA_BUNDLE
    ]


def routed_ports(design: Design) -> set[Port]:
    """Every DMA channel that is an end of a circuit or of a packet flow."""

    def port(op: ir.Operation, operand: int, prefix: str, direction: Direction) -> list[Port]:
        if integer(op, f"{prefix}bundle") != ops.DMA_BUNDLE:
            return []
        return [Port(design.tile_of(op, operand), direction, integer(op, f"{prefix}channel"))]

    ends = {"aie.packet_source": Direction.MM2S, "aie.packet_dest": Direction.S2MM}
    ports = []
    for op in design.named("aie.flow"):
        ports += port(op, 0, "source_", Direction.MM2S) + port(op, 1, "dest_", Direction.S2MM)
    for op in (op for flow in design.named("aie.packet_flow") for op in ops.children(flow)):
        ports += port(op, 0, "", ends[op.name]) if op.name in ends else []
    return set(ports)


def check_routes(design: Design) -> Iterator[str]:
    for port in sorted(routed_ports(design)):
        if not 0 <= port.channel < port.tile.kind.channels:
            yield f"a flow uses {port}, but the tile has {port.tile.kind.channels} channels"
    flows = set(circuits(design))
    for sink, count in Counter(sink for _, sink in flows).items():
        if count > 1:
            yield f"{count} circuits end in {sink}"
    for row in range(1, ROWS):  # A broadcast holds one port, however many sinks it has.
        up = {source for source, sink in flows if source.tile.row < row <= sink.tile.row}
        down = {source for source, sink in flows if sink.tile.row < row <= source.tile.row}
        for way, streams, ports in (("up", up, STREAMS_UP), ("down", down, STREAMS_DOWN)):
            if (count := len(streams)) > (room := ports * columns_of(design)):
                yield f"{count} streams go {way} between rows {row - 1} and {row}; {room} fit"
    for op in design.named("aie.packet_flow"):
        if not 0 <= integer(op, "ID") <= MAX_PACKET_ID:
            yield f"packet id {integer(op, 'ID')} is outside 0 to {MAX_PACKET_ID}"
    for op in design.named("aie.cascade_flow"):
        start, end = design.tile_of(op, 0), design.tile_of(op, 1)
        step = (end.column - start.column, end.row - start.row)
        if step not in ((1, 0), (0, -1)) or not start.kind is end.kind is CORE:
            yield f"a cascade goes to the core east or south only, not from {start} to {end}"


def check_sequences(design: Design) -> Iterator[str]:
    """What the text of a sequence shows. `runtime.stream.check` checks npuc's own streams."""
    words = {buffer.name: buffer.size // WORD for buffer in design.buffers.values()}
    for sequence in design.named("aie.runtime_sequence"):
        count = len(sequence.regions[0].blocks[0].arguments)
        if count > MAX_HOST_BUFFERS:
            yield f"the sequence takes {count} host buffers, but a call may pass {MAX_HOST_BUFFERS}"
        for op in ops.walk(sequence):
            if op.name == "aiex.npu.rtp_write":
                name, index = ops.symbol(op, "buffer"), integer(op, "index")
                if index >= words.get(name, 0):
                    yield f"rtp_write to word {index} of {name}, which has {words.get(name, 0)}"
