"""A hardware context: one configuration in the driver, with its kernel and its stream's buffer."""

import errno
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.target import USABLE_STREAM_BYTES, WATCHDOG_SECONDS, WORD
from npuc.runtime.devices.xrt.buffer import XrtBuffer
from npuc.runtime.devices.xrt.npu import Npu
from npuc.runtime.toolchain.xclbin import KERNEL_NAME, XCLBIN

RUN_INSTRUCTIONS = 3  # The kernel's first argument: its second is a stream to run.
STREAM_ARGUMENT = 1
# The driver's watchdog should end a stuck run first. It looks once a period, and can be turned off.
WAIT_MILLISECONDS = int(5000 * WATCHDOG_SECONDS)
_LEAST_GAP = 1024  # Bytes. Changes that lie closer are flushed together, which saves a call.
_INTERRUPTED = (f"err=-{errno.EINTR})", os.strerror(errno.EINTR))


def register(npu: Npu, xclbin: bytes) -> Any:
    """Makes the xclbin known to XRT, which reads it only from a file, and gives its UUID."""
    with tempfile.TemporaryDirectory(prefix="npuc-") as folder:
        path = Path(folder) / XCLBIN
        path.write_bytes(xclbin)
        loaded = npu.pyxrt.xclbin(str(path))
    npu.handle.register_xclbin(loaded)
    return loaded.get_uuid()


def _changes(old: Array, new: Array) -> list[tuple[int, int]]:
    """Ranges of bytes that hold every word in which `new` differs from `old`."""
    shared = min(len(old), len(new)) // WORD * WORD
    at = WORD * np.flatnonzero(old[:shared].view(np.uint32) != new[:shared].view(np.uint32))
    starts = at[np.diff(at, prepend=-2 * _LEAST_GAP) > _LEAST_GAP]
    ends = at[np.diff(at, append=len(new) + 2 * _LEAST_GAP) > _LEAST_GAP] + WORD
    rest = [(shared, len(new))] * (shared < len(new))
    return [*zip(starts.tolist(), ends.tolist(), strict=True), *rest]


class Context:
    """pyxrt has no `close`: the driver gets a context back when the last reference to it goes."""

    def __init__(self, npu: Npu, uuid: Any) -> None:
        self._npu = npu
        self._context = npu.pyxrt.hw_context(npu.handle, uuid)
        self._kernel = npu.pyxrt.kernel(self._context, KERNEL_NAME)
        self._buffer: XrtBuffer | None = None
        self._stream = b""

    def stage(self, stream: bytes) -> None:
        """Puts the stream where the firmware reads it, unless it is there already."""
        if stream == self._stream:
            return
        old, self._stream = self._stream, b""
        if self._buffer is None or self._buffer.size < len(stream):
            self._buffer, old = None, b""
            roomy = min(len(stream) * 5 // 4, USABLE_STREAM_BYTES)  # Streams grow with the context.
            group, flags = self._kernel.group_id(STREAM_ARGUMENT), self._npu.pyxrt.bo.cacheable
            self._buffer = XrtBuffer(self._npu, max(roomy, len(stream)), flags, group)
        data = np.frombuffer(stream, np.uint8)
        for start, end in _changes(np.frombuffer(old, np.uint8), data):
            self._buffer.write(start, data[start:end])
        self._stream = stream

    def run(self, buffers: Sequence[XrtBuffer]) -> Any:
        """Runs the staged stream, and gives the `ert_cmd_state` in which it ended."""
        assert self._buffer is not None
        for buffer in buffers:
            buffer.device_may_write = True
        handles = [buffer.handle for buffer in buffers]
        run = self._kernel(RUN_INSTRUCTIONS, self._buffer.handle, len(self._stream), *handles)
        while True:
            try:
                return run.wait(WAIT_MILLISECONDS)
            except RuntimeError as error:  # XRT gives up its wait at any signal. The run goes on.
                if not any(sign in str(error) for sign in _INTERRUPTED):
                    raise

    def close(self) -> None:
        self._buffer = None  # What depends on the context must go first.
        self._kernel = None
        self._context = None
