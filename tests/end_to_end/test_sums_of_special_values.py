"""A NaN leaves the adder with the upper half of an infinity. It must stay a NaN all the same."""

import numpy as np
import pytest

import npuc as npu


@npu.jit
def after_a_sum(x, w):
    total = x + 1
    return total * w, total.astype(npu.bf16), total @ w[:, None]


@pytest.mark.parametrize("dtype", [npu.bf16, npu.f32])
def test_a_nan_stays_one_after_a_sum(target, dtype):
    x = np.ones((4, 32), dtype.numpy)
    x[1, 3], x[2, 5] = np.nan, np.inf
    with npu.options(target=target):
        results = after_a_sum(x, np.ones(32, dtype.numpy))
    for got, expected in zip(results, after_a_sum.reference(x, x[0]), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))
