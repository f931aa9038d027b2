"""A GGUF file, whole or split: its metadata, and its tensors as they are stored."""

import re
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from npuc.dialect import formats
from npuc.dialect.blocks import BlockFormat
from npuc.dialect.dtypes import Array, bf16
from npuc.dialect.errors import NpuError
from npuc.models.gguf_blocks import READERS
from npuc.models.settings import Settings

MAX_TENSORS, MAX_KEYS, MAX_ITEMS, MAX_PARTS = 2**16, 2**12, 2**21, 256
FORMATS = {name.upper(): formats.FORMATS[name] for name in READERS}
_FLOATS = ("F32", "F16", "BF16")
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def parts_of(name: str) -> list[str]:
    """The names of all the files of the model that this one belongs to."""
    if (match := _PART.fullmatch(name)) is None:
        return [name]
    if not 0 < int(match[3]) <= MAX_PARTS:
        raise NpuError(f"{name}: a model has 1 to {MAX_PARTS} parts")
    return [f"{match[1]}-{n + 1:05}-of-{match[3]}.gguf" for n in range(int(match[3]))]


class _Reader(gguf.GGUFReader):
    """It reads a list item by item, so a damaged length has to be refused first."""

    def _get_field_parts(self, offset: int, kind: int) -> Any:
        if kind == gguf.GGUFValueType.ARRAY:
            (length,) = self._get(offset + 4, np.uint64)
            if length > MAX_ITEMS:
                raise ValueError(f"a list has {length:,} items, and the limit is {MAX_ITEMS:,}")
        return super()._get_field_parts(offset, kind)


def opened(path: Path) -> "GgufFile":
    """A vocabulary takes seconds to read, so the tokenizer and the model share one reading."""
    parts = (path.with_name(name) for name in parts_of(path.name))
    return _opened(
        path,
        *((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, filter(Path.exists, parts))),
    )


@lru_cache(maxsize=1)
def _opened(path: Path, *versions: object) -> "GgufFile":
    return GgufFile(path)


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        paths = [path.with_name(name) for name in parts_of(path.name)]
        readers = list(map(_read, paths))
        try:
            values = {name: field.contents() for name, field in readers[0].fields.items()}
        except ValueError as error:
            raise NpuError(f"{path} is damaged: {error}") from None
        if values.get("split.count", 1) not in (0, len(readers)):
            raise NpuError(f"{path} is one of {values['split.count']} parts, but is not named so")
        self.keys = Settings(values, path)
        self._tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self._paths = {
            x.name: p for p, each in zip(paths, readers, strict=True) for x in each.tensors
        }
        self.shapes = {name: tuple(map(int, x.shape[::-1])) for name, x in self._tensors.items()}

    def check_types(self) -> None:
        for name, tensor in self._tensors.items():
            if tensor.tensor_type.name not in (known := (*FORMATS, *_FLOATS)):
                raise NpuError(
                    f"{self.path}: the tensor {name} is {tensor.tensor_type.name}, which is not "
                    f"supported; npuc reads {', '.join(known)}"
                )

    def format_of(self, name: str) -> BlockFormat | None:
        return FORMATS.get(self._tensors[name].tensor_type.name)

    def values(self, name: str, index: tuple[int, ...] = ()) -> Array:
        kind, data = self._tensors[name].tensor_type, self.stored(name, index)
        return data.view(bf16.numpy) if kind.name == "BF16" else gguf.dequantize(data, kind)

    def stored(self, name: str, index: tuple[int, ...] = ()) -> Array:
        """A quantised tensor's rows are bytes. They are read, since mapped pages would stay."""
        tensor = self._tensors[name]
        like, skipped = tensor.data[index], sum(index)
        start = tensor.data_offset + skipped * like.nbytes
        return np.fromfile(self._paths[name], like.dtype, like.size, offset=start).reshape(
            like.shape
        )


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            magic, _, tensors, keys = struct.unpack("<4sIQQ", file.read(24))
        if magic != b"GGUF":
            raise ValueError("it does not start with GGUF")
        for count, most, what in ((tensors, MAX_TENSORS, "tensors"), (keys, MAX_KEYS, "keys")):
            if count > most:
                raise ValueError(f"it has {count:,} {what}, and the limit is {most:,}")
        return _Reader(path)
    except OSError as error:
        raise NpuError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
        raise NpuError(f"{path} is truncated or damaged: {error!s:.200}") from None
