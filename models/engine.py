"""Calls the decoder's kernels, on weights and a KV cache that all of a model's sequences share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import npuc as npu
from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.rounding import ceil_div
from npuc.models import decoder
from npuc.models.cache import PAGE, empty_cache
from npuc.models.config import Config
from npuc.models.weights import Weights

# `compile` prepares each short chunk, and the decode steps, up to here. Further on, the waves of
# one more attention are nothing beside the tokens before it.
PREPARED_POSITIONS = 2048


@dataclass(frozen=True)
class Setup:
    """How a model runs. `options` are those of `npu.options`."""

    max_seq_len: int
    prefill_chunk: int
    kv_cache: str
    end_tokens: frozenset[int]
    options: Mapping[str, Any]
    interpreted: bool = False
    sequences: int = 1

    @property
    def page_size(self) -> int:
        """The cache of a single sequence is one page, and needs no table."""
        return PAGE if self.sequences > 1 else self.max_seq_len

    @property
    def pages_each(self) -> int:
        return ceil_div(self.max_seq_len, self.page_size)

    @property
    def cache_rows(self) -> int:
        return self.sequences * self.pages_each * self.page_size


class Span(NamedTuple):
    """Tokens from a position on, of the sequence that has these pages."""

    tokens: list[int]
    position: int
    pages: list[int]


class Outputs(NamedTuple):
    """A row of f32 logits for each token that was asked about, and the device's greedy choices."""

    logits: Array
    greedy: Array


class Engine:
    def __init__(self, config: Config, weights: Weights, setup: Setup) -> None:
        self.config, self.weights, self.setup = config, weights, setup
        with npu.options(**setup.options):
            self._caches = [
                empty_cache(config, setup.cache_rows, setup.kv_cache) for _ in weights.layers
            ]
        self._shared = config, weights, self._caches

    def prefill(self, span: Span, wanted: int) -> Outputs:
        """The outputs of the last `wanted` tokens."""
        size, parts = self.setup.prefill_chunk, []
        with self._writing([span]):
            for start in range(0, len(span.tokens), size):
                own, at = span.tokens[start : start + size], span.position + start
                rows = max(0, min(len(own), wanted - len(span.tokens[start + size :])))
                padding = min(n for n in self._chunk_sizes(at) if n >= len(own)) - len(own)
                chunk = np.array(own + own[-1:] * padding, np.int32)
                table = self._table(span.pages)
                parts.append(self._run(decoder.prefill_chunk, chunk, at, rows, padding, *table))
        return Outputs(*map(np.concatenate, zip(*parts, strict=True)))

    def decode(self, spans: Sequence[Span]) -> Outputs:
        """The outputs of every token, in one call. The spans have one length."""
        with self._writing(spans):
            return self._run(*self._decoding(spans))

    def versions(self, position: int) -> list[tuple[str, npu.Kernel, tuple[Any, ...]]]:
        room = min(self.setup.prefill_chunk, self.setup.max_seq_len - position)
        table = self._table([0])
        prompt = np.zeros(room, np.int32), position, 1, *((0, *table) if table else ())
        calls = {
            "prefill": (decoder.prefill_chunk, *prompt),
            "decode": self._decoding([Span([0], position, [0])]),
        }
        return [(name, kernel, (*self._shared, *rest)) for name, (kernel, *rest) in calls.items()]

    def prepare(self, prefill: npu.Executable, decode: npu.Executable) -> None:
        """The first positions come last, so that their streams are the ones that are kept."""
        capacity, table = self.setup.max_seq_len, self._table(list(range(self.setup.pages_each)))
        chunk, counts = self.setup.prefill_chunk, decoder.prompt_key_counts(capacity)
        longer = {ceil_div(count, chunk) * chunk for count in counts}  # They attend to more keys.
        for position in reversed(range(0, capacity, chunk)):
            sizes = self._chunk_sizes(position)
            every = position < PREPARED_POSITIONS or position in longer
            for size in sizes if every else sizes[-1:]:
                tokens = np.zeros(size, np.int32)
                for rows in (1, 0) if every and size == chunk else (1,):  # 0 if more chunks follow.
                    prefill.prepare(*self._shared, tokens, position, rows, 0, *table)
        for position in reversed(range(0, min(capacity, PREPARED_POSITIONS), decoder.KEY_BLOCK)):
            decode.prepare(*self._shared, 0, position, *table)

    def compile_batches(self) -> None:
        for count in range(2, self.setup.sequences + 1):
            kernel, *rest = self._decoding([Span([0], 0, [page]) for page in range(count)])
            with npu.options(**self.setup.options):
                kernel.compile(*self._shared, *rest).prepare(*self._shared, *rest)

    def _decoding(self, spans: Sequence[Span]) -> tuple[Any, ...]:
        (first, *others), tables = spans, [self._table(span.pages) for span in spans]
        if not others and len(first.tokens) == 1:
            return decoder.decode_step, first.tokens[0], first.position, *tables[0]
        tokens = np.array([span.tokens for span in spans], np.int32)
        positions = np.array([span.position for span in spans], np.int32)
        return decoder.decode_rows, tokens, positions, *map(np.stack, zip(*tables, strict=True))

    def _table(self, pages: list[int]) -> tuple[Array, ...]:
        """The kernels' last argument, if they take it. Pages past the context are masked."""
        each, last = self.setup.pages_each, self.setup.sequences * self.setup.pages_each - 1
        whole = pages + [min(pages[-1] + n + 1, last) for n in range(each - len(pages))]
        return (np.array(whole, np.int32),) if self.setup.sequences > 1 else ()

    def _chunk_sizes(self, position: int) -> list[int]:
        """A chunk is padded to one of these, so that few plans serve all prompts."""
        most = min(self.setup.prefill_chunk, self.setup.max_seq_len - position)
        doubling = (size << n for n in range(most.bit_length()) for size in (32, 48))
        return [size for size in (1, 8, 16, *doubling) if size < most] + [most]

    def _run(self, kernel: npu.Kernel, *arguments: Any) -> Outputs:
        run = kernel.reference if self.setup.interpreted else kernel
        with npu.options(**self.setup.options):
            logits, greedy = run(*self._shared, *arguments)
        if not all(np.isfinite(row[best]) for row, best in zip(logits, greedy, strict=True)):
            raise NpuError("the logits are not finite; look for NaN or infinity in the weights")
        return Outputs(logits, greedy)

    @contextmanager
    def _writing(self, spans: Sequence[Span]) -> Iterator[None]:
        try:
            yield
        except BaseException:  # Ctrl-C too can leave anything in the rows being written.
            size = self.setup.page_size
            rows = [
                np.add.outer(np.multiply(s.pages, size), range(size)).ravel()[s.position :]
                for s in spans
            ]
            for cache in self._caches:
                cache.clear(np.concatenate(rows))
            raise
