"""Refuses arguments that overlap in a way that would make a result depend on timing."""

from collections.abc import Sequence

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.runtime.plan.jobs import Job
from npuc.runtime.plan.launch import Access, Launch
from npuc.runtime.plan.views import Storage
from npuc.runtime.tensor import DeviceTensor

Argument = Array | DeviceTensor | int
OVERLAP_EFFORT = 10_000  # NumPy's exact test gives up after this much work.


def overlaps(arguments: Sequence[Argument], written: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of a written argument and another that shares memory with it."""
    found = []
    for first in written:
        a = arguments[first]
        if isinstance(a, np.ndarray):
            found += [
                (first, second)
                for second, b in enumerate(arguments)
                if second != first and isinstance(b, np.ndarray) and _share(a, b)
            ]
        else:
            found += [(first, i) for i, b in enumerate(arguments) if b is a and i != first]
    return found


def _share(a: Array, b: Array) -> bool:
    try:
        return bool(np.may_share_memory(a, b) and np.shares_memory(a, b, OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def refuse_races(
    jobs: Sequence[Job],
    pair: tuple[Argument, Argument],
    storages: tuple[Storage, Storage],
    names: tuple[str, str],
) -> None:
    """The first of a pair is written. One tensor may be both, if no element is used after that."""
    a, b = pair
    identical = a is b or (
        isinstance(a, np.ndarray)
        and isinstance(b, np.ndarray)
        and (a.ctypes.data, a.shape, a.strides, a.dtype)
        == (b.ctypes.data, b.shape, b.strides, b.dtype)
    )
    writes: list[tuple[Launch, Access]] = []
    for job in jobs:
        launch = job.launch
        writes += [(launch, access) for access in launch.writes if access.storage is storages[0]]
        others = [access for access in launch.accesses if access.storage is storages[1]]
        if (writes and not identical) or any(_race(launch, o, *w) for o in others for w in writes):
            raise NpuError(
                f"the arguments {names[0]!r} and {names[1]!r} overlap in memory, and this writes "
                f"{names[0]!r} where {names[1]!r} may still be needed; pass a copy of one",
                job.location,
            )


def _race(launch: Launch, other: Access, writer: Launch, write: Access) -> bool:
    if launch is writer and (other.offset, other.strides) == (write.offset, write.strides):
        return False  # Each element is read by the core that then writes it.
    return _share(_footprint(launch, other), _footprint(writer, write))


def _footprint(launch: Launch, access: Access) -> Array:
    """An array that is never read, at the access's addresses."""
    view = access.view(launch.extents)
    first = np.lib.stride_tricks.as_strided(_ANCHOR, (2,), (view.offset,))[1:]
    return np.lib.stride_tricks.as_strided(first, view.shape, view.strides)


_ANCHOR = np.zeros(1, np.uint8)
