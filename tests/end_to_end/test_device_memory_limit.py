"""A tensor too large for the device is refused before it is planned, packed or hashed."""

from collections.abc import Callable

import numpy as np
import pytest

import npuc as npu

HUGE = np.broadcast_to(np.float32(0), (2**24, 2**24))
TOO_LARGE = r"more than the \d+ bytes that a device buffer can have"


@npu.jit
def outer(x):
    return x[:, None] * x


def test_a_result_is_refused_at_its_line() -> None:
    with pytest.raises(npu.NpuError, match=rf"(?s){TOO_LARGE}.*return x\[:, None\] \* x"):
        outer(np.ones(2**20, np.float32))


def test_the_interpreter_names_the_line_too() -> None:
    with pytest.raises(npu.NpuError, match=r"(?s)too little memory.*return x\[:, None\] \* x"):
        outer.reference(HUGE[0])


@pytest.mark.parametrize("upload", [npu.to_device, lambda x: npu.quantize(x, "q4_0", cache=True)])
def test_a_device_tensor_is_refused(upload: Callable[[np.ndarray], object]) -> None:
    with pytest.raises(npu.NpuError, match=TOO_LARGE):
        upload(HUGE)
