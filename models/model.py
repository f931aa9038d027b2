"""A language model with its context: what `npu.models.load` gives."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

import npuc as npu
from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.locks import Lock
from npuc.models import decoder
from npuc.models.cache import CACHE_FORMATS, cache_tensors, empty_cache
from npuc.models.checkpoint import Checkpoint
from npuc.models.config import Config
from npuc.models.gguf_checkpoint import GgufCheckpoint
from npuc.models.hub import Source, gguf_path
from npuc.models.sampling import Sampler
from npuc.models.weights import WEIGHT_FORMATS, Packer, Progress, Weights

MAX_POSITIONS = 1 << 20
# `compile` prepares each short chunk, and the decode steps, up to here. Further on, the waves of
# one more attention are nothing beside the tokens before it.
PREPARED_POSITIONS = 2048

Tokens = Sequence[int] | Array


@dataclass(frozen=True)
class Setup:
    """How a model runs. `options` are those of `npu.options`."""

    max_seq_len: int
    prefill_chunk: int
    kv_cache: str
    end_tokens: frozenset[int]
    options: Mapping[str, Any]
    interpreted: bool = False


def load(
    name_or_folder: Source | Mapping[str, Any],
    weights: str = "bf16",
    max_seq_len: int = 2048,
    prefill_chunk: int = 256,
    seed: int | None = None,
    *,
    kv_cache: str = "bf16",
    progress: Progress | None = None,
    **options: Any,
) -> "Model":
    """A decoder from a folder, a GGUF file or a Hugging Face name, with its weights on the device.

    With a `seed`, only `config.json` is needed, or its contents as a dict, and the weights are
    drawn.
    """
    _check_choice("weights", weights, WEIGHT_FORMATS)
    _check_choice("kv_cache", kv_cache, CACHE_FORMATS)
    _check_count("max_seq_len", max_seq_len, 1, MAX_POSITIONS)
    _check_count("prefill_chunk", prefill_chunk, 1, MAX_POSITIONS)
    with npu.options(**options):
        checkpoint = _checkpoint(name_or_folder, seed)
        caches = cache_tensors(checkpoint.config, max_seq_len, kv_cache) * checkpoint.config.layers
        balanced = kv_cache == "int8" or options.get("precision") == "fast"
        packed = Packer(checkpoint, weights, progress).pack(max_seq_len, caches, balanced)
    setup = Setup(int(max_seq_len), int(prefill_chunk), kv_cache, checkpoint.end_tokens, options)
    return Model(checkpoint.config, packed, setup)


def _checkpoint(source: Source | Mapping[str, Any], seed: int | None) -> Checkpoint:
    if (path := gguf_path(source)) is None:
        return Checkpoint(source, seed)
    if seed is not None:
        raise NpuError("a GGUF file brings its weights; leave out the seed")
    return GgufCheckpoint(path)


class Model:
    """A call that fails leaves the context as it was."""

    def __init__(self, config: Config, weights: Weights, setup: Setup) -> None:
        self.config, self.weights, self.setup = config, weights, setup
        self._context: list[int] = []
        self._lock = Lock()
        with npu.options(**setup.options):
            self._caches = [
                empty_cache(config, setup.max_seq_len, setup.kv_cache) for _ in weights.layers
            ]

    @property
    def context(self) -> tuple[int, ...]:
        """The tokens so far."""
        return tuple(self._context)

    def reset(self) -> None:
        """Empties the context."""
        with self._lock:
            self._context.clear()

    def reference(self) -> "Model":
        """The same model on the interpreter, with an empty context of its own."""
        return Model(self.config, self.weights, replace(self.setup, interpreted=True))

    def prefill(self, ids: Tokens, all_logits: bool = False) -> Array:
        """Appends tokens, and gives the f32 logits after the last; or after each, as rows."""
        logits, _ = self._prefill(ids, all_logits)
        return logits if all_logits else np.asarray(logits[0])

    def decode(self, token: int) -> Array:
        """Appends one token, and gives the f32 logits after it."""
        return np.asarray(self._decode(token)[0][0])

    def generate(self, ids: Tokens, max_new_tokens: int, **settings: Any) -> list[int]:
        """The tokens that follow `ids`. The settings are those of `stream`."""
        with self._lock:
            return list(self.stream(ids, max_new_tokens, **settings))

    def stream(
        self,
        ids: Tokens,
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Collection[int] | None = None,
    ) -> Iterator[int]:
        """Starts from an empty context, and gives each new token as it is chosen.

        At temperature 0 the device chooses. A token of `stop`, by default the model's end-of-text,
        is the last. The last token given is not yet in the context.
        """
        sampler, prompt = Sampler(temperature, top_k, top_p, seed), self._checked(ids)
        _check_count("max_new_tokens", max_new_tokens, 0, 2**63)
        if len(prompt) + max(max_new_tokens - 1, 0) > self.setup.max_seq_len:
            raise NpuError(
                f"a prompt of {len(prompt)} tokens and {max_new_tokens} new ones go past "
                f"max_seq_len, which is {self.setup.max_seq_len}"
            )
        stop = self.setup.end_tokens if stop is None else stop
        if not isinstance(stop, Collection) or not all(isinstance(t, Integral) for t in stop):
            raise NpuError(f"stop must be a collection of token ids, not {stop!r:.60}")
        return self._stream(prompt, max_new_tokens, sampler, stop)

    def versions(self) -> list[tuple[str, npu.Kernel, tuple[Any, ...]]]:
        """The two kernels by name, each with the arguments of a call at the present position."""
        shared = self.config, self.weights, self._caches
        position = min(len(self._context), self.setup.max_seq_len - 1)
        room = min(self.setup.prefill_chunk, self.setup.max_seq_len - position)
        return [
            ("prefill", decoder.prefill_chunk, (*shared, np.zeros(room, np.int32), position, 1)),
            ("decode", decoder.decode_step, (*shared, 0, position)),
        ]

    def compile(self, plan: bool = True) -> dict[str, npu.Executable]:
        """Compiles both versions now, and plans the steps that prompts of any length will need.

        Without `plan`, a step is planned at its first use. Plans are kept in the disk cache.
        """
        with npu.options(**self.setup.options):
            made = {name: kernel.compile(*given) for name, kernel, given in self.versions()}
            if plan and not self.setup.interpreted:
                self._prepare(made["prefill"], made["decode"])
        return made

    def _prepare(self, prefill: npu.Executable, decode: npu.Executable) -> None:
        """The first positions come last, so that their streams are the ones that are kept."""
        shared, capacity = (self.config, self.weights, self._caches), self.setup.max_seq_len
        chunk, counts = self.setup.prefill_chunk, decoder.prompt_key_counts(capacity)
        longer = {-(-count // chunk) * chunk for count in counts}  # They attend to more keys.
        for position in reversed(range(0, capacity, chunk)):
            sizes = self._chunk_sizes(position)
            for size in (
                sizes if position < PREPARED_POSITIONS or position in longer else sizes[-1:]
            ):
                prefill.prepare(*shared, np.zeros(size, np.int32), position, 1, 0)
        for position in reversed(range(0, min(capacity, PREPARED_POSITIONS), decoder.KEY_BLOCK)):
            decode.prepare(*shared, 0, position)

    def _chunk_sizes(self, position: int) -> list[int]:
        """A chunk is padded to one of these, so that few plans serve all prompts."""
        most = min(self.setup.prefill_chunk, self.setup.max_seq_len - position)
        doubling = (size << n for n in range(most.bit_length()) for size in (32, 48))
        return [size for size in (1, 8, 16, *doubling) if size < most] + [most]

    def _stream(
        self, prompt: list[int], count: int, sampler: Sampler, stop: Collection[int]
    ) -> Iterator[int]:
        self.reset()
        token = None
        for _ in range(count):
            logits, greedy = self._prefill(prompt, False) if token is None else self._decode(token)
            token = greedy if sampler.is_greedy else sampler.draw(logits[0])
            yield token
            if token in stop:
                return

    def _prefill(self, ids: Tokens, all_logits: bool) -> tuple[Array, int]:
        tokens, size, parts = self._checked(ids), self.setup.prefill_chunk, []
        with self._appending(tokens) as position:
            for start in range(0, len(tokens), size):
                own, at = tokens[start : start + size], position + start
                wanted = len(own) if all_logits else int(start + size >= len(tokens))
                padding = min(n for n in self._chunk_sizes(at) if n >= len(own)) - len(own)
                chunk = np.array(own + own[-1:] * padding, np.int32)
                logits, greedy = self._run(decoder.prefill_chunk, chunk, at, wanted, padding)
                parts.append(logits)
        return np.concatenate(parts), int(greedy[-1])

    def _decode(self, token: int) -> tuple[Array, int]:
        tokens = self._checked([token])
        with self._appending(tokens) as position:
            logits, greedy = self._run(decoder.decode_step, tokens[0], position)
        return logits, int(greedy[0])

    def _run(self, kernel: npu.Kernel, *arguments: Any) -> tuple[Array, Array]:
        run = kernel.reference if self.setup.interpreted else kernel
        with npu.options(**self.setup.options):
            logits, greedy = run(self.config, self.weights, self._caches, *arguments)
        if not all(np.isfinite(row[best]) for row, best in zip(logits, greedy, strict=True)):
            raise NpuError("the logits are not finite; look for NaN or infinity in the weights")
        return logits, greedy

    @contextmanager
    def _appending(self, tokens: list[int]) -> Iterator[int]:
        """Gives the position of the first token. They join the context if nothing fails."""
        with self._lock:
            position = len(self._context)
            if position + len(tokens) > self.setup.max_seq_len:
                raise NpuError(
                    f"the context has {position} tokens, so {len(tokens)} more go past "
                    f"max_seq_len, which is {self.setup.max_seq_len}"
                )
            try:
                yield position
            except BaseException:  # Ctrl-C too can leave anything in the rows being written.
                for cache in self._caches:
                    cache.clear_from(position)
                raise
            self._context += tokens

    def _checked(self, ids: Any) -> list[int]:
        listed = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(listed, Sequence) or isinstance(listed, str | bytes):
            raise NpuError(f"a prompt is a list of token ids, not of type {type(ids).__name__}")
        if not listed:
            raise NpuError("the prompt is empty; it needs at least one token")
        tokens = [each.tolist() if hasattr(each, "tolist") else each for each in listed]
        for token in tokens:
            if type(token) is not int:
                raise NpuError(f"a token id is an integer, not {token!r:.60}")
            if not 0 <= token < self.config.vocabulary:
                raise NpuError(
                    f"the token id {token} is out of range for a vocabulary of "
                    f"{self.config.vocabulary}"
                )
        return tokens


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise NpuError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _check_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise NpuError(f"{name} must be an integer from {least} up, not {value!r}")
    if int(value) > most:
        raise NpuError(f"{name} can be at most {most}, not {value}")
