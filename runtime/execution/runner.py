"""Runs a lowered program on flat arguments, and keeps the recordings of recent calls."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.evaluation.program import Program
from npuc.runtime.device import Buffer, Device
from npuc.runtime.execution.call import Argument, Call, FirstCall, Recording
from npuc.runtime.linking.dispatch import Dispatch
from npuc.runtime.linking.plans import Planner, Plans
from npuc.runtime.options import Options
from npuc.runtime.storage.memory import memory_of
from npuc.runtime.storage.tensor import DeviceTensor

KEPT_SHAPES = 16  # For each device.
KEPT_RECORDINGS = 8  # For each of those: calls whose integers differ in more than addresses.

_Recordings = OrderedDict[tuple[Hashable, ...], list[Recording]]


class Runner:
    def __init__(self, program: Program, text: str, planner: Planner) -> None:
        self.program, self._plans = program, Plans(program, text, planner)
        self._kept: weakref.WeakKeyDictionary[Device, _Recordings] = weakref.WeakKeyDictionary()

    def run(self, arguments: Sequence[Argument], device: Device, options: Options) -> list[Array]:
        with memory_of(device).lock:
            recordings = self._recordings(arguments, device, options.prefetch)
            for recording in () if options.check else recordings:
                if recording.reusable and recording.adapt(arguments):
                    return Call(self.program, device, arguments).replay(recording)
            call = FirstCall(self.program, self._plans, device, arguments, options)
            recording = call.plan(run=True)
            _keep(recording, recordings)
            return call.finish(recording)

    def prepare(self, arguments: Sequence[Argument], device: Device, options: Options) -> None:
        """Plans and links a call, and keeps it as if it had run."""
        with memory_of(device).lock:
            call = FirstCall(
                self.program, self._plans, device, arguments, replace(options, check=False)
            )
            _keep(call.plan(run=False), self._recordings(arguments, device, options.prefetch))

    def dispatches(
        self, arguments: Sequence[Argument], device: Device, options: Options
    ) -> list[Dispatch]:
        """What a call would give the device. Dispatches whose results the host reads do run."""
        with memory_of(device).lock:
            call = FirstCall(
                self.program, self._plans, device, arguments, replace(options, check=False)
            )
            return call.plan(run=False).dispatches

    def forget_heap(self, device: Device, heap: Buffer) -> None:
        kept = self._kept[device]
        for key in [key for key in kept if any(isinstance(p, tuple) and heap in p for p in key)]:
            del kept[key]

    def _recordings(
        self, arguments: Sequence[Argument], device: Device, prefetch: bool
    ) -> list[Recording]:
        places = [
            argument.shape
            if isinstance(argument, np.ndarray)
            else argument.key_on(device)
            if isinstance(argument, DeviceTensor)
            else None
            for argument in arguments
        ]
        key = prefetch, *places
        kept = self._kept.get(device)
        if kept is None:
            kept = self._kept[device] = OrderedDict()
            memory_of(device).users.add(self)
        recordings = kept.setdefault(key, [])
        kept.move_to_end(key)
        if len(kept) > KEPT_SHAPES:
            kept.popitem(last=False)
        return recordings


def _keep(recording: Recording, recordings: list[Recording]) -> None:
    if recording.reusable:
        recordings[:] = [recording, *recordings[: KEPT_RECORDINGS - 1]]
