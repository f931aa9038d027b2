"""Lets the timing model choose among the schedules that the estimate cannot tell apart."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from npuc.runtime.cache import DiskCodeCache, build_identity, default_cache
from npuc.runtime.device import Configuration
from npuc.runtime.plan.stream import Place, Stream, Work
from npuc.runtime.plan.trace.launch import Launch, Scalar
from npuc.runtime.plan.waves.rounds import PlacedWave, Schedule
from npuc.simulator.timing import TimingModel

SAMPLE_WAVES = 2  # From the middle of a launch. Two show how well they overlap.


@lru_cache(maxsize=16)
def model_of(text: str) -> TimingModel:
    return TimingModel(text, cache=DiskCodeCache())


def modelled_seconds(schedule: Schedule, configuration: Configuration) -> float:
    """A launch on the target's usual machine, from a sample of its waves. Integers count as 0."""
    nest, zero = schedule.tiling.nest, Scalar(0)
    waves = schedule.waves(schedule.spans(defaultdict(int)))
    middle = max(0, len(waves) // 2 - 1)
    sample = waves[middle : middle + SAMPLE_WAVES]
    launch = Launch(nest.routine, nest.extents, (), defaultdict(lambda: zero))
    work = (Work(launch, sample, 0.0), [Place(0, 0)] * len(nest.strides))
    stream = Stream(configuration.target, [work], Place(0, 0), prefetch=True).tobytes()

    def model() -> bytes:
        steps = model_of(configuration.text).run(stream).steps
        return struct.pack("<d", sum(step.seconds for step in steps))

    (seconds,) = struct.unpack(
        "<d", default_cache().fetch("timing", (build_identity(), configuration.text, stream), model)
    )
    return float(seconds) * _tiles(waves) / _tiles(sample)


def _tiles(waves: Sequence[PlacedWave]) -> int:
    return sum(w.rounds.count * piece.count for w, *_ in waves for piece in w.slices)
