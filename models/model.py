"""A language model and its sequences: what `npu.models.load` gives."""

from collections import abc
from collections.abc import Collection, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import npuc as npu
from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.models import drafts
from npuc.models.arguments import Tokens, check_choice, check_count
from npuc.models.cache import CACHE_FORMATS, cache_tensors
from npuc.models.checkpoint import Checkpoint
from npuc.models.config import Config
from npuc.models.contexts import Context, Pool, decode
from npuc.models.engine import Engine, Setup
from npuc.models.generation import Choice, Generation
from npuc.models.gguf_checkpoint import GgufCheckpoint
from npuc.models.hub import Source, gguf_path
from npuc.models.sampling import Sampler
from npuc.models.scheduler import Scheduler
from npuc.models.weights import WEIGHT_FORMATS, Packer, Progress, Weights

MAX_POSITIONS, MAX_SEQUENCES = 1 << 20, 64


def load(
    name_or_folder: Source | Mapping[str, Any],
    weights: str = "bf16",
    max_seq_len: int = 2048,
    prefill_chunk: int = 256,
    seed: int | None = None,
    *,
    kv_cache: str = "bf16",
    sequences: int = 1,
    progress: Progress | None = None,
    **options: Any,
) -> "Model":
    """A decoder from a folder, a GGUF file or a Hugging Face name, with its weights on the device.

    With a `seed`, only `config.json` is needed, or its contents as a dict, and the weights are
    drawn. The KV cache has room for so many `sequences` of `max_seq_len` tokens.

    - `name_or_folder`: a folder wins over a name. Of a name, only JSON, the chat template and
      safetensors are downloaded. A GGUF file is a path, or `owner/repository:file.gguf`; any part
      of a split one names the whole.
    - `weights`: the format of every matrix that is not quantised already, the head included. The
      routers of experts stay bf16. Packed blocks are kept in npuc's cache folder.
    - `kv_cache`: "bf16", or "int8" with a bf16 scale for each key and value.
    - `prefill_chunk`: the most tokens of one call.
    - `progress`: called with the number of tensors packed and their total.
    - `options`: those of `npu.options`, for every call of the model.

    Keys of `config.json` that are absent or null get transformers' defaults, but sizes must be
    given, and absent KV heads mean no grouping. JSON is UTF-8 or UTF-16. A model has at most 256
    layers and 1,024 experts. A GGUF file has at most 256 parts, and in each 65,536 tensors, 4,096
    keys, and 2,097,152 items in a list.
    """
    check_choice("weights", weights, WEIGHT_FORMATS)
    check_choice("kv_cache", kv_cache, CACHE_FORMATS)
    check_count("max_seq_len", max_seq_len, 1, MAX_POSITIONS)
    check_count("prefill_chunk", prefill_chunk, 1, MAX_POSITIONS)
    check_count("sequences", sequences, 1, MAX_SEQUENCES)
    with npu.options(**options):
        checkpoint = _checkpoint(name_or_folder, seed)
        config, sizes = checkpoint.config, (int(max_seq_len), int(prefill_chunk))
        setup = Setup(*sizes, kv_cache, checkpoint.end_tokens, options, sequences=int(sequences))
        caches = cache_tensors(config, setup.cache_rows, kv_cache) * config.layers
        balanced = kv_cache == "int8" or options.get("precision") == "fast"
        packed = Packer(checkpoint, weights, progress).pack(max_seq_len, caches, balanced)
    return Model(config, packed, setup)


def _checkpoint(source: Source | Mapping[str, Any], seed: int | None) -> Checkpoint:
    if (path := gguf_path(source)) is None:
        return Checkpoint(source, seed)
    if seed is not None:
        raise NpuError("a GGUF file brings its weights; leave out the seed")
    return GgufCheckpoint(path)


class Sequence:
    """A context in a model's KV cache. A `prefill` or `decode` that fails leaves it as it was.

    Its pages are free again after `reset`, or once nothing refers to it.
    """

    _reuses = True

    def __init__(self, pool: Pool) -> None:
        self._pool, self._context = pool, Context(pool)

    @property
    def context(self) -> tuple[int, ...]:
        """The tokens so far."""
        return tuple(self._context.tokens)

    def reset(self) -> None:
        """Empties the context."""
        self.truncate(0)

    def truncate(self, length: int) -> None:
        """Takes back all but the first `length` tokens."""
        self._context.truncate(length)

    def prefill(self, ids: Tokens, all_logits: bool = False) -> Array:
        """Appends tokens, and gives the f32 logits after the last; or after each, as rows."""
        tokens = self._context.checked(ids)
        logits, _ = self._context.prefill(tokens, len(tokens) if all_logits else 1)
        return logits if all_logits else np.asarray(logits[0])

    def decode(self, token: int) -> Array:
        """Appends one token, and gives the f32 logits after it."""
        return np.asarray(decode([self._context], [self._context.checked([token])]).logits[0])

    def generate(self, ids: Tokens, max_new_tokens: int, **settings: Any) -> list[int]:
        """The tokens that follow `ids`. The settings are those of `choices`."""
        with self._pool.lock:
            return list(self.stream(ids, max_new_tokens, **settings))

    def stream(
        self, ids: Tokens, max_new_tokens: int, **settings: Any
    ) -> Generator[int, None, None]:
        """Gives each new token as it is chosen. The settings are those of `choices`."""
        return (choice.token for choice in self.choices(ids, max_new_tokens, **settings))

    def choices(
        self,
        ids: Tokens,
        max_new_tokens: int,
        *,
        stop: Collection[int] | None = None,
        logprobs: int | None = None,
        draft: "str | Sequence | None" = None,
        reuse: bool | None = None,
        **sampling: Any,
    ) -> Iterator[Choice]:
        """Makes `ids` the context, and gives each new token, with so many `logprobs` if any.

        A token of `stop`, by default the model's end-of-text, is the last. The last token given is
        not yet in the context. `draft` is "lookup", or a smaller model. With `reuse`, a prefix that
        the cache holds is not computed again; that is the default but for a model's own context.
        The other settings are those of `Sampler`.
        """
        sampler, prompt = Sampler(**sampling), self._context.checked(ids)
        sampler.check_vocabulary(self._pool.engine.config.vocabulary)
        generation = Generation(
            self._context.setup, prompt, max_new_tokens, sampler, stop, logprobs
        )
        return self._choices(
            generation, self._drafter(draft), self._reuses if reuse is None else reuse
        )

    def _choices(
        self, generation: Generation, drafter: drafts.Drafter | None, reuse: bool
    ) -> Iterator[Choice]:
        generation.begin(self._context, reuse)
        while not generation.is_done:
            waiting = generation.step(drafter)
            try:
                while waiting:
                    yield waiting.pop(0)
            finally:
                if waiting:
                    self.truncate(max(len(self._context.tokens) - len(waiting), 0))

    def _drafter(self, draft: object) -> drafts.Drafter | None:
        if draft is None or (isinstance(draft, str) and draft == "lookup"):
            return drafts.looked_up if draft else None
        if not isinstance(draft, Sequence) or draft is self:
            raise NpuError(f'draft must be "lookup" or another model, not {draft!r:.60}')
        own, other = (each._pool.engine.config.vocabulary for each in (self, draft))
        if own != other:
            raise NpuError(f"the draft's vocabulary has {other} tokens, and the model's {own}")
        return drafts.by_model(draft._context)


class Model(Sequence):
    """Weights, a KV cache, and a context of its own, in which `stream` starts from nothing."""

    _reuses = False

    def __init__(self, config: Config, weights: Weights, setup: Setup) -> None:
        self.config, self.weights, self.setup = config, weights, setup
        super().__init__(Pool(Engine(config, weights, setup)))

    def sequence(self) -> Sequence:
        """Another context, which is empty."""
        return Sequence(self._pool)

    def decode_batch(self, sequences: abc.Sequence[Sequence], tokens: Tokens) -> Array:
        """Appends a token to each sequence in one call, and gives a row of f32 logits for each."""
        given = isinstance(sequences, abc.Sequence) and sequences
        if not given or any(getattr(each, "_pool", None) is not self._pool for each in sequences):
            raise NpuError(f"a batch is a list of this model's sequences, not {sequences!r:.60}")
        if len(set(sequences)) < len(sequences):
            raise NpuError("a sequence can be in a batch only once")
        if len(ids := self._context.checked(tokens)) != len(sequences):
            raise NpuError(f"{len(sequences)} sequences need as many tokens, not {len(ids)}")
        return decode([each._context for each in sequences], [[token] for token in ids]).logits

    def scheduler(self, most_waiting: int, draft: "str | Sequence | None" = None) -> Scheduler:
        """What answers several requests at once. It needs the whole cache."""
        return Scheduler(self._pool, most_waiting, self._drafter(draft))

    def reference(self) -> "Model":
        """The same model on the interpreter, with an empty context of its own."""
        return Model(self.config, self.weights, replace(self.setup, interpreted=True))

    def versions(self) -> list[tuple[str, npu.Kernel, tuple[Any, ...]]]:
        """The two kernels by name, each with the arguments of a call at the present position."""
        return self._pool.engine.versions(min(len(self.context), self.setup.max_seq_len - 1))

    def compile(self, plan: bool = True) -> dict[str, npu.Executable]:
        """Compiles both versions now, and plans the steps that prompts of any length will need.

        So it does for a batch of each size up to the model's `sequences`. Without `plan`, those and
        each step are made at their first use. Plans are kept in the disk cache.
        """
        engine = self._pool.engine
        with npu.options(**self.setup.options):
            made = {name: kernel.compile(*given) for name, kernel, given in self.versions()}
            if plan and not self.setup.interpreted:
                engine.prepare(made["prefill"], made["decode"])
                engine.compile_batches()
        return made
