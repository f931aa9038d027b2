"""One call of an executable: copies in, dispatches, and copies out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.launches import Job
from npuc.dialect.evaluation.program import Program
from npuc.dialect.evaluation.tape import Tape, differ
from npuc.dialect.evaluation.tracer import Tracer
from npuc.dialect.evaluation.views import Storage, View, allocate
from npuc.runtime.device import Buffer, Device
from npuc.runtime.execution import checking
from npuc.runtime.linking.dispatch import Dispatch, Linker
from npuc.runtime.linking.plans import Guard, Plans
from npuc.runtime.options import Options
from npuc.runtime.profiling.modelling import given_by
from npuc.runtime.profiling.profile import calls_run, host_time, open_profiles, record_stream
from npuc.runtime.storage.memory import (
    check_fits,
    elements,
    first_unwritten,
    memory_of,
    packed,
    read_view,
)
from npuc.runtime.storage.tensor import DeviceTensor

Argument = Array | DeviceTensor | int


@dataclass
class Recording:
    """A call's plan. Later calls with the same shapes and device tensors can run it again.

    They may have other integers and indices too, if the `tape` and the `guards` allow those: the
    streams are then patched.
    """

    copied: dict[int, View]  # The arguments that come from the host.
    tape: Tape
    written: set[int] = field(default_factory=set)  # Those of them that go back.
    dispatches: list[Dispatch] = field(default_factory=list)
    results: list[View] = field(default_factory=list)
    scratch_bytes: int = 0
    guards: set[Guard] = field(default_factory=set)
    reusable: bool = True

    def adapt(self, arguments: Sequence[Argument]) -> bool:
        """Patches the streams for these arguments' integers, if that is all it takes."""
        if not (old := self.tape.values):
            return True
        new = self.tape.replayed(arguments)
        if new is None or not all(guard.holds(new) for guard in self.guards):
            return False
        self.reusable = False  # If Ctrl-C falls in here, the streams are of neither call.
        for dispatch in self.dispatches:
            for variable in dispatch.stream.variables:
                if differ(new[variable], old[variable]):
                    dispatch.stream.patch(variable, old[variable], new[variable])
        self.tape.values, self.reusable = new, True
        return True


class Call:
    """Hold the lock of the device's memory while this is in use."""

    def __init__(self, program: Program, device: Device, arguments: Sequence[Argument]) -> None:
        self._program, self._device, self._arguments = program, device, arguments
        self._memory = memory_of(device)
        self._scratch: Buffer | None = None
        self._scratch_bytes = 0

    def replay(self, recording: Recording) -> list[Array]:
        self._prepare(recording)
        self._run(recording.dispatches)
        return self.finish(recording)

    def finish(self, recording: Recording) -> list[Array]:
        """Nothing reaches the caller's arrays unless all went well."""
        if not calls_run():
            return [np.zeros(view.shape, view.dtype.numpy) for view in recording.results]
        results = [self._result(view) for view in recording.results]
        if recording.written:
            self._copy_back(recording)
        return results

    def _copy_back(self, recording: Recording) -> None:
        changed = {i: self._result(recording.copied[i]) for i in recording.written}
        for index, contents in changed.items():
            array = self._arguments[index]
            assert isinstance(array, np.ndarray)
            array[...] = contents

    def _prepare(self, recording: Recording) -> None:
        """Makes room for all that is planned so far, and the first time copies the arguments in."""
        first, kept = self._scratch is None, self._scratch_bytes
        self._scratch = self._memory.scratch(recording.scratch_bytes, kept)
        self._scratch_bytes = recording.scratch_bytes
        if recording.scratch_bytes > kept:
            self._scratch.forget(kept, recording.scratch_bytes - kept)
        for index, view in recording.copied.items() if first else ():
            if view.storage.size:
                self._scratch.write(
                    view.storage.address, packed(np.asarray(self._arguments[index]), view)
                )

    def _run(self, dispatches: Sequence[Dispatch]) -> None:
        assert self._scratch is not None
        for dispatch in dispatches:
            try:
                if calls_run():
                    self._dispatch(dispatch, [self._scratch, *dispatch.heaps])
            except NpuError as error:
                offset = getattr(error, "stream_offset", None)
                if offset is None:
                    raise
                raise error.at(dispatch.locations[dispatch.stream.launch_at(offset)]) from None
            if open_profiles():
                with host_time(counted=False):
                    record_stream(given_by(dispatch, dispatch.stream.tobytes()))

    def _dispatch(self, dispatch: Dispatch, buffers: list[Buffer]) -> None:
        stream: Any = dispatch.stream
        if not getattr(self._device, "takes_patches", False):
            with host_time(counted=False):  # It is the simulator that needs this copy.
                stream = stream.tobytes()
        self._device.run(dispatch.configuration, stream, buffers)

    def _buffer(self, view: View) -> Buffer:
        buffer = view.storage.root.buffer or self._scratch
        assert buffer is not None
        return buffer

    def _read(self, view: View) -> Array:
        return read_view(self._buffer(view), view)

    def _result(self, view: View) -> Array:
        buffer = self._buffer(view)
        index = first_unwritten(buffer, view)
        if index is not None:
            raise NpuError(f"unwritten memory reached a result, at its element {index}")
        return read_view(buffer, view)


class FirstCall(Call):
    """A call that has to be planned. It runs as it goes only where the host needs an element."""

    def __init__(
        self,
        program: Program,
        plans: Plans,
        device: Device,
        arguments: Sequence[Argument],
        options: Options,
    ) -> None:
        super().__init__(program, device, arguments)
        self._check = options.check and calls_run()
        self._tracer = Tracer(program, self, keeps_runs=self._check)
        tape, seconds = self._tracer.tape, device.dispatch_seconds
        self._linker = Linker(program, plans, tape, seconds, options.prefetch)
        self._contents: dict[Storage, Array] = {}  # Of storages whose elements the host has read.
        self._values: list[View | int] = []
        self.recording = Recording({}, tape, reusable=not options.check)
        for index, argument in enumerate(arguments):
            dtype = program.kernel.argument_types[index]
            if isinstance(argument, DeviceTensor):
                self._values.append(argument.view_on(device))
            elif dtype is None:
                self._values.append(int(argument))
            else:
                self.recording.copied[index] = view = allocate(np.shape(argument), dtype)
                self._linker.place(view.storage)
                self._values.append(view)

    def plan(self, run: bool) -> Recording:
        recording, tracer = self.recording, self._tracer
        recording.results = tracer.trace(self._values)
        self._flush({view.storage.root for view in recording.results}, run)
        recording.guards = self._linker.guards
        return recording

    def given(self, storage: Storage) -> tuple[int, Array, Callable[[Array], Array]] | None:
        for index, view in self.recording.copied.items():
            if view.storage is storage:
                return index, np.asarray(self._arguments[index]), partial(packed, view=view)
        return None

    def elements(self, view: View) -> Array | None:
        self.recording.reusable = False
        storage = view.storage
        if self._tracer.will_write(storage):
            self._flush(self._tracer.live() | {storage.root}, run=True)
        if not self._linker.is_placed(storage.root):
            return None
        if first_unwritten(self._buffer(view), view) is not None:
            # The device would have computed them.
            return None if calls_run() else np.zeros(view.shape, view.dtype.numpy)
        if storage not in self._contents:
            self._contents[storage] = self._buffer(view).read(storage.start, storage.size)
        return elements(self._contents[storage], view, view.offset)

    def _flush(self, live: set[Storage], run: bool) -> None:
        jobs = self._tracer.take_jobs()
        for job in jobs:
            _check_results_fit(job)
        written = {access.storage for job in jobs for access in job.launch.writes}
        copied = self.recording.copied.items()
        self.recording.written.update(i for i, view in copied if view.storage in written)
        live = live | {view.storage for view in self.recording.copied.values()}
        if self._check:
            runs = [step for job in jobs for step in job.runs]
            live |= {v.storage.root for step in runs for v in checking.views_of(step)}
        groups = list(checking.batches(jobs)) if self._check else [jobs]
        later = (
            {a.storage.root for job in jobs for a in job.launch.accesses}
            if len(groups) > 1
            else set()
        )
        plans = [self._linker.link(group, live | later) for group in groups]
        for storage in live:  # A result may be empty, and so never written.
            self._linker.place(storage)
        self.recording.scratch_bytes = self._linker.scratch_bytes
        self.recording.dispatches += [dispatch for plan in plans for dispatch in plan]
        self._contents.clear()
        if run:
            self._prepare(self.recording)
            for group, plan in zip(groups, plans, strict=True):
                self._run_checked(group, plan) if self._check else self._run(plan)

    def _run_checked(self, jobs: Sequence[Job], dispatches: Sequence[Dispatch]) -> None:
        early = None
        if checking.in_place(jobs[0]):
            early = [checking.inputs_of(step, self._read) for step in jobs[0].runs]
        self._run(dispatches)
        for job in jobs:
            checking.check_job(self._program, job, self._read, early if job is jobs[0] else None)


def _check_results_fit(job: Job) -> None:
    """Scheduling takes time in proportion to a tensor's size, so this comes first."""
    try:
        for access in job.launch.writes:
            check_fits(access.storage.root)
    except NpuError as error:
        raise error.at(job.location) from None
