"""The search's cost function: the timing model, on a sample of a part's waves."""

import struct
from collections import defaultdict
from functools import lru_cache

from npuc.dialect.configurations import Configuration
from npuc.dialect.evaluation.launches import Scalar
from npuc.dialect.plans import Part
from npuc.runtime.cache import DiskCodeCache, build_identity, default_cache
from npuc.runtime.linking.stream import Place, Stream, Work
from npuc.runtime.linking.templates import Template
from npuc.simulator.timing import TimingModel

SAMPLE_WAVES = 2  # From the middle of a part. Two show how well they overlap.


@lru_cache(maxsize=16)
def model_of(text: str) -> TimingModel:
    return TimingModel(text, cache=DiskCodeCache())


def modelled_seconds(part: Part, configuration: Configuration) -> float:
    """On the target's usual machine. Integers count as 0."""
    template, nowhere = Template(part, configuration.target), Place(0, 0)
    work = [part.waves[number].work for number in template.order[:, 0].tolist()]
    first = max(0, len(work) // 2 - 1)
    stop = min(first + SAMPLE_WAVES, len(work))
    sample = Work(template, first, stop, 0.0, (), defaultdict(lambda: Scalar(0)))
    places = [nowhere] * len(part.strides)
    stream = Stream(configuration.target, [(sample, places)], nowhere, prefetch=True).tobytes()

    def model() -> bytes:
        steps = model_of(configuration.text).run(stream).steps
        return struct.pack("<d", sum(step.seconds for step in steps))

    key = build_identity(), configuration.text, stream
    (seconds,) = struct.unpack("<d", default_cache().fetch("timing", key, model))
    return float(seconds) * sum(work) / sum(work[first:stop])
