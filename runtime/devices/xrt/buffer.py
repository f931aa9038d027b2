"""Buffer objects. The NPU does not see the CPU's caches, and a sync flushes a range of them."""

from collections.abc import Sequence

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.rounding import round_up
from npuc.runtime.installed.npu import Npu

CACHE_LINE = 64


class XrtBuffer:
    """Only the ranges that the host touches are synced, so resident weights cost nothing."""

    def __init__(self, npu: Npu, size: int, flags: object, group: int) -> None:
        self._size = size
        self._directions = npu.pyxrt.xclBOSyncDirection
        self.device_may_write = False  # Set once the buffer has been given to a run.
        whole_lines = max(CACHE_LINE, round_up(size, CACHE_LINE))
        self.handle = npu.pyxrt.bo(npu.handle, whole_lines, flags, group)
        # The view does not keep the buffer object alive, so it never leaves this class.
        self._bytes = np.frombuffer(self.handle.map(), np.uint8)

    @property
    def size(self) -> int:
        return self._size

    def write(self, offset: int, data: Array) -> None:
        if not self._spans(offset, data.size):
            return
        end = offset + data.size
        # A flush writes back whole lines. What the device put beside the range must be in them.
        for edge in {
            edge // CACHE_LINE * CACHE_LINE for edge in (offset, end) if edge % CACHE_LINE
        }:
            self._refresh(edge, CACHE_LINE)
        self._bytes[offset:end] = data.reshape(-1)
        self.handle.sync(self._directions.XCL_BO_SYNC_BO_TO_DEVICE, data.size, offset)

    def write_words(self, at: Array, words: Array, ranges: Sequence[tuple[int, int]]) -> None:
        """For a buffer that only the host writes. The `ranges` hold the words, and are flushed."""
        self._bytes.view(np.uint32)[at] = words
        for offset, size in ranges:
            self.handle.sync(self._directions.XCL_BO_SYNC_BO_TO_DEVICE, size, offset)

    def read(self, offset: int, size: int) -> Array:
        if self._spans(offset, size):
            self._refresh(offset, size)
        return self._bytes[offset : offset + size].copy()

    def forget(self, offset: int, size: int) -> None:
        """Hardware keeps no record of what was written."""

    def unwritten(self, offset: int, size: int) -> Array | None:
        return None

    def _refresh(self, offset: int, size: int) -> None:
        if self.device_may_write:
            self.handle.sync(self._directions.XCL_BO_SYNC_BO_FROM_DEVICE, size, offset)

    def _spans(self, offset: int, size: int) -> bool:
        """Whether the range holds any byte. It must lie in the buffer."""
        if offset < 0 or size < 0 or offset + size > self._size:
            raise NpuError(
                f"bytes {offset} to {offset + size} lie outside a buffer of {self._size}"
            )
        return size > 0
