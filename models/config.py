"""What a checkpoint's `config.json` says about the mathematics of its decoder."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from npuc.dialect.errors import NpuError
from npuc.models.families import FAMILIES, Block, Family, rotates
from npuc.models.rotary import Rope, read_rope
from npuc.models.settings import Settings

ARCHITECTURES = {name: family.architecture for name, family in FAMILIES.items()}
MAX_LAYERS, MAX_EXPERTS = 256, 1024

# Keys that change the mathematics, and their harmless values. Others are refused, unless the family
# reads the key.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "attention_multiplier": (),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), (1,)),
    "query_pre_attn_scalar": (),
    "use_bidirectional_attention": (False,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "is_causal": (True,),
    "qk_layernorm": (False,),
    "use_qk_norm": (False,),
    "shared_intermediate_size": (0,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "no_rope_layers": (),
    "attention_chunk_size": (),
    "per_layer_config": ({},),
    "kv_sharing_modes": (),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
    "quantization": (),
    "quantization_config": (),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_ACTIVATIONS = {"silu": ("silu", "swish"), "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new")}
_NULL_MEANS_NONE = ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping")


@dataclass(frozen=True)
class Config:
    """A decoder of the Llama family. Without `experts`, its MLP is dense."""

    vocabulary: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    experts: int
    experts_per_token: int
    eps: float
    rope: Rope
    window: int | tuple[int | None, ...] | None  # The keys that a query sees; or those, by layer.
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    block: Block = field(default_factory=Block)
    layer_ropes: tuple[Rope, ...] = ()  # If they differ. `rope` is then the first layer's.
    score_cap: float | None = None
    logit_cap: float | None = None
    gates_sum_to_one: bool = True  # Those of the chosen experts, and not those of all.

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return self.layer_ropes or (self.rope,) * self.layers

    @property
    def distinct_ropes(self) -> tuple[Rope, ...]:
        return tuple(dict.fromkeys(self.ropes))

    @property
    def windows(self) -> tuple[int | None, ...]:
        return self.window if isinstance(self.window, tuple) else (self.window,) * self.layers


def read_config(folder: Path) -> Config:
    return config_of(Settings.read(folder / "config.json"))


def config_of(given: Settings) -> Config:
    """Keys that are absent or null have the defaults that transformers gives them."""
    family = FAMILIES[_family(given)]
    own = {k: v for k, v in given.values.items() if v is not None or k in _NULL_MEANS_NONE}
    keys = Settings({**family.defaults, **own}, given.source)
    for name in (name for name in _UNSUPPORTED if name not in family.reads):
        keys.refuse_unless(name, _UNSUPPORTED[name])
    activation = family.block.activation
    keys.refuse_unless(
        "hidden_act" if activation == "silu" else "hidden_activation", _ACTIVATIONS[activation]
    )

    def flag(name: str) -> bool:
        return name in family.reads and keys.flag(name, False)

    def cap(name: str) -> float | None:
        return None if keys.get(name) is None else keys.positive(name)

    if keys.count("num_hidden_layers") > MAX_LAYERS:
        raise keys.error("num_hidden_layers", f"can be at most {MAX_LAYERS}")
    hidden, heads = keys.count("hidden_size"), keys.count("num_attention_heads")
    kv_heads = keys.count("num_key_value_heads", heads)
    head_size = keys.count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise keys.error("num_key_value_heads", f"must divide the {heads} attention heads")
    if head_size % 2 or not head_size:
        raise keys.error("head_dim", f"must be even and positive for RoPE, not {head_size}")
    experts, experts_per_token = _experts(keys, family)
    windows = _windows(keys, family)
    ropes = _ropes(keys, family, head_size, windows)
    width = (
        "moe_intermediate_size" if "moe_intermediate_size" in family.reads else "intermediate_size"
    )
    query_scale = keys.positive("query_pre_attn_scalar", head_size) ** -0.5
    return Config(
        vocabulary=keys.count("vocab_size"),
        hidden=hidden,
        layers=keys.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        mlp=keys.count(width),
        experts=experts,
        experts_per_token=experts_per_token,
        eps=keys.positive("rms_norm_eps", 1e-6),
        rope=ropes[0],
        window=windows[0] if len(set(windows)) == 1 else windows,
        tied=keys.flag("tie_word_embeddings", False),
        qkv_bias=flag("attention_bias") or family.qkv_bias,
        output_bias=flag("attention_bias"),
        mlp_bias=flag("mlp_bias"),
        attention_scale=keys.positive("attention_multiplier", query_scale),
        embedding_scale=keys.positive("embedding_multiplier", 1.0)
        * (hidden**0.5 if family.scales_embedding else 1),
        residual_scale=keys.positive("residual_multiplier", 1.0),
        logit_scale=1 / keys.positive("logits_scaling", 1.0),
        block=family.block,
        layer_ropes=ropes if len(set(ropes)) > 1 else (),
        score_cap=cap("attn_logit_softcapping"),
        logit_cap=cap("final_logit_softcapping"),
        gates_sum_to_one=flag("norm_topk_prob") or "norm_topk_prob" not in family.reads,
    )


def read_end_tokens(folder: Path) -> frozenset[int]:
    """The tokens that end a text. `generation_config.json` knows best, if it is there."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.exists() and (tokens := Settings.read(path).integers("eos_token_id")):
            return frozenset(tokens)
    return frozenset()


def _family(keys: Settings) -> str:
    family, named = keys.get("model_type"), keys.get("architectures") or []
    named = named if isinstance(named, list) else [named]
    if family is None:
        if not named:
            raise keys.error("model_type", "is missing, and so is architectures")
        family = next((f for f, name in ARCHITECTURES.items() if name in named), "llama")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise NpuError(
            f"{keys.source}: model_type {family!r} is not supported; "
            f"npuc runs {', '.join(ARCHITECTURES)}"
        )
    for name in named:
        if str(name).lower() != ARCHITECTURES[family].lower():  # Old checkpoints spell it LLaMA.
            wanted = ARCHITECTURES[family]
            raise keys.error(
                "architectures", f"names {name!r}, which is not supported ({wanted} is)"
            )
    return family


def _experts(keys: Settings, family: Family) -> tuple[int, int]:
    if family.block.router is None:
        keys.refuse_unless("num_local_experts", (0,))
        return 0, 0
    experts, chosen = (
        keys.count("num_local_experts", keys.count("num_experts", 8)),
        keys.count("num_experts_per_tok", 2),
    )
    if experts > MAX_EXPERTS:
        raise keys.error("num_local_experts", f"can be at most {MAX_EXPERTS}")
    if chosen > experts:
        raise keys.error("num_experts_per_tok", f"is {chosen}, but there are {experts} experts")
    return experts, chosen


def _windows(keys: Settings, family: Family) -> tuple[int | None, ...]:
    """For each layer, how many keys a query sees, if that is limited."""
    layers, full = keys.count("num_hidden_layers"), _LAYER_TYPES[0]
    if family.slides is None:
        keys.refuse_unless("use_sliding_window", (False,))
        keys.refuse_unless("sliding_window", ())
        keys.refuse_unless("layer_types", ([full] * layers,))
        return (None,) * layers
    # Some families name a window even when they use none.
    unused = "use_sliding_window" in family.reads and not keys.flag("use_sliding_window", False)
    window = None if unused or keys.get("sliding_window") is None else keys.count("sliding_window")
    types = keys.get("layer_types")
    if types is None:
        return tuple(
            window if window and family.slides(keys, layer) else None for layer in range(layers)
        )
    if (
        not isinstance(types, list)
        or len(types) != layers
        or any(t not in _LAYER_TYPES for t in types)
    ):
        raise keys.error("layer_types", f"must list {layers} of {' and '.join(_LAYER_TYPES)}")
    if window is None and any(kind != full for kind in types):
        raise keys.error("layer_types", "has a sliding layer, but no sliding_window is in use")
    return tuple(None if kind == full else window for kind in types)


def _ropes(
    keys: Settings, family: Family, head_size: int, windows: tuple[int | None, ...]
) -> tuple[Rope, ...]:
    partial = "partial_rotary_factor" in family.reads
    if "rope_local_base_freq" not in family.reads:
        rope, skips = read_rope(keys, head_size, partial), "no_rope_layers" in family.reads
        none = replace(rope, share=0.0)
        return tuple(none if skips and not rotates(keys, n) else rope for n in range(len(windows)))
    if keys.get("sliding_window") is None:
        raise keys.error("sliding_window", "must be a positive integer, not null")
    by_type = keys.section("rope_parameters")
    local = {"rope_theta": keys.positive("rope_local_base_freq", 1e4), "rope_scaling": None}
    full, sliding = (
        read_rope(
            Settings({**keys.values, **changes, "rope_parameters": by_type.get(kind)}, keys.source),
            head_size,
            partial,
        )
        for kind, changes in zip(_LAYER_TYPES, ({}, local), strict=True)
    )
    for name in by_type.values.keys() - {*_LAYER_TYPES}:
        by_type.refuse_unless(name, ())
    return tuple(full if window is None else sliding for window in windows)
