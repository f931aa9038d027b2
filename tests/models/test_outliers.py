"""An int8 cache under the large channels that some checkpoints have."""

from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file
from variants import (
    IDS,
    POSITIONS,
    drawn_tensors,
    expected_logits,
    relative_error,
    write_config,
    write_large_key_bias,
)

import npuc as npu

ATTENTION = "model.layers.0.self_attn"
SLOW = [7, 15, 23, 31]  # In each half of each head, the channel that RoPE turns least.


def value_bias(tensors):
    tensors[f"{ATTENTION}.v_proj.bias"][SLOW] = 150
    tensors[f"{ATTENTION}.o_proj.weight"].reshape(64, 8, 8)[..., 7] /= 128


def key_weights(tensors):
    tensors[f"{ATTENTION}.k_proj.weight"][SLOW] *= 128
    for name in ("weight", "bias"):
        tensors[f"{ATTENTION}.q_proj.{name}"][7::8] /= 128


def value_weights(tensors):
    tensors[f"{ATTENTION}.v_proj.weight"][SLOW] *= 128
    tensors[f"{ATTENTION}.o_proj.weight"].reshape(64, 8, 8)[..., 7] /= 128


def logits(folder, kv_cache, on_device=False):
    model = npu.models.load(folder, kv_cache=kv_cache, max_seq_len=32)
    if on_device:
        assert [len(each.configurations) for each in model.compile(plan=False).values()] == [1, 1]
    model = model if on_device else model.reference()
    return np.stack([*model.prefill(IDS[:-1], all_logits=True), model.decode(IDS[-1])])


@pytest.mark.parametrize("spoil", [value_bias, key_weights, value_weights])
def test_an_int8_cache_stays_close_to_a_bf16_one(tmp_path, spoil):
    tensors = drawn_tensors(write_config(tmp_path, model_type="qwen2", rope_theta=1e6))
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    spoil(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    expected = logits(tmp_path, "bf16")
    error = relative_error(logits(tmp_path, "int8"), expected)
    with mock.patch("npuc.models.weights.balance_of", return_value=None):
        unbalanced = relative_error(logits(tmp_path, "int8"), expected)
    assert error < 0.04 < unbalanced / 2


def test_under_a_large_key_bias_an_int8_cache_is_as_good_as_a_bf16_one(tmp_path):
    folder, expected = write_large_key_bias(tmp_path), expected_logits("large_key_bias")
    narrow, wide = (
        relative_error(logits(folder, kv_cache, kv_cache == "int8")[POSITIONS], expected)
        for kv_cache in ("int8", "bf16")
    )
    with mock.patch("npuc.models.weights.balance_of", return_value=None):
        unbalanced = relative_error(logits(folder, "int8")[POSITIONS], expected)
    assert narrow < 1.25 * wide < unbalanced / 2, (narrow, wide, unbalanced)
