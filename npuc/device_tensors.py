"""Putting tensors on the device."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from npuc.dialect.blocks import BlockFormat, Blocks
from npuc.dialect.dtypes import DTYPES, Array, DType
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.views import allocate
from npuc.dialect.formats import weight_format
from npuc.dialect.rounding import round_up
from npuc.runtime.arguments import host_arrays
from npuc.runtime.devices import resolve
from npuc.runtime.options import current_options
from npuc.runtime.packed_weights import pack_weights, repack_weights, weight_cache
from npuc.runtime.storage.arena import ALIGNMENT
from npuc.runtime.storage.memory import memory_of
from npuc.runtime.storage.tensor import DeviceTensor


def to_device(array: Any) -> DeviceTensor:
    """A copy of a NumPy array or a torch tensor that stays on the device between calls."""
    if isinstance(array, DeviceTensor):
        return array
    if not host_arrays.is_tensor(array) and not isinstance(array, np.generic):
        raise NpuError(f"to_device takes an array, not {type(array).__name__}")
    array = host_arrays.as_array("array", np.asarray(array) if np.isscalar(array) else array)
    dtype = host_arrays.dtype_of(array)
    if dtype is None:
        raise NpuError(f"the device has no {array.dtype}; convert to one of {', '.join(DTYPES)}")
    device, _ = resolve(current_options())
    return DeviceTensor(host_arrays.narrowed("array", array, dtype), dtype, device)


def reserve(tensors: Iterable[tuple[Sequence[int], str | DType]]) -> None:
    """Announces device tensors by shape and dtype or format, so that one buffer can hold them all.

    Otherwise buffers grow in large steps, and an NPU's are locked in memory whether used or not.
    """
    total = 0
    for shape, dtype in tensors:
        if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
            raise NpuError(f"reserve takes shapes of integers from 0 up, not {shape!r}")
        view = allocate(shape, dtype if isinstance(dtype, DType) else weight_format(dtype))
        total += round_up(view.storage.size, ALIGNMENT)
    memory_of(resolve(current_options())[0]).reserve(total)


def quantize(
    array: Any, format: str | DType, cache: str | os.PathLike[str] | bool = False
) -> DeviceTensor:
    """Weights on the device in a block format, such as "q8_0" or "q4_k", or rounded to plain
    "bf16".

    Blocks run along the last axis, so `x @ w.T` is the fast way round. `.numpy()` gives the values
    that the result stands for. `cache` is a folder that keeps the packed bytes, or True for npuc's.

    Its key is a SHA-256 of the values, with their shape, the format and the layout's version. A
    damaged entry is packed again, and past 16 GiB the oldest go. A weight that is not finite, or
    whose scale overflows f16, is an error.
    """
    dtype, values = weight_format(format), host_arrays.as_weights("array", array)
    device, _ = resolve(current_options())
    data = pack_weights(values, dtype, weight_cache(cache))
    return DeviceTensor.from_bytes(data, values.shape, dtype, device)


def from_rows(
    rows: Array, shape: Sequence[int], format: BlockFormat, blocks_of: Callable[[Array], Blocks]
) -> DeviceTensor:
    """Weights that are quantised already, in a form that `blocks_of` reads."""
    data = repack_weights(rows, shape, format, blocks_of, weight_cache(True))
    return DeviceTensor.from_bytes(data, tuple(shape), format, resolve(current_options())[0])
