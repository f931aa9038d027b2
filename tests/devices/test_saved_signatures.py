"""A loaded executable takes the arguments that its kernel took."""

import numpy as np
import pytest

import npuc as npu

X = np.arange(4, dtype=np.float32)


def reloaded(executable, folder, *arguments):
    executable.save(folder, *arguments)
    return npu.load_executable(folder)


def test_a_default_may_be_a_container_and_outlasts_a_second_save(tmp_path):
    @npu.jit
    def line(x, c=(3.0, 2.0)):
        return x * c[0] + c[1]

    loaded = reloaded(reloaded(line.compile(X), tmp_path / "a", X), tmp_path / "b", X)
    assert loaded(X).tolist() == loaded(X, (3.0, 2.0)).tolist() == [2, 5, 8, 11]
    with pytest.raises(npu.NpuError, match=r"expected 3\.0"):
        loaded(X, (1.0, 2.0))


def test_keys_may_be_tuples(tmp_path):
    @npu.jit
    def swap(d):
        return {(1, 0): d[0, 1] + 1}

    given = {(0, 1): X}
    assert reloaded(swap.compile(given), tmp_path, given)(given)[1, 0].tolist() == [1, 2, 3, 4]


def test_a_device_tensor_gives_no_view():
    with pytest.raises(ValueError, match="only as a copy"):
        np.asarray(npu.to_device(X), copy=False)
