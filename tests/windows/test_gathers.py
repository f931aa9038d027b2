"""Gathers, scatters, selections and paged reads, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc as npu
from npuc.dialect.target import TARGETS

R, N = npu.Dim("R"), npu.Dim("N")
targets = st.sampled_from(list(TARGETS))


def numbers(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-99, 100, shape).astype(dtype)


def indices(shape, length, seed=1):
    return np.random.default_rng(seed).integers(-length, length, shape, np.int32)


@npu.jit(check=True)
def gathers(
    x: npu.Tensor[[R, N], npu.bf16],
    rows: npu.Tensor[[npu.DYNAMIC]],
    columns: npu.Tensor[[R, npu.DYNAMIC]],
):
    return (
        x[rows],
        x[:, columns[0]],
        npu.take_along_axis(x, columns, 1),
        x[rows[:, None], columns[0]],
    )


@settings(max_examples=5)
@given(targets, st.integers(1, 40), st.integers(1, 1200), st.integers(1, 130))
def test_gathers_at_any_size(target, height, width, count):
    x = numbers((height, 2 * width), npu.bf16)
    rows, columns = indices(count, height), indices((height, count), 2 * width)
    with npu.options(target=target):
        got = gathers(x, rows, columns)
    expected = (
        x[rows],
        x[:, columns[0]],
        np.take_along_axis(x, columns, 1),
        x[rows[:, None], columns[0]],
    )
    for pair in zip(got, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def test_several_indices_go_where_numpy_puts_them():
    @npu.jit
    def picked(x, a, b):
        return x[:, a, b], x[a, :, b], x[a[:, None], 1, b], x[[[0, 1], [2, 0]]]

    x, a, b = numbers((4, 5, 6)), indices(3, 4), indices(3, 6, 2)
    expected = x[:, a, b], x[a, :, b], x[a[:, None], 1, b], x[[[0, 1], [2, 0]]]
    for got, meant, wanted in zip(
        picked(x, a, b), picked.reference(x, a, b), expected, strict=True
    ):
        np.testing.assert_array_equal(got, wanted)
        np.testing.assert_array_equal(meant, wanted)


def test_indices_that_are_known_to_be_in_range_end_no_dispatch():
    @npu.jit
    def route(scores, table):
        _, best = npu.topk(scores, 2)
        return table[npu.argmax(scores, -1)], npu.take_along_axis(scores, best, -1)

    scores, table = numbers((9, 16)), numbers((16, 40), seed=1)
    with npu.profile() as profile:
        rows, best = route(scores, table)
    np.testing.assert_array_equal(rows, table[scores.argmax(-1)])
    np.testing.assert_array_equal(best, -np.sort(-scores)[:, :2])
    assert profile.dispatches == 1


@npu.jit(check=True)
def scatters(rows, columns, points, ids: npu.Tensor[[N], npu.i32], v: npu.Tensor[[N, 40]]):
    rows[ids] = v
    columns[:, ids] = v.T
    points[ids, ids % 3] = v[:, 0]


@pytest.mark.parametrize(
    "ids", [np.random.default_rng(0).permutation(70)[:61], [3, -1, 3, 69, 0], []]
)
def test_the_last_of_repeated_indices_counts(ids):
    ids = np.array(ids, np.int32)
    v, got = (
        numbers((len(ids), 40)),
        [numbers(shape, seed=2) for shape in ((70, 40), (40, 70), (70, 3))],
    )
    meant, expected = ([each.copy() for each in got] for _ in range(2))
    scatters(*got, ids, v)
    scatters.reference(*meant, ids, v)
    expected[0][ids], expected[1][:, ids], expected[2][ids, ids % 3] = v, v.T, v[:, 0]
    for pair in zip(got + meant, expected * 2, strict=True):
        np.testing.assert_array_equal(*pair)


def test_a_kept_stream_serves_other_indices_only_if_those_differ_too():
    @npu.jit
    def write(out, ids, v):
        out[ids] = v

    out, v = npu.to_device(np.zeros((9, 32), np.float32)), numbers((3, 32))
    expected = np.zeros((9, 32), np.float32)
    for ids in ([0, 4, 2], [8, 1, 7], [5, 3, 5]):
        write(out, np.array(ids), v)
        expected[ids] = v
        np.testing.assert_array_equal(out.numpy(), expected)


@npu.jit(check=True)
def added(
    out: npu.Tensor[[R, npu.DYNAMIC], npu.f32],
    ids: npu.Tensor[[N]],
    v: npu.Tensor[[N, npu.DYNAMIC]],
):
    npu.scatter_add(out, ids, v)


@settings(max_examples=5)
@given(targets, st.integers(1, 300), st.integers(1, 100), st.integers(0, 200))
def test_scatter_add_at_any_size(target, height, width, count):
    out, ids, v = numbers((height, width)), indices(count, height), numbers((count, width), seed=2)
    expected = out.copy()
    np.add.at(expected, ids, v)
    with npu.options(target=target):
        added(out, ids, v)
    np.testing.assert_array_equal(out, expected)


def test_a_histogram_and_an_index_for_each_element():
    @npu.jit(check=True)
    def counted(ids, v):
        counts = npu.scatter_add(npu.zeros([10], npu.i32), ids.reshape(-1), 1)
        return counts, npu.scatter_add(npu.zeros([4, 10]), ids, v, axis=1)

    ids, v = indices((4, 50), 10) % 10, numbers((4, 50))
    counts, sums = counted(ids, v)
    np.testing.assert_array_equal(counts, np.bincount(ids.ravel(), minlength=10))
    np.testing.assert_array_equal(sums, [np.bincount(*row, 10) for row in zip(ids, v, strict=True)])


def by_assignment(out, ids):
    out[ids] = 1


def by_columns(out, ids):
    out[:, ids] = 1


@pytest.mark.parametrize(
    "use",
    [
        by_assignment,
        by_columns,
        lambda out, ids: npu.scatter_add(out, ids + ids - ids, 1.0),
        lambda out, ids: npu.take_along_axis(out, ids[None], 1),
        lambda out, ids: out[ids, ids],
    ],
)
def test_an_index_out_of_range_is_named_before_anything_is_written(use):
    @npu.jit
    def kernel(out, ids):
        result = use(out, ids)
        out[0] = 5
        return result

    out = npu.to_device(np.zeros((32, 32), np.float32))
    for call in (kernel, kernel.reference):
        with pytest.raises(npu.NpuError, match="index 32 is out of range for an axis of size 32"):
            call(out, np.array([1, 32, 2]))
    assert not out.numpy().any()


@npu.jit(check=True)
def largest(x: npu.Tensor[[R, N]], k: int):
    return npu.topk(x, k)


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((1, 20_011), 40, npu.bf16),
        ((70, 45), 40, npu.bf16),
        ((3, 700), 5, npu.i32),
        ((1, 700), 600, npu.f32),
    ],
)
def test_topk_takes_the_first_of_equals_and_nan_as_largest(shape, k, dtype):
    x = numbers(shape, dtype)
    if dtype == npu.i32:
        x[0, :-2] = -(2**31)
    else:
        x[0, [7, 30]], x[0, 9] = np.nan, -np.inf
    values, places = largest(x, k)
    expected = np.argsort(-np.nan_to_num(x.astype(float), nan=np.inf), kind="stable")[:, :k]
    np.testing.assert_array_equal(places, expected)
    np.testing.assert_array_equal(
        values.astype(float), np.take_along_axis(x, expected, 1).astype(float)
    )


def attend(q, k, v):
    return npu.softmax(q @ npu.transpose(k, [1, 2, 0]) * 0.125) @ npu.swapaxes(v, 0, 1)


@npu.jit
def plain(q, keys, values, length: npu.Index):
    return attend(q, keys[:length], values[:length])


@npu.jit
def paged(q, keys, values, table: npu.Tensor[[N], npu.i32], length: npu.Index):
    k, v = (cache[table].reshape(-1, *cache.shape[2:])[:length] for cache in (keys, values))
    return attend(q, k, v)


@pytest.mark.parametrize("length", [20, 64, 700])
def test_a_paged_cache_is_read_in_place(length):
    random = np.random.default_rng(0)
    q = random.standard_normal((4, 4, 64)).astype(npu.bf16)
    keys, values = random.standard_normal((2, 24, 32, 4, 64)).astype(npu.bf16)
    for _ in range(2):
        table = random.permutation(24)[: -(-length // 32)]
        together = [cache[table].reshape(-1, 4, 64) for cache in (keys, values)]
        with npu.profile() as in_pages:
            got = paged(q, keys, values, table, length)
        with npu.profile() as in_one:
            expected = plain(q, *together, length)
        np.testing.assert_allclose(got.astype(float), expected.astype(float), atol=2**-7)
        assert in_pages.ddr_bytes <= 1.1 * in_one.ddr_bytes
    with npu.options(check=True):
        paged(q, keys, values, table, length)
