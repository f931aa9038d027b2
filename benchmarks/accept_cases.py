"""Calls of the library, and of windows, scans and gathers, at ragged sizes, for `make accept`."""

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


def grouped_matmul() -> None:
    counts = np.array([1, 0, 33, 2])
    kernels.grouped_matmul(data(40, 100), data(4, 100, 70), counts)
    for format in ("q4_0", "q8_0", "q5_k"):
        experts = npu.quantize(data(4, 70, 100), format)
        kernels.grouped_matmul(data(40, 100), experts, counts, layout="EID")


def lm_head() -> None:
    head = kernels.LMHead(data(1031, 100), "bfloat8_b", max_columns=256, activations="bfloat8_b")
    head(data(32, 100))
    head.argmax(data(1, 100))


CASES: dict[str, Callable[[], object]] = {
    "matmul": matmul,
    "softmax": lambda: kernels.softmax(data(37, 1031)),
    "rms_norm": lambda: kernels.rms_norm(data(37, 576), data(576)),
    "attention": attention,
    "beam_attention": beam_attention,
    "grouped_matmul": grouped_matmul,
    "LMHead": lm_head,
    "rope": lambda: kernels.rope(data(1, 3, 5, 64), data(40, 32), data(40, 32), 7),
    "append_kv": lambda: kernels.append_kv(data(1, 2, 40, 64), data(1, 2, 3, 64), 7),
}


@npu.jit
def _windows(x, w, depthwise):
    y = npu.maximum(npu.conv2d(x, w, stride=2, padding=1), 0)
    return npu.max_pool2d(npu.conv2d(y, depthwise, padding=1, groups=w.shape[0]), 3, 2, 1)


@npu.jit
def _requantised(x, w):
    return npu.clip((npu.conv2d(x, w) + 64) >> 7, 0, 255).astype(npu.u8)


@npu.jit
def _filtered(x, taps):
    return npu.conv1d(x[None], taps[None, None])


@npu.jit
def _scans(x, decay):
    y, state = npu.empty(x.shape, x.dtype), npu.zeros(decay.shape)
    for t in npu.loop(x.shape[0]):
        state = decay * state + x[t][:, None]
        y[t] = npu.sum(state, axis=-1)
    return npu.cumsum(y, 0), npu.cumsum(y, 1)


@npu.jit
def _indexed(x, ids, out):
    npu.scatter_add(out, ids, x[ids])
    return npu.take(x, ids, 1), npu.topk(x, 5)


def requantised() -> None:
    _requantised(data(1, 24, 9, 11, dtype=npu.i8), data(40, 24, 3, 3, dtype=npu.i8))


def indexed() -> None:
    _indexed(data(70, 1031), np.arange(37, dtype=np.int32) * 5 % 50, data(50, 1031))


LANGUAGE: dict[str, Callable[[], object]] = {
    "windows": lambda: _windows(data(2, 24, 21, 19), data(40, 24, 3, 3), data(40, 1, 3, 3)),
    "requantised": requantised,
    "filter": lambda: _filtered(data(5003), data(13)),
    "scans": lambda: _scans(data(67, 100), data(100, 16)),
    "indexed": indexed,
}
