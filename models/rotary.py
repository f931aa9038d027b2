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
    """f32 [positions, 2, 2, head_size / 2]: what each half of a head gives to each half.

    Stored as a matrix, the rotation is one elementwise step, with no halves to swap and join.
    """
    angles = np.outer(np.arange(positions), frequencies(rope, head_size))
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    return np.stack([np.stack([cos, sin], 1), np.stack([-sin, cos], 1)], 1)
