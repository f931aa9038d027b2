"""Tensors in .npy, .safetensors and raw .bin files."""

import math
import os
import re
import sys
import tokenize
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from npuc.dialect.arguments import describe_tensor
from npuc.dialect.dtypes import Array, DType, bf16
from npuc.dialect.errors import NpuError

SUFFIXES = (".npy", ".safetensors", ".bin")
_HEAD_BYTES = 256  # Enough to hold a .npy header's type.
# How the files begin that must not be taken for raw data.
_CONTAINERS = {
    rb"\x93NUMPY": "a .npy file",
    rb'(?s).{4}\0{4}\{"': "a .safetensors file",
    rb"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write,",
}


def read_tensor(
    source: str, name: str, dtype: DType | None, shape: Sequence[int | None] | None = None
) -> Array:
    """The tensor in a file, in C order and the host's byte order.

    `source` is a path, or `PATH.safetensors:TENSOR`. `name` is the argument's, and picks from a
    safetensors file too. `dtype` and `shape` tell how to read what a file leaves open; one size may
    be None. The result is not checked against them.
    """
    file, separator, key = source.rpartition(".safetensors:")
    path = Path(os.path.expanduser(f"{file}.safetensors" if separator else source))
    suffix = _suffix(path)
    try:
        if not path.is_file():
            raise NpuError("it is a folder" if path.is_dir() else "there is no such file")
        if suffix == ".npy":
            return _read_npy(path, dtype)
        if suffix == ".bin":
            return _read_raw(path, dtype, shape)
        return _read_safetensors(path, key if separator else None, name)
    except safetensors.SafetensorError as error:
        reason = f"it is not a whole safetensors file ({error})"
    except (NpuError, OSError) as error:
        reason = str(error)
    raise NpuError(f"cannot read {name} from {path}: {reason}")


def read_bytes(path: Path) -> Array:
    """All of a raw file."""
    head = _head(path)
    for start, kind in _CONTAINERS.items():
        if re.match(start, head):
            raise NpuError(f"{path.name} is {kind} under another name, and not raw data")
    return np.fromfile(path, np.uint8)


def _head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(_HEAD_BYTES)


def _suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise NpuError(f"{path}: a tensor's file must end in one of {', '.join(SUFFIXES)}")
    return path.suffix.lower()


def _read_npy(path: Path, dtype: DType | None) -> Array:
    try:
        # Mapping checks the file's length against its header before any memory is taken.
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise NpuError(f"it is not a whole .npy file of numbers ({error})") from None
    array = np.array(array, array.dtype.newbyteorder("="), order="C")
    # NumPy has no name for bf16: ml_dtypes saves it as 2 opaque bytes, and others as its bits.
    opaque = array.dtype == np.dtype("V2") and dtype in (None, bf16)
    if opaque and b"'>V2'" in _head(path):  # NumPy drops the byte order of an opaque type.
        array = array.view(">u2").astype("=u2")
    is_bits = array.dtype in (np.uint16, np.int16) and dtype == bf16
    return array.view(bf16.numpy) if opaque or is_bits else array


def _read_raw(path: Path, dtype: DType | None, shape: Sequence[int | None] | None) -> Array:
    if dtype is None or shape is None:
        raise NpuError("a raw file needs an argument whose type and rank are annotated")
    data = read_bytes(path)
    size, unknown = data.size, list(shape).count(None)
    if unknown > 1:
        raise NpuError("a raw file has no shape: give all its dims but one with --dim")
    unit = math.prod(n for n in shape if n is not None) * dtype.size
    if size % unit if unknown and unit else size != unit:
        text = ", ".join("?" if n is None else str(n) for n in shape)
        raise NpuError(
            f"it has {size} bytes, but {dtype}[{text}] takes {'a multiple of ' * unknown}{unit}"
        )
    sizes = [size // max(unit, 1) if n is None else n for n in shape]
    words = data.view(f"<u{dtype.size}").astype(f"=u{dtype.size}").reshape(sizes)
    if unknown:  # A file of another width would fit just as well.
        print(f"note: {path} is read as {describe_tensor(dtype, words.shape)}", file=sys.stderr)
    return words != 0 if dtype.kind == "bool" else words.view(dtype.numpy)


def _read_safetensors(path: Path, key: str | None, name: str) -> Array:
    with safetensors.safe_open(path, framework="numpy") as tensors:
        keys = list(tensors.keys())
        key = key or (keys[0] if len(keys) == 1 else name)
        if key not in keys:
            some = ", ".join(keys[:8]) + ", ..." * (len(keys) > 8)
            raise NpuError(f"it has no tensor {key!r}; pick one with {path}:NAME from: {some}")
        try:
            return np.array(tensors.get_tensor(key))
        except (TypeError, AttributeError):
            raise NpuError(f"{key!r} has the type {tensors.get_slice(key).get_dtype()}") from None


def check_writable(path: Path) -> None:
    """Refuse a path now, and not after the work whose result it is for."""
    _suffix(path)
    if path.is_dir() or not path.parent.is_dir():
        reason = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise NpuError(f"cannot write {path}: {reason}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise NpuError(f"cannot write {path}: permission denied")


def write_tensor(path: Path, name: str, array: Array) -> None:
    """In a .npy file bf16 becomes f32, which holds it exactly and which NumPy can read."""
    suffix, array = _suffix(path), np.array(array, order="C")
    if suffix == ".safetensors":
        path.write_bytes(safetensors.numpy.save({name: array}))
    elif suffix == ".bin":
        array.view(f"=u{array.itemsize}").astype(f"<u{array.itemsize}").tofile(path)
    else:
        with path.open("wb") as stream:
            np.save(stream, array.astype(np.float32) if array.dtype == bf16.numpy else array)
