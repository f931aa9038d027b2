"""Lays a design and a machine's parameters out as the event engine's records."""

import math
from collections import defaultdict
from itertools import product

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.generic.tree import Value
from npuc.dialect.machines import DDR_CHANNEL_SHARE, DDR_CHANNELS, Machine
from npuc.dialect.target import ROWS, WORD, Direction, Tile
from npuc.simulator.arena import Arena, R
from npuc.simulator.design import Buffer, Design, Port
from npuc.simulator.engine.decoding import RUNS_SHIFT
from npuc.simulator.engine.state import FIFO_WORDS
from npuc.simulator.image import lay_layout
from npuc.simulator.native.records import FIELD_BYTES, I64, U8, U32, Table
from npuc.simulator.registers import DESCRIPTOR_PITCH, LAYOUTS, Field, pack_descriptor
from npuc.simulator.timing.cores.emitter import LARGEST_ACCESS
from npuc.simulator.timing.cores.program import Program
from npuc.simulator.timing.events import ddr, state

MOST_SPANS = 1 << 20


def ticks(seconds: float) -> int:
    """Rounded up, so that no rate exceeds the machine's."""
    return math.ceil(seconds * state.SECOND)


class Image:
    """The array just after its configuration is loaded. All memory starts as zeros."""

    def __init__(self, design: Design, program: Program, machine: Machine) -> None:
        self.design, self.program, self.arena = design, program, Arena()
        self.model = self.arena.new(state.Model)
        self.places = [Tile(*place) for place in product(range(design.columns), range(ROWS))]
        self.ports = [
            Port(place, direction, number)
            for place in self.places
            for direction, number in product(Direction, range(place.kind.channels))
        ]
        # The agents are numbered in this order: the processor, the channels, the cores.
        self.channels = self.arena.table(state.Channel, len(self.ports))
        self.cores = self.arena.table(state.Core, len(design.cores))
        self._enlist(self.channels, state.Kind.CHANNEL, 1, len(self.ports))
        self._enlist(self.cores, state.Kind.CORE, 1 + len(self.ports), len(design.cores))
        self._numbers = {port: number for number, port in enumerate(self.ports)}
        self.servers = ddr.SHARED_SERVERS + design.columns
        self.tiles: dict[Tile, state.TileState] = {}
        self._lay_model(machine)
        self._lay_tiles()
        self._lay_channels()
        self._lay_cores()
        self._configure()

    def channel(self, port: Port) -> state.Channel:
        return self.channels[self._numbers[port]]

    def spanned_bytes(self, place: Tile) -> int:
        """How much of a tile's memory its descriptors have reached."""
        tile = self.tiles[place]
        used = self.arena.view(tile.used.address, tile.words // state.GRANULE_WORDS)
        return int(np.count_nonzero(used)) * state.GRANULE_WORDS * WORD

    def keep_timeline(self, gap_seconds: float) -> None:
        room = MOST_SPANS + 1 + len(self.ports) + len(self.design.cores)
        self.model.spans = Table(self.arena.scratch(room * state.Span.SIZE), state.Span)
        self.model.span_limit, self.model.span_gap = MOST_SPANS, ticks(gap_seconds)

    def timeline(self) -> Array:
        """Rows of (agent, start, end)."""
        spans = self.arena.view(self.model.spans.address, self.model.span_count * state.Span.SIZE)
        return spans.view(np.int64).reshape(-1, 3).copy()

    def _enlist(self, agents: Table[R], kind: state.Kind, first: int, count: int) -> None:
        if count:
            self.arena.column(agents, count, "model")[:] = self.model.address
            self.arena.column(agents, count, "kind")[:] = kind
            self.arena.column(agents, count, "index")[:] = range(first, first + count)

    def _give_each(self, table: Table[R], count: int, name: str, size: int) -> None:
        """Points a field of every record at zeroed memory of its own."""
        first = self.arena.state(count * size)
        self.arena.column(table, count, name)[:] = first + np.arange(count) * size

    def _lay_model(self, machine: Machine) -> None:
        arena, model, generation = self.arena, self.model, machine.generation
        model.model, model.columns, model.rows = model, self.design.columns, ROWS
        model.events = arena.numbers([0, 0] * (2 + len(self.ports) + len(self.design.cores)))
        model.staging = U32(arena.state(state.CHUNK_WORDS * WORD))
        model.cycle_time = ticks(1 / machine.clock_hertz)
        model.word_time = ticks(WORD / generation.stream_bytes / machine.clock_hertz)
        model.write_time = ticks(generation.write_seconds)
        model.block_word_time = ticks(generation.word_seconds)
        model.patch_time = ticks(generation.patch_seconds)
        latencies = (generation.write_latency_seconds, generation.read_latency_seconds)
        model.latencies = arena.numbers([ticks(seconds) for seconds in latencies])
        model.ddr, model.ddr_bytes = arena.table(state.Server, self.servers), arena.numbers([0, 0])
        rates = generation.column_port_bytes or (math.inf, math.inf)
        model.port_byte_times = arena.numbers([ticks(1 / r / machine.clock_hertz) for r in rates])
        each_way = [
            machine.ddr_bandwidth * share for share in (1, *[DDR_CHANNEL_SHARE] * DDR_CHANNELS)
        ]
        for number, bandwidth in enumerate([machine.ddr_combined_bandwidth, *each_way, *each_way]):
            model.ddr[number].byte_time = ticks(1 / bandwidth)

    def _lay_tiles(self) -> None:
        arena = self.arena
        self.model.tiles = tiles = arena.table(state.TileState, len(self.places))
        layouts = {kind: lay_layout(arena, kind) for kind in LAYOUTS}
        for number, place in enumerate(self.places):
            tile, kind = self.tiles.setdefault(place, tiles[number]), place.kind
            tile.row, tile.layout, tile.words = place.row, layouts[kind], kind.memory_bytes // WORD
            tile.data = U32(arena.scratch(kind.memory_bytes))
            tile.control = U8(arena.state(tile.words // state.GRANULE_WORDS))
            tile.used = U8(arena.state(tile.words // state.GRANULE_WORDS))
            tile.locks = arena.table(state.Lock, kind.locks)
            tile.descriptors = descriptors = arena.table(state.Descriptor, kind.descriptors)
            self._give_each(descriptors, kind.descriptors, "words", DESCRIPTOR_PITCH)
            self._give_each(descriptors, kind.descriptors, "fields", len(Field) * FIELD_BYTES)
            tile.channels = Table(
                self.channel(Port(place, Direction.S2MM, 0)).address, state.Channel
            )
            tile.west = self.tiles.get(Tile(place.column - 1, place.row), tile)
            tile.west.east = tile.east = tile
            tile.port = self.model.ddr[ddr.SHARED_SERVERS + place.column]
            tile.port.byte_time = 1

    def _lay_channels(self) -> None:
        arena, count = self.arena, len(self.ports)
        self._give_each(self.channels, count, "tasks", state.TASK_RING * FIELD_BYTES)
        self._give_each(self.channels, count, "tokens", state.Lock.SIZE)
        self._give_each(self.channels, count, "fifo", 2 * FIFO_WORDS * WORD)
        self._give_each(self.channels, count, "routes", FIELD_BYTES)
        self._give_each(self.channels, count, "senders", FIELD_BYTES)
        arena.column(self.channels, count, "tile")[:] = [
            self.tiles[p.tile].address for p in self.ports
        ]
        arena.column(self.channels, count, "sends")[:] = [port.direction for port in self.ports]
        routes: dict[Port, list[state.Route]] = defaultdict(list)
        senders: dict[Port, list[state.Channel]] = defaultdict(list)
        for flow in dict.fromkeys(self.design.flows):
            route = arena.new(state.Route)
            route.receiver, route.keeps_header = self.channel(flow.destination), flow.keeps_header
            route.packet = -1 if flow.packet_id is None else flow.packet_id
            routes[flow.source].append(route)
            senders[flow.destination].append(self.channel(flow.source))
        for port, found in routes.items():
            self.channel(port).routes = arena.chain(state.Route, found)
        for port, channels in senders.items():
            self.channel(port).senders = arena.chain(state.Channel, channels)

    def _lay_cores(self) -> None:
        arena, program, cores = self.arena, self.program, self.design.cores
        accounts = arena.numbers([0] * len(program.accounts) * len(cores))
        size = FIELD_BYTES * len(program.accounts) * len(cores)
        self.accounts = arena.view(accounts.address, size).view(np.int64)
        self.accounts = self.accounts.reshape(len(cores), len(program.accounts))
        scratches = [arena.scratch(len(program.scratch)) for _ in cores]
        lowest, highest = self.model.tiles[0].data.address, arena.scratch(LARGEST_ACCESS)
        for number, code in enumerate(program.cores.values()):
            record = self.cores[number]
            record.code, record.request = code.address, state.Request.NOTHING
            inputs = [self._input(value) for value in code.inputs]
            record.frame = arena.numbers(inputs, code.frame_size * FIELD_BYTES)
            record.lowest, record.reach, record.scratch = (
                lowest,
                highest - lowest,
                scratches[number],
            )
            record.accounts = I64(accounts.at(number * len(program.accounts)).address)
            self._write(scratches[number], program.scratch)

    def _input(self, value: Value) -> int:
        resource = self.design.resources.get(value)
        if resource is None:
            return value.constant or 0
        if isinstance(resource, Buffer):
            return self.tiles[resource.tile].data.address + resource.address
        return self.design.locks.index(resource)

    def _write(self, address: int, data: bytes) -> None:
        self.arena.view(address, len(data))[:] = np.frombuffer(data, np.uint8)

    def _configure(self) -> None:
        design = self.design
        locks = [self.tiles[lock.tile].locks[lock.id] for lock in design.locks]
        for lock, record in zip(design.locks, locks, strict=True):
            record.value = lock.initial
        addresses = [record.address for record in (*locks, self.arena.new(state.Lock))]
        self.model.locks, self.model.lock_count = self.arena.numbers(addresses), len(addresses)
        for buffer in design.buffers:
            self._write(
                self.tiles[buffer.tile].data.address + buffer.address, buffer.initial or b""
            )
        for (place, number), descriptor in design.descriptors.items():
            words = np.array(pack_descriptor(descriptor, place.kind), np.uint32)
            self._write(self.tiles[place].descriptors[number].words.address, words.tobytes())
        for task in design.tasks:
            channel = self.channel(task.port)
            word = task.descriptor | task.runs - 1 << RUNS_SHIFT
            channel.tasks[channel.pushed % state.TASK_RING] = word
            channel.pushed += 1
