"""Draws the next token from logits, on the host."""

import math

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError

_WHOLE = (int, np.integer)
_REAL = (*_WHOLE, float, np.floating)


class Sampler:
    """Applies the temperature, then top-k, then top-p, in the order that transformers does."""

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> None:
        if not isinstance(temperature, _REAL) or not 0 <= temperature < math.inf:
            raise NpuError(f"temperature must be a number from 0 up, not {temperature!r}")
        if top_k is not None and (not isinstance(top_k, _WHOLE) or top_k < 1):
            raise NpuError(f"top_k must be a positive integer, not {top_k!r}")
        if not isinstance(top_p, _REAL) or not 0 < top_p <= 1:
            raise NpuError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and (not isinstance(seed, _WHOLE) or seed < 0):
            raise NpuError(f"seed must be an integer from 0 up, not {seed!r}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._generator = np.random.default_rng(seed)

    @property
    def is_greedy(self) -> bool:
        """Then the device's own choice serves, and nothing is drawn."""
        return self._temperature == 0

    def candidates(self, logits: Array) -> tuple[Array, Array]:
        """The tokens that may be drawn, and their probabilities."""
        tokens = np.arange(len(logits))
        if self._top_k is not None or self._top_p < 1:
            tokens = np.argsort(-logits, kind="stable")[: self._top_k]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self._temperature)
        if self._top_p < 1:
            count = np.searchsorted(np.cumsum(weights), self._top_p * weights.sum()) + 1
            tokens, weights = tokens[:count], weights[:count]
        return tokens, weights / weights.sum()

    def draw(self, logits: Array) -> int:
        tokens, probabilities = self.candidates(logits)
        return int(self._generator.choice(tokens, p=probabilities))
