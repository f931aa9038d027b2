"""Kernels on block formats, against NumPy on the dequantised weights."""

from functools import partial

import numpy as np
import pytest
from tensors import gguf_rows, normal

import npuc as npu
from npuc.device_tensors import from_rows
from npuc.dialect.formats import FORMATS
from npuc.models.gguf_blocks import READERS, blocks_of

Matrix = npu.Tensor[[npu.DYNAMIC, npu.DYNAMIC]]


@npu.jit(check=True)
def linear(x: Matrix, w: Matrix):
    return npu.matmul(x, w.T, out_dtype=npu.f32)


def packed(*shape, format="q4_0"):
    return npu.quantize(normal(shape, np.float32, seed=sum(shape)), format)


def exact(tensor):
    return np.asarray(tensor).astype(np.float64)


@pytest.mark.parametrize("format", [name for name in FORMATS if FORMATS[name].is_simple])
def test_products_match_the_dequantised_weights(format, target):
    """Rows differ in scale, down to where an f16 scale is subnormal."""
    for rows, depth, columns in [(1, 576, 1100), (4, 100, 17), (5, 100, 17), (33, 257, 65)]:
        scales = 2.0 ** np.linspace(-18, 6, columns)[:, None]
        w = npu.quantize(normal((columns, depth), np.float32) * scales, format)
        x = normal((rows, depth), npu.bf16, seed=1)
        with npu.options(target=target):
            y = linear(x, w)
        error = np.abs(y - exact(x) @ exact(w).T) / (np.abs(exact(x)) @ np.abs(exact(w)).T)
        assert error.max() < (2**-16 if format == "q8_0" and rows > 4 else 2**-21)


def test_all_formats_of_gguf_share_their_code_and_are_exact(target):
    @npu.jit(check=True, target=target)
    def each(x: Matrix, weights):
        products = [npu.matmul(x, w.T, out_dtype=npu.f32) for w in weights]
        return products, [w.astype(npu.f32) for w in weights]

    stored = {FORMATS[name]: gguf_rows(name, (40, 256)) for name in READERS}
    weights = [from_rows(r, v.shape, f, partial(blocks_of, f)) for f, (r, v) in stored.items()]
    for rows in (1, 9):
        x = normal((rows, 256), npu.bf16)
        for y, cast, (_, w) in zip(*each(x, weights), stored.values(), strict=True):
            np.testing.assert_array_equal(cast, w)
            error = np.abs(y - exact(x) @ exact(w).T) / (np.abs(exact(x)) @ np.abs(exact(w)).T)
            assert error.max() < 2**-16
    (configuration,) = each.compile(x, weights).configurations
    assert not [name for name in configuration.functions if ".q" in name]


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("format", ["q3_k", "bfp16"])
def test_ragged_products_pass_the_check(format, precision):
    for rows in (3, 33):
        x, w = normal((rows, 100), npu.bf16), packed(70, 100, format=format)
        with npu.options(precision=precision):
            np.testing.assert_allclose(linear(x, w), exact(x) @ exact(w).T, atol=0.6)


def test_one_row_reads_each_packed_byte_once_and_needs_no_matrix_code():
    @npu.jit
    def gemv(x, w):
        return x @ w.T

    x, w = normal((1, 1024), npu.bf16), packed(2048, 1024)
    with npu.profile() as profile:
        gemv(x, w)
    assert 1 <= profile.ddr_bytes / (2048 * 1024 * 4.5 / 8) < 1.02
    assert profile.cores == 32 and profile.vector_share > 0.99
    (configuration,) = gemv.compile(x, w).configurations
    assert "gemv.q4_0" in configuration.functions and "mma.bf16" not in configuration.functions


def other_axis(x, w):
    return x[:, :70] @ w


def on_the_left(x, w):
    return w @ x[0]


def both_packed(x, w):
    return w[:3] @ w.T


def two_in_a_step(x, w):
    return (x @ w[:32].T) * (x @ w[32:64].T)


def inside_micro_tiles(x, w):
    return x[:, 5:70] @ w[3:60:2, 5:70].T


def ending_inside_a_block(x, w):
    return x[:, :50] @ w[32:, 32:82].T


def reshaped(x, w):
    return x[:, :50] @ w.reshape(140, 50).T


@pytest.mark.parametrize(
    "function",
    [
        other_axis,
        on_the_left,
        both_packed,
        two_in_a_step,
        inside_micro_tiles,
        ending_inside_a_block,
        reshaped,
    ],
)
def test_any_product_takes_a_block_format(function):
    x, w = normal((2, 100), np.float32), packed(70, 100)
    expected = function(exact(x), exact(w))
    y = npu.jit(function, check=True)(x, w)
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_rows_of_a_packed_table_are_exact(target):
    @npu.jit(target=target)
    def embed(table, token: npu.Index, tokens):
        return table[token].astype(npu.f32), npu.take(table, tokens, axis=0).astype(npu.f32)

    table, tokens = packed(70, 96, format="q8_0"), np.array([33, -1, 0])
    for token in (0, 31, 37, 69):
        one, several = embed(table, token, tokens)
        np.testing.assert_array_equal(one, table.numpy()[token])
        np.testing.assert_array_equal(several, table.numpy()[tokens])


def test_a_kernel_cannot_write_or_compute_on_packed_values():
    @npu.jit
    def overwrite(a, b):
        a[:] = b

    with pytest.raises(npu.NpuError, match="cannot write into a q4_0 tensor"):
        overwrite(packed(32, 32), packed(32, 32))
    with pytest.raises(npu.NpuError, match=r"must be unpacked with \.astype"):
        npu.jit(doubled)(packed(32, 32))


def doubled(w):
    return w * 2


@pytest.mark.parametrize("format", ["q4_0", "q8_0", "bfloat8_b"])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(6, 333, 200), (5, 64, 72), (131, 97, 264)])
def test_fast_products_decode_straight_to_blocks(format, rows, columns, depth):
    @npu.jit(precision="fast", check=True)
    def linear(x, w):
        return npu.matmul(x, w.T, out_dtype=npu.f32)

    random = np.random.default_rng(0)
    x = random.normal(size=(rows, depth)).astype(npu.bf16)
    scales = 2.0 ** random.integers(-3, 3, (columns, 1))
    w = npu.quantize((random.normal(size=(columns, depth)) * scales).astype(np.float32), format)
    functions = linear.compile(x, w).configurations[0].functions
    assert f"decode.{format}" in functions and f"gemv.{format}" not in functions
    error = (linear(x, w) - linear.reference(x, w)) / scales.T
    assert np.sqrt(np.mean(error**2) / depth) < 2.0**-6
