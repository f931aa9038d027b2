"""The simulator's own time for a dispatch, beside NumPy on one thread. Times are CPU time."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Before NumPy loads.

import time
import timeit
from collections.abc import Callable, Sequence

import numpy as np

import npuc as npu
from npuc.runtime.device import Buffer, Configuration
from npuc.runtime.devices import SimDevice, use_device

REPEATS = 7


class TimedDevice(SimDevice):
    """Keeps its quickest dispatch, which leaves out compilation and the copies of arguments."""

    best = float("inf")

    def run(self, configuration: Configuration, stream: bytes, buffers: Sequence[Buffer]) -> None:
        start = time.process_time()
        super().run(configuration, stream, buffers)
        self.best = min(self.best, time.process_time() - start)


def report(name: str, target: str, call: Callable[[], object], plain: Callable[[], object]) -> None:
    device = TimedDevice()
    with use_device(device), npu.options(target=target):
        for _ in range(REPEATS):
            call()
    baseline = min(timeit.repeat(plain, timer=time.process_time, number=1, repeat=REPEATS))
    ratio = device.best / baseline
    print(f"  {name:<28}{target:<6}{device.best * 1e3:8.1f} ms{baseline * 1e3:8.1f} ms{ratio:7.1f}")


def main() -> None:
    random = np.random.default_rng(0)
    square = random.standard_normal((1024, 1024), np.float32)
    weight = random.standard_normal((2048, 16384), np.float32)
    row = weight[:1, :2048]
    cases = {
        "bf16 1024³": (square, square, npu.bf16),
        "i8 1024³": (square, square, npu.i8),
        "bf16 1×2048×16384": (row, weight, npu.bf16),
    }
    print(f"  {'Product (measured)':<34}{'simulator':>11}{'NumPy f32':>11}{'ratio':>7}")
    for name, (a, b, dtype) in cases.items():
        x, y = a.astype(dtype.numpy), b.astype(dtype.numpy)
        for target in ("npu1", "npu2"):
            report(name, target, lambda x=x, y=y: npu.kernels.matmul(x, y), lambda a=a, b=b: a @ b)


if __name__ == "__main__":
    main()
