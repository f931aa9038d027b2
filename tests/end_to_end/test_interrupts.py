"""Ctrl-C in the middle of a kernel."""

import signal
import threading
import time

import numpy as np
import pytest

import npuc as npu
from npuc.runtime.devices import SimDevice, use_device


@npu.jit
def waves(x: npu.Tensor[[npu.DYNAMIC, 1], npu.f32], y):
    return npu.sum(npu.sin(x * y), axis=-1)


def test_a_long_simulation_stops_within_a_second_and_the_next_call_is_right(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    x, y = np.ones((2**15, 1), np.float32), np.linspace(0, 1, 2**14, dtype=np.float32)
    device, sent = SimDevice(), []
    run = device.run

    def interrupt() -> None:
        sent.append(time.process_time())  # Unlike the clock's, it is the same on a busy machine.
        signal.raise_signal(signal.SIGINT)

    def run_until_interrupted(*arguments: object) -> None:
        timer.start()
        run(*arguments)

    timer = threading.Timer(0.1, interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with use_device(device):
            before = waves(x[:3], y)
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(device, "run", run_until_interrupted)
                waves(x, y)
            assert time.process_time() - sent[0] < 1
            np.testing.assert_array_equal(waves(x[:3], y), before)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    np.testing.assert_allclose(before, np.sin(y.astype(np.float64)).sum(), rtol=1e-5)
