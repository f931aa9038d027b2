"""Host memory, as the shim DMAs see it."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.target import WORD
from npuc.simulator.engine.state import POISON

MAX_BUFFER_BYTES = 4 * 2**30
_HUGE_FROM = 32 * 2**20
_PART = 2**18
_POISON_BYTES = np.array([POISON], "<u4").view(np.uint8)


def reserve(size: int) -> Array:
    """Zeroed, page-aligned bytes, which take memory only where they are touched."""
    options: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        mapping = mmap.mmap(-1, size, **options)
    except (OSError, OverflowError) as error:
        raise NpuError(f"cannot reserve {size} bytes for the simulator: {error}") from None
    if size >= _HUGE_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # The engine hops about, and would miss the TLB at each hop.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


class HostBuffer:
    """Bytes, and a bit for each word that says whether it was ever written.

    Unwritten words read as NaNs. Sizes and offsets are in bytes.
    """

    def __init__(self, size: int) -> None:
        if not 0 <= size <= MAX_BUFFER_BYTES:
            raise NpuError(f"a device buffer holds at most {MAX_BUFFER_BYTES} bytes, not {size}")
        self.size = size
        self.words = ceil_div(size, WORD)
        self.data = reserve(self.words * WORD + 1)
        self.written = reserve(self.words // 8 + 16)  # The engine reads bits 64 at a time.

    def write(self, offset: int, data: Array) -> None:
        self._check(offset, data.nbytes)
        end = offset + data.nbytes
        if end == offset:
            return
        for edge in (offset, end):
            word = edge // WORD
            if edge % WORD and not self.written[word // 8] >> word % 8 & 1:
                self.data[word * WORD : (word + 1) * WORD] = _POISON_BYTES
        self.data[offset:end] = data.reshape(-1).view(np.uint8)
        self._mark(offset // WORD, ceil_div(end, WORD), True)

    def read(self, offset: int, size: int) -> Array:
        missing = self._missing(offset, size)
        if missing is None:
            return self.data[offset : offset + size].copy()
        words = self.data[offset // WORD * WORD :][: missing.size * WORD].view(np.uint32).copy()
        np.copyto(words, np.uint32(POISON), where=missing)
        return words.view(np.uint8)[offset % WORD :][:size]

    def forget(self, offset: int, size: int) -> None:
        self._check(offset, size)
        self._mark(ceil_div(offset, WORD), (offset + size) // WORD, False)
        if size >= _HUGE_FROM // 2 and hasattr(mmap, "MADV_DONTNEED"):
            first = round_up(offset, mmap.PAGESIZE)
            length = (offset + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
            mapping: Any = self.data.base
            getattr(mapping, "obj", mapping).madvise(mmap.MADV_DONTNEED, first, length)

    def unwritten(self, offset: int, size: int) -> Array | None:
        """For each byte, whether it came from unwritten memory. None if none did."""
        missing = self._missing(offset, size)
        if missing is None:
            return None
        return (missing * np.uint32(0x01010101)).view(np.bool_)[offset % WORD :][:size]

    def copy(self) -> "HostBuffer":
        other = HostBuffer(self.size)
        other.written[:] = self.written
        for part in self._parts_in_use():
            other.data[part] = self.data[part]
        return other

    def first_difference(self, other: "HostBuffer") -> int | None:
        """The offset of the first word that reads differently in a buffer of the same size."""
        for start, end in sorted(
            {(p.start, p.stop) for b in (self, other) for p in b._parts_in_use()}
        ):
            differs = self.read(start, end - start) != other.read(start, end - start)
            if differs.any():
                return int(start + differs.argmax() // WORD * WORD)
        return None

    def _parts_in_use(self) -> list[slice]:
        """Most of a large buffer is never touched, and so takes no memory."""
        starts = np.unique(np.flatnonzero(self.written) * 8 * WORD // _PART) * _PART
        return [slice(start, min(start + _PART, self.size)) for start in starts.tolist()]

    def _missing(self, offset: int, size: int) -> Array | None:
        """The same for each word that the bytes lie in."""
        self._check(offset, size)
        first, end = offset // WORD, ceil_div(offset + size, WORD)
        groups = self.written[first // 8 : ceil_div(end, 8)]
        if size == 0 or groups.min() == 0xFF:
            return None
        bits = np.unpackbits(groups, bitorder="little")[first % 8 :][: end - first]
        return None if bits.all() else bits == 0

    def _check(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise NpuError(f"{size} bytes at {offset} do not fit a buffer of {self.size}")

    def _mark(self, first: int, end: int, value: bool) -> None:
        mark_bits(self.written, first, end, value)


def mark_bits(bits: Array, first: int, end: int, value: bool) -> None:
    """Sets or clears the bits from `first` up to `end`."""
    if first >= end:
        return
    low, high = first // 8, (end - 1) // 8
    masks = {low: 0xFF << first % 8 & 0xFF}
    masks[high] = masks.get(high, 0xFF) & 0xFF >> 7 - (end - 1) % 8
    bits[low + 1 : high] = 0xFF if value else 0
    for index, mask in masks.items():
        bits[index] = bits[index] | mask if value else bits[index] & (0xFF ^ mask)
