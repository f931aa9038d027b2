"""Attention against a float64 evaluation, and what grouping and fusion save."""

import math

import numpy as np
import pytest
from tensors import largest_error, normal

import npuc as npu
from npuc.passes.group_heads import GroupHeads
from npuc.passes.pipeline import PIPELINE

attention = npu.kernels.attention
LENGTHS = (1, 63, 64, 65, 257, 4097)
# Outputs are below 4, and the weights and the result are each rounded once.
TOLERANCES = {npu.bf16: 2**-6 + 2**-7, npu.f16: 2**-8, npu.f32: 1e-5}


def expected(q, k, v, causal=False, kv_scale=1.0, lengths=None, window=None, bias=None):
    out = np.zeros(q.shape[:3] + v.shape[3:])
    group, queries = q.shape[1] // k.shape[1], q.shape[2]
    for b in range(len(q)):
        n = k.shape[2] if lengths is None else lengths[b]
        keys, values = (x[b, :, None, :n].astype(np.float64) * kv_scale for x in (k, v))
        rows = q[b].astype(np.float64).reshape(-1, group, *q.shape[2:])
        scores = (rows @ keys.swapaxes(-1, -2)).reshape(-1, queries, n) / math.sqrt(q.shape[-1])
        if bias is not None:
            scores += np.broadcast_to(bias, (*q.shape[:3], bias.shape[-1]))[b, ..., :n]
        behind = np.arange(queries)[:, None] + n - queries - np.arange(n)
        scores[
            :, ((causal or bool(window)) & (behind < 0)) | (behind >= (window or math.inf))
        ] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
        out[b] = (
            (weights.reshape(-1, group, queries, n) @ values).reshape(out.shape[1:]) if n else 0
        )
    return out


def case(batch, heads, kv_heads, queries, keys, size, dtype=npu.bf16):
    q = normal((batch, heads, queries, size), dtype)
    return q, *(normal((batch, kv_heads, keys, size), dtype, seed) for seed in (1, 2))


@pytest.mark.parametrize(
    ("group", "size", "dtype"),
    [
        (1, 64, npu.f32),
        (3, 80, npu.bf16),
        (4, 128, npu.f16),
        (8, 256, npu.bf16),
        (32, 64, npu.bf16),
        (3, 256, npu.f32),
    ],
    ids=str,
)
def test_ragged_lengths_with_nan_beyond_them(target, group, size, dtype):
    q, k, v = case(len(LENGTHS), group, 1, 1, 4100, size, dtype)
    for b, length in enumerate(LENGTHS):
        k[b, :, length:] = v[b, :, length:] = np.nan
    with npu.options(target=target):
        got = attention(q, k, v, lengths=np.array(LENGTHS))
        assert largest_error(got, expected(q, k, v, lengths=LENGTHS)) <= TOLERANCES[dtype]
        with npu.profile() as profile:
            attention(q[:2], k[:2, :, :70], v[:2, :, :70], lengths=[1, 9])
    assert profile.compilations == 0


@pytest.mark.parametrize("length", [1, 63, 64, 65])
def test_causal_with_nan_beyond_the_length(target, length):
    q, k, v = case(1, 4, 2, length, 80, 64)
    k[:, :, length:] = v[:, :, length:] = np.nan
    with npu.options(target=target, check=True):
        got = attention(q, k, v, causal=True, lengths=np.array([length]))
    assert largest_error(got, expected(q, k, v, True, lengths=[length])) <= TOLERANCES[npu.bf16]
    assert np.array_equal(got[0, :, 0], np.repeat(v[0, :, 0], 2, axis=0))


@pytest.mark.parametrize(
    "bias_shape", [(2, 4, 37, 300), (2, 1, 1, 300), (37, 300), (300,)], ids=str
)
def test_window_and_bias(bias_shape):
    q, k, v = case(2, 4, 2, 37, 300, 64, npu.f32)
    masks = {"window": 50, "bias": normal(bias_shape, npu.f32, seed=3)}
    with npu.options(check=True):
        assert largest_error(attention(q, k, v, **masks), expected(q, k, v, **masks)) <= 1e-5


@pytest.mark.parametrize("dtype", [npu.bf16, npu.f16, npu.f32], ids=str)
def test_an_i8_cache(target, dtype):
    q = normal((2, 8, 3, 64), dtype)
    k, v = np.random.default_rng(1).integers(-8, 8, (2, 2, 2, 130, 64), np.int8)
    with npu.options(target=target, check=True):
        got = attention(q, k, v, kv_scale=0.25)
    assert largest_error(got, expected(q, k, v, kv_scale=0.25)) <= TOLERANCES[dtype]


def test_a_query_with_no_valid_key_gives_zeros():
    q, k, v = case(2, 2, 1, 5, 8, 64)
    got = attention(q, k, v, causal=True, lengths=np.array([0, 3]))
    assert not got[0].any() and not got[1, :, :2].any()
    assert got[1, :, 2:].any(axis=-1).all()


def test_pages_give_what_a_plain_cache_gives():
    q, k, v = case(2, 4, 2, 3, 48, 64)
    table, lengths = np.array([[5, 0, 3], [1, 6, 2]]), np.array([48, 17])
    pools = [np.full((7, 2, 16, 64), np.nan, npu.bf16) for _ in (k, v)]
    for pool, new in zip(pools, (k, v), strict=True):
        npu.kernels.append_kv(pool, new[:, :, :21], 0, page_table=table)
        npu.kernels.append_kv(pool, new[:, :, 21:], 21, page_table=table)
    assert np.isnan(pools[0][4].astype(np.float32)).all()
    table[1, 2] = -1  # A page that the length does not reach is never looked at.
    got = attention(q, *pools, causal=True, lengths=lengths, page_table=table)
    assert np.array_equal(got, attention(q, k, v, causal=True, lengths=lengths))


def test_beams_read_their_prefix_once():
    beams, (_, prefix_k, prefix_v) = 4, case(1, 8, 2, 1, 1000, 64)
    q, k, v = case(beams, 8, 2, 1, 5, 64)
    with npu.profile() as profile:
        got = npu.kernels.beam_attention(q[None, :, :, 0], prefix_k, prefix_v, k[None], v[None])
    whole = [np.concatenate([p.repeat(beams, 0), x], 2) for p, x in ((prefix_k, k), (prefix_v, v))]
    assert largest_error(got[0], expected(q, *whole)[:, :, 0]) <= TOLERANCES[npu.bf16]
    assert profile.ddr_bytes < 0.8 * beams * (prefix_k.nbytes + prefix_v.nbytes)


def test_appending_on_the_device_quantises_and_patches_one_stream():
    cache = npu.to_device(np.zeros((1, 2, 6, 64), np.int8))
    new = normal((1, 2, 6, 64), npu.f32) * 20
    npu.kernels.append_kv(cache, new[:, :, :1], 0, kv_scale=0.25)
    with npu.profile() as profile:
        for position in (4, 1, 3, 2):
            npu.kernels.append_kv(
                cache, new[:, :, position : position + 1], position, kv_scale=0.25
            )
    wanted = np.clip(np.round(new * 4), -128, 127)
    wanted[:, :, 5] = 0
    assert np.array_equal(cache.numpy(), wanted)
    assert profile.compilations == 0
    with pytest.raises(npu.NpuError, match="1 tokens from position 6 do not fit the 6 positions"):
        npu.kernels.append_kv(cache, new[:, :, :1], 6, kv_scale=0.25)


def test_rope_rotates_the_halves():
    x, angles = normal((2, 3, 5, 80), npu.f32), normal((9, 40), npu.f32, seed=1)
    got = npu.kernels.rope(x, np.cos(angles), np.sin(angles), 2)
    turned = (x[..., :40] + 1j * x[..., 40:]) * np.exp(1j * angles[2:7].astype(np.float64))
    assert largest_error(got, np.concatenate([turned.real, turned.imag], -1)) < 2e-6


ANY_HEADS = npu.Tensor[[1, npu.DYNAMIC, npu.DYNAMIC, 64]]


def by_hand(q, k, v):
    k, v = npu.repeat(k, 4, axis=1), npu.repeat(v, 4, axis=1)
    return npu.softmax(q @ k.swapaxes(-1, -2) * 0.125) @ v


def by_broadcasting(q, k, v):
    scores = q.reshape(1, 8, 4, 1, 64) @ k[:, :, None].swapaxes(-1, -2) * 0.125
    return (npu.softmax(scores) @ v[:, :, None]).reshape(1, 32, 1, 64)


@npu.jit
def by_head_counts(q: ANY_HEADS, k: ANY_HEADS, v: ANY_HEADS):
    group = q.shape[1] // k.shape[1]
    k, v = npu.repeat(k, group, axis=1), npu.repeat(v, group, axis=1)
    return npu.softmax(q @ k.swapaxes(-1, -2) * 0.125) @ v


def decode(kernel, target):
    q, k, v = case(1, 32, 8, 1, 4096, 64)
    with npu.options(target=target), npu.profile() as profile:
        got = kernel(q, k, v)
    assert largest_error(got, expected(q, k, v)) <= 2**-9
    return profile, profile.ddr_bytes / (k.nbytes + v.nbytes)


@pytest.mark.parametrize(
    "kernel", [attention, npu.jit(by_hand), npu.jit(by_broadcasting), by_head_counts], ids=repr
)
def test_decode_reads_the_cache_once(target, kernel):
    profile, traffic = decode(kernel, target)
    assert traffic <= 1.15
    assert profile.cores >= {"npu1": 12, "npu2": 24}[target]


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (3, 3), (5, 1), (0, 2)])
def test_head_counts_that_only_the_call_knows(heads, kv_heads):
    q, k, v = case(1, heads, kv_heads, 3, 70, 64)
    got, wanted = by_head_counts(q, k, v), by_head_counts.reference(q, k, v)
    np.testing.assert_allclose(got.astype(np.float32), wanted.astype(np.float32), atol=2**-6)


def test_without_grouping_each_head_reads_it(monkeypatch, tmp_path):
    grouped = decode(npu.jit(by_hand), "npu2")[1]
    (grouping,) = (each for each in PIPELINE if isinstance(each, GroupHeads))
    monkeypatch.setattr(grouping, "run", lambda module: None)
    monkeypatch.setenv("NPUC_CACHE_DIR", str(tmp_path))
    assert decode(npu.jit(by_hand), "npu2")[1] >= 3 * grouped


def test_one_head_written_with_matrices_is_dequantised_in_the_core():
    @npu.jit
    def one_head(q, k, v):
        keys, values = k.astype(npu.f16) * 0.25, v.astype(npu.f16) * 0.25
        return npu.softmax(q @ keys.T / 8) @ values

    random = np.random.default_rng(0)
    q = random.standard_normal((32, 64)).astype(np.float16)
    k, v = random.integers(-8, 8, (2, 4096, 64), np.int8)
    with npu.options(check=True):
        one_head(q, k, v)
    assert one_head.compile(q, k, v).text.count("npu.launch") == 1  # No step makes copies in f16.


def test_a_variant_with_a_soft_cap_fuses_too():
    @npu.jit
    def capped(q, k, v):
        scores = npu.tanh(npu.matmul(q, k.swapaxes(-1, -2), out_dtype=npu.f32) / 30) * 30
        row, column = npu.arange(512)[:, None], npu.arange(512)
        return npu.softmax(npu.where(column > row, -math.inf, scores)).astype(npu.bf16) @ v

    q, k, v = case(1, 8, 8, 512, 512, 64)
    with npu.options(check=True), npu.profile() as profile:
        capped(q, k, v)
    assert profile.macs < 0.7 * 2 * 8 * 512 * 512 * 64
    (dispatch,) = capped.compile(q, k, v).dispatches(q, k, v)
    assert sum(dispatch.buffer_sizes) < 5 * q.nbytes  # The scores alone would be 16 times q.


def test_causal_prefill_skips_masked_tiles(target):
    q, k, v = case(1, 32, 8, 2048, 2048, 64)
    with npu.options(target=target), npu.profile() as profile:
        got = attention(q, k, v, causal=True)
        (dispatch,) = attention.compile(q, k, v, causal=True).dispatches(q, k, v, causal=True)
    assert profile.dispatches == 1
    assert profile.macs <= 0.6 * 2 * 32 * 2048 * 2048 * 64
    assert sum(dispatch.buffer_sizes) <= 1.01 * (2 * q.nbytes + k.nbytes + v.nbytes)
    last = expected(q[:, -4:], k[:, -1:], v[:, -1:], causal=True)
    assert largest_error(got[:, -4:], last) <= TOLERANCES[npu.bf16]


@pytest.mark.parametrize(
    ("heads", "keywords", "message"),
    [
        (3, {}, "the 3 query heads are no multiple of the 2 KV heads"),
        (4, {"lengths": np.array([9, 1])}, "request 0 has the length 9, but the cache holds 8"),
        (4, {"lengths": np.array([1, -1])}, "request 1 has the length -1"),
        (4, {"page_table": [[0], [2]]}, "request 1 uses page 2, but there are 2 pages"),
        (4, {"page_table": np.array([[-1], [0]])}, "request 0 uses page -1"),
        (4, {"window": 0}, "the window must be positive"),
    ],
)
def test_bad_input_is_named(heads, keywords, message):
    with pytest.raises(npu.NpuError, match=message):
        attention(*case(2, heads, 2, 1, 8, 64), **keywords)


@pytest.mark.parametrize("bits", [0x7FC0, 0xFFC0, 0x7F80])
def test_a_score_that_is_nan_or_infinite_spoils_its_row_alone(bits):
    q, k = np.ones((1, 1, 3, 64), npu.bf16), np.zeros((1, 1, 300, 64), npu.bf16)
    bias = np.zeros((3, 300), npu.bf16)
    bias.view(np.uint16)[1, 200] = bits
    for got in (npu.kernels.attention(q, k, k + 1, bias=bias)[0, 0], npu.kernels.softmax(bias)):
        assert np.isnan(got[1]).all() and not np.isnan(got[::2]).any()


def test_a_long_row_of_rising_scores_does_not_drift():
    keys = 16384
    q, k = np.zeros((1, 8, 8, 256), npu.bf16), np.zeros((1, 8, keys, 256), npu.bf16)
    bias, v = np.linspace(0, 30, keys, dtype=np.float32), np.zeros_like(k)
    v[:, :, : keys // 16] = 1
    weights = np.exp(bias.astype(np.float64))
    with npu.options(target="npu1", check=True):
        got = attention(q, k, v, bias=bias).astype(np.float64)
    np.testing.assert_allclose(got, weights[: keys // 16].sum() / weights.sum(), rtol=2**-8)
