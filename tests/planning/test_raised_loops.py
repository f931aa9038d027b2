"""Loops that are evaluated once, and indices that only patch a stream."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc as npu
from npuc.dialect.evaluation.control import steady
from npuc.dialect.evaluation.tracer import Tracer
from npuc.passes.schedule.planner import Planner
from npuc.runtime.execution.call import FirstCall

Matrix = npu.Tensor[[npu.DYNAMIC, npu.DYNAMIC]]
Indices = npu.Tensor[[npu.DYNAMIC], npu.i32]


@pytest.fixture
def count(monkeypatch):
    """Counts the calls of a method."""

    def counter(owner, name):
        calls, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or method(*a, **k))
        return calls

    return counter


def numbered(*shape, dtype=np.int32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


@given(st.integers(0, 12), st.integers(-20, 20), st.integers(-7, 7))
def test_steady_counts_the_trips_before_the_sign_turns(most, first, stride):
    turned = (trip for trip in range(most) if (first + trip * stride < 0) != (first < 0))
    assert steady(most, first, stride) == next(turned, most)


@npu.jit
def tiled(x: Matrix, out: Matrix):
    for i in npu.loop(0, x.shape[0], 4):
        for j in npu.loop(0, x.shape[1], 32):
            valid = [min(4, x.shape[0] - i), min(32, x.shape[1] - j)]
            tile = npu.view(x, [4, 32], [i, j], valid_shape=valid)
            npu.assemble(tile - npu.max(tile, axis=0, keepdims=True)[:, :], [i, j], out)


def test_a_nest_of_tile_loops_is_evaluated_once_for_each_kind_of_edge(count):
    launches = count(Tracer, "_bound")
    x, out, expected = numbered(4 * 150 + 3, 32 * 5 + 7), *np.zeros((2, 603, 167), np.int32)
    tiled(x, out)
    tiled.reference(x, expected)
    np.testing.assert_array_equal(out, expected)
    assert len(launches) == 4


@npu.jit
def windows(
    x: Matrix, out: Matrix, start: npu.Index, step: npu.Index, read: npu.Index, rows: npu.Index
):
    for i in npu.loop(start, out.shape[0], step):
        valid = [min(rows, out.shape[0] - i), x.shape[1]]
        npu.assemble(npu.view(x, valid, [max(0, min(i * read - 3, 30)), 0]) + 1, [i, 0], out)


@settings(max_examples=25)
@given(
    st.integers(0, 20), st.integers(0, 3), st.integers(1, 5), st.integers(-1, 3), st.integers(0, 6)
)
def test_clamped_and_overlapping_windows_agree_with_the_interpreter(size, start, step, read, rows):
    x, out, expected = numbered(40, 8), *np.zeros((2, size, 8), np.int32)
    windows(x, out, start, step, read, rows)
    windows.reference(x, expected, start, step, read, rows)
    np.testing.assert_array_equal(out, expected)


def test_the_first_trip_that_fails_is_named():
    @npu.jit
    def rows(x: Matrix, out: Matrix):
        for i in npu.loop(out.shape[0]):
            out[i] = x[2 * i]

    with pytest.raises(npu.NpuError, match="index 10 is out of range"):
        rows(numbered(9, 4), np.zeros((8, 4), np.int32))


@npu.jit
def gather(table, ids: Indices):
    return table[ids].astype(npu.f32)


@pytest.mark.parametrize("kind", ["bf16", "odd rows", "q4_0"])
def test_other_indices_only_patch_the_stream(count, kind):
    values = np.random.default_rng(0).normal(size=(96, 33 if kind == "odd rows" else 64))
    table = (
        npu.quantize(values.astype(np.float32), "q4_0")
        if kind == "q4_0"
        else values.astype(npu.bf16)
    )
    links, launches = count(FirstCall, "plan"), count(Tracer, "_bound")
    for seed in range(3):
        ids = np.random.default_rng(seed).integers(-96, 96, 37, np.int32)
        np.testing.assert_array_equal(gather(table, ids), np.asarray(table, np.float32)[ids])
    assert len(links) == 1 and len(launches) <= 3
    ids[20] = 96
    with pytest.raises(npu.NpuError, match="index 96 is out of range"):
        gather(table, ids)


def test_indices_that_change_a_size_or_a_place_in_a_word_are_planned_again():
    @npu.jit(check=False)
    def columns(x, ids: Indices, lengths: Indices):
        out = npu.zeros([lengths.shape[0], 8], npu.i8)
        for n in npu.loop(lengths.shape[0]):
            out[n, : lengths[n]] = x[n, : lengths[n]]
        return x[:, ids], out

    x = numbered(3, 8, dtype=np.int8)
    for ids, lengths in ([1, 6], [4, 4, 4]), ([2, 3], [4, 4, 4]), ([2, 3], [4, 7, 0]):
        given = x, np.array(ids, np.int32), np.array(lengths, np.int32)
        for got, expected in zip(columns(*given), columns.reference(*given), strict=True):
            np.testing.assert_array_equal(got, expected)


def test_a_gather_is_checked_row_by_row():
    table, ids = numbered(50, 16, dtype=npu.bf16), np.array([7, -1, 7, 0], np.int32)
    with npu.options(check=True):
        np.testing.assert_array_equal(gather(table, ids), table[ids].astype(np.float32))


def test_equal_steps_are_planned_once_and_kept_on_disk(count, tmp_path, monkeypatch):
    from npuc import executable

    def layers(x, w):
        for _ in range(6):
            x = x @ w
        return x

    monkeypatch.setenv("NPUC_CACHE_DIR", str(tmp_path))
    planned, x = count(Planner, "__call__"), np.eye(24, dtype=npu.bf16)
    for _ in range(2):
        executable._runner.cache_clear()  # As in a new process.
        np.testing.assert_array_equal(npu.jit(layers)(x, x), x)
        assert len(planned) == 1
