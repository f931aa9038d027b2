"""A decoder's tensors under their Hugging Face names: read from safetensors, or drawn at a seed."""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from npuc.dialect.blocks import BlockFormat
from npuc.dialect.dtypes import Array, bf16
from npuc.dialect.errors import NpuError
from npuc.models.config import Config, config_of, read_config, read_end_tokens
from npuc.models.hub import INDEX_FILE, SINGLE_FILE, Files, Source
from npuc.models.settings import Settings

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_FLOATS = ("BF16", "F16", "F32")
_DRAWN_AT_ONCE = 1 << 20
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

Shape = tuple[int, ...]


class Checkpoint:
    """Opening one checks its `config.json` and the headers of its weight files.

    With a `seed`, the tensors are drawn, and weight files need not be there. The source may then
    be the contents of `config.json` alone, and there is no `folder`.
    """

    def __init__(self, source: Source | Mapping[str, Any], seed: int | None = None) -> None:
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise NpuError(f"seed must be an integer from 0 up, not {seed!r}")
        self.seed = seed
        self._files: dict[str, Path] = {}
        if isinstance(source, Mapping):
            if seed is None:
                raise NpuError("a configuration alone has no weights; give a seed to draw them")
            keys = Settings(dict(source), "the configuration")
            self.config, self.end_tokens = config_of(keys), frozenset(keys.integers("eos_token_id"))
            self.shapes = dict(tensor_shapes(self.config))
            return
        files = Files(source)
        self.folder, self.config = files.folder, read_config(files.folder)
        self.shapes, self.end_tokens = (
            dict(tensor_shapes(self.config)),
            read_end_tokens(self.folder),
        )
        paths = files.weights(download=seed is None)
        if not paths and seed is None:
            raise NpuError(
                f"{self.folder} has no {SINGLE_FILE} and no {INDEX_FILE}; weights must be in "
                "safetensors, or be drawn at a seed"
            )
        for path in paths:
            self._add(path)
        if paths:
            self._check_names()

    def tensor(self, name: str) -> Array:
        """A copy of a tensor, in the type that it is stored in."""
        if name not in self.shapes:
            raise NpuError(f"the model has no tensor {name}")
        if self.seed is not None:
            return _drawn(name, self.shapes[name], self.seed, self.config.block.norm_offset)
        return self._stored(name if name in self._files else HEAD)

    def format_of(self, name: str) -> BlockFormat | None:
        """The format that a matrix is stored in, if it is quantised."""
        return None

    def stored_rows(self, name: str) -> Array:
        """Those of a quantised matrix, as GGUF's bytes."""
        raise NpuError(f"the tensor {name} is not quantised")

    def _stored(self, name: str) -> Array:
        with _mapped(self._files[name]) as file:
            return np.asarray(file.get_tensor(name))

    def _add(self, path: Path) -> None:
        with _mapped(path) as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                if name.endswith("rotary_emb.inv_freq"):  # Old checkpoints store this constant.
                    continue
                wanted = self.shapes.get(EMBEDDING if name == HEAD else name)
                if wanted is None:
                    raise NpuError(f"{path}: config.json has no use for the tensor {name}")
                if name in self._files:
                    raise NpuError(f"{path}: the tensor {name} is also in {self._files[name]}")
                stored = file.get_slice(name)
                if tuple(stored.get_shape()) != wanted:
                    raise NpuError(
                        f"{path}: the tensor {name} has the shape {stored.get_shape()}, but "
                        f"config.json calls for {list(wanted)}"
                    )
                if stored.get_dtype() not in _FLOATS:
                    raise NpuError(
                        f"{path}: the tensor {name} is {stored.get_dtype()}, and not one of "
                        f"{', '.join(_FLOATS)}"
                    )
                self._files[name] = path

    def _check_names(self) -> None:
        """A tied model may keep its one table under either name, or under both."""
        also_head = self.config.tied and HEAD in self._files
        missing = [n for n in self.shapes if n not in self._files]
        missing = [n for n in missing if not (also_head and n == EMBEDDING)]
        if missing:
            more = f", and {len(missing) - 1} more" if missing[1:] else ""
            raise NpuError(f"{self.folder}: the checkpoint lacks the tensor {missing[0]}{more}")
        twice = also_head and EMBEDDING in self._files and self.seed is None
        if twice and not np.array_equal(self._stored(HEAD), self._stored(EMBEDDING)):
            raise NpuError(
                f"{self.folder}: tie_word_embeddings is true, but {HEAD} differs from {EMBEDDING}"
            )


def expert_names(name: str, config: Config) -> list[str]:
    """One for each expert, or the name alone if it is of no single expert."""
    return [name.format(number) for number in range(config.experts if "{}" in name else 1)]


def tensor_shapes(config: Config) -> Iterator[tuple[str, Shape]]:
    hidden, mlp, block = config.hidden, config.mlp, config.block
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    # Each group's names, the rows of its parts, their columns, and whether they have a bias.
    groups = [
        (block.qkv, [queries, keys, keys], hidden, config.qkv_bias),
        ((block.output,), [hidden], queries, config.output_bias),
        *[((block.router or "",), [config.experts], hidden, False)] * bool(config.experts),
        (block.gate_up, [mlp, mlp], hidden, config.mlp_bias),
        ((block.down,), [hidden], mlp, config.mlp_bias),
    ]
    own = {f"{name}.weight": (hidden,) for name in (*block.norms_before, *block.norms_after)}
    shapes: dict[str, Shape] = {
        **own,
        **{f"{n}.weight": (config.head_size,) for n in block.head_norms},
    }
    for names, parts, columns, has_bias in groups:
        for name, rows in zip(names, parts if names[1:] else [sum(parts)], strict=True):
            stacked = config.experts and "{}" not in name and name in (*block.gate_up, block.down)
            for each in expert_names(name, config):
                shapes[f"{each}.weight"] = (*[config.experts] * bool(stacked), rows, columns)
                shapes |= {f"{each}.bias": (rows,)} if has_bias else {}
    yield EMBEDDING, (config.vocabulary, hidden)
    for layer in range(config.layers):
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in shapes.items())
    yield "model.norm.weight", (hidden,)
    if not config.tied:
        yield HEAD, (config.vocabulary, hidden)


def _drawn(name: str, shape: Shape, seed: int, norm_offset: float) -> Array:
    """Uniform values that keep activations near 1. Each tensor has a stream of its own."""
    if len(shape) > 1:
        middle, width = 0.0, (12 / shape[-1]) ** 0.5
    else:
        middle, width = name.endswith("norm.weight") * (1 - norm_offset), 1.0
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    tensor = np.empty(shape, bf16.numpy)
    for start in range(0, tensor.size, _DRAWN_AT_ONCE):
        part = tensor.reshape(-1)[start : start + _DRAWN_AT_ONCE]
        part[:] = (generator.random(part.size, np.float32) - 0.5) * width + middle
    return tensor


def _mapped(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        if (name := _first_cut_off(path)) is not None:
            raise NpuError(f"{path} is truncated: it ends before the tensor {name} does") from None
        raise NpuError(f"{path} is truncated, or is not a safetensors file: {error}") from None


def _first_cut_off(path: Path) -> str | None:
    """safetensors refuses a short file without saying which tensor it lacks."""
    try:
        with path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
            header = json.loads(file.read(length))
            room = path.stat().st_size - file.tell()
        header.pop("__metadata__", None)
        ends = [(entry["data_offsets"][1], str(name)) for name, entry in header.items()]
        return min((end, name) for end, name in ends if end > room)[1]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
