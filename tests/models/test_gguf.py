"""GGUF files that the tests write from seeded checkpoints."""

import struct

import gguf
import numpy as np
import pytest
from variants import IDS, SEED, SMALL, relative_error

import npuc as npu
from npuc.models import Checkpoint, Tokenizer

TYPES = gguf.GGMLQuantizationType
KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_theta": 1e6}
CASES = {
    "llama": {},
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "gemma2": {
        "model_type": "gemma2",
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 5,
    },
    "phi3": {"model_type": "phi3"},
}


def file_tensors(checkpoint, architecture):
    """Named and ordered as llama.cpp's converter does it."""
    config = checkpoint.config
    kind = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config.layers), {}
    for name in checkpoint.shapes:
        x = checkpoint.tensor(name).astype(np.float32)
        x += config.block.norm_offset * name.endswith("norm.weight")
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            x = x.reshape(-1, 2, config.head_size // 2, x.shape[-1]).swapaxes(1, 2).reshape(x.shape)
        if ".experts." in name:
            parts = name.split(".")
            name = (
                ".".join(parts[:5] + parts[6:])
                .removeprefix("model.")
                .replace("block_sparse_moe", "feed_forward")
            )
            name = names.get_name(name, [".weight"])
            x = np.concatenate([tensors.get(name, x[None][:0]), x[None]])
            tensors[name] = x
        else:
            tensors[names.get_name(name, [".weight"])] = x
    return tensors


def written(path, case="llama", kinds=(TYPES.F32,), edit=lambda writer: None, **settings):
    config, architecture = SMALL | CASES[case], case.replace("mixtral", "llama")
    writer = gguf.GGUFWriter(path, architecture, **settings)
    for key, name in KEYS.items():
        if name in config:
            writer.add_uint32(f"{architecture}.{key}", config[name])
    for number, (name, x) in enumerate(
        file_tensors(Checkpoint(config, SEED), architecture).items()
    ):
        kind = kinds[number % len(kinds)] if x.ndim > 1 else TYPES.F32
        writer.add_tensor(name, gguf.quantize(x, kind), raw_dtype=kind)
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
    np.testing.assert_array_equal(layer.qkv.weight.numpy(), qkv)
    for name in ("gate", "up"):
        weight = getattr(layer.mlp, name).weight
        np.testing.assert_array_equal(weight.numpy(), stored[f"blk.1.ffn_{name}.weight"])
    assert {layer.mlp.gate.weight.dtype, layer.mlp.up.weight.dtype} == {npu.q4_0, npu.q8_0}
    with pytest.raises(npu.NpuError, match="quantised already"):
        npu.models.load(path, "q4_0")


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
    with pytest.raises(npu.NpuError, match="is Q5_1, which is not supported"):
        npu.models.load(written(tmp_path / "a.gguf", kinds=(TYPES.Q5_1,)))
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
