"""One answer in the making, a step at a time."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.models.arguments import check_count
from npuc.models.contexts import Context, decode
from npuc.models.drafts import Drafter
from npuc.models.engine import Setup
from npuc.models.sampling import Sampler


class Choice(NamedTuple):
    """Log-probabilities are the model's own, before any temperature or penalty."""

    token: int
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()  # Tokens with their log-probabilities.


class Generation:
    """`begin` gives it a context. The last token chosen is not yet in that."""

    def __init__(
        self,
        setup: Setup,
        prompt: list[int],
        max_new_tokens: int,
        sampler: Sampler,
        stop: Collection[int] | None = None,
        logprobs: int | None = None,
    ) -> None:
        check_count("max_new_tokens", max_new_tokens, 0, 2**63)
        if logprobs is not None:
            check_count("logprobs", logprobs, 0, 2**31)
        if len(prompt) + max(max_new_tokens - 1, 0) > setup.max_seq_len:
            raise NpuError(
                f"a prompt of {len(prompt)} tokens and {max_new_tokens} new ones go past "
                f"max_seq_len, which is {setup.max_seq_len}"
            )
        stop = setup.end_tokens if stop is None else stop
        if not isinstance(stop, Collection) or not all(isinstance(t, Integral) for t in stop):
            raise NpuError(f"stop must be a collection of token ids, not {stop!r:.60}")
        self.prompt, self.stop = prompt, stop
        self.tokens: list[int] = []
        self.cached = 0  # Tokens of the prompt that needed no computing.
        self._count, self._sampler, self._logprobs = max_new_tokens, sampler, logprobs

    @property
    def has_stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.stop

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.tokens) == self._count

    def begin(self, context: Context, reuse: bool) -> None:
        self.context = context
        self.cached = context.reuse(self.prompt[:-1] if reuse else [])

    def step(self, drafter: Drafter | None = None) -> list[Choice]:
        """Reads a chunk of the prompt, or the last token with its drafts.

        A draft only says which logits to compute ahead. Every token is chosen as it would be
        without, and the rows after one that differs from its draft are dropped.
        """
        context, length = self.context, len(self.context.tokens)
        if not self.tokens:
            end = length + context.setup.prefill_chunk
            outputs = context.prefill(self.prompt[length:end], int(end >= len(self.prompt)))
            return list(map(self._chosen, *outputs))
        drafts = [] if drafter is None else drafter(self.prompt + self.tokens)
        drafts *= length + len(drafts) < context.setup.max_seq_len
        choices: list[Choice] = []
        try:
            outputs = decode([context], [self.tokens[-1:] + drafts])
            for logits, greedy, draft in zip(*outputs, [*drafts, None], strict=True):
                choices.append(self._chosen(logits, greedy))
                if self.is_done or self.tokens[-1] != draft:
                    break
        finally:
            context.truncate(length + len(choices))
        return choices

    @staticmethod
    def step_together(generations: Sequence["Generation"]) -> list[Choice]:
        """One more token for each of several that are past their prompts."""
        outputs = decode([g.context for g in generations], [g.tokens[-1:] for g in generations])
        return list(map(Generation._chosen, generations, *outputs))

    def _chosen(self, logits: Array, greedy: int) -> Choice:
        sampler = self._sampler
        token = int(greedy) if sampler.is_greedy else sampler.draw(logits, self.prompt, self.tokens)
        self.tokens.append(token)
        if self._logprobs is None:
            return Choice(token)
        gaps = logits.astype(np.float64) - logits.max()
        logs = gaps - np.log(np.exp(gaps).sum())
        best = np.argsort(-logs, kind="stable")[: self._logprobs] if self._logprobs else ()
        return Choice(token, float(logs[token]), tuple((int(n), float(logs[n])) for n in best))
