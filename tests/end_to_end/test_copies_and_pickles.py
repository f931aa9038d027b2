"""Kernels, device tensors and errors under `copy` and `pickle`, as models and worker pools use."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import npuc as npu
from npuc.dialect.aie import DesignError
from npuc.dialect.errors import SourceLocation
from npuc.simulator.errors import SimulatorFault


@npu.jit
def twice(x):
    return x + x


def test_a_kernel_is_copied_and_pickled_as_a_function_is() -> None:
    assert copy.deepcopy([twice])[0] is pickle.loads(pickle.dumps(twice)) is twice


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_device_tensor_outlives_the_original(copied: Callable[[Any], Any]) -> None:
    ones = np.ones((4, 8), np.float32)
    kept = copied(npu.to_device(ones))
    successor = npu.to_device(5 * ones)
    assert (kept.numpy().max(), successor.numpy().min()) == (1, 5)
    with pytest.raises(npu.NpuError, match=r"pickle its \.numpy\(\)"):
        pickle.dumps(kept)


@pytest.mark.parametrize(
    "error",
    [
        npu.NpuError("wrong", SourceLocation("k.npu", 3)),
        DesignError("the design", ["one", "two"]),
        SimulatorFault("race", "both write"),
    ],
)
def test_an_error_crosses_between_processes(error: npu.NpuError) -> None:
    back = pickle.loads(pickle.dumps(error))
    assert (type(back), str(back), vars(back)) == (type(error), str(error), vars(error))
