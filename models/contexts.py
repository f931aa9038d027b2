"""Contexts that share a model: each is a list of tokens, and the pages that hold their keys."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from npuc.dialect.errors import NpuError
from npuc.dialect.locks import Lock
from npuc.dialect.rounding import ceil_div
from npuc.models.arguments import check_count, checked_tokens
from npuc.models.engine import Engine, Outputs, Span


class Pool:
    """A page is free unless a sequence that is still alive lists it."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.lock = engine, Lock()
        self.members: weakref.WeakSet[Context] = weakref.WeakSet()

    def free_pages(self, own: list[int], count: int) -> list[int]:
        """Where it can, a context stays in one sequence's share: adjacent pages are read faster."""
        setup, held = self.engine.setup, {page for each in self.members for page in each.pages}
        free = [page for page in range(setup.sequences * setup.pages_each) if page not in held]
        starts = [own[-1] + 1] if own else [page for page in free if page % setup.pages_each == 0]
        free.sort(key=lambda page: page < min(starts, default=0))
        if len(free) < count:
            raise NpuError(
                f"the KV cache is full: other sequences hold it, and it has room for "
                f"{setup.sequences}; reset one, or load the model with more `sequences`"
            )
        return free[:count]


class Context:
    """Whole pages may be shared with other contexts, and are then never written.

    A call that fails leaves the tokens as they were.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool, self.setup, self._vocabulary = (
            pool,
            pool.engine.setup,
            pool.engine.config.vocabulary,
        )
        self.tokens: list[int] = []
        self.pages: list[int] = []
        self.held = 0  # Tokens whose keys are in the pages. The others are computed when needed.
        with pool.lock:
            pool.members.add(self)

    def checked(self, ids: Any) -> list[int]:
        return checked_tokens(ids, self._vocabulary)

    def truncate(self, length: int) -> None:
        with self.pool.lock:
            check_count("length", length, 0, len(self.tokens))
            size, held = self.setup.page_size, min(self.held, int(length))
            others = (each for each in self.pool.members if each is not self)
            if held % size and any(self.pages[held // size] in each.pages for each in others):
                held -= held % size
            self.held = held
            del self.tokens[length:], self.pages[ceil_div(held, size) :]

    def common(self, tokens: Sequence[int]) -> int:
        """How many of these tokens, from the first on, it holds."""
        pairs = enumerate(zip(self.tokens[: self.held], tokens, strict=False))
        return next((n for n, (a, b) in pairs if a != b), min(self.held, len(tokens)))

    def reuse(self, tokens: Sequence[int]) -> int:
        """Becomes as long a prefix of these as needs no computing, and gives its length."""
        with self.pool.lock:
            self.truncate(self.common(tokens))
            size = self.setup.page_size
            best = max(self.pool.members, key=lambda each: each.common(tokens))
            if (whole := best.common(tokens) // size) * size > self.held:
                self.pages, self.held = best.pages[:whole], whole * size
            self.tokens = list(tokens[: self.held])
            return self.held

    def prefill(self, tokens: list[int], wanted: int) -> Outputs:
        with self.pool.lock, self._appending(tokens) as span:
            return self.pool.engine.prefill(span, wanted)

    @contextmanager
    def _appending(self, tokens: list[int]) -> Iterator[Span]:
        """The tokens join the context if nothing fails."""
        length, size = len(self.tokens), self.setup.page_size
        if length + len(tokens) > self.setup.max_seq_len:
            raise NpuError(
                f"the context has {length} tokens, so {len(tokens)} more go past "
                f"max_seq_len, which is {self.setup.max_seq_len}"
            )
        try:
            self.pages += self.pool.free_pages(
                self.pages, ceil_div(length + len(tokens), size) - len(self.pages)
            )
            if self.held < length:
                self.pool.engine.prefill(Span(self.tokens[self.held :], self.held, self.pages), 0)
                self.held = length
            yield Span(tokens, length, self.pages)
            self.tokens, self.held = self.tokens + tokens, length + len(tokens)
        finally:
            del self.pages[ceil_div(self.held, size) :]


def decode(contexts: Sequence[Context], tokens: Sequence[list[int]]) -> Outputs:
    """Appends as many tokens to each context, in one call."""
    with contexts[0].pool.lock, ExitStack() as stack:
        pairs = zip(contexts, tokens, strict=True)
        spans = [stack.enter_context(each._appending(own)) for each, own in pairs]
        return contexts[0].pool.engine.decode(spans)
