"""Windows that users spell out, padding, flips and transposes, against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import npuc as npu

L = npu.Dim("L")


def whole(shape, dtype=npu.bf16, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def checked(kernel, *arguments):
    got = kernel.compile(*arguments, check=True)(*arguments)
    np.testing.assert_array_equal(got.astype(float), kernel.reference(*arguments).astype(float))
    return got.astype(float)


def by_windows(x, h):
    return npu.sum(npu.sliding_window_view(x, h.shape[0]) * h, axis=-1)


def by_product(x, h):
    return npu.sliding_window_view(x, h.shape[0]) @ h


def by_slices(x, h):
    count = x.shape[0] - h.shape[0] + 1
    return sum(x[k : k + count] * h[k] for k in range(h.shape[0]))


@pytest.mark.parametrize(
    ("spelling", "dtype"), [(by_windows, npu.bf16), (by_product, npu.f32), (by_slices, npu.bf16)]
)
def test_a_filter_reads_its_signal_about_once(spelling, dtype):
    @npu.jit
    def fir(x, h):
        return spelling(x, h)

    x, h = whole(40_001, dtype), whole(32, dtype, 1)
    with npu.profile() as profile:
        got = fir(x, h)
    np.testing.assert_array_equal(got.astype(float), np.correlate(x.astype(float), h.astype(float)))
    assert profile.ddr_bytes < 2.3 * x.nbytes


def test_a_filter_keeps_infinities_to_their_windows_at_any_length(target):
    @npu.jit(target=target, check=True)
    def fir(x: npu.Tensor[[L], npu.f32], h):
        return by_windows(x, h)

    h = np.array([0.3, 1.7, 2.1, 0.9, 1.1], np.float32)
    for length in (5, 6, 37, 2100):
        x = np.random.default_rng(length).random(length, np.float32)
        x[-1] = np.inf
        np.testing.assert_allclose(fir(x, h), np.correlate(x, h), rtol=2e-6)


def test_windows_in_two_axes_with_steps():
    @npu.jit
    def stencils(x, w):
        windows = npu.sliding_window_view(x, (3, 5))
        blurred = npu.sum(windows * w, axis=(-1, -2))
        return blurred[::2, ::3] + npu.min(windows[::2, ::3], axis=(2, 3))

    x, w = whole((20, 71), npu.f32), whole((3, 5), npu.f32, 1)
    windows = sliding_window_view(x, (3, 5))[::2, ::3]
    expected = (windows * w).sum((2, 3)) + windows.min((2, 3))
    np.testing.assert_array_equal(checked(stencils, x, w), expected)


@pytest.mark.parametrize("dtype", [npu.bf16, npu.i8])
def test_slices_that_start_inside_a_word_are_read_in_place(dtype):
    @npu.jit
    def difference(x, h):
        return x[:, 1:-2] * h[1] - x[:, 3:] * h[2] + x[:, :-3]

    x, h = whole((6, 3000), dtype), np.array([0, 2, -1]).astype(dtype)
    wide = x.astype(float)
    expected = wide[:, 1:-2] * 2 + wide[:, 3:] + wide[:, :-3]
    np.testing.assert_array_equal(checked(difference, x, h), expected)
    with npu.profile(run=False) as profile:
        difference(x, h)
    assert len(profile.timing.steps) == 1


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(mode):
    widths, extra = ((1, 2), (3, 1)), {"constant_values": 7} if mode == "constant" else {}

    @npu.jit
    def padded(x):
        return npu.pad(x, widths, mode, **extra)

    x = np.arange(200).reshape(5, 40).astype(npu.bf16)
    np.testing.assert_array_equal(
        checked(padded, x), np.pad(x.astype(float), widths, mode, **extra)
    )


def test_flip_at_any_size():
    @npu.jit(check=True)
    def flipped(x: npu.Tensor[[L, npu.DYNAMIC], npu.i32]):
        return npu.flip(x)

    for shape in ((1, 1), (70, 33), (3, 2500), (0, 4)):
        x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        np.testing.assert_array_equal(flipped(x), np.flip(x))


@pytest.mark.parametrize("dtype", [npu.bf16, npu.f32, npu.u8])
def test_a_transpose_keeps_every_bit(dtype, target):
    @npu.jit(target=target)
    def turned(x: npu.Tensor[[2, L, npu.DYNAMIC], dtype]):
        return x.mT

    for rows, columns in ((8, 9), (100, 260), (33, 3)):
        bits = np.random.default_rng(0).integers(0, 256, (2, rows, columns * dtype.size), np.uint8)
        x = bits.view(dtype)
        assert turned(x).tobytes() == np.swapaxes(x, 1, 2).tobytes()


def test_u8_computes_as_in_numpy(target):
    @npu.jit(target=target, check=True)
    def mixed(a, b, c, x):
        return (
            a + b * 3,
            ~a >> 1,
            a // (b | 1),
            a - c,
            c.astype(npu.u8),
            x.astype(npu.u8),
            a @ c.T,
            c @ a.T,
            a @ b.T,
        )

    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, (2, 9, 40), np.uint8)
    c, x = random.integers(-128, 128, (9, 40), np.int8), np.float32([-3, 0.9, 254.9, 300])
    wide = [each.astype(np.int32) for each in (a, b, c)]
    expected = [
        a + b * 3,
        ~a >> 1,
        a // (b | 1),
        wide[0] - c,
        c.view(np.uint8),
        np.uint8([0, 0, 254, 255]),
    ]
    expected += [wide[0] @ wide[2].T, wide[2] @ wide[0].T, wide[0] @ wide[1].T]
    for got, wanted in zip(mixed(a, b, c, x), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
