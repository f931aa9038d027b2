"""A launch: one routine with the sizes and addresses of one call."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from npuc.dialect.dtypes import DType
from npuc.dialect.errors import SourceLocation
from npuc.dialect.evaluation.views import Storage, Terms, View
from npuc.dialect.plans import COPY, INDEXED, Fold, Operand
from npuc.dialect.rounding import round_up
from npuc.dialect.routine import Indexing, Loop, Node, Routine, along
from npuc.dialect.target import WORD


class Access(NamedTuple):
    """Where one load or store goes: a byte offset, and a stride for each loop of the launch."""

    storage: Storage
    offset: int
    strides: tuple[int, ...]
    dtype: DType
    terms: Terms = ()
    fold: Fold = ()

    def view(self, extents: Sequence[int]) -> View:
        """The elements that are touched, with an axis for each loop."""
        shape = tuple(
            n if stride else min(n, 1) for n, stride in zip(extents, self.strides, strict=True)
        )
        return View(self.storage, self.offset, shape, self.strides, self.dtype, self.terms)


class Scalar(NamedTuple):
    """An integer argument, and the variable that it follows if a later call may patch it."""

    value: int
    variable: int | None = None


class Launch(NamedTuple):
    """There may be more `extents` than the routine has loops: the others are parallel."""

    routine: Routine
    extents: tuple[int, ...]
    accesses: tuple[Access, ...]  # One for each of `routine.transfers`.
    scalars: Mapping[int, Scalar]  # By argument.

    @property
    def reads(self) -> tuple[Access, ...]:
        return self.accesses[: -len(self.routine.stores)]

    @property
    def writes(self) -> tuple[Access, ...]:
        return self.accesses[-len(self.routine.stores) :]

    def operands(self, pinned: set[int]) -> tuple[Operand, ...]:
        """What a plan needs to know of the addresses. The variables in that join `pinned`."""
        operands, reads, writes = [], len(self.reads), self.writes
        for number, access in enumerate(self.accesses):
            storage, offset, strides, dtype, terms, fold = access
            owned, clobbered = 0, False
            if number >= reads:
                owned = owned_bytes(access, self.extents)
            else:
                for write in writes:
                    if write.storage is storage:
                        pinned.update(variable for variable, _ in terms + write.terms)
                        clobbered |= _overlap(access, write, self.extents)
            for variable, stride in terms:
                if stride % (storage.pitch if owned else WORD):
                    pinned.add(variable)
            operands.append(Operand(dtype, strides, offset % WORD, owned, clobbered, fold))
        return tuple(operands)


def owned_bytes(store: Access, extents: Sequence[int]) -> int:
    """The length of a store's runs, if each ends a row inside a word. Otherwise 0."""
    storage, length = store.storage, store.dtype.size
    if storage.row_bytes % WORD == 0:
        return 0
    rest = storage.row_bytes - store.offset % storage.pitch
    for stride, extent in sorted(zip(store.strides, extents, strict=True)):
        if stride == length < rest:
            length *= extent
        elif stride % storage.pitch:
            return 0
    return rest if length == rest else 0


def _overlap(read: Access, write: Access, extents: Sequence[int]) -> bool:
    """Whether one core could write what another has yet to read."""
    if read.fold or max((*read.strides, *write.strides), default=0) >= INDEXED:
        return True
    if (read.offset, read.strides) == (write.offset, write.strides):
        return False
    read_end, write_end = (a.offset + a.view(extents).span for a in (read, write))
    return read.offset < round_up(write_end, WORD) and write.offset < round_up(read_end, WORD)


class StepRun(NamedTuple):
    """One run of a step, as `check` needs it."""

    step: str
    inputs: tuple["View | Paged | int", ...]
    outputs: tuple[View, ...]


class Paged(NamedTuple):
    """A folded input, as the views that follow each other along its axis."""

    pages: tuple[View, ...]
    axis: int
    shape: tuple[int, ...]


class Box(NamedTuple):
    """The part of a buffer that a step writes: a first and a past-the-last index for each axis."""

    storage: Storage
    ranges: tuple[tuple[int, int], ...]


class Job(NamedTuple):
    """A launch, and the steps that it stands for. `apart` says why its users are other steps."""

    launch: Launch
    location: SourceLocation | None
    runs: tuple[StepRun, ...] = ()
    boxes: tuple[Box, ...] = ()
    apart: str = ""


@lru_cache(maxsize=4096)
def strides_along(
    strides: tuple[int, ...], indexing: Indexing, extents: tuple[int, ...]
) -> tuple[int, ...]:
    """From the strides of a tensor's axes to those of the loops that index it."""
    found = [0] * len(extents)
    for terms, stride in zip(indexing, strides, strict=True):
        for loop, factor in terms:
            found[loop] += stride * factor * (extents[loop] > 1)
    return tuple(found)


@cache
def copy_routine(dtype: DType, rank: int) -> Routine:
    indexing = along(range(rank))
    load = Node("load", dtype, "mn", argument=0, indexing=indexing)
    store = Node("store", dtype, "mn", (load,), argument=1, indexing=indexing)
    loops = (Loop("parallel", roles="mn"),) * rank
    return Routine(COPY, loops, (store,), placements=("mm", "nn", "bm", "bn", "nm", "bb"))
