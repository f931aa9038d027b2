"""`check=True`: compares each step with the interpreter, fed the device's own inputs to it.

Steps run together, and are checked afterwards, until one would overwrite what a check needs.
"""

from collections.abc import Callable, Iterator, Sequence

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.launches import Job, StepRun
from npuc.dialect.evaluation.program import Program
from npuc.dialect.evaluation.views import Storage, View
from npuc.runtime.bounds import check_step

Reader = Callable[[View], Array]
_Spans = dict[Storage, list[tuple[int, int]]]


def views_of(run: StepRun) -> list[View]:
    return [value for value in run.inputs if isinstance(value, View)]


def batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Only the first job of a batch overwrites its own inputs."""
    batch: list[Job] = []
    needed: _Spans = {}
    for job in jobs:
        if batch and (in_place(job) or any(_meets(run.output, needed) for run in job.runs)):
            yield batch
            batch, needed = [], {}
        batch.append(job)
        for view in (view for run in job.runs for view in (*views_of(run), run.output)):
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
    return [read(value) if isinstance(value, View) else value for value in run.inputs]


def check_job(
    program: Program, job: Job, read: Reader, inputs: Sequence[list[Array | int]] | None
) -> None:
    """`inputs` are those of the job's steps, if they had to be read before it ran."""
    for number, run in enumerate(job.runs):
        given = inputs_of(run, read) if inputs is None else inputs[number]
        try:
            check_step(program.steps[run.step], given, [read(run.output)], program.precision)
        except NpuError as error:
            raise error.at(job.location) from None
