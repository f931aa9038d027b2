"""Lays a design out as the engine's records, ready to be loaded any number of times."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations, product

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.rounding import ceil_div
from npuc.dialect.target import (
    CORE_ROWS,
    FIRST_CORE_ROW,
    MEMTILE,
    MEMTILE_ROW,
    ROWS,
    SHIM_ROW,
    WORD,
    Direction,
    Tile,
    TileKind,
)
from npuc.simulator.arena import Arena
from npuc.simulator.clock_layout import CORE_LANE, IDLE_LANE, ClockLayout
from npuc.simulator.cores.program import CoreCode, Program
from npuc.simulator.design import Buffer, Core, Design, Lock, Port
from npuc.simulator.engine import state
from npuc.simulator.engine.descriptors import FIELDS
from npuc.simulator.host import mark_bits
from npuc.simulator.native.records import FIELD_BYTES, I64, U8, U32, Table
from npuc.simulator.registers import DESCRIPTOR_PITCH, ENABLE, LAYOUTS, Field, pack_descriptor

MAX_BUFFERS = 64
# Accesses that a channel's log keeps. An older one can no longer be found in a race.
_LOG_ENTRIES = {"shim": 1024, "memtile": 64, "core": 8}
_BITS = 8 * WORD  # Bytes of memory for each byte of its shadow.


def lay_layout(arena: Arena, kind: TileKind) -> state.Layout:
    source, layout = LAYOUTS[kind], arena.new(state.Layout)
    layout.descriptors, layout.descriptor_count = source.descriptors, kind.descriptors
    layout.descriptor_words = source.descriptor_words
    layout.receivers, layout.senders = source.channels
    layout.channel_count = kind.channels
    layout.locks, layout.lock_count = source.locks, kind.locks
    layout.own_memory, layout.own_locks = source.own_memory, source.own_locks
    places = [source.fields.get(name, (0, -1, 0)) for name in Field]
    triples = [(word, low, (1 << high - low + 1) - 1) for word, high, low in places]
    layout.fields = arena.numbers([number for triple in triples for number in triple])
    return layout


class Image:
    """The records of one configuration. They are valid while it is the one in the arena."""

    def __init__(self, arena: Arena, design: Design, program: Program) -> None:
        self.arena, self.design, self.program = arena, design, program
        arena.clear()
        self.machine = arena.new(state.Machine)
        self.tiles: dict[Tile, state.TileState] = {}
        self.channels: dict[Port, state.Channel] = {}
        self.cores: dict[Core, state.Core] = {}
        self.memories: list[tuple[int, int, int]] = []  # Data, shadow and size.
        self.stamps: list[tuple[int, int]] = []
        self.agents: list[state.Agent] = []

        ports = {port for flow in design.flows for port in (flow.source, flow.destination)}
        self.connected = sorted(ports)
        self._clocks = ClockLayout(arena, self.machine, program, ports, len(design.flows))
        self._no_watches = arena.chain(state.Watch, [])
        self._lay_machine()
        self._lay_tiles()
        self._lay_flows()
        self._lay_cores()
        self.machine.agents = arena.chain(state.Agent, self.agents)
        self.saved = arena.save()

    def load(self, kept: Sequence[Array]) -> None:
        """Puts the array in the state that follows a load, before any task has started."""
        arena = self.arena
        arena.restore(self.saved)
        for data, written, size in self.memories:
            arena.view(data, size).view(np.uint32)[:] = state.POISON
            arena.view(written, size // _BITS)[:] = 0
        self.clear_stamps()
        arena.view(self.machine.snapshots.address, self._clocks.wide_bytes)[:] = 0
        for part, contents in zip(self.memtile_contents(), kept, strict=False):
            part[:] = contents
        for buffer in self.design.buffers:
            if buffer.initial:
                tile = self.tiles[buffer.tile]
                place = arena.view(tile.data.address + buffer.address, len(buffer.initial))
                place[:] = np.frombuffer(buffer.initial, np.uint8)
                shadow = arena.view(tile.written.address, tile.words // 8)
                mark_bits(shadow, buffer.address // WORD, ceil_div(buffer.end, WORD), True)

    def memtile_contents(self) -> list[Array]:
        """Views of each memtile's data and shadow."""
        return [
            part
            for data, written, size in self.memories
            if size == MEMTILE.memory_bytes
            for part in (self.arena.view(data, size), self.arena.view(written, size // _BITS))
        ]

    def clear_stamps(self) -> None:
        for address, size in self.stamps:
            self.arena.view(address, size)[:] = 0

    def lock(self, lock: Lock) -> state.Lock:
        return self.tiles[lock.tile].locks[lock.id]

    def offset_of(self, tile: Tile, core: Core) -> int:
        """Where a core sees a tile's memory."""
        return self.tiles[tile].data.address - self.tiles[core.tile].data.address

    def _enlist(self, agent: state.Agent, kind: state.Kind) -> None:
        agent.machine, agent.kind = self.machine, kind
        self.agents.append(agent)

    def _locks(self, count: int, place: Tile | None = None) -> Table[state.Lock]:
        arena, steps = self.arena, np.arange(count) * state.HISTORY
        locks = arena.table(state.Lock, count)
        if place in self._clocks.groups:
            arena.column(locks, count, "group")[:] = self._clocks.groups[place].address
            size = state.NARROW_WORDS * WORD
            clocks = self._clocks.narrow(count * state.HISTORY).address
        else:
            size = self._clocks.wide_bytes
            clocks = arena.scratch(count * state.HISTORY * size)
        arena.column(locks, count, "clocks")[:] = clocks + steps * size
        return locks

    def _start_log(self, log: state.Log, agent: state.Agent, entries: int) -> None:
        log.agent, log.mask, log.watches = agent, entries - 1, self._no_watches
        log.entries = Table(self.arena.scratch(entries * state.Access.SIZE), state.Access)

    def _lay_machine(self) -> None:
        arena, machine = self.arena, self.machine
        self._enlist(machine, state.Kind.STREAM)
        machine.columns, machine.rows = self.design.columns, ROWS
        machine.deferred = I64(arena.state(state.DEFERRED_RING * FIELD_BYTES))
        machine.buffers = arena.table(state.Memory, MAX_BUFFERS)
        machine.ddr_words = arena.numbers([0] * self.design.columns)
        machine.staging = U32(arena.scratch(state.CHUNK_WORDS * WORD + _BITS))
        shadow_bytes = state.CHUNK_WORDS // 8 + 2 * FIELD_BYTES
        machine.staging_written = U8(arena.scratch(shadow_bytes))
        machine.all_written = U8(arena.numbers([-1] * (shadow_bytes // FIELD_BYTES)).address)

    def _lay_tiles(self) -> None:
        arena, design = self.arena, self.design
        places = [Tile(*place) for place in product(range(design.columns), range(ROWS))]
        self.machine.tiles = tiles = arena.table(state.TileState, len(places))
        layouts = {kind: lay_layout(arena, kind) for kind in LAYOUTS}
        core_bytes = design.columns * CORE_ROWS * state.TILE_PITCH
        data, written = arena.scratch(core_bytes), arena.scratch(core_bytes // _BITS)
        for number, place in enumerate(places):
            tile = self.tiles[place] = tiles[number]
            size = place.kind.memory_bytes
            tile.row, tile.layout, tile.words = place.row, layouts[place.kind], size // WORD
            if place.row >= FIRST_CORE_ROW:
                offset = (place.column * CORE_ROWS + place.row - FIRST_CORE_ROW) * state.TILE_PITCH
                tile.data, tile.written = U32(data + offset), U8(written + offset // _BITS)
            elif size:
                tile.data = U32(arena.scratch(size))
                tile.written = U8(arena.scratch(size // _BITS + FIELD_BYTES))
                if place.column:
                    tile.west = self.tiles[Tile(place.column - 1, place.row)]
                    tile.west.east = tile
            if size:
                self.memories.append((tile.data.address, tile.written.address, size))
                tile.stream_log = arena.new(state.Log)
                self._start_log(tile.stream_log, self.machine, _LOG_ENTRIES["memtile"])
            tile.locks = self._locks(place.kind.locks, place)
            self._lay_descriptors(tile, place.kind.descriptors)
            self._lay_channels(tile, place)
        self._lay_outside()
        for lock in design.locks:
            self.lock(lock).value = self.lock(lock).untracked = lock.initial
        for (place, number), descriptor in design.descriptors.items():
            words = self.tiles[place].descriptors[number].words
            for index, word in enumerate(pack_descriptor(descriptor, place.kind)):
                words[index] = word
        for task in design.tasks:
            self.channels[task.port].pad_value = task.pad_value
        self.machine.ready = I64(arena.state(FIELD_BYTES * (1 + len(self.channels) + len(places))))

    def _lay_outside(self) -> None:
        """A memtile to the west of the first, where aiecc's npu1 tasks put their data.

        They leave out the base of the tile's own memory, and pass on hardware all the same.
        """
        arena, first = self.arena, self.tiles[Tile(0, MEMTILE_ROW)]
        first.west = outside = arena.new(state.TileState)
        outside.row, outside.layout, outside.words = first.row, first.layout, first.words
        outside.data = U32(arena.scratch(MEMTILE.memory_bytes))
        outside.written = U8(arena.scratch(MEMTILE.memory_bytes // _BITS + FIELD_BYTES))
        outside.locks = self._locks(MEMTILE.locks)
        self.memories.insert(
            0, (outside.data.address, outside.written.address, MEMTILE.memory_bytes)
        )
        self.outside, outside.east = outside, first

    def _lay_descriptors(self, tile: state.TileState, count: int) -> None:
        arena, steps = self.arena, np.arange(count)
        tile.descriptors = arena.table(state.Descriptor, count)
        words = arena.state(count * DESCRIPTOR_PITCH) + steps * DESCRIPTOR_PITCH
        fields = arena.scratch(count * FIELDS * FIELD_BYTES) + steps * FIELDS * FIELD_BYTES
        arena.column(tile.descriptors, count, "words")[:] = words
        arena.column(tile.descriptors, count, "fields")[:] = fields

    def _lay_channels(self, tile: state.TileState, place: Tile) -> None:
        arena, kind = self.arena, place.kind
        tile.channels = channels = arena.table(state.Channel, 2 * kind.channels)
        locks = self._locks(4 * kind.channels, place)
        no_routes = arena.table(state.Routes, state.CIRCUIT + 1)
        no_senders = arena.chain(state.Channel, [])
        for index, (direction, number) in enumerate(product(Direction, range(kind.channels))):
            port = Port(place, direction, number)
            channel = self.channels[port] = channels[index]
            channel.tile, channel.sends, channel.number = tile, direction, number
            channel.tasks = arena.table(state.Task, state.TASK_RING)
            channel.queue, channel.tokens = locks[2 * index], locks[2 * index + 1]
            channel.token_route = place.row == SHIM_ROW or place in self.design.token_tiles
            channel.routes, channel.senders = no_routes, no_senders
            channel.machine, channel.kind = self.machine, state.Kind.CHANNEL
            channel.clock, channel.lane = self._clocks.idle, IDLE_LANE

    def _lay_flows(self) -> None:
        arena = self.arena
        routes: dict[Port, dict[int, list[state.Route]]] = defaultdict(lambda: defaultdict(list))
        senders: dict[Port, list[state.Channel]] = defaultdict(list)
        for flow in dict.fromkeys(self.design.flows):
            route = arena.new(state.Route)
            route.receiver, route.keeps_header = self.channels[flow.destination], flow.keeps_header
            route.seen = self._clocks.narrow(1)
            key = state.CIRCUIT if flow.packet_id is None else flow.packet_id
            routes[flow.source][key].append(route)
            senders[flow.destination].append(self.channels[flow.source])
        for port in self.connected:
            channel = self.channels[port]
            self._enlist(channel, state.Kind.CHANNEL)
            lane = channel.sends * port.tile.kind.channels + channel.number
            self._clocks.give_to(channel, port, lane)
            channel.logs = logs = arena.table(state.Log, 3)
            for side in range(3) if LAYOUTS[port.tile.kind].own_memory else [1]:
                self._start_log(logs[side], channel, _LOG_ENTRIES[port.tile.kind.name])
            if port.direction == Direction.MM2S:
                channel.patient = any(len(group) > 1 for group in routes[port].values())
                channel.routes = arena.table(state.Routes, state.CIRCUIT + 1)
                for key, group in routes[port].items():
                    channel.routes[key].all = arena.chain(state.Route, group)
            else:
                channel.senders = arena.chain(state.Channel, senders[port])
                channel.fifo = U32(arena.scratch(state.FIFO_WORDS * WORD))
                channel.fifo_clock = U32(arena.scratch(self._clocks.wide_bytes))
        self.machine.channels = arena.chain(
            state.Channel, [self.channels[p] for p in self.connected]
        )

    def _lay_cores(self) -> None:
        arena = self.arena
        buffers = {
            core: [item for item in code.parameters if isinstance(item, Buffer)]
            for core, code in self.program.cores.items()
        }
        watches: dict[state.Log, list[state.Watch]] = defaultdict(list)
        for core, code in self.program.cores.items():
            record = self.cores[core] = self._lay_core(core, code)
            reached = sorted({core.tile, *(buffer.tile for buffer in buffers[core])})
            for tile in reached:
                self._note_stamps(record, self.offset_of(tile, core), tile.kind.memory_bytes)
            logs = [self.channels[port].logs[1] for port in self.connected if port.tile in reached]
            logs += [self.tiles[tile].stream_log for tile in reached]
            for log in logs:
                watch = arena.new(state.Watch)
                watch.core, watch.log, watch.due = record, log, state.NEVER
                watch.index = log.agent.index if log.agent.group == record.group else 0
                watch.known = I64(arena.scratch((log.mask + 1) * FIELD_BYTES))
                watches[log].append(watch)
            record.watches = arena.chain(state.Watch, [watches[log][-1] for log in logs])
        for log, group in watches.items():
            log.watches = arena.chain(state.Watch, group)

        sharings: dict[Core, list[state.Sharing]] = defaultdict(list)
        for core, other in permutations(self.cores, 2):
            for buffer in (buffer for buffer in buffers[core] if buffer in buffers[other]):
                sharing = arena.new(state.Sharing)
                sharing.other = self.cores[other]
                sharing.low = self.offset_of(buffer.tile, core) + buffer.address
                sharing.high = sharing.low + buffer.type.bytes
                sharings[core].append(sharing)
        for core, record in self.cores.items():
            record.sharings = arena.chain(state.Sharing, sharings[core])
        self.machine.cores = arena.chain(state.Core, list(self.cores.values()))

    def _lay_core(self, core: Core, code: CoreCode) -> state.Core:
        arena, tile = self.arena, self.tiles[core.tile]
        record = arena.new(state.Core)
        self._enlist(record, state.Kind.CORE)
        self._clocks.give_to(record, core.tile, CORE_LANE)
        numbers = [
            self.offset_of(item.tile, core) + item.address
            if isinstance(item, Buffer)
            else self.lock(item).address
            if isinstance(item, Lock)
            else item
            for item in code.parameters
        ]
        record.code, record.frame = code.address, arena.numbers(numbers, code.frame_bytes)
        record.memory, record.written = U8(tile.data.address), tile.written
        below = state.VIEW_BELOW // state.GRANULE
        entries = below + state.WORD_WRITES + state.VIEW_BYTES // WORD
        record.stamps = U32(arena.scratch(entries * WORD)).at(below)
        tile.core, record.control = record, ENABLE
        record.stamp, record.stack_limit = 2, core.stack_bytes
        record.sites = arena.numbers([0] * state.SITE_RING)
        return record

    def _note_stamps(self, core: state.Core, offset: int, size: int) -> None:
        for table, unit in state.STAMP_TABLES.items():
            start = core.stamps.at(table + offset // unit)
            self.stamps.append((start.address, size // unit * WORD))
