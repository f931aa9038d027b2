"""Evens out the channels of keys and values, so that a few large ones do not take all the bits.

An int8 row has one scale, and a BFP16 block one exponent. Some checkpoints have channels a hundred
times the size of the others, most often through a bias. So each channel is moved to its centre and
divided by a power of two before it is stored. A softmax does not notice that all keys have moved,
the queries undo the keys' division, and the mixed values are scaled and moved back.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import npuc as npu
from npuc.dialect.dtypes import Array
from npuc.models.config import Config
from npuc.models.rotary import frequencies

OUTLIER = 6  # Times the median of a head's channels. Less costs no more than two or three bits.
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Balance:
    """A head's elements are cut into [2 halves, d / 2] where RoPE meets them."""

    gain: npu.Tensor  # [2, KV heads, 2, d / 2], of the keys and then of the values,
    offset: npu.Tensor  # added after it.
    query_gain: npu.Tensor  # [1, heads, 2, d / 2]
    mixed_gain: npu.Tensor  # [heads, 1, d]
    mixed_offset: npu.Tensor


def balance_of(
    config: Config,
    weight: Array,
    bias: Array | None,
    norm: Array,
    positions: int,
    head_norms: Sequence[Array] = (),
) -> Balance | None:
    """For the joined projections of a layer. None if it has no outliers."""
    size, group = config.head_size, config.heads // config.kv_heads
    pieces = np.split(weight, range(_ROWS_AT_ONCE, len(weight), _ROWS_AT_ONCE))
    # What a row gives for inputs of unit size, which is what the norm makes of them.
    sizes = np.concatenate([np.linalg.norm(p.astype(np.float32) * norm, axis=1) for p in pieces])
    cuts = [config.heads * size, (config.heads + config.kv_heads) * size]
    (q, k, v), (q_bias, k_bias, v_bias) = (
        [part.reshape(-1, 2, size // 2) for part in np.split(whole, cuts)]
        for whole in (sizes, np.zeros_like(sizes) if bias is None else bias)
    )
    if head_norms:  # After those, their own weights say how large a channel is.
        q, k = (
            np.broadcast_to(np.abs(w).reshape(2, -1), x.shape)
            for w, x in zip(head_norms, (q, k), strict=True)
        )
    if head_norms or config.score_cap is not None:  # A cap would notice keys that have moved.
        q_bias, k_bias = np.zeros_like(q), np.zeros_like(k)
    # A pair of channels turns as one complex number.
    angles = frequencies(config.rope, size, positions)
    mean_turn = np.exp(0.5j * angles * (positions - 1)) * np.sinc(angles * positions / (2 * np.pi))
    pair = k_bias[:, 0] + 1j * k_bias[:, 1]
    k_centre = np.stack([(pair * mean_turn).real, (pair * mean_turn).imag], 1)
    wandering = np.abs(pair) * np.sqrt(np.maximum(1 - np.abs(mean_turn) ** 2, 0))
    k_size = np.hypot(k.max(1), wandering)[:, None]
    q_size = np.hypot(q, q_bias).reshape(-1, 2 * group, size // 2).max(1, keepdims=True)
    k_excess, v_excess = _excess(k_size), _excess(v)
    shifted = (_excess(np.abs(c), by) > 1 for c, by in ((k_centre, k_size), (v_bias, v)))
    if not (any(each.any() for each in shifted) or k_excess.max() > 1 or v_excess.max() > 1):
        return None
    # Dividing a key's channel makes its query's share of the error larger, so the two meet halfway.
    q_share = np.clip(q_size / _median(q_size), 1 / k_excess, 1)
    k_spread = np.broadcast_to(_power_of_two(np.sqrt(k_excess / q_share)), k.shape)
    v_spread = _power_of_two(v_excess)
    gain = 1 / np.stack([k_spread, v_spread])
    tables = (
        gain,
        -np.stack([k_centre, v_bias]) * gain,
        k_spread.repeat(group, 0)[None],
        *(each.repeat(group, 0).reshape(-1, 1, size) for each in (v_spread, v_bias)),
    )
    return Balance(*(npu.to_device(table.astype(np.float32)) for table in tables))


def _median(sizes: Array) -> Array:
    return np.asarray(np.maximum(np.median(sizes, (1, 2), keepdims=True), 1e-30))


def _excess(sizes: Array, usual: Array | None = None) -> Array:
    """How many times its head's median each outlier is. It is 1 for the other channels."""
    ratio = sizes / _median(sizes if usual is None else usual)
    return np.where(ratio > OUTLIER, np.minimum(ratio, 2.0**20), 1.0)


def _power_of_two(x: Array) -> Array:
    return np.asarray(np.exp2(np.round(np.log2(x))))
