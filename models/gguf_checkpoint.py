"""A GGUF file as a checkpoint, whose quantised matrices keep their codes and scales."""

import re
from pathlib import Path

import numpy as np

from npuc.dialect.blocks import BlockFormat
from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.models.checkpoint import EMBEDDING, HEAD, Checkpoint, tensor_shapes
from npuc.models.gguf_config import ROPE_TENSORS, read_gguf_config
from npuc.models.gguf_file import opened

_OUTER = {
    EMBEDDING: "token_embd.weight",
    HEAD: "output.weight",
    "model.norm.weight": "output_norm.weight",
}
_END_TOKENS = ("eos", "eot", "eom")


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self._file = file = opened(path)
        self.folder, self.seed = path.parent, None
        self.config, self._in_pairs = read_gguf_config(file)
        self.shapes = dict(tensor_shapes(self.config))
        ends = (file.keys.integers(f"tokenizer.ggml.{name}_token_id") for name in _END_TOKENS)
        self.end_tokens = frozenset(token for each in ends for token in each)
        file.check_types()
        for name, shape in self.shapes.items():
            stored, index = _stored(name)
            wanted = (self.config.experts,) * len(index) + shape
            if stored not in file.shapes:
                raise NpuError(f"{path} lacks the tensor {stored}")
            if file.shapes[stored] != wanted:
                raise NpuError(
                    f"{path}: the tensor {stored} has the shape {list(file.shapes[stored])}, but "
                    f"the metadata call for {list(wanted)}"
                )
        for name in (
            file.shapes.keys() - {_stored(name)[0] for name in self.shapes} - {*ROPE_TENSORS}
        ):
            raise NpuError(f"{path}: the model has no use for the tensor {name}")

    def tensor(self, name: str) -> Array:
        if name not in self.shapes:
            raise NpuError(f"the model has no tensor {name}")
        return self._in_halves(name, self._file.values(*_stored(name)))

    def format_of(self, name: str) -> BlockFormat | None:
        return self._file.format_of(_stored(name)[0])

    def stored_rows(self, name: str) -> Array:
        return self._in_halves(name, self._file.stored(*_stored(name)))

    def _in_halves(self, name: str, rows: Array) -> Array:
        if not self._in_pairs or name.split(".")[-2] not in self.config.block.qkv[:2]:
            return rows
        pairs = rows.reshape(-1, self.config.head_size // 2, 2, *rows.shape[1:])
        return np.reshape(pairs.swapaxes(1, 2), rows.shape)


def _stored(name: str) -> tuple[str, tuple[int, ...]]:
    """A tensor's name in the file, and its expert's number if it has one."""
    name = _OUTER.get(name, name).replace("model.layers.", "blk.")
    match = re.fullmatch(r"(.*_exps)\.(\d+)(\.weight)", name)
    return (match[1] + match[3], (int(match[2]),)) if match else (name, ())
