"""Seeded inputs, and a measure of error, for tests of kernels."""

import numpy as np


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def largest_error(got, expected):
    assert got.shape == expected.shape
    return np.abs(got.astype(np.float64) - expected).max()
