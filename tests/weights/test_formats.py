"""What the block formats mean, on the host."""

from functools import partial

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensors import gguf_rows, normal

import npuc as npu
from npuc.device_tensors import from_rows
from npuc.dialect.formats import FORMATS
from npuc.models.gguf_blocks import READERS, blocks_of


def awkward_weights():
    """Blocks of every magnitude that an f16 scale can have, with ties, zeros and equal peaks."""
    weights = normal((70, 96), np.float32) * 2.0 ** np.linspace(-30, 14, 70, dtype="f4")[:, None]
    weights[0], weights[1] = 0, np.tile([-3, 3], 48)
    weights[2, :32], weights[3, :32] = [127, *np.arange(31) - 15.5], [8, *np.arange(31) / 2 - 7.5]
    return weights


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_gguf_gives_the_same_bits(name):
    weights, kind = awkward_weights(), gguf.GGMLQuantizationType[name.upper()]
    theirs, own = gguf.quants.quantize(weights, kind), FORMATS[name].encode(weights)
    read = blocks_of(FORMATS[name], theirs)
    assert (own.codes.tobytes(), own.scales.tobytes()) == (
        read.codes.tobytes(),
        read.scales.tobytes(),
    )
    values = npu.quantize(weights, name).numpy()
    assert values.tobytes() == gguf.quants.dequantize(theirs, kind).tobytes()


@pytest.mark.parametrize("name", READERS)
def test_any_bytes_of_gguf_mean_what_its_package_says(name):
    rows, values = gguf_rows(name, (2, 40, 512))
    tensor = from_rows(rows, values.shape, FORMATS[name], partial(blocks_of, FORMATS[name]))
    np.testing.assert_array_equal(tensor.numpy(), values)


@pytest.mark.parametrize(
    ("name", "most"),
    [("q2_k", 0.35), ("q3_k", 0.17), ("q4_k", 0.085), ("q5_k", 0.042), ("q6_k", 0.021)],
)
def test_two_levels_of_scale_round_as_their_bits_allow(name, most):
    weights = normal((40, 300), np.float32) * 0.02
    assert most / 2 < np.std(npu.quantize(weights, name).numpy() - weights) / 0.02 < most


def test_bfloat8_b_shares_an_exponent_among_16_and_rounds_to_even():
    weights = np.zeros(32, np.float32)
    weights[:7] = 64, 0.5, 1.5, 2.5, -2.5, 127.5, -127.75
    weights[16:19] = 0.5, 3 / 256, 5 / 256
    expected = np.zeros(32)
    expected[:7], expected[16:19] = (64, 0, 2, 2, -2, 127, -127), (0.5, 2 / 128, 2 / 128)
    np.testing.assert_array_equal(npu.quantize(weights, "bfloat8_b").numpy(), expected)


@settings(max_examples=40)
@given(st.sampled_from(list(FORMATS)), st.lists(st.integers(0, 70), min_size=1, max_size=3))
def test_any_shape_comes_back_as_its_blocks_say(name, shape):
    weights = normal(shape, np.float32)
    values = npu.quantize(weights, name).numpy()
    assert values.shape == weights.shape
    if weights.size:
        padded = np.pad(weights, [(0, 0)] * (len(shape) - 1) + [(0, -shape[-1] % 32)])
        expected = FORMATS[name].encode(padded).values().reshape(padded.shape)[..., : shape[-1]]
        np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize(("name", "bits"), [("q4_0", 4.5), ("q8_0", 8.5), ("bfloat8_b", 8.5)])
def test_weights_take_their_packed_size(name, bits):
    assert npu.quantize(normal((64, 96), npu.bf16), name).nbytes == 64 * 96 * bits / 8


@pytest.mark.parametrize("name", list(FORMATS))
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_non_finite_weights_are_refused(name, value):
    weights = np.ones((40, 64))
    weights[39, 63] = value
    with pytest.raises(npu.NpuError, match=f"{name} cannot hold non-finite weights"):
        npu.quantize(weights, name)


@pytest.mark.parametrize(
    ("weights", "name", "message"),
    [
        (np.full(32, 1e6), "q4_0", "too large for q4_0"),
        (np.ones(32), "q7_k", "unknown weight format 'q7_k'; the formats are bf16, bfloat8_b"),
        (np.ones(32, complex), "q8_0", "must hold real numbers"),
        (np.ones(()), "q8_0", "along an axis"),
        ([1.0], "q8_0", "must be an array, not list"),
    ],
)
def test_other_bad_input_is_named(weights, name, message):
    with pytest.raises(npu.NpuError, match=message):
        npu.quantize(weights, name)
