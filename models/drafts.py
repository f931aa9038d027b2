"""Guesses at the next tokens, which one pass over the weights then checks together."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npuc.models.contexts import Context, decode

DRAFTED = 3  # With the token before them, as many rows as a product takes at once.
MATCHES = (4, 3, 2)  # The lengths of a repeat that are looked for, in this order.

Drafter = Callable[[list[int]], list[int]]  # Gives DRAFTED tokens to follow these, or none.


def looked_up(tokens: list[int]) -> list[int]:
    """What came after the last tokens when they last occurred."""
    known = np.array(tokens)
    for size in (size for size in MATCHES if size < len(tokens)):
        found = np.flatnonzero((sliding_window_view(known[:-1], size) == known[-size:]).all(-1))
        if len(found):
            return [int(token) for token in np.resize(known[found[-1] + size :], DRAFTED)]
    return []


def by_model(context: Context) -> Drafter:
    """The greedy choices of another model, in this context of its own."""
    return partial(_greedy, context)


def _greedy(context: Context, tokens: list[int]) -> list[int]:
    if len(tokens) + DRAFTED > context.setup.max_seq_len:
        return []
    missing = tokens[context.reuse(tokens[:-1]) : -1]
    if len(missing) > DRAFTED:
        context.prefill(missing, 0)
    for token in missing if len(missing) <= DRAFTED else ():
        decode([context], [[token]])
    drafts = tokens[-1:]
    for _ in range(DRAFTED):
        drafts.append(int(decode([context], [drafts[-1:]]).greedy[0]))
    return drafts[1:]
