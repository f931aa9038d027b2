"""Checkpoints as users have them, and the ways in which they are broken."""

import json
import re
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file
from variants import LLAMA3, SMALL, drawn_tensors, write_config

import npuc as npu
from npuc.dialect.structures import leaves
from npuc.models import Checkpoint
from npuc.models.config import read_config, read_end_tokens
from npuc.runtime.devices import SimDevice, use_device

QUERY = "model.layers.1.self_attn.q_proj.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

Tensors = dict[str, np.ndarray]


@pytest.fixture
def tensors(tmp_path: Path) -> Tensors:
    return drawn_tensors(write_config(tmp_path))


def write_shards(folder: Path, tensors: Tensors) -> None:
    files = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def refused(folder: Path, *words: str, **settings: Any) -> None:
    with pytest.raises(npu.NpuError, match=".*".join(map(re.escape, words))):
        npu.models.load(folder, **settings)


@pytest.mark.parametrize("dtype", [npu.bf16, npu.f16, npu.f32], ids=str)
@pytest.mark.parametrize("sharded", [False, True])
def test_files_give_the_weights_that_they_hold(
    tmp_path: Path, tensors: Tensors, dtype: npu.DType, sharded: bool
) -> None:
    stored = {name: tensor.astype(dtype) for name, tensor in tensors.items()}
    write_shards(tmp_path, stored) if sharded else save_file(stored, tmp_path / "model.safetensors")
    told: list[tuple[int, int]] = []
    weights = npu.models.load(tmp_path, progress=lambda *counts: told.append(counts)).weights
    np.testing.assert_array_equal(weights.head, stored[HEAD].astype(npu.bf16))
    queries = weights.layers[1].qkv.weight.numpy()[:64]
    np.testing.assert_array_equal(queries, stored[QUERY].astype(npu.bf16))
    assert told[-1] == (len(tensors), len(tensors))


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=str)
def test_a_tied_table_may_have_either_name(
    tmp_path: Path, tensors: Tensors, names: list[str]
) -> None:
    write_config(tmp_path, tie_word_embeddings=True)
    table, _ = tensors.pop(EMBEDDING), tensors.pop(HEAD)
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    save_file(tensors | dict.fromkeys(names, table), tmp_path / "model.safetensors")
    weights = npu.models.load(tmp_path).weights
    assert weights.head is None
    np.testing.assert_array_equal(weights.embedding, table)


def test_a_tied_head_that_differs_is_ambiguous(tmp_path: Path, tensors: Tensors) -> None:
    save_file(tensors, write_config(tmp_path, tie_word_embeddings=True) / "model.safetensors")
    refused(tmp_path, "tie_word_embeddings", HEAD)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    ("name", "tensor", "complaint"),
    [
        (QUERY, None, "lacks"),
        (HEAD, None, "lacks"),
        (QUERY, np.zeros((64, 63), np.float32), "[64, 63], but config.json calls for [64, 64]"),
        (QUERY, np.zeros((64, 64), np.int8), "I8"),
        ("model.layers.0.self_attn.q_norm.weight", np.ones(16, np.float32), "no use"),
        ("model.layers.0.self_attn.q_proj.bias", np.ones(64, np.float32), "no use"),
    ],
    ids=["missing", "no head", "misshapen", "integers", "unknown", "unannounced bias"],
)
def test_a_bad_tensor_is_named(
    tmp_path: Path, tensors: Tensors, name: str, tensor: Any, complaint: str, seed: int | None
) -> None:
    changed = {key: value for key, value in (tensors | {name: tensor}).items() if value is not None}
    save_file(changed, tmp_path / "model.safetensors")
    refused(tmp_path, name, seed=seed)
    refused(tmp_path, complaint, seed=seed)


def test_a_truncated_tensor_is_named(tmp_path: Path, tensors: Tensors) -> None:
    path = tmp_path / "model.safetensors"
    save_file(tensors, path)
    data = path.read_bytes()
    path.write_bytes(data[: data.index(tensors[QUERY].tobytes()) + 100])
    refused(tmp_path, "truncated", QUERY)
    for rest in (data[:50], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(rest)
        refused(tmp_path, "model.safetensors is truncated, or is not")


def test_missing_files_are_named(tmp_path: Path, tensors: Tensors) -> None:
    refused(tmp_path, "no model.safetensors")
    write_shards(tmp_path, tensors)
    (tmp_path / "part-1.safetensors").unlink()
    refused(tmp_path, "part-1.safetensors, which is missing")
    index = {"weight_map": {QUERY: "../part-0.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(tmp_path, QUERY, "in the same folder")
    refused(tmp_path / "config.json", "is a file")
    refused(tmp_path / "elsewhere", "no folder")
    (tmp_path / "config.json").unlink()
    refused(tmp_path, "cannot read", "config.json")


def test_a_seed_needs_only_the_header_of_a_file(tmp_path: Path, tensors: Tensors) -> None:
    alone = Checkpoint(tmp_path, 7).tensor(QUERY)
    path = tmp_path / "model.safetensors"
    save_file(tensors, path)
    size, header = path.stat().st_size, 8 + int.from_bytes(path.read_bytes()[:8], "little")
    with path.open("r+b") as file:
        file.truncate(header)
        file.truncate(size)
    np.testing.assert_array_equal(Checkpoint(tmp_path, 7).tensor(QUERY), alone)
    assert not np.array_equal(Checkpoint(tmp_path, 8).tensor(QUERY), alone)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").replace("  ", "\t").encode() + b"\r\n\r\n",
    ],
    ids=["byte-order mark", "utf-16", "crlf and tabs"],
)
def test_config_in_any_encoding(tmp_path: Path, saved: Any) -> None:
    clean = read_config(write_config(tmp_path))
    text = json.dumps(SMALL | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(saved(text))
    assert read_config(tmp_path) == clean


OLD_ROPE = {"rope_theta": 5e5, "rope_scaling": LLAMA3}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"head_dim": None, "rope_scaling": None, "sliding_window": None, "mlp_bias": None}),
        ({}, {"hidden_size": 64.0, "rope_theta": 10000, "hidden_act": "swish", "use_cache": False}),
        ({}, {"model_type": None, "architectures": ["LLaMAForCausalLM"], "pretraining_tp": 2}),
        ({}, {"rope_parameters": {"rope_type": "default"}, "layer_types": ["full_attention"] * 2}),
        ({"num_key_value_heads": 4}, {"num_key_value_heads": None}),
        (OLD_ROPE, {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}),
        (OLD_ROPE, OLD_ROPE | {"rope_scaling": LLAMA3 | {"rope_type": None, "type": "llama3"}}),
    ],
)
def test_configs_that_say_the_same(tmp_path: Path, one: Any, other: Any) -> None:
    assert read_config(write_config(tmp_path, **one)) == read_config(
        write_config(tmp_path, **other)
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": None, "architectures": ["OlmoForCausalLM"]}, "OlmoForCausalLM"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, 'rope_scaling.type is "dynamic"'),
        ({"rope_parameters": {"rope_type": "dynamic"}}, 'rope_parameters.rope_type is "dynamic"'),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"embedding_multiplier": 12}, "embedding_multiplier"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "layer_types must"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"rope_parameters": {"full_attention": LLAMA3}}, "rope_parameters.full_attention"),
        ({"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": LLAMA3}, "rope_theta"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"model_type": "granitemoe", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ({"head_dim": 15}, "head_dim must be even"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, 'hidden_size must be a positive integer, not "64"'),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
    ],
)
def test_a_config_that_cannot_be_followed_names_its_key(
    tmp_path: Path, changes: dict[str, Any], words: str
) -> None:
    refused(write_config(tmp_path, **changes), "config.json", words, seed=0)


@pytest.mark.parametrize("text", ["", '{"hidden_size": 64,}', "[]", "[" * 100_000], ids=len)
def test_a_config_that_is_no_json_object(tmp_path: Path, text: str) -> None:
    (tmp_path / "config.json").write_text(text)
    refused(tmp_path, "config.json", "JSON", seed=0)


def test_end_tokens_are_one_or_many(tmp_path: Path) -> None:
    assert read_end_tokens(write_config(tmp_path)) == set()
    assert read_end_tokens(write_config(tmp_path, eos_token_id=0)) == {0}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    assert read_end_tokens(tmp_path) == {3, 4}


@pytest.mark.parametrize(
    "setting",
    [
        {"weights": "q3"},
        {"kv_cache": "f8"},
        {"max_seq_len": 0},
        {"max_seq_len": 2**40},
        {"prefill_chunk": 1.5},
        {"seed": -1},
        {"target": "npu9"},
        {"chunk": 8},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(tmp_path: Path, setting: dict[str, Any]) -> None:
    refused(write_config(tmp_path), *setting, **{"seed": 0, **setting})


@pytest.mark.parametrize(("weights", "kv_cache"), [("bf16", "bf16"), ("q4_0", "int8")])
def test_a_model_takes_one_buffer_of_its_own_size(
    tmp_path: Path, weights: str, kv_cache: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("npuc.runtime.storage.memory.SMALLEST_HEAP", 1)
    write_config(tmp_path, tie_word_embeddings=True, attention_bias=True)
    device = SimDevice()
    with use_device(device), mock.patch.object(device, "allocate", wraps=device.allocate) as spy:
        model = npu.models.load(tmp_path, weights, seed=0, kv_cache=kv_cache)
    held = [each.nbytes for each in leaves(model.versions()[1][2][1:3]) if each is not None]
    assert spy.call_count == 1
    assert spy.call_args.args[0] < 1.1 * sum(held)
