"""`npu.kernels.matmul`: every ragged size on one compilation, and its use of the array."""

from itertools import product

import numpy as np
import pytest
from tensors import normal

import npuc as npu

SIZES = (1, 7, 64, 255, 257, 1031)


def test_one_compilation_is_right_for_all_sizes(target):
    a, b = normal((1031, 1031), npu.bf16, seed=1), normal((1031, 1031), npu.bf16, seed=2)
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    with npu.options(target=target):
        npu.kernels.matmul(a[:2, :2], b[:2, :2])
        with npu.profile() as profile:
            for m, k, n in product(SIZES, repeat=3):
                got = npu.kernels.matmul(a[:m, :k], b[:k, :n]).astype(np.float64)
                exact = wide_a[:m, :k] @ wide_b[:k, :n]
                # Half a unit in bf16's last place, and the f32 accumulation.
                bound = np.abs(exact) * 2**-8 + k * 2**-22
                assert (np.abs(got - exact) <= bound).all(), (m, k, n)
    assert (profile.compilations, profile.configurations) == (0, 0)
    assert profile.dispatches == len(SIZES) ** 3


def test_i8_is_exact_for_all_sizes(target):
    a, b = np.random.default_rng(3).integers(-128, 128, (2, 1031, 1031), np.int8)
    with npu.options(target=target):
        for m, k, n in product(SIZES, repeat=3):
            got = npu.kernels.matmul(a[:m, :k], b[:k, :n])
            exact = a[:m, :k].astype(np.float64) @ b[:k, :n].astype(np.float64)
            assert got.dtype == np.int32
            assert np.array_equal(got, exact), (m, k, n)


@pytest.mark.parametrize("dtype", [npu.bf16, npu.i8], ids=str)
def test_either_operand_may_be_transposed(target, dtype):
    @npu.jit
    def products(a, b, at, bt):
        return at.T @ b, a @ bt.T, at.T @ bt.T

    rng = np.random.default_rng(4)
    for m, k, n in (5, 100, 17), (130, 67, 200):
        a, b = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((m, k), (k, n)))
        exact = a.astype(np.float64) @ b.astype(np.float64)
        with npu.options(target=target):
            for got in products(a, b, a.T.copy(), b.T.copy()):
                assert np.array_equal(got, exact)


def test_a_left_operand_in_strips_with_ragged_edges():
    """The rows end inside a strip, and k inside a block. BFP16 holds these integers exactly."""

    @npu.jit
    def project(x, w):
        return x @ w.T

    rng = np.random.default_rng(5)
    x, w = (rng.integers(-1, 2, (rows, 517)).astype(npu.bf16) for rows in (1000, 500))
    with npu.options(target="npu2", precision="fast"):
        assert np.array_equal(project(x, w), x.astype(np.float32) @ w.astype(np.float32).T)


def counted(target, m, k, n):
    a, b = np.ones((m, k), npu.bf16), np.ones((k, n), npu.bf16)
    with npu.options(target=target), npu.profile() as profile:
        result = npu.kernels.matmul(a, b)
    assert (result == k).all()
    return profile, profile.ddr_bytes / (a.nbytes + b.nbytes + result.nbytes)


def test_a_large_product_uses_every_core_and_vectors(target):
    profile, _ = counted(target, 1024, 1024, 1024)
    assert profile.cores == {"npu1": 16, "npu2": 32}[target]
    assert profile.vector_share >= 0.99
    assert profile.macs == 1024**3


def test_a_large_product_shares_its_operands(target):
    assert counted(target, 2048, 2048, 2048)[1] <= 5


@pytest.mark.parametrize("shape", [(2048, 8192), (8192, 2048)])
def test_one_row_reads_the_weight_once_through_every_column(target, shape):
    profile, traffic = counted(target, 1, *shape)
    assert traffic <= 1.05
    columns = {"npu1": 4, "npu2": 8}[target]
    assert len(profile.ddr_bytes_by_column) == columns
    assert min(profile.ddr_bytes_by_column) >= 0.9 * profile.ddr_bytes / columns


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_large_wide_operands_are_split_once_and_lose_nothing(dtype):
    @npu.jit
    def product(x, w):
        return x @ w.T

    x = np.random.default_rng(0).normal(size=(384, 385)).astype(dtype)
    x[0, :3] = np.finfo(dtype).max, 1 - np.finfo(dtype).epsneg, -np.finfo(dtype).max
    x[1, 5], w = np.inf, np.eye(390, 385, dtype=dtype)
    assert "k = 385" not in product.explain(x, w).split("loops")[-1]
    with npu.options(check=True), np.errstate(invalid="ignore"):
        np.testing.assert_allclose(product(x, w), x.astype(float) @ w.T, rtol=2.0**-23)
