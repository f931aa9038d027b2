"""The table of rotations that RoPE applies, a row for each position."""

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.models.config import Rope


def frequencies(rope: Rope, head_size: int) -> Array:
    """Radians per position, for each pair of a head's elements."""
    plain = rope.base ** (-np.arange(0, head_size, 2) / head_size)
    waves = 2 * np.pi / plain
    if rope.short_waves == rope.long_waves:
        kept = (waves < rope.short_waves).astype(np.float64)
    else:
        kept = (rope.long_waves / waves - 1) / (rope.long_waves / rope.short_waves - 1)
    kept = np.clip(kept, 0, 1)
    return np.asarray(plain * (kept + (1 - kept) / rope.factor))


def rotations(rope: Rope, head_size: int, positions: int) -> Array:
    """f32 [positions, 2, 2, 2, head_size / 2]: what each half of a head gives to each half.

    A position has two such matrices: the rotation of keys, and the identity for values. So both
    enter the cache in one elementwise step, with no halves to swap and join.
    """
    angles = np.outer(np.arange(positions), frequencies(rope, head_size))
    table = np.zeros((positions, 2, 2, 2, head_size // 2), np.float32)
    of_keys, of_values = table[:, 0], table[:, 1]
    of_keys[:, 0, 0] = of_keys[:, 1, 1] = np.cos(angles)
    of_keys[:, 0, 1], of_keys[:, 1, 0] = np.sin(angles), -np.sin(angles)
    of_values[:, 0, 0] = of_values[:, 1, 1] = 1
    return table
