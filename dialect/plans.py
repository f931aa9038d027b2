"""A plan: all that the device does for one step at one shape, whatever the addresses.

A plan has parts: the step itself, or its pieces and their merge, and any copies that stage its
operands. A part runs as waves, and a sweep says in which order, and where each starts.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from npuc.dialect.dtypes import Array, DType
from npuc.dialect.rounding import ceil_div
from npuc.dialect.routine import Band
from npuc.dialect.schedule import Schedule
from npuc.dialect.waves import Wave

COPY = "copy"  # The routine of a part that copies bit for bit. Every configuration can run it.
# The stride of a loop along which an operand's places come from a table. It is beyond any buffer,
# so no descriptor can step by it, and an offset still tells the linker which trip it is for.
INDEXED = 2**36
WORTH_A_PLAN = 100_000  # Cycles. Skipping fewer does not pay for planning again as integers change.


class Level(NamedTuple):
    """After `size` steps of the level below, an axis goes on `stride` bytes from their start."""

    size: int
    stride: int


Fold = tuple[Level, ...]  # Of an axis that stands for several, the innermost first.


def unfolded(extent: int, stride: int, fold: Fold) -> list[Level]:
    """The size and the stride of each of those axes, as far as they cover the extent."""
    sizes = [level.size for level in fold]
    sizes.append(-(-extent // math.prod(sizes)))
    return list(map(Level, sizes, [stride, *(level.stride for level in fold)]))


class Operand(NamedTuple):
    """Where a load or a store goes in its memory: a byte offset, and a stride for each loop.

    A store's runs of `owned` bytes end rows, so it may write on to the end of the word. A load is
    `clobbered` if the launch writes where it has yet to read. Its sequential loop may have
    a `fold`, and its elements may start `skew` bytes after the offset.
    """

    dtype: DType
    strides: tuple[int, ...]
    offset: int = 0
    owned: int = 0
    clobbered: bool = False
    fold: Fold = ()
    skew: int = 0


class Integer(NamedTuple):
    argument: int
    value: int


class Request(NamedTuple):
    """All that a plan depends on. Each operand has a memory of its own, which starts at a word.

    Tiles that a mask leaves empty are skipped if the `integers` that it needs are given. Where
    those are `varying` from call to call, that is done only if it saves much.
    """

    routine: str
    configuration: str
    extents: tuple[int, ...]
    operands: tuple[Operand, ...]
    integers: tuple[Integer, ...] = ()
    varying: bool = False


class Span(NamedTuple):
    """Slabs of the sequential loop: the first, and the one after the last."""

    first: int
    end: int


class Mask(NamedTuple):
    """A part's bands, as far as they can be worked out without the call's integers.

    The rounds that the bands tell apart each have a row of `slacks`: for each band, its largest
    value in the round at the sequential loop's index 0. So a band has a factor only for that loop.
    """

    bands: tuple[Band, ...]
    slacks: tuple[tuple[int, ...], ...]
    extent: int
    slab: int

    def spans(self, integers: Mapping[int, int], cycles: float | None) -> tuple[Span, ...] | None:
        """For each row, the slabs that are left. None if all are.

        With the part's `cycles`, it is None too if the others are not worth a plan of their own.
        """
        levels = [sum(integers[n] * factor for n, factor in band.scalars) for band in self.bands]
        spans = tuple(self._span(row, levels) for row in self.slacks)
        kept = (
            sum(end - first for first, end in spans) / len(spans) / ceil_div(self.extent, self.slab)
        )
        pays = kept < 1 and (cycles is None or (1 - kept) * cycles > WORTH_A_PLAN)
        return spans if pays else None

    def _span(self, slacks: tuple[int, ...], levels: list[int]) -> Span:
        low, high = 0, self.extent - 1
        for band, slack, level in zip(self.bands, slacks, levels, strict=True):
            (factor,), slack = band.loops, slack + level
            if factor > 0:
                low = max(low, -(slack // factor))
            elif factor < 0:
                high = min(high, slack // -factor)
            elif slack < 0:
                return Span(0, 0)
        return Span(low // self.slab, high // self.slab + 1) if low <= high else Span(0, 0)


class Start(NamedTuple):
    """Runs the wave with this number. A dispatch can begin with one that is `fresh`."""

    wave: int
    fresh: bool = False


class Sweep(NamedTuple):
    """Runs `body` `times` times. Its waves start `at` an index of each loop, and then move `by`."""

    body: tuple["Start | Sweep", ...]
    at: tuple[int, ...]
    times: int = 1
    by: tuple[int, ...] = ()

    def unrolled(self) -> Array:
        """A row for each wave that is run: its number, whether it is fresh, and its indices."""
        width = 2 + len(self.at)
        once = np.concatenate(
            [
                item.unrolled() if isinstance(item, Sweep) else [[*item, *[0] * len(self.at)]]
                for item in self.body
            ],
            dtype=np.int64,
        ) + np.array([0, 0, *self.at])
        if self.times == 1:
            return np.asarray(once)
        moves = np.arange(self.times)[:, None, None] * np.array([0, 0, *self.by])
        return np.asarray(once + moves).reshape(-1, width)

    def starts(self) -> Iterator[Start]:
        for item in self.body:
            yield from item.starts() if isinstance(item, Sweep) else [item]


class Part(NamedTuple):
    """One routine at one shape. `memories` numbers each operand's, among the plan's.

    The passes fill in the fields from `schedule` on. `strides` are the operands' along the loops
    that the sweeps count in, some of which are merged. `cycles` is the search's estimate.
    """

    routine: str
    extents: tuple[int, ...]
    operands: tuple[Operand, ...]
    memories: tuple[int, ...]
    stores: int = 1  # So many of the operands, at the end, are written.
    piece: tuple[int, int] = (0, 1)  # Of a split loop: its first index, and the length of a piece.
    schedule: Schedule | None = None
    loops: str = ""  # Their extents, by the names that a schedule has for them.
    warning: str = ""
    cycles: float = 0.0
    strides: tuple[tuple[int, ...], ...] = ()
    mask: Mask | None = None
    work_bytes: int = 0
    waves: tuple[Wave, ...] = ()
    sweeps: tuple[Sweep, ...] = ()


class Plan(NamedTuple):
    """Its memories are those of the request's operands, and then the `temporaries`, by size."""

    temporaries: tuple[int, ...]
    parts: tuple[Part, ...]
