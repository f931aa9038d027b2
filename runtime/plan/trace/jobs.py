"""Jobs: what evaluating a stream program asks of the device."""

from dataclasses import dataclass
from typing import NamedTuple

from npuc.dialect.errors import SourceLocation
from npuc.runtime.plan.trace.launch import Launch
from npuc.runtime.plan.trace.views import Storage, View


class StepRun(NamedTuple):
    """One run of a step, as `check` needs it."""

    step: str
    inputs: tuple[View | int, ...]
    output: View


class Box(NamedTuple):
    """The part of a buffer that a step writes: a first and a past-the-last index for each axis."""

    storage: Storage
    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Job:
    """A launch, and the steps that it stands for. A copy has no configuration of its own."""

    launch: Launch
    location: SourceLocation | None
    runs: tuple[StepRun, ...] = ()
    boxes: tuple[Box, ...] = ()
