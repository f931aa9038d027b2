"""A GGUF file's metadata as a `Config`, whose `Block` has the file's names for the tensors."""

from dataclasses import replace
from typing import Any

import numpy as np

from npuc.models.config import Config, config_of
from npuc.models.families import Block
from npuc.models.gguf_file import GgufFile
from npuc.models.rotary import Rope
from npuc.models.settings import Settings

# Each architecture's family, and whether its RoPE pairs neighbours and not halves.
ARCHITECTURES = {
    "llama": ("llama", True),
    "qwen2": ("qwen2", False),
    "qwen3": ("qwen3", False),
    "qwen3moe": ("qwen3_moe", False),
    "gemma2": ("gemma2", False),
    "gemma3": ("gemma3_text", False),
    "phi3": ("phi3", False),
    "smollm3": ("smollm3", True),
    "granite": ("granite", True),
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# They are read below, or follow from the tensors' shapes. Any other key is refused.
_OTHER_KEYS = (
    *("vocab_size", "attention.value_length", "rope.dimension_count", "rope.scaling.finetuned"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"),
)
# The files of Gemma's 27B models do not say that they scale queries by the hidden size.
_WIDE_QUERY_LAYERS = {"gemma2": 46, "gemma3": 62}


def read_gguf_config(file: GgufFile) -> tuple[Config, bool]:
    """And whether the rows of queries and keys are in pairs."""
    file.keys.refuse_unless("general.architecture", tuple(ARCHITECTURES))
    if (architecture := file.keys.get("general.architecture")) is None:
        raise file.keys.error("general.architecture", "is missing")
    prefix, (family, in_pairs) = f"{architecture}.", ARCHITECTURES[architecture]
    own = {k.removeprefix(prefix): v for k, v in file.keys.values.items() if k.startswith(prefix)}
    keys = Settings(own, file.path, prefix)
    for name in own.keys() - _KEYS.keys() - {*_OTHER_KEYS}:
        keys.refuse_unless(name, ())
    heads, hidden = keys.count("attention.head_count"), keys.count("embedding_length")
    size = keys.count("attention.key_length", hidden // heads)
    given: dict[str, Any] = {
        "model_type": "mixtral" if family == "llama" and keys.get("expert_count") else family,
        "vocab_size": file.shapes.get("token_embd.weight", (1,))[0],
        "tie_word_embeddings": "output.weight" not in file.shapes,
        "head_dim": size,
        "num_key_value_heads": heads,
        "norm_topk_prob": True,
        "attention_bias": "blk.0.attn_output.bias" in file.shapes,
        "mlp_bias": "blk.0.ffn_down.bias" in file.shapes,
        "partial_rotary_factor": keys.count("rope.dimension_count", size) / size,
        **{name: keys.get(key) for key, name in _KEYS.items() if keys.get(key)},
    }
    if architecture in _WIDE_QUERY_LAYERS:
        wide = keys.count("block_count") == _WIDE_QUERY_LAYERS[architecture]
        given["query_pre_attn_scalar"] = hidden / heads if wide else size
    if keys.get("rope.scaling.type") not in (None, "none", "longrope"):
        kind, factor = keys.get("rope.scaling.type"), keys.get("rope.scaling.factor")
        given["rope_scaling"] = {"rope_type": kind, "factor": factor}
    config = config_of(Settings(given, file.path))
    ropes = tuple(_with_factors(rope, file, keys, size) for rope in config.ropes)
    block, others = _block(config.block), ropes * bool(config.layer_ropes)
    return replace(config, block=block, rope=ropes[0], layer_ropes=others), in_pairs


def _with_factors(rope: Rope, file: GgufFile, keys: Settings, size: int) -> Rope:
    found = {n: np.ravel(file.values(n)).tolist() for n in ROPE_TENSORS if n in file.shapes}
    tensors = Settings(found, file.path)
    always, short, long = (
        tensors.positives(name, rope.pairs(size)) if name in found and rope.share else ()
        for name in ROPE_TENSORS
    )
    rope = replace(rope, gain=rope.gain * keys.positive("rope.scaling.attn_factor", 1.0))
    if not long:
        return replace(rope, stretches=always or short or rope.stretches)
    trained = keys.count("rope.scaling.original_context_length")
    return replace(rope, stretches=short, long_stretches=long, trained=trained)


def _block(block: Block) -> Block:
    experts = "_exps.{}" if block.router else ""
    return Block(
        block.activation,
        norms_before=("attn_norm", "ffn_norm"),
        norms_after=("post_attention_norm", "post_ffw_norm")[: len(block.norms_after)],
        head_norms=("attn_q_norm", "attn_k_norm")[: len(block.head_norms)],
        qkv=("attn_q", "attn_k", "attn_v") if block.qkv[1:] else ("attn_qkv",),
        output="attn_output",
        gate_up=(f"ffn_gate{experts}", f"ffn_up{experts}")[-len(block.gate_up) :],
        down=f"ffn_down{experts}",
        router=block.router and "ffn_gate_inp",
    )
