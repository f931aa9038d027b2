"""Softmax, RMS norm and elementwise chains: right, on every core, and one pass over DDR."""

import numpy as np
import pytest
from tensors import largest_error, normal

import npuc as npu


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def streamed(target, kernel, *arguments):
    with npu.options(target=target), npu.profile() as profile:
        result = kernel(*arguments)
    assert profile.cores == {"npu1": 16, "npu2": 32}[target]
    assert profile.vector_share >= 0.95
    assert profile.ddr_bytes <= 1.1 * sum(array.nbytes for array in (*arguments, result))
    return result


def test_softmax_streams(target):
    x = normal((4096, 2048), npu.f32)
    got = streamed(target, npu.kernels.softmax, x)
    np.testing.assert_allclose(got, softmax(x.astype(np.float64)), rtol=3e-6)


def test_rms_norm_streams(target):
    x, weight = normal((4096, 2048), npu.bf16), normal(2048, npu.bf16, seed=1)
    got = streamed(target, npu.kernels.rms_norm, x, weight)
    expected = rms_norm(x.astype(np.float32), weight.astype(np.float32))
    np.testing.assert_allclose(got.astype(np.float32), expected, rtol=2**-8 + 2**-11)


def test_a_chain_of_six_ops_streams(target):
    @npu.jit
    def chain(a, b, c, d, e, f, g):
        return npu.maximum((a + b) * c - d, e) * f + g

    a, b, c, d, e, f, g = arrays = [normal((1024, 1024), npu.f32, seed) for seed in range(7)]
    got = streamed(target, chain, *arrays)
    assert largest_error(got, np.maximum((a + b) * c - d, e) * f + g) < 1e-5


@pytest.mark.parametrize("shape", [(1,), (5, 33), (3, 2, 2000), (2, 70001)], ids=str)
def test_rows_of_any_length(target, shape):
    x, weight = normal(shape, npu.f32), normal(shape[-1], npu.f32, seed=1)
    wide = x.astype(np.float64)
    with npu.options(target=target, check=True):
        np.testing.assert_allclose(npu.kernels.softmax(x), softmax(wide), rtol=1e-5)
        np.testing.assert_allclose(npu.kernels.rms_norm(x, weight), rms_norm(wide, weight), 1e-5)


def test_sizes_do_not_recompile():
    npu.kernels.softmax(normal((4, 9), npu.f32))
    with npu.profile() as profile:
        for shape in (1, 1), (300, 77), (2, 9000), (0, 5):
            assert npu.kernels.softmax(normal(shape, npu.f32)).shape == shape
    assert profile.compilations == 0
