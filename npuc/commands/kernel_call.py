"""A kernel and its arguments, from the options that `run` and `compile` share."""

import argparse
import inspect
import math
import sys
import zlib
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from npuc.commands.tensor_files import read_tensor
from npuc.compiler.source_file import SourceFile
from npuc.device_tensors import quantize
from npuc.dialect.arguments import DYNAMIC, UNNAMED, Dim, Index, Tensor, TensorSpec
from npuc.dialect.blocks import BlockFormat
from npuc.dialect.dtypes import Array, DType, bf16, f32
from npuc.dialect.errors import NpuError
from npuc.kernel import Kernel

DEFAULT_SIZE = 32
MAX_DRAWN_BYTES = 2**32
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE.npu")
    add("--kernel", help="which kernel, if the file has several")
    add("--dim", action="append", default=[], metavar="NAME=SIZE", help="a dynamic size")
    add(
        "--input",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument: a .npy, .safetensors or raw .bin file, a number, or a string",
    )
    add("--round-inputs", action="store_true", help="round floats to their arguments' types")
    add("--seed", type=int, default=0, help="for tensors that are not given (default: 0)")


def load(options: argparse.Namespace) -> tuple[Kernel, dict[str, Any]]:
    """The kernel, and a value for each of its parameters."""
    kernel = Kernel(SourceFile.read(options.file).kernel(options.kernel), {})
    parameters = kernel.parameters.parameters
    specs = [p.annotation for p in parameters.values() if isinstance(p.annotation, TensorSpec)]
    dims = {dim.name: None for spec in specs for dim in spec.dims if isinstance(dim, Dim)}
    sizes = {name: _size(name, text) for name, text in _pairs("--dim", options.dim, dims).items()}
    given = _pairs("--input", options.input, parameters)

    arguments: dict[str, Any] = {}
    # Files that state their shape go first, since a raw one may need their sizes.
    for name in sorted(given, key=lambda name: given[name].lower().endswith(".bin")):
        arguments[name] = _given(parameters[name], given[name], sizes, options.round_inputs)
    for name, parameter in parameters.items():
        if name not in arguments:
            arguments[name] = _missing(parameter, sizes, options.seed)
        dtype = getattr(parameter.annotation, "dtype", None)
        if isinstance(dtype, BlockFormat) and arguments[name] is not None:
            arguments[name] = quantize(arguments[name], dtype)
    return kernel, {name: arguments[name] for name in parameters}


def _pairs(flag: str, texts: Iterable[str], known: Collection[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or not value:
            raise NpuError(f"{flag} takes NAME=VALUE, not {text!r}")
        if name not in known:
            raise NpuError(
                f"{flag} {text}: the kernel has no {name!r}; it has {', '.join(known) or 'none'}"
            )
        if name in pairs:
            raise NpuError(f"{flag} gives {name} twice")
        pairs[name] = value
    return pairs


def _size(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise NpuError(f"--dim {name} needs a whole number from 0 up, not {text!r}")
    return int(text)


def _given(parameter: inspect.Parameter, text: str, sizes: dict[str, int], rounds: bool) -> Any:
    name, spec = parameter.name, parameter.annotation
    if isinstance(parameter.default, str):
        return text
    if not isinstance(spec, TensorSpec):
        number = None if spec is Tensor else _number(parameter, text)
        return read_tensor(text, name, None) if number is None else number
    known = [
        sizes.get(d.name) if isinstance(d, Dim) else d if isinstance(d, int) else None
        for d in spec.dims
    ]
    stored = f32 if isinstance(spec.dtype, BlockFormat) else spec.dtype
    array = read_tensor(text, name, stored, None if ... in spec.dims else known)
    for dim, size in zip(spec.fit(array.shape) or (), array.shape, strict=False):
        if isinstance(dim, str) and dim != UNNAMED and sizes.setdefault(dim, size) != size:
            raise NpuError(
                f"{name} has {dim} = {size} in {text}, but {dim} is {sizes[dim]} already"
            )
    return array if spec.dtype is None else _converted(array, spec.dtype, name, rounds)


def _number(parameter: inspect.Parameter, text: str) -> object:
    """None if the parameter has no type and the text is no number, so it names a file."""
    readers: dict[object, Any] = {
        int: int,
        Index: int,
        bool: lambda t: _BOOLEANS[t.lower()],
        float: float,
    }
    kind = parameter.annotation
    for reader in [readers[kind]] if kind in readers else readers.values():
        try:
            return reader(text)
        except (ValueError, KeyError):
            continue
    if kind in readers:
        raise NpuError(f"{parameter.name} needs a value of type {kind.__name__}, not {text!r}")
    return None


def _converted(array: Array, dtype: DType, name: str, rounds: bool) -> Array:
    """Another width of the same kind of number is taken if no value changes."""
    is_float = array.dtype.kind == "f" or array.dtype == bf16.numpy
    alike = is_float if dtype.kind == "float" else array.dtype.kind in "iu" and dtype.kind == "int"
    if array.dtype == dtype.numpy or not alike:
        return array  # The kernel's own check names the two types.
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
    if not is_float and not np.array_equal(converted, array):
        raise NpuError(f"{name} must be {dtype}, but its file has {array.dtype} values beyond that")
    if not rounds and not np.array_equal(
        converted.astype(float), array.astype(float), equal_nan=True
    ):
        raise NpuError(
            f"{name} must be {dtype}, but its file has {array.dtype} values that {dtype} cannot "
            "hold; --round-inputs rounds them"
        )
    return converted


def _missing(parameter: inspect.Parameter, sizes: dict[str, int], seed: int) -> Any:
    name, spec = parameter.name, parameter.annotation
    if parameter.default is not parameter.empty:
        return parameter.default
    if not isinstance(spec, TensorSpec):
        raise NpuError(f"{name} has no default: give it with --input {name}=VALUE")
    if spec.dtype is None or not all(isinstance(d, int | Dim) or d is DYNAMIC for d in spec.dims):
        raise NpuError(f"{name}, a {spec}, cannot be drawn at random: give --input {name}=FILE")
    for dim in spec.dims:
        if isinstance(dim, Dim) and dim.name not in sizes:
            sizes[dim.name] = DEFAULT_SIZE
            print(f"note: no --dim {dim.name}=SIZE, so it is {DEFAULT_SIZE}", file=sys.stderr)
    shape = [
        sizes[d.name] if isinstance(d, Dim) else d if isinstance(d, int) else DEFAULT_SIZE
        for d in spec.dims
    ]
    return _draw(name, shape, spec.dtype, seed)


def _draw(name: str, shape: list[int], dtype: DType, seed: int) -> Array:
    """Each name has its own stream, so giving one argument leaves the others as they were."""
    too_large = NpuError(f"{name}, of shape {shape}, is too large to draw at random")
    if math.prod(max(size, 1) for size in shape) * dtype.numpy.itemsize > MAX_DRAWN_BYTES:
        raise too_large
    random = np.random.default_rng([seed % 2**64, zlib.crc32(name.encode())])
    try:
        if dtype.kind in ("float", "block"):
            return np.asarray(random.standard_normal(shape, np.float32), dtype.numpy)
        # i32 is mostly indices and counts, which should stay in range.
        low, high = {"i8": (-128, 128), "u8": (-128, 128), "i32": (0, 4), "bool": (0, 2)}[
            dtype.name
        ]
        return np.asarray(random.integers(low, high, shape, np.int8), dtype.numpy)
    except MemoryError:
        raise too_large from None
