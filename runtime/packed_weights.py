"""Packs weights into the bytes of their device tensor, at most once if there is a cache."""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from npuc.dialect.blocks import LAYOUT_VERSION, BlockFormat, Blocks
from npuc.dialect.dtypes import Array, DType
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.views import View, allocate
from npuc.runtime.cache import DiskCache, Key, cache_folder
from npuc.runtime.profiling.profile import record
from npuc.runtime.storage.memory import check_fits, packed

MAX_CACHE_BYTES = 2**34
_HASHED_AT_ONCE = 2**22  # Elements, so that a strided array is never copied whole.


def weight_cache(folder: str | os.PathLike[str] | bool) -> DiskCache | None:
    """The cache in a folder, in npuc's own folder for True, or none for False."""
    if isinstance(folder, bool):
        return _cache_in(cache_folder()) if folder else None
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError, ValueError) as error:
        raise NpuError(f"cannot keep packed weights in {folder!r}: {error}") from None
    return _cache_in(Path(folder))


def pack_weights(values: Array, dtype: DType, cache: DiskCache | None) -> Array:
    view = allocate(values.shape, dtype)
    return _fetched(values, view, partial(packed, values, view), cache)


def repack_weights(
    rows: Array,
    shape: Sequence[int],
    format_: BlockFormat,
    blocks_of: Callable[[Array], Blocks],
    cache: DiskCache | None,
) -> Array:
    """Of rows that are quantised already, in a form that `blocks_of` reads."""
    view = allocate(shape, format_)

    def pack() -> Array:
        return packed(format_.pack_rows(rows, shape, blocks_of).view(np.int8), view.stored_bytes())

    return _fetched(rows, view, pack, cache)


def _fetched(
    source: Array, view: View, pack: Callable[[], Array], cache: DiskCache | None
) -> Array:
    """The key holds every byte of the source, so a changed weight never meets an old entry."""
    check_fits(view.storage)

    def counted() -> Array:
        data = pack()
        record(packed_bytes=data.size)
        return data

    if cache is None:
        return counted()
    key: Key = [
        f"{LAYOUT_VERSION} {view.dtype} {source.dtype} {source.shape} {view.shape} {view.strides}",
        _digest(source),
    ]
    return np.frombuffer(cache.fetch("weights", key, lambda: counted().tobytes()), np.uint8)


def _cache_in(folder: Path) -> DiskCache:
    return DiskCache(folder / "weights", MAX_CACHE_BYTES, marks_use=False)


def _digest(values: Array) -> bytes:
    state = hashlib.sha256()
    bits = values.view(f"V{values.itemsize}")
    for chunk in np.nditer(
        bits, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_HASHED_AT_ONCE
    ):
        state.update(np.ascontiguousarray(chunk).view(np.uint8).data)
    return state.digest()
