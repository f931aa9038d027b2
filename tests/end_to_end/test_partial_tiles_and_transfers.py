"""Small inputs at the edges of tiles, words, descriptors and queues."""

from typing import Any

import numpy as np
import pytest

import npuc as npu
from npuc.dialect.target import QUEUE_DEPTH

Vector = npu.Tensor[[npu.Dim("N")], npu.f32]


def whole_numbers(dtype: npu.DType, *shape: int) -> Any:
    """Small enough for their sums and products to be exact in f32."""
    return np.random.default_rng(shape).integers(-4, 5, shape, np.int8).astype(dtype)


def wide(x: Any) -> Any:
    return x.astype(np.float32)


@pytest.fixture(autouse=True)
def on_each_target(target: str) -> Any:
    with npu.options(target=target, device="sim"):
        yield


@npu.jit
def product(a, b):
    return npu.matmul(a, b, out_dtype=npu.f32)


def test_a_product_smaller_than_a_tile() -> None:
    a, b = whole_numbers(npu.bf16, 5, 100), whole_numbers(npu.bf16, 100, 17)
    np.testing.assert_array_equal(product(a, b), wide(a) @ wide(b))


def test_add_and_sum_write_nothing_past_the_end() -> None:
    @npu.jit
    def add_and_sum(x: Vector, out: npu.Tensor[[npu.DYNAMIC], npu.f32]):
        out[0:] = x + x
        return npu.sum(x)

    for length in (1, 255, 257, 2049):
        x, out = whole_numbers(npu.f32, length), npu.to_device(np.full(length + 64, 99, np.float32))
        assert add_and_sum(x, out) == x.sum()
        np.testing.assert_array_equal(out.numpy(), [*2 * x, *[99] * 64])


def test_nan_beyond_the_summed_axis_stays_out() -> None:
    @npu.jit
    def head_of_product(a, b, depth: npu.Index):
        return product(a[:, :depth], b[:depth])

    for depth in (1, 37, 64, 67):
        a, b = whole_numbers(npu.bf16, 9, 128), whole_numbers(npu.bf16, 128, 40)
        a[:, depth:], b[depth:] = np.nan, np.nan
        got = head_of_product(npu.to_device(a), npu.to_device(b), depth)
        np.testing.assert_array_equal(got, wide(a[:, :depth]) @ wide(b[:depth]))


def test_causal_attention_with_nan_beyond_the_length() -> None:
    @npu.jit
    def attend(q, k, v, length: npu.Index):
        seen = npu.arange(length)[None, :] <= npu.arange(length)[:, None]
        scores = npu.matmul(q[:length], k[:length].T, out_dtype=npu.f32) / 64
        return npu.softmax(npu.where(seen, scores, -np.inf)) @ wide(v[:length])

    for length in (1, 63, 64, 65):
        q, k, v = padded = whole_numbers(npu.bf16, 3, 128, 32)
        padded[:, length:] = np.nan
        got = attend(*map(npu.to_device, (q, k, v)), length)
        q, k, v = padded[:, :length].astype(np.float64)
        weights = np.tril(np.exp(q @ k.T / 64))
        np.testing.assert_allclose(got, weights @ v / weights.sum(1, keepdims=True), atol=2e-5)
        np.testing.assert_array_equal(got[0], v[0])


@pytest.mark.parametrize("dtype", [npu.f16, npu.i8])
def test_assemble_leaves_the_rest_of_a_word_alone(dtype: npu.DType) -> None:
    @npu.jit
    def put(part, out, column: npu.Index):
        npu.assemble(part, [1, column], out)

    part = whole_numbers(dtype, 5, 3)
    for column in (1, 2, 3, 5):
        expected = whole_numbers(dtype, 7, 9) + dtype.numpy.type(20)
        out = npu.to_device(expected)
        put(part, out, column)
        expected[1:6, column : column + 3] = part
        np.testing.assert_array_equal(out.numpy(), expected)


def test_a_slice_and_a_transpose_longer_than_a_descriptor_wraps() -> None:
    x = np.arange(4 * 2048, dtype=np.int32).reshape(4, 2048)
    np.testing.assert_array_equal(npu.jit(lambda v: v[:, :1031])(x), x[:, :1031])
    y = np.arange(0x3000, 0x3000 + 2 * 2062, dtype=np.uint16).view(npu.bf16).reshape(2, 2062)
    np.testing.assert_array_equal(npu.jit(lambda v: v.T)(y), y.T)


def test_a_product_as_wide_as_a_vocabulary() -> None:
    a, b = whole_numbers(npu.bf16, 1, 64), whole_numbers(npu.bf16, 64, 151936)
    np.testing.assert_array_equal(product(a, b), wide(a) @ wide(b))


def test_more_transfers_than_a_queue_holds() -> None:
    """The simulator stops at a fifth task on a channel with four waiting."""

    @npu.jit
    def total(parts):
        return sum(parts[1:], parts[0])

    parts = list(whole_numbers(npu.f32, 4 * QUEUE_DEPTH, 40, 96))
    np.testing.assert_array_equal(total(parts), np.sum(parts, axis=0))


def test_an_odd_number_of_tiles_keeps_the_double_buffers_in_step() -> None:
    @npu.jit
    def two_steps(x, between):
        npu.tile_hint(vector=[1, 64])
        between[:] = x * 2.0
        return between.T + 1.0

    for scale in (1, 2):
        x = whole_numbers(npu.f32, 3, 64) * scale
        np.testing.assert_array_equal(two_steps(x, np.zeros_like(x)), 2 * x.T + 1)


def test_a_tensor_beyond_32_bit_addresses_is_refused() -> None:
    x = np.broadcast_to(np.zeros((), npu.bf16), (196608, 16384))
    executable = npu.jit(lambda v: npu.softmax(v)).compile(x)
    with pytest.raises(npu.NpuError, match=r"more than the \d+ bytes that a device buffer"):
        executable.dispatches(x)


def test_the_best_logit_in_the_last_piece_of_a_head() -> None:
    @npu.jit
    def head(x, weight):
        pieces = [product(x, weight[start : start + 256].T) for start in range(0, 1024, 256)]
        logits = npu.concatenate(pieces, axis=1)
        return logits, npu.argmax(logits, axis=1)

    x, weight = whole_numbers(npu.bf16, 1, 64), whole_numbers(npu.bf16, 1024, 64)
    weight[1000] = 4 * np.sign(wide(x[0]))
    logits, best = head(x, weight)
    np.testing.assert_array_equal(logits, wide(x) @ wide(weight).T)
    assert best.tolist() == [1000]
