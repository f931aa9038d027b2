"""Seeded inputs, and a measure of error, for tests of kernels."""

import gguf
import numpy as np


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def largest_error(got, expected):
    assert got.shape == expected.shape
    return np.abs(got.astype(np.float64) - expected).max()


def gguf_rows(name, shape, seed=0, size=None):
    """Random bytes of a type of GGUF, and their values. With a `size`, those are about so large."""
    kind, random = gguf.GGMLQuantizationType[name.upper()], np.random.default_rng(seed)
    block, length = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // block, length), np.uint8)
    at = {"q2_k": 80, "q3_k": 108, "q6_k": 208}.get(name, 0)
    count = 2 if name in ("q4_1", "q5_1", "q2_k", "q4_k", "q5_k") else 1
    scales = blocks[:, at : at + 2 * count].view(np.float16)
    scales[:] = random.uniform(0.5, 1, scales.shape) * [1, 2 ** (int(name[1]) - 1)][:count]
    scales[:, 1:] *= -1 if name.endswith("1") else 1
    rows = blocks.reshape(*shape[:-1], -1)
    if size is None:
        scales *= random.choice([-1, 1], (len(scales), 1)) * 2.0 ** random.integers(
            -22, 4, (len(scales), 1)
        )
    else:
        scales *= size / gguf.dequantize(rows, kind).std()
    return rows, gguf.dequantize(rows, kind)
