"""The timing model: discrete events over a design and its instruction stream, without values."""

from npuc.simulator.timing.model import TimingModel
from npuc.simulator.timing.picture import array_picture, write_picture
from npuc.simulator.timing.result import CODE_ERROR, KNOWN_ERROR, DispatchTiming, Mark, Step, Timing
from npuc.simulator.timing.trace import write_trace

__all__ = [
    "CODE_ERROR",
    "KNOWN_ERROR",
    "DispatchTiming",
    "Mark",
    "Step",
    "Timing",
    "TimingModel",
    "array_picture",
    "write_picture",
    "write_trace",
]
