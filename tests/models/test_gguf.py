"""GGUF files that the tests write from seeded checkpoints."""

import re
import struct

import gguf
import numpy as np
import pytest
from tensors import gguf_rows
from variants import IDS, MULTIPLIERS, SEED, SMALL, relative_error

import npuc as npu
from npuc.models import Checkpoint, Tokenizer

TYPES = gguf.GGMLQuantizationType
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_theta": 1e6}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 5}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
# By architecture. The window's pattern and the layers without RoPE are the architectures' own.
CASES = {
    "llama": {},
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "qwen3moe": {
        "model_type": "qwen3_moe",
        **EXPERTS,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "gemma2": {"model_type": "gemma2", **GEMMA},
    "gemma3": {"model_type": "gemma3_text", **GEMMA, "num_hidden_layers": 6},
    "phi3": {"model_type": "phi3", "sliding_window": 5},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
    "granite": {"model_type": "granite", **MULTIPLIERS},
}


def file_tensors(checkpoint, architecture):
    """Named and ordered as llama.cpp's converter does it."""
    config = checkpoint.config
    kind = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config.layers), {}
    for name in checkpoint.shapes:
        x = checkpoint.tensor(name).astype(np.float32)
        x += config.block.norm_offset * name.endswith("norm.weight")
        if architecture in ("llama", "smollm3", "granite") and name.split(".")[-2] in (
            "q_proj",
            "k_proj",
        ):
            x = x.reshape(-1, 2, config.head_size // 2, x.shape[-1]).swapaxes(1, 2).reshape(x.shape)
        if ".experts." in name:
            name = re.sub(r"experts\.\d+", "experts", name)
            name = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)
            name = names.get_name(name, [".weight"])
            x = np.concatenate([tensors.get(name, x[None][:0]), x[None]])
            tensors[name] = x
        else:
            tensors[names.get_name(name, [".weight", ".bias"])] = x
    return tensors


def written(
    path, case="llama", kinds=(TYPES.F32,), edit=lambda writer: None, changes=(), **settings
):
    config, architecture = SMALL | CASES[case] | dict(changes), case.replace("mixtral", "llama")
    writer = gguf.GGUFWriter(path, architecture, **settings)
    for key, name in KEYS.items():
        if name in config:
            add = writer.add_uint32 if isinstance(config[name], int) else writer.add_float32
            add(f"{architecture}.{key}", config[name])
    for number, (name, x) in enumerate(
        file_tensors(Checkpoint(config, SEED), architecture).items()
    ):
        kind = kinds[number % len(kinds)] if x.ndim > 1 else TYPES.F32
        drawn = kind.name.endswith("_K")  # The package cannot quantise to these.
        data = (
            gguf_rows(kind.name.lower(), x.shape, number, x.std())[0]
            if drawn
            else gguf.quantize(x, kind)
        )
        writer.add_tensor(name, data, raw_dtype=kind)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def logits_of(source, **settings):
    model = npu.models.load(source, max_seq_len=32, **settings)
    return model.reference().prefill(IDS, all_logits=True)


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_what_its_checkpoint_does(tmp_path, case):
    got = logits_of(written(tmp_path / "a.gguf", case, (TYPES.F32, TYPES.BF16)))
    np.testing.assert_array_equal(got, logits_of(SMALL | CASES[case], seed=SEED))


def test_a_split_file_is_found_from_any_part_and_a_missing_part_is_named(tmp_path):
    written(tmp_path / "a.gguf", split_max_tensors=8)
    first, second, last = sorted(tmp_path.iterdir())
    np.testing.assert_array_equal(logits_of(second), logits_of(SMALL, seed=SEED))
    last.unlink()
    with pytest.raises(npu.NpuError, match=last.name):
        npu.models.load(first)


def test_codes_and_scales_are_kept_in_a_mixed_file(tmp_path):
    path = written(tmp_path / "a.gguf", "qwen3", (TYPES.Q4_0, TYPES.Q8_0))
    stored = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}
    layer = npu.models.load(path).weights.layers[1]
    qkv = np.concatenate([stored[f"blk.1.attn_{part}.weight"] for part in "qkv"])
    np.testing.assert_array_equal(np.concatenate([layer.qkv.weight, *layer.qkv.more]), qkv)
    for name in ("gate", "up"):
        weight = getattr(layer.mlp, name).weight
        np.testing.assert_array_equal(weight.numpy(), stored[f"blk.1.ffn_{name}.weight"])
    assert {layer.mlp.gate.weight.dtype, layer.mlp.up.weight.dtype} == {npu.q4_0, npu.q8_0}
    with pytest.raises(npu.NpuError, match="quantised already"):
        npu.models.load(path, "q4_0")


def test_every_k_quant_in_every_matrix_runs_in_one_configuration(tmp_path):
    """A layer has nine tensors, so five layers give each matrix each of the five types."""
    kinds = [TYPES[f"Q{bits}_K"] for bits in range(2, 7)]
    path = written(tmp_path / "a.gguf", kinds=kinds, changes=WIDE | {"num_hidden_layers": 5})
    model = npu.models.load(path, max_seq_len=32)
    with npu.profile() as again:
        reference = npu.models.load(path, max_seq_len=32).reference()
    assert again.packed_bytes == 0
    assert len({layer.mlp.down.weight.dtype for layer in model.weights.layers}) == len(kinds)
    expected = reference.prefill(IDS[:3], all_logits=True)
    first = model.decode(IDS[0])
    with npu.profile() as steps:
        rest = [model.decode(token) for token in IDS[1:3]]
    assert (steps.dispatches, steps.configurations) == (2, 0)
    assert relative_error(np.array([first, *rest]), expected) < 0.03


def test_a_file_is_fetched_from_a_repository(tmp_path, monkeypatch):
    written(tmp_path / "a.gguf", split_max_tensors=8)
    asked = []

    def download(repository, name):
        asked.append(repository)
        return str(tmp_path / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert npu.models.load("owner/name:a-00002-of-00003.gguf").config.layers == 2
    assert asked == ["owner/name"] * 3


def test_a_scale_that_is_not_finite_is_named(tmp_path):
    path = written(tmp_path / "a.gguf", kinds=(TYPES.Q5_1,))
    gguf.GGUFReader(path, "r+").tensors[0].data[3, :2] = 0xFF
    with pytest.raises(npu.NpuError, match=r"embed_tokens\.weight: a scale is not finite"):
        npu.models.load(path)


def test_quantised_rows_are_put_in_the_order_of_rope(tmp_path):
    got = logits_of(written(tmp_path / "a.gguf", kinds=(TYPES.Q8_0,)))
    assert relative_error(got, logits_of(SMALL, seed=SEED)) < 0.05


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-4000], "truncated or damaged"),
        (lambda data: data[:90], "truncated or damaged"),
        (lambda data: b"", "truncated or damaged"),
        (lambda data: b"<html>" + data, "does not start with GGUF"),
        (lambda data: data[:8] + struct.pack("<Q", 2**40) + data[16:], "tensors, and the limit"),
        (lambda data: data.replace(struct.pack("<Q", 777), struct.pack("<Q", 2**50)), "a list has"),
        (lambda data: data.replace(b"llama", b"mamba"), 'architecture is "mamba"'),
        (
            lambda data: data.replace(b"blk.1.ffn_up", b"blk.2.ffn_up"),
            "lacks the tensor blk.1.ffn_up",
        ),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, damage, message):
    path = written(tmp_path / "a.gguf", edit=lambda writer: writer.add_array("list", [1] * 777))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(npu.NpuError, match=message):
        npu.models.load(path)


def test_an_unsupported_type_or_key_is_named(tmp_path):
    with pytest.raises(npu.NpuError, match="is MXFP4, which is not supported"):
        npu.models.load(written(tmp_path / "a.gguf", kinds=(TYPES.MXFP4,)))
    with pytest.raises(npu.NpuError, match=r"llama\.attention\.clamp_kqv"):
        npu.models.load(written(tmp_path / "b.gguf", edit=lambda w: w.add_clamp_kqv(8.0)))


def with_tokens(tmp_path, model, tokens, **more):
    def edit(writer):
        writer.add_tokenizer_model(model)
        writer.add_token_list(["<s>", *tokens])
        writer.add_token_types([gguf.TokenType.CONTROL, *[gguf.TokenType.NORMAL] * len(tokens)])
        writer.add_bos_token_id(0)
        writer.add_chat_template("{{ bos_token }}{{ messages[0].content }}")
        for name, value in more.items():
            getattr(writer, f"add_{name}")(value)

    return Tokenizer(written(tmp_path / "a.gguf", edit=edit))


def test_byte_level_tokens(tmp_path):
    tokens, merges = ["a", "b", "Ġ", "1", "ab", "Ġab", "11"], ["a b", "Ġ ab", "1 1"]
    tokenizer = with_tokens(tmp_path, "gpt2", tokens, tokenizer_pre="smollm", token_merges=merges)
    assert tokenizer.encode("ab ab11") == [5, 6, 4, 4]
    assert tokenizer.chat([{"role": "user", "content": "ba"}]) == [0, 2, 1]
    assert tokenizer.decode([0, 5, 6]) == "ab ab"
    with pytest.raises(npu.NpuError, match='pre is "other"'):
        with_tokens(tmp_path, "gpt2", tokens, tokenizer_pre="other", token_merges=merges)


def test_sentence_piece_tokens_join_by_their_scores(tmp_path):
    tokens, scores = ["▁", "a", "b", "▁a", "ab", "<0x21>"], [0.0, -1.0, -1.0, -1.0, -3.0, -2.0, 0.0]
    tokenizer = with_tokens(tmp_path, "llama", tokens, token_scores=scores)
    assert tokenizer.encode("ab a!") == [0, 1, 5, 4, 6]
    assert tokenizer.decode([0, 1, 5, 4, 6]) == "ab a!"
