"""Draws the next token from logits, on the host."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError

_WHOLE = (int, np.integer)
_REAL = (*_WHOLE, float, np.floating)
_NO_PENALTIES = (1, 0, 0)


class Sampler:
    """Applies biases and penalties, the temperature, top-k, top-p and min-p, in this order.

    `repetition_penalty` is transformers', and counts the prompt too. The other two penalties are
    OpenAI's, and count only new tokens.
    """

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        *,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
    ) -> None:
        self._bias = dict(logit_bias or {})
        for name, value, low, high in (
            ("min_p", min_p, 0, 1),
            ("repetition_penalty", repetition_penalty, 0.01, 100),
            ("presence_penalty", presence_penalty, -2, 2),
            ("frequency_penalty", frequency_penalty, -2, 2),
            *(("a logit_bias", bias, -100, 100) for bias in self._bias.values()),
        ):
            if not isinstance(value, _REAL) or not low <= value <= high:
                raise NpuError(f"{name} must be a number from {low} to {high}, not {value!r:.60}")
        self._min_p, self._penalties = (
            min_p,
            (repetition_penalty, presence_penalty, frequency_penalty),
        )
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
        return self._temperature == 0 and self._penalties == _NO_PENALTIES and not self._bias

    def check_vocabulary(self, size: int) -> None:
        for token in self._bias:
            if not isinstance(token, _WHOLE) or not 0 <= token < size:
                raise NpuError(f"logit_bias has {token!r:.60}, which is no token id below {size}")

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
        kept = weights >= self._min_p
        return tokens[kept], weights[kept] / weights[kept].sum()

    def draw(self, logits: Array, prompt: Sequence[int] = (), new: Sequence[int] = ()) -> int:
        if self._penalties != _NO_PENALTIES or self._bias:
            logits = self._adjusted(logits, prompt, new)
        if self._temperature == 0:
            return int(logits.argmax())
        tokens, probabilities = self.candidates(logits)
        return int(self._generator.choice(tokens, p=probabilities))

    def _adjusted(self, logits: Array, prompt: Sequence[int], new: Sequence[int]) -> Array:
        (repetition, presence, frequency), logits = self._penalties, logits.copy()
        logits[list(self._bias)] += list(self._bias.values())
        seen = list({*prompt, *new})
        logits[seen] *= np.where(logits[seen] < 0, repetition, 1 / repetition)
        tokens, counts = np.unique(np.array(new, int), return_counts=True)
        logits[tokens] -= presence + frequency * counts
        return logits
