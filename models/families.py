"""The families of decoders, as data. A new one of this kind is one entry of `FAMILIES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from npuc.models.settings import Settings


@dataclass(frozen=True)
class Block:
    """What a layer computes, and the names that its tensors have within it.

    Where a tuple of names has one, that tensor holds all the parts, one above the other. `{}`
    stands for an expert's number, and without it a tensor holds all the experts.
    """

    activation: Literal["silu", "gelu_tanh"] = "silu"
    norm_offset: float = 0.0  # It is added to the weights of every norm.
    norms_before: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    norms_after: tuple[str, ...] = ()  # Of the results of attention and of the MLP.
    head_norms: tuple[str, ...] = ()  # Of each query and each key.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    router: str | None = None


@dataclass(frozen=True)
class Family:
    """`reads` are the optional keys of `config.json` that it honours, and `defaults` transformers'.

    `slides` says whether a layer has a window, where `layer_types` does not.
    """

    architecture: str
    block: Block = field(default_factory=Block)
    reads: frozenset[str] = frozenset()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    slides: Callable[[Settings, int], bool] | None = None
    qkv_bias: bool = False
    scales_embedding: bool = False  # By the root of the hidden size.


def _keys(*names: str) -> frozenset[str]:
    return frozenset(name for each in names for name in each.split())


def _always(keys: Settings, layer: int) -> bool:
    return True


def _late(keys: Settings, layer: int) -> bool:
    return keys.get("max_window_layers") == 0 or layer >= keys.count("max_window_layers", 28)


def _between_full_ones(keys: Settings, layer: int) -> bool:
    return (layer + 1) % keys.count("sliding_window_pattern") != 0


def _without_rope(keys: Settings, layer: int) -> bool:
    return not rotates(keys, layer)


def rotates(keys: Settings, layer: int) -> bool:
    """Whether a layer has RoPE, in a family where some have none."""
    if keys.get("no_rope_layers") is None:
        return (layer + 1) % keys.count("no_rope_layer_interval", 4) != 0
    flags, layers = keys.integers("no_rope_layers"), keys.count("num_hidden_layers")
    if len(flags) < layers:
        raise keys.error("no_rope_layers", f"must have an entry for each of the {layers} layers")
    return bool(flags[layer])


_BIASES, _SWITCH = "attention_bias mlp_bias", "use_sliding_window"
_MULTIPLIERS = "attention_multiplier embedding_multiplier residual_multiplier logits_scaling"
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_WINDOW = {"sliding_window": 4096}
_GEMMA = Block(
    "gelu_tanh",
    norm_offset=1.0,
    norms_before=("input_layernorm", "pre_feedforward_layernorm"),
    norms_after=("post_attention_layernorm", "post_feedforward_layernorm"),
)
_GEMMA_KEYS = "attention_bias query_pre_attn_scalar final_logit_softcapping"
_GEMMA_DEFAULTS = {
    **_WINDOW,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "tie_word_embeddings": True,
}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", reads=_keys(_BIASES)),
    "mistral": Family("MistralForCausalLM", defaults=_WINDOW, slides=_always),
    "ministral": Family("MinistralForCausalLM", defaults=_WINDOW, slides=_always),
    "mixtral": Family(
        "MixtralForCausalLM",
        Block(
            gate_up=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
            down="block_sparse_moe.experts.{}.w2",
            router="block_sparse_moe.gate",
        ),
        defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8},
        slides=_always,
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM", reads=_keys(_SWITCH), defaults=_WINDOW, slides=_late, qkv_bias=True
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        Block(head_norms=_HEAD_NORMS),
        _keys(_SWITCH, "attention_bias"),
        {**_WINDOW, "head_dim": 128},
        _late,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        Block(
            head_norms=_HEAD_NORMS,
            gate_up=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
            down="mlp.experts.{}.down_proj",
            router="mlp.gate",
        ),
        _keys(_SWITCH, "attention_bias norm_topk_prob moe_intermediate_size"),
        {
            **_WINDOW,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
        _always,
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA,
        _keys(_GEMMA_KEYS, "attn_logit_softcapping"),
        {**_GEMMA_DEFAULTS, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        lambda keys, layer: layer % 2 == 0,
        scales_embedding=True,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        replace(_GEMMA, head_norms=_HEAD_NORMS),
        _keys(_GEMMA_KEYS, "rope_local_base_freq"),
        {**_GEMMA_DEFAULTS, "rope_theta": 1e6, "sliding_window_pattern": 6},
        _between_full_ones,
        scales_embedding=True,
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        Block(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",)),
        _keys("partial_rotary_factor"),
        {
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
        },
        _always,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        reads=_keys(_BIASES, _SWITCH, "no_rope_layers"),
        defaults={"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True},
        slides=_without_rope,
    ),
    "granite": Family(
        "GraniteForCausalLM",
        reads=_keys(_BIASES, _MULTIPLIERS),
        defaults={"attention_multiplier": 1.0},
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        Block(
            gate_up=("block_sparse_moe.input_linear",),
            down="block_sparse_moe.output_linear",
            router="block_sparse_moe.router.layer",
        ),
        _keys("attention_bias", _MULTIPLIERS),
        {"attention_multiplier": 1.0},
    ),
}
