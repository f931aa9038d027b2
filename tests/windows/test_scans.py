"""Running sums, loops that carry tensors, and softmaxes that are spelt out."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc as npu
from npuc.dialect.target import TARGETS

T, C = npu.Dim("T"), npu.Dim("C")
targets = st.sampled_from(list(TARGETS))


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def steps_of(kernel, *arguments):
    with npu.profile(run=False) as profile:
        kernel(*arguments)
    return len(profile.timing.steps)


def holds(kernel, *arguments, tolerance=1e-5):
    got, expected = kernel.compile(*arguments, check=True)(*arguments), kernel.reference(*arguments)
    for a, b in zip(
        *(each if isinstance(each, tuple) else [each] for each in (got, expected)), strict=True
    ):
        np.testing.assert_allclose(a.astype(float), b.astype(float), rtol=tolerance, atol=tolerance)


@npu.jit(check=True)
def running(x: npu.Tensor[[T, C], npu.f32]):
    return (
        npu.cumsum(x * 2, 0) + x,
        npu.cumsum(x, 1),
        npu.cumprod(npu.sign(x + 0.5), 1),
        npu.cumsum(x > 0),
    )


@settings(max_examples=5)
@given(targets, st.integers(0, 150), st.integers(1, 150))
def test_running_sums_at_any_size(target, rows, columns):
    x = np.round(normal(rows, columns) * 9)
    with npu.options(target=target):
        got = running(x)
    expected = (
        np.cumsum(x * 2, 0) + x,
        np.cumsum(x, 1),
        np.cumprod(np.sign(x + 0.5), 1),
        np.cumsum(x > 0),
    )
    for pair in zip(got, expected, strict=True):
        np.testing.assert_array_equal(*pair)


def test_one_long_row_is_summed_in_pieces():
    @npu.jit
    def total(x):
        return x.cumsum()

    x = np.random.default_rng(0).integers(-9, 9, 50_001, np.int32)
    np.testing.assert_array_equal(total(x), np.cumsum(x))


@npu.jit
def mamba(
    x: npu.Tensor[[T, C], npu.f32],
    dt: npu.Tensor[[T, C]],
    a: npu.Tensor[[C, 16]],
    b: npu.Tensor[[T, 16]],
    c: npu.Tensor[[T, 16]],
):
    y, h = npu.empty(x.shape), npu.zeros(a.shape)
    for t in npu.loop(x.shape[0]):
        h = npu.exp(dt[t][:, None] * a) * h + (dt[t] * x[t])[:, None] * b[t]
        y[t] = npu.sum(h * c[t], axis=-1)
    return y, h


@settings(max_examples=4)
@given(targets, st.integers(0, 80), st.integers(1, 100))
def test_a_mamba_scan_is_one_step_at_any_size(target, steps, channels):
    x, dt, a = (
        normal(steps, channels),
        abs(normal(steps, channels, seed=1)),
        -abs(normal(channels, 16)),
    )
    arguments = x, dt, a, normal(steps, 16, seed=2), normal(steps, 16, seed=3)
    with npu.options(target=target):
        holds(mamba, *arguments, tolerance=1e-4)
        assert steps_of(mamba, *arguments) <= 3  # One makes the zeros, and one may copy the result.


def test_a_gated_delta_rule_keeps_its_state_on_the_chip():
    @npu.jit
    def delta(q, k, v, gate, beta, state):
        out = npu.empty(v.shape)
        for t in npu.loop(q.shape[1]):
            state = state * gate[:, t, None, None]
            error = (v[:, t, None] - k[:, t, None] @ state) * beta[:, t, None, None]
            state = state + k[:, t, :, None] @ error
            out[:, t, None] = q[:, t, None] @ state
        return out, state

    q, k, v = (normal(2, 12, size, seed=n) / 8 for n, size in enumerate((64, 64, 40)))
    arguments = q, k, v, np.full((2, 12), 0.9, np.float32), abs(normal(2, 12)), normal(2, 64, 40)
    holds(delta, *arguments)
    assert steps_of(delta, *arguments) <= 2  # One copies the result.


def test_carries_that_change_places_and_use_the_index():
    @npu.jit
    def fibonacci(a, b, x, count: npu.Index):
        out = npu.zeros([2 * count, 50], npu.i32)
        for t in npu.loop(1, count):
            out[2 * t] = a
            a, b = b, a + b + x[t - 1] * t
        return a, out

    a, b, x = (
        np.random.default_rng(n).integers(-9, 9, s, np.int32)
        for n, s in enumerate((50, 50, (70, 50)))
    )
    for count in (1, 2, 70):
        holds(fibonacci, a, b, x, count, tolerance=0)
    assert steps_of(fibonacci, a, b, x, 70) < 5
    with pytest.raises(npu.NpuError, match="index 70 is out of range"):
        fibonacci(a, b, x, 72)


def test_a_loop_that_no_step_can_run_is_still_right():
    @npu.jit
    def recurrent(h, w, x):
        for t in npu.loop(x.shape[0]):
            h = npu.tanh(h @ w + x[t])
        return h

    holds(recurrent, normal(1, 8), normal(8, 8) / 4, normal(3, 8))


def spelt_out(q, k, v):
    scores = q @ k.mT * 0.125
    weights = npu.exp(scores - npu.max(scores, axis=-1, keepdims=True))
    return weights / npu.sum(weights, axis=-1, keepdims=True) @ v


def divided_last(q, k, v):
    scores = q @ k.mT * 0.125
    weights = npu.exp(scores - npu.max(scores, axis=-1)[..., None])
    return weights @ v / npu.sum(weights, axis=-1)[..., None]


def online(q, k, v):
    peak, total, out = -np.inf, 0.0, 0.0
    rows = npu.arange(q.shape[1])[:, None]
    for j in npu.loop(0, k.shape[1], 32):
        tile, valid = [2, 32, 64], [2, min(32, k.shape[1] - j), 64]
        keys, values = (npu.view(x, tile, [0, j, 0], valid_shape=valid) for x in (k, v))
        scores = npu.matmul(q, keys.mT, out_dtype=npu.f32) * 0.125
        scores = npu.where(j + npu.arange(32) <= rows + 60, scores, -np.inf)
        new = npu.maximum(peak, npu.max(scores, axis=-1, keepdims=True))
        weights, decay = npu.exp(scores - new), npu.exp(peak - new)
        total = total * decay + npu.sum(weights, axis=-1, keepdims=True)
        out = out * decay + npu.matmul(weights.astype(v.dtype), values, out_dtype=npu.f32)
        peak = new
    return (out / total).astype(q.dtype)


def by_slices(q, k, v):
    peak, total = npu.full(q.shape[:2], -1e30), npu.zeros(q.shape[:2])
    out = npu.zeros(q.shape)
    for j in npu.loop(0, k.shape[1], 48):
        scores = (q @ k[:, j : j + 48].mT).astype(npu.f32) * 0.125
        new = npu.maximum(peak, scores.max(axis=-1))
        weights, decay = npu.exp(scores - new[..., None]), npu.exp(peak - new)
        total = decay * total + weights.sum(axis=-1)
        out = decay[..., None] * out + weights.astype(v.dtype) @ v[:, j : j + 48]
        peak = new
    return out / total[..., None]


@pytest.mark.parametrize("spelling", [spelt_out, divided_last, online, by_slices])
def test_attention_by_hand_is_one_step(spelling):
    @npu.jit
    def attention(q, k: npu.Tensor[[2, T, 64]], v: npu.Tensor[[2, T, 64]]):
        return spelling(q, k, v)

    arguments = [
        normal(2, n, 64, seed=seed, dtype=npu.bf16) for seed, n in enumerate((40, 100, 100))
    ]
    holds(attention, *arguments, tolerance=0.02)
    assert steps_of(attention, *arguments) == 1


def test_a_softmax_that_is_spelt_out_still_gives_nan_for_an_empty_row():
    @npu.jit(check=True)
    def softmax(x):
        weights = npu.exp(x - npu.max(x, axis=-1, keepdims=True))
        return weights / npu.sum(weights, axis=-1, keepdims=True)

    got = softmax(np.float32([[0, -np.inf], [-np.inf, -np.inf]]))
    np.testing.assert_array_equal(got, [[1, 0], [np.nan, np.nan]])


@pytest.mark.parametrize("length", [20_000, 33_333])
def test_the_passes_over_a_long_row_run_on_many_cores(length):
    @npu.jit
    def passes(x: npu.Tensor[[1, T], npu.f32]):
        centred = x - npu.mean(x, axis=-1, keepdims=True)
        return npu.softmax(x), npu.sum(centred * centred, axis=-1), npu.argmax(x, -1)

    x = normal(1, length)
    holds(passes, x)
    assert "piece = " in passes.explain(x)
