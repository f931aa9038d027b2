"""Streams: patched from call to call, cut where they must be, and right in any schedule."""

import math

import aligned_adder
import numpy as np
import pytest
from tensors import normal

import npuc as npu
from npuc.runtime.devices import SimDevice, use_device
from npuc.runtime.execution.call import FirstCall


@pytest.fixture
def plans(monkeypatch):
    """Counts the calls that had to be planned."""
    made, plan = [], FirstCall.plan
    monkeypatch.setattr(FirstCall, "plan", lambda *a, **k: made.append(1) or plan(*a, **k))
    return made


def test_offsets_and_scalars_are_patched(plans):
    @npu.jit
    def row(table, out, at: npu.Index):
        out[7 - at] = table[at] + at

    table, out = normal((8, 100), npu.f32), npu.to_device(np.zeros((8, 100), np.float32))
    for at in (3, 0, 7, 1, 2, 6, 5, 4):
        row(table, out, at)
    assert np.array_equal(out.numpy()[::-1], aligned_adder.add(table, np.arange(8)[:, None]))
    assert len(plans) == 1
    with pytest.raises(npu.NpuError, match="out of range"):
        row(table, out, 8)


def test_sizes_and_odd_offsets_are_planned_again():
    @npu.jit
    def window(x, start: npu.Index, count: npu.Index):
        return npu.view(x, [8], [start], valid_shape=[count]) * 2

    x = np.arange(16, dtype=np.int8)
    for start, count in (0, 4), (4, 4), (1, 4), (2, 4), (2, 7), (0, 0):
        assert np.array_equal(window(x, start, count), x[start:][:count] * 2)


def test_a_length_mask_skips_tiles_at_each_call():
    @npu.jit
    def attend(q, k, v, length: npu.Index):
        scores = npu.where(npu.arange(k.shape[1]) < length, q @ k.swapaxes(1, 2), -math.inf)
        return npu.softmax(scores) @ v

    q, (k, v) = normal((32, 8, 64), npu.bf16) / 8, normal((2, 32, 512, 64), npu.bf16, seed=1)
    q, traffic = q.astype(npu.bf16), []
    for length in (512, 40, 41, 512):
        with npu.profile() as profile:
            got = attend(q, k, v, length).astype(np.float32)
        np.testing.assert_allclose(
            got, attend.reference(q, k, v, length).astype(np.float32), atol=0.03
        )
        traffic.append(profile.ddr_bytes)
    assert traffic[0] == traffic[3] > 5 * traffic[1]


def test_intermediates_share_memory():
    @npu.jit
    def chain(x, w):
        for _ in range(12):
            x = x @ w
        return x

    x, w = normal((512, 32), npu.bf16), np.eye(32, dtype=npu.bf16)
    (dispatch,) = chain.compile(x, w).dispatches(x, w)
    assert dispatch.buffer_sizes[0] < 3.1 * x.nbytes
    assert np.array_equal(chain(x, w), x)


def test_long_work_is_cut_for_a_watchdog():
    class Impatient(SimDevice):
        dispatch_seconds = 1e-4

    a, b = np.random.default_rng(0).integers(-9, 9, (2, 1031, 1031), np.int8)
    with use_device(Impatient()), npu.options(target="npu1"), npu.profile() as profile:
        got = npu.kernels.matmul(a, b)
    assert profile.dispatches > 3
    assert np.array_equal(got, a.astype(np.float64) @ b)


def test_a_program_too_large_for_a_core_gets_several_configurations():
    @npu.jit
    def everything(x):
        total = npu.sin(x) + npu.cos(x) + npu.tanh(x) + npu.log(npu.abs(x) + 1) + npu.gelu(x)
        total = npu.softmax(total + npu.sigmoid(x) + npu.sqrt(x * x) + npu.abs(x) ** x)
        half = (total @ x.T).astype(npu.f16)
        return npu.rsqrt(half * half + 1) + npu.gelu(half, approximate="tanh")

    x = normal((9, 50), npu.f32)
    with npu.options(target="npu1", check=True), npu.profile() as profile:
        got = everything(x)
    assert profile.configurations == len(everything.compile(x, target="npu1").configurations) > 1
    np.testing.assert_allclose(got, everything.reference(x), rtol=3e-3, atol=1e-3)


def test_a_device_tensor_follows_the_call_to_its_device():
    weight = npu.to_device(np.eye(5, dtype=np.int8))
    for device in (SimDevice(), SimDevice()):
        with use_device(device):
            assert np.array_equal(npu.kernels.matmul(weight, weight), np.eye(5))


def test_every_kind_of_wave_gives_one_result_in_twenty_schedules(target):
    @npu.jit
    def kinds(x, w, q, k, out):
        y = npu.kernels.rms_norm(x, x[0])  # Several passes.
        out[:, 1:4] = (y @ w.T)[:, :3]  # A resident operand, and a write inside words.
        attended = npu.kernels.attention(q, k, k, causal=True)  # Pieces and their merge.
        return attended, (x.T * 2).T + x, npu.sum(w.astype(npu.f32))

    shapes = (9, 200), (2100, 200), (1, 4, 2, 64), (1, 1, 1500, 64)
    arguments = [normal(shape, npu.bf16, seed) for seed, shape in enumerate(shapes)]
    results = set()
    for seed in (None, *range(20)):
        out = np.zeros((9, 6), npu.bf16)
        with use_device(SimDevice(seed)), npu.options(target=target, check=seed is None):
            results.add(b"".join(each.tobytes() for each in (*kinds(*arguments, out), out)))
    assert len(results) == 1


def test_saving_again_leaves_no_dispatch_of_the_earlier_call(tmp_path):
    @npu.jit
    def chase(table, steps: npu.Index):
        at = 0
        for _ in npu.loop(steps):
            at = (table + at)[0]  # The host reads this, which ends a dispatch.
        return table * at

    table = np.ones(4, np.int32)
    for steps in (2, 0):
        chase.compile(table, steps).save(tmp_path, table, steps)
        assert len(list(tmp_path.glob("insts*.bin"))) == steps + 1


@pytest.mark.parametrize(("rows", "depth"), [(1, 576), (3, 200), (9, 32 * 67 + 5), (1, 32 * 516)])
def test_one_row_slot_serves_several_steps_of_a_short_product(rows, depth, target):
    @npu.jit(target=target)
    def gated(x, w, u):
        return npu.matmul(x, w.T, out_dtype=npu.f32) - npu.matmul(x, u.T, out_dtype=npu.f32)

    random = np.random.default_rng(0)
    x, w, u = (random.integers(-3, 4, (n, depth)).astype(npu.bf16) for n in (rows, 300, 300))
    wide = [a.astype(np.float32) for a in (x, w, u)]
    assert np.array_equal(gated(x, w, u), wide[0] @ (wide[1] - wide[2]).T)


@pytest.mark.parametrize(("dtype", "steps"), [(npu.bf16, 64), (npu.i8, 32)])
def test_a_large_product_keeps_the_tail_of_its_right_operand(dtype, steps):
    @npu.jit(target="npu1")
    def linear(x, w):
        return x @ w.T

    random = np.random.default_rng(0)
    x, w = (random.integers(-1, 2, (n, 4096)).astype(dtype) for n in (1536, 500))
    expected = x.astype(np.float32) @ w.astype(np.float32).T
    for seed in (None, 1, 2):
        with use_device(SimDevice(seed)), npu.profile() as profile:
            got = linear(x, w)
        assert np.array_equal(got, expected.astype(got.dtype))
    # The array covers 512 by 256 results, so x is read twice, and w thrice but for its tail.
    expected_bytes = 2 * x.nbytes + (3 - 2 * 14 / steps) * w.nbytes + got.nbytes
    assert profile.ddr_bytes == pytest.approx(expected_bytes, rel=1e-3)
