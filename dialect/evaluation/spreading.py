"""Runs the trips of an irregular independent loop side by side, where their addresses allow it.

`npu-raise-loops` leaves such a loop as it is, so each trip has been evaluated.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

import numpy as np

from npuc.dialect.evaluation.launches import Access, Box, Job
from npuc.dialect.evaluation.views import Storage

MOST_CELLS = 2**24  # Boxes that cut a buffer into more are not worth testing for overlap.


class Iteration(NamedTuple):
    jobs: list[Job]
    storages: list[Storage]  # Those that it allocated.


def spread(iterations: Sequence[Iteration]) -> list[Job]:
    """Jobs with the effect of the iterations. If their writes overlap, those stay in order."""
    local = {storage for iteration in iterations for storage in iteration.storages}
    in_order = [job for iteration in iterations for job in iteration.jobs]
    shared: dict[Storage, list[Box]] = {}
    for box in (box for job in in_order for box in job.boxes if box.storage not in local):
        shared.setdefault(box.storage, []).append(box)
    if len(iterations) < 2 or not all(map(_disjoint, shared.values())):
        return in_order
    for storages in zip_longest(*(iteration.storages for iteration in iterations)):
        _lay_side_by_side([storage.root for storage in storages if storage is not None])
    stages = zip_longest(*(iteration.jobs for iteration in iterations))
    return [job for stage in stages for job in _merged([job for job in stage if job is not None])]


def _disjoint(boxes: Sequence[Box]) -> bool:
    ranges = np.array([box.ranges for box in boxes], np.int64).reshape(len(boxes), -1, 2)
    axes = [np.unique(ranges[:, axis], return_inverse=True) for axis in range(ranges.shape[1])]
    shape = [len(edges) for edges, _ in axes]
    if math.prod(shape) > MOST_CELLS:
        return False
    taken = np.zeros(shape, np.bool_)
    cells = [inverse.reshape(-1, 2).tolist() for _, inverse in axes]
    for number in range(len(boxes)):
        part = tuple(slice(*axis[number]) for axis in cells)
        if taken[part].any():
            return False
        taken[part] = True
    return True


def _lay_side_by_side(storages: Sequence[Storage]) -> None:
    """Makes the iterations' copies of one intermediate into one evenly spaced storage."""
    loose = [storage for storage in dict.fromkeys(storages) if storage.parent is None]
    for (size, row_bytes, pitch), group in groupby(loose, lambda s: (s.size, s.row_bytes, s.pitch)):
        parts = list(group)
        parent = Storage(size * len(parts), row_bytes, pitch)
        for number, part in enumerate(parts):
            part.parent, part.address = parent, number * size


def _merged(jobs: Sequence[Job]) -> Iterator[Job]:
    """Joins each run of jobs that differ only by even strides in their addresses."""
    run: list[Job] = []
    strides: list[int] = []
    for job in jobs:
        found = _strides(run[-1], job) if run else None
        if found is not None and (len(run) == 1 or found == strides):
            run.append(job)
            strides = found
            continue
        if run:
            yield _joined(run, strides)
        run = [job]
    if run:
        yield _joined(run, strides)


def _rooted(access: Access) -> Access:
    root = access.storage.root
    return access._replace(storage=root, offset=access.offset + access.storage.start - root.start)


def _strides(first: Job, second: Job) -> list[int] | None:
    a, b = first.launch, second.launch
    if (a.routine, a.extents, a.scalars) != (b.routine, b.extents, b.scalars):
        return None
    strides = []
    for one, other in zip(map(_rooted, a.accesses), map(_rooted, b.accesses), strict=True):
        if one._replace(offset=0) != other._replace(offset=0) or other.offset < one.offset:
            return None
        strides.append(other.offset - one.offset)
    return strides if strides[-1] else None


def _joined(run: Sequence[Job], strides: Sequence[int]) -> Job:
    if len(run) == 1:
        return run[0]
    launch = run[0].launch
    accesses = tuple(
        _rooted(access)._replace(strides=(*access.strides, stride))
        for access, stride in zip(launch.accesses, strides, strict=True)
    )
    return run[0]._replace(
        launch=launch._replace(extents=(*launch.extents, len(run)), accesses=accesses),
        runs=tuple(step for job in run for step in job.runs),
        boxes=tuple(box for job in run for box in job.boxes),
    )
