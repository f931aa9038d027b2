"""Three small designs, run from the streams that the real aiecc made for them."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from npuc.dialect.dtypes import Array
from npuc.dialect.target import NPU2
from npuc.runtime.device import Configuration
from npuc.runtime.devices import SimDevice
from npuc.runtime.profiling.profile import profile

SAMPLES = Path(__file__).parent / "samples"
SEEDS = (None, 1, 2, 3)


def sample(name: str) -> tuple[str, bytes]:
    words = [int(word, 16) for word in (SAMPLES / f"{name}.insts.txt").read_text().split()]
    return (SAMPLES / f"{name}.generic.mlir").read_text(), np.array(words, "<u4").tobytes()


def run(device: SimDevice, name: str, inputs: list[Array], like: Array) -> Array:
    text, stream = sample(name)
    buffers = [device.allocate(array.nbytes) for array in (*inputs, like)]
    for buffer, array in zip(buffers, inputs, strict=False):
        buffer.write(0, array.view(np.uint8))
    device.run(Configuration(NPU2, text, ()), stream, buffers)
    assert buffers[-1].unwritten(0, like.nbytes) is None
    return buffers[-1].read(0, like.nbytes).view(like.dtype).reshape(like.shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_add_one_runs_again_on_one_load(seed: int | None) -> None:
    device = SimDevice(seed)
    with profile() as counts:
        for start in (0, -5000):
            x = np.arange(start, start + 1024, dtype=np.int32)
            assert np.array_equal(run(device, "add_one", [x], x), x + 1)
    assert (counts.dispatches, counts.configurations, counts.cores) == (2, 1, 1)
    assert (counts.ddr_bytes, counts.vector_elements, counts.vector_share) == (16384, 2048, 1.0)


@pytest.mark.parametrize("seed", SEEDS)
def test_matmul_on_two_columns(seed: int | None) -> None:
    rng, device = np.random.default_rng(0), SimDevice(seed)
    for _ in range(2):
        a, b = (rng.integers(-8, 9, shape).astype(bfloat16) for shape in ((32, 64), (64, 16)))
        expected = a.astype(np.float32) @ b.astype(np.float32)
        with profile() as counts:
            assert np.array_equal(run(device, "matmul_2col", [a, b], expected), expected)
        assert (counts.cores, counts.macs) == (2, 32 * 64 * 16)
        assert counts.ddr_bytes_by_column[:2] == [a.nbytes + expected.nbytes, b.nbytes]


@pytest.mark.parametrize("seed", SEEDS)
def test_run_time_parameters_select_the_routine(seed: int | None) -> None:
    x, device = np.arange(512, dtype=np.int32) - 300, SimDevice(seed)
    expected = np.concatenate([x[:192] + 100, np.maximum(x[192:], 0)])
    for _ in range(2):
        assert np.array_equal(run(device, "rtp_select", [x], x), expected)


def test_a_change_of_configuration_is_a_load() -> None:
    x, device = np.arange(1024, dtype=np.int32), SimDevice()
    with profile() as outer:
        run(device, "add_one", [x], x)
        with profile() as inner:
            run(device, "rtp_select", [x[:512]], x[:512])
            assert np.array_equal(run(device, "add_one", [x], x), x + 1)
    assert (outer.configurations, inner.configurations) == (3, 2)
    assert "configurations" in str(outer)
