"""RoPE: its settings, and the table of rotations that it applies, a row for each position."""

import math
from dataclasses import dataclass, replace

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.models.settings import Settings

_TRAINED = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    """Wavelengths above `long_waves` are stretched by `factor`, and those below `short_waves` not.

    That is Llama 3's scaling. Linear scaling stretches them all. YaRN and LongRoPE give
    `stretches`, one for each pair, and a `gain`. LongRoPE has others for a context of more than
    `trained`.
    """

    base: float
    factor: float = 1.0
    short_waves: float = 0.0
    long_waves: float = 0.0
    share: float = 1.0  # Of a head's elements, the first so many turn.
    stretches: tuple[float, ...] = ()
    long_stretches: tuple[float, ...] = ()
    trained: int = 0
    gain: float = 1.0

    def pairs(self, head_size: int) -> int:
        return int(head_size * self.share) // 2


def read_rope(keys: Settings, head_size: int, partial: bool) -> Rope:
    """transformers 5 writes `rope_parameters`, where 4 wrote `rope_theta` and `rope_scaling`."""
    parameters, outer = keys.section("rope_parameters"), keys.positive("rope_theta", 1e4)
    scaling = keys.section("rope_scaling") if keys.get("rope_scaling") else parameters
    if parameters.get("rope_theta") and not scaling.get("rope_theta"):
        # Some versions of transformers then read that one, and some the outer one.
        parameters.refuse_unless("rope_theta", (outer,))
    for by_layer in ("full_attention", "sliding_attention"):
        scaling.refuse_unless(by_layer, ())
    name = "partial_rotary_factor"
    rope = Rope(
        scaling.positive("rope_theta", outer),
        share=scaling.positive(name, keys.positive(name, 1.0)),
    )
    if not partial:
        scaling.refuse_unless(name, (1,))
    if rope.share > 1 or int(head_size * rope.share) % 2:
        raise keys.error(name, f"must leave an even number of a head's {head_size} elements")
    key = "rope_type" if scaling.get("rope_type") else "type"
    scaling.refuse_unless(key, ("default", "linear", "llama3", "yarn", "longrope", "su"))
    kind = scaling.get(key)
    if kind is None:
        scaling.refuse_unless("factor", (1,))
    if kind in (None, "default"):
        return rope
    if kind == "linear":
        return replace(rope, factor=scaling.positive("factor"))
    # transformers lets the one outside the section win.
    longest = keys.count("max_position_embeddings", 2048)
    trained = keys.count(_TRAINED, scaling.count(_TRAINED, longest))
    if kind == "llama3":
        low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
        if high < low:
            raise scaling.error("high_freq_factor", f"is {high}, below low_freq_factor")
        factor = scaling.positive("factor")
        return replace(rope, factor=factor, short_waves=trained / high, long_waves=trained / low)
    factor, pairs = scaling.positive("factor", longest / trained), rope.pairs(head_size)
    if kind == "yarn" and not partial:  # Phi's early checkpoints mean LongRoPE by it.
        return _yarn(rope, scaling, factor, trained, pairs)
    short, long = (scaling.positives(f"{each}_factor", pairs) for each in ("short", "long"))
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    gain = scaling.positive("attention_factor", gain)
    return replace(rope, stretches=short, long_stretches=long, trained=trained, gain=gain)


def _yarn(rope: Rope, scaling: Settings, factor: float, trained: int, pairs: int) -> Rope:
    """Pairs that turn often within the trained length stay, and those that turn rarely stretch."""
    if rope.base <= 1:
        raise scaling.error("rope_theta", "must be above 1 for YaRN")
    turns = scaling.positive("beta_fast", 32), scaling.positive("beta_slow", 1)
    first, last = (pairs * math.log(trained / (2 * math.pi * n), rope.base) for n in turns)
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    usual = gain(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        usual = gain(scaling.positive("mscale")) / gain(scaling.positive("mscale_all_dim"))
    stretches = tuple((1 / (1 - ramp + ramp / factor)).tolist())
    return replace(rope, stretches=stretches, gain=scaling.positive("attention_factor", usual))


def frequencies(rope: Rope, head_size: int, positions: int = 0) -> Array:
    """Radians per position, for each pair of a head's elements, in a context of this capacity."""
    pairs = rope.pairs(head_size)
    plain = rope.base ** (-np.arange(pairs) / max(pairs, 1))
    waves = 2 * np.pi / plain
    if rope.short_waves == rope.long_waves:
        kept = (waves < rope.short_waves).astype(np.float64)
    else:
        kept = (rope.long_waves / waves - 1) / (rope.long_waves / rope.short_waves - 1)
    kept = np.clip(kept, 0, 1)
    stretches = rope.long_stretches if 0 < rope.trained < positions else rope.stretches
    turning = plain * (kept + (1 - kept) / rope.factor) / (stretches[:pairs] or 1)
    return np.pad(turning, (0, head_size // 2 - pairs))


def head_order(rope: Rope, head_size: int) -> Array:
    """An order of a head's elements in which those that turn together lie half a head apart."""
    turning, still = np.split(np.arange(head_size), [2 * rope.pairs(head_size)])
    return np.concatenate(
        [turning.reshape(2, turning.size // 2), still.reshape(2, still.size // 2)], 1
    ).ravel()


def rotations(rope: Rope, head_size: int, positions: int) -> Array:
    """f32 [positions, 2, 2, 2, head_size / 2]: what each half of a head gives to each half.

    A position has two such matrices: the rotation of keys, and the identity for values. So both
    enter the cache in one elementwise step, with no halves to swap and join.
    """
    angles = np.outer(np.arange(positions), frequencies(rope, head_size, positions))
    table = np.zeros((positions, 2, 2, 2, head_size // 2), np.float32)
    of_keys, of_values = table[:, 0], table[:, 1]
    of_keys[:, 0, 0] = of_keys[:, 1, 1] = np.cos(angles)
    of_keys[:, 0, 1], of_keys[:, 1, 0] = np.sin(angles), -np.sin(angles)
    of_keys[..., : rope.pairs(head_size)] *= rope.gain
    of_values[:, 0, 0] = of_values[:, 1, 1] = 1
    return table
