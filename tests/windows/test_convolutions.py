"""Convolutions, pools and padding against torch, with `check=True` on every step."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc as npu
from npuc.dialect.target import TARGETS

torch = pytest.importorskip("torch")
F = torch.nn.functional
N, H, W = npu.Dim("N"), npu.Dim("H"), npu.Dim("W")


def whole(shape, dtype=npu.bf16, seed=0, largest=2):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-largest, largest + 1, shape).astype(dtype)


def in_torch(function, *arrays, **options):
    tensors = [torch.from_numpy(each.astype(np.float64)) for each in arrays]
    return function(*tensors, **options).numpy()


def agrees(kernel, expected, *arguments, target="npu2", **tolerance):
    for got in (
        kernel.reference(*arguments),
        kernel.compile(*arguments, target=target, check=True)(*arguments),
    ):
        np.testing.assert_allclose(
            got.astype(np.float64), expected.astype(got.dtype).astype(np.float64), **tolerance
        )


CONVOLUTIONS = {
    "3x3": ((2, 8, 9, 11), (24, 8, 3, 3), {"padding": 1}),
    "stem": ((1, 3, 21, 18), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "pointwise": ((1, 20, 6, 7), (33, 20, 1, 1), {"stride": 2}),
    "dilated": ((10, 12, 13), (5, 10, 3, 2), {"dilation": (2, 3), "padding": "same"}),
    "grouped": ((1, 12, 7, 8), (6, 4, 3, 3), {"groups": 3, "stride": (1, 2)}),
    "depthwise": ((2, 5, 9, 40), (5, 1, 3, 3), {"groups": 5, "padding": 1}),
    "depthwise, channels last": ((1, 40, 7, 9), (40, 1, 3, 3), {"groups": 40, "padding": 1}),
    "depthwise, strided": ((1, 32, 9, 9), (64, 1, 3, 3), {"groups": 32, "stride": 2}),
    "1-D": ((2, 10, 50), (12, 10, 3), {"stride": 2, "padding": 1}),
    "filter": ((1, 1, 3001), (1, 1, 31), {"padding": 15}),
    "decimating filter": ((2, 1, 500), (1, 1, 8), {"stride": 3, "dilation": 2}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(name):
    shape, weights, options = CONVOLUTIONS[name]
    x, w, bias = whole(shape), whole(weights, seed=1, largest=1), whole(weights[:1], seed=2)
    ours, theirs = (npu.conv2d, F.conv2d) if len(weights) == 4 else (npu.conv1d, F.conv1d)

    @npu.jit
    def convolve(x, w, bias):
        return ours(x, w, bias, **options)

    target = list(TARGETS)[len(name) % 2]
    agrees(convolve, in_torch(theirs, x, w, bias, **options), x, w, bias, target=target)


@pytest.mark.parametrize(
    ("shape", "weights", "options"),
    [
        ((1, 6, 5, 4), (6, 4, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((2, 4, 9), (4, 3, 2), {"stride": 3, "padding": 2, "groups": 2}),
    ],
)
def test_a_transposed_convolution(shape, weights, options):
    x, w = whole(shape, np.float32), whole(weights, np.float32, 1)
    name = f"conv_transpose{len(shape) - 2}d"
    ours = getattr(npu, name)

    @npu.jit
    def convolve(x, w):
        return ours(x, w, **options)

    agrees(convolve, in_torch(getattr(F, name), x, w, **options), x, w)


@npu.jit
def block(x: npu.Tensor[[N, 16, H, W], npu.bf16], first, depthwise, second, scale):
    y = npu.maximum(npu.conv2d(x, first, padding=1) * scale[:, None, None], 0)
    y = npu.minimum(npu.conv2d(y, depthwise, padding=1, groups=16), 4)
    return npu.max_pool2d(npu.conv2d(y, second, padding=1) + y, 3, 2, 1)


@settings(max_examples=5)
@given(st.sampled_from(list(TARGETS)), st.integers(1, 3), st.integers(1, 20), st.integers(1, 70))
def test_a_chain_takes_any_batch_height_and_width(target, batch, height, width):
    x, scale = whole((batch, 16, height, width), largest=1), whole([16], largest=1)
    weights = [whole((16, n, 3, 3), seed=seed, largest=1) for seed, n in enumerate((16, 1, 16))]
    weights[2] *= whole((16, 16, 3, 3), seed=9, largest=1) > 0

    def expected(x, first, depthwise, second, scale):
        y = F.relu(F.conv2d(x, first, padding=1) * scale[:, None, None])
        y = F.conv2d(y, depthwise, padding=1, groups=16).clamp(max=4)
        return F.max_pool2d(F.conv2d(y, second, padding=1) + y, 3, 2, 1)

    with npu.options(target=target):
        executable = block.compile(whole((1, 16, 4, 4)), *weights, scale)
    with npu.profile() as profile:
        got = executable(x, *weights, scale).astype(np.float64)
    assert (profile.compilations, profile.dispatches) == (0, 1)
    np.testing.assert_allclose(got, in_torch(expected, x, *weights, scale), rtol=2**-6, atol=2)


def test_a_chain_is_transposed_only_at_its_ends_and_makes_no_copy_of_its_windows():
    @npu.jit
    def chain(x, w, bias):
        w = npu.transpose(w, [0, 3, 1, 2])
        y = npu.maximum(npu.conv2d(x, w, bias, padding=1), 0)
        z = npu.maximum(npu.conv2d(y, w, bias, padding=1) + y, 0)
        return npu.conv2d(z, w, padding=1)

    arguments = whole((1, 64, 56, 56)), whole((64, 3, 3, 64)), whole([64])
    executable = chain.compile(*arguments)
    routines = [line for line in executable.text.splitlines() if "npu.tile_load" in line]
    assert sum("transpose.word" in line for line in routines) == 2
    with npu.profile() as profile:
        executable(*arguments)
    assert profile.ddr_bytes < 60 * arguments[0].nbytes


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("max_pool2d", (2, 24, 11, 10), npu.bf16, {"kernel_size": 2}),
        ("max_pool2d", (3, 9, 37), npu.i8, {"kernel_size": 3, "stride": 1, "padding": 1}),
        (
            "max_pool2d",
            (1, 2, 9, 8),
            npu.f32,
            {"kernel_size": 3, "stride": 2, "ceil_mode": True, "dilation": 2},
        ),
        ("avg_pool2d", (1, 32, 7, 7), npu.f32, {"kernel_size": 7}),
        (
            "avg_pool2d",
            (1, 3, 10, 9),
            npu.f32,
            {
                "kernel_size": 3,
                "stride": 2,
                "padding": 1,
                "ceil_mode": True,
                "count_include_pad": False,
            },
        ),
    ],
)
def test_a_pool(name, shape, dtype, options):
    x, ours = whole(shape, dtype, largest=100), getattr(npu, name)

    @npu.jit
    def pool(x):
        return ours(x, **options)

    agrees(pool, in_torch(getattr(F, name), x, **options), x, rtol=1e-6)


@pytest.mark.parametrize("dtype", [npu.i8, npu.u8])
def test_an_integer_convolution_requantises_exactly_in_its_own_step(dtype):
    @npu.jit
    def quantised(x, w, bias, multiplier):
        total = npu.conv2d(x, w, bias, padding=1) * multiplier[:, None, None]
        return npu.clip(((total + 2**13) >> 14) + 128, 0, 255).astype(npu.u8)

    x, w = whole((1, 16, 9, 10), dtype, largest=127), whole((32, 16, 3, 3), npu.i8, 1, 127)
    bias, multiplier = whole([32], npu.i32, 2, 999), np.arange(32, dtype=np.int32)
    total = in_torch(F.conv2d, x, w, bias, padding=1).astype(np.int64) * multiplier[:, None, None]
    agrees(quantised, np.clip(((total + 2**13) >> 14) + 128, 0, 255), x, w, bias, multiplier)
    text = quantised.compile(x, w, bias, multiplier).text
    (product,) = (part for part in text.split('"npu.routine"') if "npu.tile_contract" in part)
    assert "binary.shift_right_i32" in product.partition("sym_name")[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x, w: npu.conv2d(x[:, :, :2], w),
            "spans 3 elements is larger than its padded input, of 2",
        ),
        (lambda x, w: npu.conv2d(x, w, groups=4), "4 groups do not divide the 6 channels"),
        (
            lambda x, w: npu.conv2d(x, w, groups=2),
            r"has 4 channels, but weights of shape \[6, 4, 3, 3\] need 8",
        ),
        (lambda x, w: npu.conv2d(x, w, stride=0), "stride needs a number from 1"),
        (lambda x, w: npu.conv2d(x, w, w[0, :, 0, 0]), r"the bias \[4\] is not for 6 channels"),
        (lambda x, w: npu.conv1d(x, w), "conv1d needs"),
        (lambda x, w: npu.max_pool2d(x, 2, padding=2), "more than half of the window"),
        (lambda x, w: npu.pad(x, -1), "negative size"),
        (lambda x, w: npu.pad(x, 1, mode="mean"), "pad's mode is one of"),
        (lambda x, w: npu.sliding_window_view(x, 9, 3), "larger than its padded input"),
    ],
)
def test_a_mistake_is_named(call, message):
    @npu.jit
    def kernel(x, w):
        return call(x, w)

    with pytest.raises(npu.NpuError, match=message):
        kernel.reference(whole((1, 4, 5, 5)), whole((6, 4, 3, 3)))


def test_a_window_larger_than_a_dynamic_input_writes_nothing():
    @npu.jit
    def pool(x: npu.Tensor[[1, 2, H, W], npu.f32], out):
        out[:] = 1
        return npu.max_pool2d(x, 3)

    out = np.zeros(4, np.float32)
    with pytest.raises(npu.NpuError, match="spans 3 elements is larger"):
        pool(whole((1, 2, 2, 9), np.float32), out)
    assert not out.any()
