"""`check=True`: compares each step with the interpreter, fed the device's own inputs to it.

Steps run together, and are checked afterwards, until one would overwrite what a check needs.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.launches import Job, Paged, StepRun
from npuc.dialect.evaluation.program import Program
from npuc.dialect.evaluation.views import Storage, View
from npuc.dialect.tensors import with_size
from npuc.runtime.bounds import check_step

Reader = Callable[[View], Array]
_Spans = dict[Storage, list[tuple[int, int]]]


def views_of(run: StepRun) -> list[View]:
    """Those that it reads and writes."""
    paged = (page for value in run.inputs if isinstance(value, Paged) for page in value.pages)
    return [*(value for value in run.inputs if isinstance(value, View)), *paged, *run.outputs]


def batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Only the first job of a batch overwrites its own inputs."""
    batch: list[Job] = []
    needed: _Spans = {}
    for job in jobs:
        if batch and (
            in_place(job) or any(_meets(v, needed) for run in job.runs for v in run.outputs)
        ):
            yield batch
            batch, needed = [], {}
        batch.append(job)
        for view in (view for run in job.runs for view in views_of(run)):
            needed.setdefault(view.storage, []).append((view.offset, view.offset + view.span))
    if batch:
        yield batch


def in_place(job: Job) -> bool:
    written = {access.storage.root for access in job.launch.writes}
    return any(read.storage.root in written for read in job.launch.reads)


def _meets(view: View, spans: _Spans) -> bool:
    end = view.offset + view.span
    return any(view.offset < high and low < end for low, high in spans.get(view.storage, ()))


def inputs_of(run: StepRun, read: Reader) -> list[Array | int]:
    def given(value: View | Paged | int) -> Array | int:
        if not isinstance(value, Paged):
            return read(value) if isinstance(value, View) else value
        pages, axis, shape = value
        whole = np.stack([read(page) for page in pages], axis).reshape(with_size(shape, axis, -1))
        return whole.take(range(shape[axis]), axis)

    return list(map(given, run.inputs))


def check_job(
    program: Program, job: Job, read: Reader, inputs: Sequence[list[Array | int]] | None
) -> None:
    """`inputs` are those of the job's steps, if they had to be read before it ran."""
    for number, run in enumerate(job.runs):
        given = inputs_of(run, read) if inputs is None else inputs[number]
        try:
            check_step(
                program.steps[run.step], given, list(map(read, run.outputs)), program.precision
            )
        except NpuError as error:
            raise error.at(job.location) from None
