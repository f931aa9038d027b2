"""What the inputs and the results of a wave share: rings in the memtile, and tasks.

    in:   shim read  > memtile fill    > memtile send  > core slot
    out:  core slot  > memtile collect > memtile drain > shim write

Every operand has a ring of its own in the memtile, with a pair of locks. Only valid words cross
DDR; the rest of a slot is stale.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npuc.dialect.skeleton import ROOM
from npuc.dialect.target import CORE_ROWS, MEMTILE_ROW, SHIM_ROW, WORD, Direction
from npuc.runtime.plan.code.segments import Segment
from npuc.runtime.plan.tiles.tiling import Tiling
from npuc.runtime.plan.trace.views import ceil_div
from npuc.runtime.plan.waves.patterns import Pattern, Walk, shim_task
from npuc.runtime.plan.waves.resources import Usage
from npuc.runtime.stream.commands import (
    Command,
    Dimension,
    LockUse,
    PatchAddress,
    PushTask,
    WriteDescriptor,
)


@dataclass(frozen=True)
class Use:
    """A transfer from tile `first` of the sequential loop on, with `size` valid in each tile."""

    index: int
    first: int = 0
    size: int = 0


def use_of(tiling: Tiling, segment: Segment, index: int, first: int) -> Use:
    turns = tiling.turns(index)
    return Use(index, first // turns, segment.size * min(turns, segment.turns))


@dataclass(frozen=True)
class Task:
    """Transfers that take turns on one stream, `count` times in each round."""

    uses: tuple[Use, ...]
    count: int


@dataclass(frozen=True)
class Rounds:
    """`count` rounds along `loop`. In each the array covers `valid` elements of every loop."""

    valid: tuple[int, ...]
    loop: int
    count: int


class Region(NamedTuple):
    """The part of a round that some cores work on: where it starts in each loop, and its size."""

    start: tuple[int, ...]
    valid: tuple[int, ...]


@dataclass(frozen=True)
class Target:
    """A shim descriptor's words: `block` at `offset` bytes into transfer `index`, along `outer`."""

    index: int
    offset: int
    block: Pattern
    outer: Pattern


class ShimTask(NamedTuple):
    """The start of a shim task, which may have to wait, and the transfers that it serves."""

    push: PushTask
    indices: frozenset[int]


class Link(NamedTuple):
    """A memtile descriptor of a chain."""

    id: int
    address: int
    walk: Walk
    acquire: LockUse | None = None
    release: LockUse | None = None


class Buffers(NamedTuple):
    """A ring of `depth` buffers in the memtile, each of `words`, and its two locks."""

    address: int
    words: int
    depth: int
    room: int
    data: int

    def link(self, id: int, walk: Walk, fills: bool, buffers: int = 1) -> Link:
        """A descriptor that fills or empties the next `buffers` buffers at each run."""
        iteration = Dimension(self.depth // buffers, self.words * buffers)
        take, give = (self.room, self.data) if fills else (self.data, self.room)
        amount = ROOM // self.depth * buffers
        return Link(
            id, self.address, walk.iterated(iteration), LockUse(take, amount), LockUse(give, amount)
        )


@dataclass
class WaveTransfers:
    """Collects a wave's commands. A PatchAddress holds a transfer's number in place of a buffer."""

    tiling: Tiling
    rounds: Rounds
    usage: Usage
    setup: list[Command | ShimTask] = field(default_factory=list)

    @property
    def columns(self) -> int:
        """How many columns have work."""
        across = self.tiling.across
        tiles = ceil_div(self.rounds.valid[across], self.tiling.tiles[across])
        return ceil_div(tiles, CORE_ROWS) if across == self.tiling.down else tiles

    @property
    def rows(self) -> int:
        """How many rows of cores have work."""
        down = self.tiling.down
        return min(ceil_div(self.rounds.valid[down], self.tiling.tiles[down]), CORE_ROWS)

    def region(self, column: int, row: int | None = None) -> Region | None:
        """What one core works on, or with no `row` the whole column. None if it has nothing."""
        across, down, tiles = self.tiling.across, self.tiling.down, self.tiling.tiles
        start, size = [0] * len(tiles), list(tiles)
        start[across] = column * tiles[across] * (CORE_ROWS if across == down else 1)
        if row is None:
            size[down] *= CORE_ROWS
        else:
            start[down] += row * tiles[down]
        valid = [
            min(n, total - at) for n, total, at in zip(size, self.rounds.valid, start, strict=True)
        ]
        return Region(tuple(start), tuple(valid)) if min(valid) > 0 else None

    def valid(self, use: Use, region: Region) -> list[int]:
        valid = list(region.valid)
        if use.size:
            valid[self.tiling.nest.routine.sequential] = use.size
        return valid

    def target(
        self, use: Use, region: Region, block: Pattern, count: int, chunk: int = 1
    ) -> Target:
        """`block` in `region`, moving over `count` tiles of the sequential loop in each round."""
        tiling = self.tiling
        strides, step = tiling.nest.strides[use.index], tiling.step_bytes(use.index)
        along = self.rounds.loop
        next_round = strides[along] * tiling.tiles[along] * tiling.spread(along)
        offset = use.first * step + sum(a * b for a, b in zip(region.start, strides, strict=True))
        outer = [
            Dimension(count // chunk, step * chunk // WORD),
            Dimension(self.rounds.count, next_round // WORD),
        ]
        return Target(use.index, offset, block, outer)

    def buffers(self, size: int, depth: int, results: bool = False) -> Buffers:
        allocate = self.usage.result_memory if results else self.usage.memory
        return Buffers(allocate(size * depth), size // WORD, depth, *self.usage.locks())

    def add_memtile_task(
        self, column: int, direction: Direction, channel: int, chain: Sequence[Link], runs: int
    ) -> None:
        for link, following in zip(chain, [*(link.id for link in chain[1:]), None], strict=True):
            length, dimensions, iteration = link.walk
            self.setup.append(
                WriteDescriptor(
                    column, MEMTILE_ROW, link.id, length, link.address, dimensions, iteration,
                    following, link.acquire, link.release,
                )
            )  # fmt: skip
        self.setup.append(PushTask(column, MEMTILE_ROW, direction, channel, chain[0].id, runs))

    def add_shim_task(
        self,
        column: int,
        direction: Direction,
        channel: int,
        ids: Sequence[int],
        targets: Sequence[Target],
        token: bool = False,
    ) -> None:
        walks, runs = shim_task([(target.block, target.outer) for target in targets])
        for position, (target, walk) in enumerate(zip(targets, walks, strict=True)):
            following = ids[position + 1] if position + 1 < len(targets) else None
            self.setup += (
                WriteDescriptor(
                    column, SHIM_ROW, ids[position], walk.length, 0, walk.dimensions,
                    walk.iteration, following,
                ),
                PatchAddress(column, ids[position], target.index, target.offset),
            )  # fmt: skip
        push = PushTask(column, SHIM_ROW, direction, channel, ids[0], runs, token)
        self.setup.append(ShimTask(push, frozenset(target.index for target in targets)))
