"""What the inputs and the results of a wave share: rings in the memtile, and tasks.

    in:   shim read  > memtile fill    > memtile send  > core slot
    out:  core slot  > memtile collect > memtile drain > shim write

Every operand has a ring of its own in the memtile, with a pair of locks. Only valid words cross
DDR; the rest of a slot is stale. Columns that are alike get their tasks once, as a group.
"""

from collections.abc import Sequence
from typing import NamedTuple

from npuc.dialect.core_code import Segment
from npuc.dialect.rounding import ceil_div
from npuc.dialect.skeleton import ROOM
from npuc.dialect.target import CORE_ROWS, WORD, Direction
from npuc.dialect.waves import Descriptor, Dimension, Group, LockUse, Task, Wave
from npuc.passes.schedule.tiling.tiling import Tiling
from npuc.passes.schedule.waves.patterns import Pattern, Walk, shim_task
from npuc.passes.schedule.waves.resources import Resources


class Use(NamedTuple):
    """A transfer from slab `first` on, with `size` valid elements in each slab."""

    operand: int
    first: int = 0
    size: int = 0


def use_of(tiling: Tiling, segment: Segment, index: int, first: int) -> Use:
    turns = tiling.turns(index)
    return Use(index, first // turns, segment.size * min(turns, segment.turns))


class Flow(NamedTuple):
    """Transfers that take turns on one stream, so many `times` in each round."""

    uses: tuple[Use, ...]
    times: int


class Region(NamedTuple):
    """The part of a round that some cores work on: where it starts in each loop, and its size."""

    start: tuple[int, ...]
    valid: tuple[int, ...]


class ShimBlock(NamedTuple):
    """A shim descriptor's words: `block` at `offset` bytes into an operand, moving along `outer`.

    In each further column of the group, the offset is `advance` more.
    """

    operand: int
    offset: int
    advance: int
    block: Pattern
    outer: Pattern


def descriptor(
    id: int,
    buffer: int,
    walk: Walk,
    acquire: LockUse | None = None,
    release: LockUse | None = None,
) -> Descriptor:
    """One of a memtile."""
    return Descriptor(id, buffer, walk.length, 0, 0, *walk[1:], acquire, release)


def memtile_task(
    direction: Direction, channel: int, chain: Sequence[Descriptor], runs: int
) -> Task:
    return Task("memtile", direction, channel, runs, tuple(chain))


def shim(
    direction: Direction, channel: int, ids: Sequence[int], targets: Sequence[ShimBlock]
) -> Task:
    walks, runs = shim_task([(target.block, target.outer) for target in targets])
    chain = (
        Descriptor(id, target.operand, walk.length, target.offset, target.advance, *walk[1:])
        for id, target, walk in zip(ids, targets, walks, strict=False)
    )
    return Task("shim", direction, channel, runs, tuple(chain))


class MemtileRing(NamedTuple):
    """`depth` places of `words` each in a buffer, and its two locks."""

    buffer: int
    words: int
    depth: int
    room: int
    data: int

    def descriptor(self, id: int, walk: Walk, fills: bool, places: int = 1) -> Descriptor:
        """One that fills or empties the next `places` places at each run."""
        iteration = Dimension(self.depth // places, self.words * places)
        take, give = (self.room, self.data) if fills else (self.data, self.room)
        amount = ROOM // self.depth * places
        locks = LockUse(take, amount), LockUse(give, amount)
        return descriptor(id, self.buffer, walk.iterated(iteration), *locks)


class WaveBuilder:
    """Collects a wave's groups of tasks."""

    def __init__(self, tiling: Tiling, wave: Wave, resources: Resources) -> None:
        self.tiling, self.wave, self.resources = tiling, wave, resources
        self.groups: list[Group] = []
        across, down = tiling.across, tiling.down
        tiles = ceil_div(wave.valid[across], tiling.tiles[across])
        # How many columns, and how many rows of cores, have work.
        self.columns = ceil_div(tiles, CORE_ROWS) if across == down else tiles
        self.rows = min(ceil_div(wave.valid[down], tiling.tiles[down]), CORE_ROWS)
        self._column_reach = tiling.tiles[across] * (CORE_ROWS if across == down else 1)

    def add(self, columns: Sequence[int], *tasks: Task, results: bool = False) -> None:
        self.groups.append(Group(tuple(columns), tasks, results))

    def column_runs(self) -> list[range]:
        """The columns with work, in runs that are alike. Only the last one can be ragged."""
        whole = self.wave.valid[self.tiling.across] // self._column_reach
        return [run for run in (range(whole), range(whole, self.columns)) if run]

    def row_runs(self) -> list[range]:
        """The rows of cores in the first column: with whole tiles, with a ragged one, with none."""
        down = self.tiling.down
        whole = min(self.wave.valid[down] // self.tiling.tiles[down], CORE_ROWS)
        runs = range(whole), range(whole, self.rows), range(self.rows, CORE_ROWS)
        return [run for run in runs if run]

    def region(self, column: int, row: int | None = None) -> Region | None:
        """What one core works on, or with no `row` the whole column. None if it has nothing."""
        across, down, tiles = self.tiling.across, self.tiling.down, self.tiling.tiles
        start, size = [0] * len(tiles), list(tiles)
        start[across] = column * self._column_reach
        if row is None:
            size[down] *= CORE_ROWS
        else:
            start[down] += row * tiles[down]
        valid = [
            min(n, total - at) for n, total, at in zip(size, self.wave.valid, start, strict=True)
        ]
        return Region(tuple(start), tuple(valid)) if min(valid) > 0 else None

    def valid(self, use: Use, region: Region) -> list[int]:
        valid = list(region.valid)
        if use.size:
            valid[self.tiling.nest.routine.sequential] = use.size
        return valid

    def target(
        self,
        use: Use,
        region: Region,
        block: Pattern,
        count: int,
        chunk: int = 1,
        rows: bool = False,
    ) -> ShimBlock:
        """`block` in `region`, moving over `count` slabs in each round.

        The columns of the group serve one column of cores each, or one of their `rows`.
        """
        tiling, along = self.tiling, self.wave.loop
        strides = tiling.nest.strides[use.operand]
        next_round = strides[along] * tiling.tiles[along] * tiling.spread(along)
        offset, ((slabs, slab), *levels) = tiling.slab_moves(use.operand, use.first, count)
        offset += sum(a * b for a, b in zip(region.start, strides, strict=True))
        moves = (slabs // chunk, slab * chunk), *levels, (self.wave.rounds, next_round)
        outer = [Dimension(size, stride // WORD) for size, stride in moves]
        if rows:
            advance = strides[tiling.down] * tiling.tiles[tiling.down]
        else:
            advance = strides[tiling.across] * self._column_reach
        return ShimBlock(use.operand, offset, advance // WORD * WORD, block, outer)

    def ring(self, size: int, depth: int, results: bool = False) -> MemtileRing:
        allocate = self.resources.result_memory if results else self.resources.memory
        return MemtileRing(allocate(size * depth), size // WORD, depth, *self.resources.locks())
