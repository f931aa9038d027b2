"""What a checkpoint's `config.json` says about the mathematics of its decoder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npuc.dialect.errors import NpuError
from npuc.models.settings import Settings

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "granite": "GraniteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
}
MAX_LAYERS = 256

# Keys that change the mathematics in a way that the decoder lacks, and their harmless values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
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
_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")


@dataclass(frozen=True)
class Rope:
    """Wavelengths above `long_waves` are stretched by `factor`, and those below `short_waves` not.

    That is Llama 3's scaling. Linear scaling stretches them all.
    """

    base: float
    factor: float = 1.0
    short_waves: float = 0.0
    long_waves: float = 0.0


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

    @property
    def windows(self) -> tuple[int | None, ...]:
        return self.window if isinstance(self.window, tuple) else (self.window,) * self.layers


def read_config(folder: Path) -> Config:
    """Keys that are absent or null have the defaults that transformers gives them."""
    keys = Settings.read(folder / "config.json")
    family = _family(keys)
    granite = family.startswith("granite")
    for name, harmless in _UNSUPPORTED.items():
        keys.refuse_unless(name, harmless)
    if not granite:
        keys.refuse_unless("attention_multiplier", ())
        for name in _MULTIPLIERS:
            keys.refuse_unless(name, (1,))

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
    may_have_biases = family not in ("mistral", "ministral", "qwen2")
    attention_bias = may_have_biases and keys.flag("attention_bias", False)
    embedding, residual, logits = (keys.positive(name, 1.0) for name in _MULTIPLIERS)
    windows = _windows(keys, family)
    return Config(
        vocabulary=keys.count("vocab_size"),
        hidden=hidden,
        layers=keys.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        mlp=keys.count("intermediate_size"),
        experts=experts,
        experts_per_token=experts_per_token,
        eps=keys.positive("rms_norm_eps", 1e-6),
        rope=_rope(keys),
        window=windows[0] if len(set(windows)) == 1 else windows,
        tied=keys.flag("tie_word_embeddings", False),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=may_have_biases and not experts and keys.flag("mlp_bias", False),
        attention_scale=keys.positive("attention_multiplier", 1.0 if granite else head_size**-0.5),
        embedding_scale=embedding,
        residual_scale=residual,
        logit_scale=1 / logits,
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


def _experts(keys: Settings, family: str) -> tuple[int, int]:
    if family != "granitemoe":
        keys.refuse_unless("num_local_experts", (0,))
        return 0, 0
    experts, chosen = keys.count("num_local_experts", 8), keys.count("num_experts_per_tok", 2)
    if chosen > experts:
        raise keys.error("num_experts_per_tok", f"is {chosen}, but there are {experts} experts")
    return experts, chosen


def _windows(keys: Settings, family: str) -> tuple[int | None, ...]:
    """For each layer, how many keys a query sees, if that is limited."""
    layers, full = keys.count("num_hidden_layers"), _LAYER_TYPES[0]
    if family not in ("mistral", "ministral", "qwen2"):
        keys.refuse_unless("use_sliding_window", (False,))
        keys.refuse_unless("sliding_window", ())
        keys.refuse_unless("layer_types", ([full] * layers,))
        return (None,) * layers
    unlimited = "sliding_window" in keys and keys.get("sliding_window") is None
    first = 0
    if family == "qwen2":  # It names a window even when it uses none.
        unlimited = unlimited or not keys.flag("use_sliding_window", False)
        if not unlimited and keys.get("max_window_layers") != 0:
            first = keys.count("max_window_layers", 28)
    window = None if unlimited else keys.count("sliding_window", 4096)
    types = keys.get("layer_types")
    if types is None:
        return tuple(window if layer >= first else None for layer in range(layers))
    if (
        not isinstance(types, list)
        or len(types) != layers
        or any(t not in _LAYER_TYPES for t in types)
    ):
        raise keys.error("layer_types", f"must list {layers} of {' and '.join(_LAYER_TYPES)}")
    if window is None and any(kind != full for kind in types):
        raise keys.error("layer_types", "has a sliding layer, but no sliding_window is in use")
    return tuple(None if kind == full else window for kind in types)


def _rope(keys: Settings) -> Rope:
    """transformers 5 writes `rope_parameters`, where 4 wrote `rope_theta` and `rope_scaling`."""
    scaling = keys.section("rope_scaling" if keys.get("rope_scaling") else "rope_parameters")
    base = keys.section("rope_parameters").positive("rope_theta", keys.positive("rope_theta", 1e4))
    if keys.section("rope_parameters").get("rope_theta") and not scaling.get("rope_theta"):
        # Some versions of transformers then read that one, and some the outer one.
        keys.section("rope_parameters").refuse_unless(
            "rope_theta", (keys.positive("rope_theta", 1e4),)
        )
    base = scaling.positive("rope_theta", base)
    for by_layer in _LAYER_TYPES:
        scaling.refuse_unless(by_layer, ())
    scaling.refuse_unless("partial_rotary_factor", (1,))
    key = "rope_type" if scaling.get("rope_type") else "type"
    scaling.refuse_unless(key, ("default", "linear", "llama3"))
    if scaling.get(key) == "linear":
        return Rope(base, scaling.positive("factor"))
    if scaling.get(key) == "llama3":
        # transformers lets the one outside the section win.
        name = "original_max_position_embeddings"
        trained = keys.count(name, scaling.count(name, keys.count("max_position_embeddings", 2048)))
        low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
        if high < low:
            raise scaling.error("high_freq_factor", f"is {high}, below low_freq_factor")
        return Rope(base, scaling.positive("factor"), trained / high, trained / low)
    if scaling.get(key) is None:
        scaling.refuse_unless("factor", (1,))
    return Rope(base)
