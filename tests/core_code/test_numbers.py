"""Inputs on which NPU toolchains are known to give wrong numbers, through the whole compiler."""

import math
from collections.abc import Iterator

import numpy as np
import pytest
from ml_dtypes import bfloat16

import npuc as npu
from npuc.dialect.elementwise import accuracy_of


@pytest.fixture(autouse=True)
def on_each_target(target: str) -> Iterator[None]:
    with npu.options(target=target):
        yield


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape).astype(bfloat16)


@npu.jit
def add(x, y):
    return x + y


@npu.jit
def product_then_add(a, b, x, y):
    return a @ b, x + y


def test_sums_round_to_nearest_alone_and_after_a_product() -> None:
    signs = np.resize([1.0, -1.0], (64, 64))
    x, y = signs.astype(bfloat16), (signs * 3 / 512).astype(bfloat16)
    _, after = product_then_add(normal(64, 64), normal(64, 64), x, y)
    for result in (add(x, y), after):
        np.testing.assert_array_equal(result.astype(float), signs * 1.0078125)


@pytest.mark.parametrize("depth", [512, 4096])
def test_products_have_no_bias_at_any_depth(depth: int) -> None:
    """Flooring would shift the mean by half a last place, and truncation that of the magnitudes."""
    a, b = normal(64, depth, seed=1), normal(depth, 64, seed=2)
    exact = a.astype(float) @ b.astype(float)
    last_place = 2.0 ** (np.floor(np.log2(np.abs(exact))) - 7)
    errors = (npu.kernels.matmul(a, b).astype(float) - exact) / last_place
    spread = math.sqrt(1 / 12 / errors.size)  # Of the mean of unbiased roundings.
    assert abs(errors.mean()) < 4 * spread
    assert abs((errors * np.sign(exact)).mean()) < 4 * spread


@npu.jit
def sum_and_mean(x):
    return npu.sum(x, axis=-1), npu.mean(x, axis=-1)


def test_long_sums_do_not_stall() -> None:
    total, mean = sum_and_mean(np.repeat([[1.0], [1.0078125]], 4096, axis=1).astype(bfloat16))
    assert total.astype(float).tolist() == [4096, 4128]
    assert mean.astype(float).tolist() == [1, 1.0078125]


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_softmax_of_extreme_logits(dtype: type) -> None:
    x = np.zeros((2, 100))
    x[:, :4] = [[1e4, -1e4, -np.inf, 1e4], [-1e4, 0, -np.inf, 0]]
    expected = np.zeros((2, 100))
    expected[0, [0, 3]], expected[1, x[1] == 0] = 0.5, 1 / 98
    got = npu.kernels.softmax(x.astype(dtype)).astype(float)
    np.testing.assert_allclose(got, expected, rtol=2.0**-8 if dtype is bfloat16 else 2.0**-22)


@npu.jit
def convert(x, dtype):
    return x.astype(dtype)


def test_every_f16_survives_f32() -> None:
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    wide = convert(x, npu.f32)
    np.testing.assert_array_equal(wide, x.astype(np.float32))
    back, numbers = convert(wide, npu.f16), ~np.isnan(x)
    np.testing.assert_array_equal(back[numbers].view(np.uint16), x[numbers].view(np.uint16))
    assert np.isnan(back[~numbers]).all()
    assert np.isposinf(convert(np.full(x.shape, 70000, np.float32), npu.f16)).all()


@npu.jit
def activations(x):
    return npu.exp(x), npu.silu(x), npu.tanh(x)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_activations_from_end_to_end(dtype: type) -> None:
    x = np.linspace(-100, 100, 4001).astype(dtype)
    wide, rough = x.astype(float), dtype is bfloat16
    exact = {"exp": np.exp(wide), "silu": wide / (1 + np.exp(-wide)), "tanh": np.tanh(wide)}
    for (fn, expected), got in zip(exact.items(), activations(x), strict=True):
        bound = accuracy_of(fn, rough)
        expected = np.where(expected < 2.0**128, expected, np.inf)
        relative = bound.relative + (2.0**-8 if rough else 0)
        np.testing.assert_allclose(got.astype(float), expected, relative, bound.absolute)


@npu.jit
def first_maximum(x):
    return npu.argmax(x, axis=-1)


def test_argmax_gives_the_first_of_equal_maxima() -> None:
    x = normal(3, 40000)
    for row, places in enumerate([(17, 18, 39999), (9000, 20000, 30001), (39998, 39999)]):
        x[row, list(places)] = 9
    assert first_maximum(x).tolist() == [17, 9000, 39998]
