"""Products and attention at drawn sizes, which reach every way of feeding the cores."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc as npu
from npuc.dialect.core_code import Pointer
from npuc.dialect.isa import VECTOR_BYTES, WIDEST
from npuc.dialect.target import TARGETS
from npuc.passes.schedule.code.workspace import Workspace, WorkTile

M, K, N = (npu.Dim(name) for name in "MKN")
targets = st.sampled_from(list(TARGETS))
edges = st.sampled_from([0, 0, 1, 7, 40])


@npu.jit
def linear(x: npu.Tensor[[M, K]], w: npu.Tensor[[N, K]]):
    return x @ w.T


@settings(max_examples=8)
@given(
    targets,
    st.sampled_from([npu.bf16, npu.i8]),
    st.sampled_from([1, 3, 9, 20, 150, 1600]),
    st.sampled_from([2, 7, 18, 64, 70]),
    edges,
    st.integers(1, 1300),
    st.booleans(),
)
def test_products(target, dtype, rows, steps, edge, columns, by_rows):
    random = np.random.default_rng(0)
    x, w = (random.integers(-1, 2, (n, 32 * steps + edge)).astype(dtype) for n in (rows, columns))
    with npu.options(target=target):
        got = linear(x, w) if by_rows else npu.kernels.matmul(x, w.T)
    assert np.array_equal(got, (x.astype(np.float32) @ w.astype(np.float32).T).astype(got.dtype))


@settings(max_examples=4)
@given(
    targets,
    st.sampled_from([40, 64, 128]),
    st.sampled_from([1, 5, 70, 200]),
    st.integers(0, 9),
    edges,
    st.sampled_from([None, 100]),
)
def test_attention(target, size, queries, steps, edge, window):
    random = np.random.default_rng(0)
    q = random.normal(size=(1, 16, queries, size)).astype(npu.bf16)
    k, v = random.normal(size=(2, 1, 8, 64 * steps + edge + 1, size)).astype(npu.bf16)
    with npu.options(target=target, check=True):
        got = npu.kernels.attention(q, k, v, causal=True, window=window)
    expected = npu.kernels.attention.reference(q, k, v, causal=True, window=window)
    np.testing.assert_allclose(got.astype(np.float32), expected.astype(np.float32), atol=0.04)


def test_cores_without_a_tile_compute_nothing(target):
    x = np.arange(16, dtype=np.float32)
    with npu.options(target=target), npu.profile() as profile:
        assert np.array_equal(npu.kernels.matmul(x[None], x[:, None]), [[x @ x]])
    assert profile.cores == 1


@pytest.mark.parametrize("vectors", range(1, 12))
def test_elementwise_calls_suit_a_function_of_any_width(vectors):
    """A wide function repeats the last vector only within its first group."""
    work, tile = Workspace(), WorkTile(Pointer(0), 1, vectors, 0, VECTOR_BYTES)
    work.apply("unary.copy", tile, tile)
    runs = [(call.arguments[0].address // VECTOR_BYTES, call.arguments[3]) for call in work.code]
    for width in (1, 2, WIDEST):
        written = [
            first + start + min(lane, count - 1)
            for first, count in runs
            for start in range(0, count, width)
            for lane in range(width)
        ]
        assert set(written) == set(range(vectors))


def test_a_ragged_round_does_not_pass_for_a_whole_one_that_starts_there():
    @npu.jit(target="npu1")
    def windows(x, w):
        out = npu.empty([7, 192, 2048], npu.bf16)
        for b in npu.loop(7):
            out[b] = npu.view(x, [192, 256], [16 * b, 0]) @ w.T
        return out

    random = np.random.default_rng(0)
    x, w = (random.integers(-1, 2, (n, 256)).astype(npu.bf16) for n in (288, 2048))
    assert np.array_equal(windows(x, w), windows.reference(x, w))


@pytest.mark.parametrize(("dtype", "size"), [(npu.f32, 128), (npu.f16, 256), (npu.bf16, 256)])
def test_attention_on_operands_whose_positions_are_adjacent(dtype, size):
    @npu.jit(check=True)
    def attend(q, k, v):
        return npu.softmax(q.T @ k) @ v.T

    random = np.random.default_rng(0)
    arguments = [random.normal(0, 0.3, (size, n)).astype(dtype) for n in (8, 70, 70)]
    got, expected = (run(*arguments).astype(np.float32) for run in (attend, attend.reference))
    np.testing.assert_allclose(got, expected, atol=2e-3)
