"""A call of each name in `npuc.kernels`, for `make accept`. The sizes are ragged on purpose."""

from collections.abc import Callable

import numpy as np

import npuc as npu
from npuc import kernels
from npuc.dialect.dtypes import Array


def data(*shape: int, dtype: npu.DType = npu.bf16) -> Array:
    return np.random.default_rng(0).uniform(-2, 2, shape).astype(dtype.numpy)


def matmul() -> None:
    for dtype in (npu.bf16, npu.i8):
        kernels.matmul(data(257, 255, dtype=dtype), data(255, 1031, dtype=dtype))
    with npu.options(precision="fast"):
        kernels.matmul(data(1, 576), data(576, 1536))


def attention() -> None:
    k, v = data(2, 2, 131, 64), data(2, 2, 131, 64)
    kernels.attention(data(2, 6, 65, 64), k, v, causal=True)
    kernels.attention(data(2, 6, 1, 64), k, v, lengths=np.array([131, 7], np.int32))


def beam_attention() -> None:
    prefix, own = data(1, 2, 131, 64), data(1, 3, 2, 5, 64)
    kernels.beam_attention(data(1, 3, 4, 64), prefix, prefix, own, own)


CASES: dict[str, Callable[[], object]] = {
    "matmul": matmul,
    "softmax": lambda: kernels.softmax(data(37, 1031)),
    "rms_norm": lambda: kernels.rms_norm(data(37, 576), data(576)),
    "attention": attention,
    "beam_attention": beam_attention,
    "rope": lambda: kernels.rope(data(1, 3, 5, 64), data(40, 32), data(40, 32), 7),
    "append_kv": lambda: kernels.append_kv(data(1, 2, 40, 64), data(1, 2, 3, 64), 7),
}
