"""Gives the agents and locks of a design their clocks, wide or narrow (see `engine.clocks`)."""

from collections.abc import Collection

from npuc.dialect.rounding import round_up
from npuc.dialect.target import CORE, WORD, Tile
from npuc.simulator.arena import Arena
from npuc.simulator.cores.program import Program
from npuc.simulator.design import Buffer, Lock, Port
from npuc.simulator.engine import state
from npuc.simulator.native.primitives import MERGE_WORDS
from npuc.simulator.native.records import U32

# A channel's lane is its place in its tile. These follow.
CORE_LANE, STREAM_LANE, IDLE_LANE = range(2 * CORE.channels, state.LINKS)
_NARROW_BYTES = state.NARROW_WORDS * WORD


def _secluded_tiles(program: Program) -> set[Tile]:
    """Those whose core shares no buffer or lock with another tile."""
    tiles = {core.tile for core in program.cores}
    for core, code in program.cores.items():
        for item in code.parameters:
            if isinstance(item, Buffer | Lock) and item.tile != core.tile:
                tiles -= {item.tile, core.tile}
    return tiles


class ClockLayout:
    """`ports` are the channels with a flow. All others count as one agent, with index 0."""

    def __init__(
        self,
        arena: Arena,
        machine: state.Machine,
        program: Program,
        ports: Collection[Port],
        flows: int,
    ) -> None:
        self._arena, self._machine = arena, machine
        places: list[Port | Tile] = [*ports, *(core.tile for core in program.cores)]
        places.sort(key=_tile_of)
        self._indices = {place: index for index, place in enumerate(places, start=2)}
        self.groups = {tile: arena.new(state.Group) for tile in sorted(_secluded_tiles(program))}
        for place in reversed(places):
            if group := self.groups.get(_tile_of(place)):
                group.first = self._indices[place]
        words = max([2 + len(places), *(g.first + state.WINDOW for g in self.groups.values())])
        machine.clock_words = round_up(words, MERGE_WORDS)
        self.wide_bytes = machine.clock_words * WORD

        locks = CORE.locks + 4 * CORE.channels
        room = flows + len(self.groups) * (locks * state.HISTORY + 2 * CORE.channels + 1)
        machine.narrow = U32(arena.state(room * _NARROW_BYTES))
        machine.snapshot_limit = state.SNAPSHOTS_AT_ONCE
        snapshots = 1 + room * state.LINKS + state.SNAPSHOTS_AT_ONCE
        machine.snapshots = U32(arena.scratch(snapshots * self.wide_bytes))
        machine.snapshot_numbers = U32(arena.scratch(snapshots * WORD))
        machine.spare_clock = U32(arena.scratch(self.wide_bytes))
        machine.index, machine.lane = 1, STREAM_LANE
        machine.clock, self.idle = (U32(arena.state(self.wide_bytes)) for _ in range(2))

    def narrow(self, count: int) -> U32:
        """So many narrow clocks."""
        machine = self._machine
        machine.narrow_count += count
        return machine.narrow.at((machine.narrow_count - count) * state.NARROW_WORDS)

    def give_to(self, agent: state.Agent, place: Port | Tile, lane: int) -> None:
        """`place` is a channel's port, or a core's tile."""
        agent.index, agent.lane = self._indices[place], lane
        if group := self.groups.get(_tile_of(place)):
            agent.group, agent.clock = group, self.narrow(1).at(-group.first)
        else:
            agent.clock = U32(self._arena.state(self.wide_bytes))


def _tile_of(place: Port | Tile) -> Tile:
    return place.tile if isinstance(place, Port) else place
