"""A launch: one routine with the sizes and addresses of one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npuc.dialect.dtypes import DType
from npuc.dialect.routine import NO_LOOP, Loop, Node, Routine
from npuc.runtime.plan.trace.views import Storage, Terms, View


class Access(NamedTuple):
    """Where one load or store goes: a byte offset, and a stride for each loop of the launch."""

    storage: Storage
    offset: int
    strides: tuple[int, ...]
    dtype: DType
    terms: Terms = ()

    def view(self, extents: Sequence[int]) -> View:
        """The elements that are touched, with an axis for each loop."""
        shape = tuple(
            n if step else min(n, 1) for n, step in zip(extents, self.strides, strict=True)
        )
        return View(self.storage, self.offset, shape, self.strides, self.dtype, self.terms)


class Scalar(NamedTuple):
    """An integer argument, and the variable that it follows if a later call may patch it."""

    value: int
    variable: int | None = None


@dataclass(frozen=True)
class Launch:
    """There may be more `extents` than the routine has loops: the others are parallel."""

    routine: Routine
    extents: tuple[int, ...]
    accesses: tuple[Access, ...]  # One for each of `routine.transfers`.
    scalars: Mapping[int, Scalar]  # By argument.
    piece: tuple[int, int] = (0, 1)  # Of a split loop: its first index, and the length of a piece.

    @property
    def reads(self) -> tuple[Access, ...]:
        return self.accesses[: -len(self.routine.stores)]

    @property
    def writes(self) -> tuple[Access, ...]:
        return self.accesses[-len(self.routine.stores) :]

    @property
    def empty(self) -> bool:
        """Whether nothing is written. A sum over nothing still writes its zeros."""
        stored = {loop for store in self.routine.stores for loop in store.axes}
        return any(self.extents[loop] == 0 for loop in stored - {NO_LOOP})


def access_of(view: View, axes: Sequence[int], extents: Sequence[int]) -> Access:
    strides = [0] * len(extents)
    for loop, stride in zip(axes, view.strides, strict=True):
        if loop != NO_LOOP and extents[loop] > 1:
            strides[loop] += stride
    return Access(view.storage, view.offset, tuple(strides), view.dtype, view.terms)


def bind(routine: Routine, arguments: Sequence[View | Scalar]) -> Launch:
    """The launch of `routine` on a step's arguments and result."""
    views = {i: value for i, value in enumerate(arguments) if isinstance(value, View)}
    scalars = {i: value for i, value in enumerate(arguments) if isinstance(value, Scalar)}
    extents = tuple(
        loop.size if loop.argument is None else scalars[loop.argument].value
        for loop in routine.loops
    )
    accesses = tuple(access_of(views[n.argument], n.axes, extents) for n in routine.transfers)
    return Launch(routine, extents, accesses, scalars)


_COPIES: dict[tuple[DType, int], Routine] = {}


def copy(source: View, destination: View) -> Launch:
    """A launch that copies elements bit for bit. Every configuration can run it."""
    dtype, axes = source.dtype, tuple(range(len(source.shape)))
    if (dtype, len(axes)) not in _COPIES:
        load = Node("load", dtype, "mn", argument=0, axes=axes)
        store = Node("store", dtype, "mn", (load,), argument=1, axes=axes)
        loops = (Loop("parallel", roles="mn"),) * len(axes)
        placements = ("mm", "nn", "bm", "bn", "nm", "bb")
        _COPIES[dtype, len(axes)] = Routine("copy", loops, (store,), placements=placements)
    accesses = tuple(access_of(view, axes, source.shape) for view in (source, destination))
    return Launch(_COPIES[dtype, len(axes)], source.shape, accesses, {})
