"""What must hold on every device. `pytest --device xrt` runs these on a real NPU."""

import uuid
from pathlib import Path

import numpy as np
import pytest

import npuc as npu
from npuc.dialect.dtypes import Array
from npuc.runtime.device import Device

pytestmark = pytest.mark.usefixtures("device")
M = npu.Dim("M")


def integers(*shape: int, seed: int = 0, dtype: npu.DType = npu.i32) -> Array:
    """Small enough that every sum and product of them is exact."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype.numpy)


@npu.jit
def project(x: npu.Tensor[[M, 40], npu.bf16], weight):
    return npu.matmul(x, weight, out_dtype=npu.f32)


@npu.jit
def add_into(total, x):
    total[:, :] = total + x


def product(x: Array, weight: Array) -> Array:
    return x.astype(np.float32) @ weight.astype(np.float32)


def test_no_core_keeps_the_last_calls_sizes(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("npuc.lowering.build_identity", lambda: uuid.uuid4().hex)  # No disk hit.

    @npu.jit
    def fresh(x: npu.Tensor[[M, 40], npu.bf16], weight):
        return npu.matmul(x, weight, out_dtype=npu.f32)

    with npu.profile() as counts:
        for seed, rows in enumerate((256, 512, 256)):
            x, weight = (integers(n, 40, seed=seed + n, dtype=npu.bf16) for n in (rows, 40))
            np.testing.assert_array_equal(fresh(x, weight), product(x, weight))
    assert (counts.compilations, counts.configurations, counts.dispatches) == (1, 1, 3)


def test_checking_works_with_a_resident_weight() -> None:
    x, weight = integers(37, 40, dtype=npu.bf16), integers(40, 19, seed=1, dtype=npu.bf16)
    with npu.options(check=True):
        np.testing.assert_array_equal(project(x, npu.to_device(weight)), product(x, weight))


def test_a_device_tensor_carries_results_from_call_to_call() -> None:
    parts = [integers(5, 33, seed=seed) for seed in range(3)]
    total = npu.to_device(parts[0])
    for count in (2, 3):
        add_into(total, parts[count - 1])
        np.testing.assert_array_equal(total.numpy(), sum(parts[:count]))


def test_a_buffer_gives_back_what_was_written(device: Device) -> None:
    buffer, data = device.allocate(1001), np.arange(1001).astype(np.uint8)
    buffer.write(0, data)
    buffer.write(61, data[:7])
    buffer.write(1001, data[:0])
    assert buffer.size == 1001
    np.testing.assert_array_equal(buffer.read(59, 11), [59, 60, *range(7), 68, 69])


def test_forty_live_vectors_and_a_division_keep_to_the_stack() -> None:
    @npu.jit
    def crowded(x):
        terms = [x + float(n) for n in range(40)]
        total = terms[0]
        for term in terms[1:]:
            total = total + term
        result = x
        for term in terms:
            result = npu.maximum(result, total - term)
        return result / total

    x = np.abs(integers(3, 50, dtype=npu.f32))
    total = 40 * x + 780
    np.testing.assert_allclose(crowded(x), (total - x) / total, rtol=3e-7)


def test_a_saved_executable_runs_at_other_sizes(tmp_path: Path) -> None:
    x, weight = integers(70, 40, dtype=npu.bf16), integers(40, 19, seed=1, dtype=npu.bf16)
    project.compile(x, weight).save(tmp_path, x[:4], weight)
    loaded = npu.load_executable(tmp_path, check=True)
    np.testing.assert_array_equal(loaded(x, weight=weight), product(x, weight))
