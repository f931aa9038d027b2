"""Temperature, top-k and top-p."""

from typing import Any

import numpy as np
import pytest

import npuc as npu
from npuc.models.sampling import Sampler

SHARES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
LOGITS = np.log(SHARES).astype(np.float32) + 30


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1.0}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"temperature": 1.0, "top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"temperature": 1.0, "min_p": 0.45}, [0, 0.4, 0, 0.25, 0.2]),
        ({"temperature": 1.0, "top_k": 99}, SHARES),
        ({"temperature": 1.0, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"temperature": 1.0, "top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(settings: Any, weights: Any) -> None:
    sampler, expected = Sampler(**settings, seed=0), np.array(weights) / sum(weights)
    tokens, probabilities = sampler.candidates(LOGITS)
    np.testing.assert_allclose(np.bincount(tokens, probabilities, 5), expected, atol=1e-5)
    drawn = np.bincount([sampler.draw(LOGITS) for _ in range(1000)], minlength=5)
    np.testing.assert_allclose(drawn / 1000, expected, atol=0.05)


@pytest.mark.parametrize(
    "setting",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 1.1}, {"seed": -1}],
    ids=str,
)
def test_a_bad_setting_is_named(setting: Any) -> None:
    with pytest.raises(npu.NpuError, match=next(iter(setting))):
        Sampler(**setting)


@pytest.mark.parametrize(
    ("settings", "prompt", "new", "token"),
    [
        ({"repetition_penalty": 1.5}, [0], [], 1),
        ({"repetition_penalty": 1.5, "logit_bias": {0: -5, 1: -5, 2: -5}}, [0], [], 1),
        ({"presence_penalty": 1.5}, [0], [], 0),
        ({"presence_penalty": 0.6}, [], [0, 0], 0),
        ({"frequency_penalty": 0.6}, [], [0, 0], 1),
        ({"logit_bias": {2: 5}}, [], [], 2),
    ],
)
def test_penalties_move_the_greedy_choice(settings, prompt, new, token):
    sampler = Sampler(**settings)
    assert not sampler.is_greedy
    assert sampler.draw(np.float32([2.5, 1.75, 0]), prompt, new) == token
