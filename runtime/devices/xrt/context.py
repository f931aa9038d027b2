"""A hardware context: one configuration in the driver, with its kernel and its stream's buffer."""

import errno
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.target import USABLE_STREAM_BYTES, WATCHDOG_SECONDS, WORD
from npuc.runtime.devices.xrt.buffer import XrtBuffer
from npuc.runtime.installed.npu import Npu
from npuc.runtime.linking.stream import Stream
from npuc.runtime.toolchain.xclbin import KERNEL_NAME, XCLBIN

RUN_INSTRUCTIONS = 3  # The kernel's first argument: its second is a stream to run.
STREAM_ARGUMENT = 1
# The driver's watchdog should end a stuck run first. It looks once a period, and can be turned off.
WAIT_MILLISECONDS = int(5000 * WATCHDOG_SECONDS)
_LEAST_GAP = 16384  # Bytes. Changes that lie closer are flushed together, which saves a call.
_INTERRUPTED = (f"err=-{errno.EINTR})", os.strerror(errno.EINTR))


def register(npu: Npu, xclbin: bytes) -> Any:
    """Makes the xclbin known to XRT, which reads it only from a file, and gives its UUID."""
    with tempfile.TemporaryDirectory(prefix="npuc-") as folder:
        path = Path(folder) / XCLBIN
        path.write_bytes(xclbin)
        loaded = npu.pyxrt.xclbin(str(path))
    npu.handle.register_xclbin(loaded)
    return loaded.get_uuid()


def _ranges(words: Array) -> list[tuple[int, int]]:
    """The offsets and sizes of ranges of bytes that hold these words, which are in order."""
    at = WORD * words
    starts = at[np.diff(at, prepend=-2 * _LEAST_GAP) > _LEAST_GAP]
    ends = at[np.diff(at, append=2**62) > _LEAST_GAP] + WORD
    return list(zip(starts.tolist(), (ends - starts).tolist(), strict=True))


class Context:
    """pyxrt has no `close`: the driver gets a context back when the last reference to it goes."""

    def __init__(self, npu: Npu, uuid: Any) -> None:
        self._npu = npu
        self._context = npu.pyxrt.hw_context(npu.handle, uuid)
        self._kernel = npu.pyxrt.kernel(self._context, KERNEL_NAME)
        self._buffer: XrtBuffer | None = None
        self._staged: Callable[[], object] = lambda: None  # Gives the stream in the buffer.
        self._ranges: list[tuple[int, int]] | None = None  # Around its patchable words.
        self._size = 0

    def stage(self, stream: bytes | Stream) -> None:
        """Puts the stream where the firmware reads it. If it is there, only its patches go."""
        if self._buffer is not None and self._staged() == stream:
            if isinstance(stream, Stream):
                at = stream.patchable
                self._ranges = _ranges(at) if self._ranges is None else self._ranges
                self._buffer.write_words(at, stream.words[at], self._ranges)
            return
        self._staged, self._ranges = lambda: None, None
        data = np.frombuffer(stream.words if isinstance(stream, Stream) else stream, np.uint8)
        if self._buffer is None or self._buffer.size < len(data):
            self._buffer = None
            roomy = min(len(data) * 5 // 4, USABLE_STREAM_BYTES)  # Streams grow with the context.
            group, flags = self._kernel.group_id(STREAM_ARGUMENT), self._npu.pyxrt.bo.cacheable
            self._buffer = XrtBuffer(self._npu, max(roomy, len(data)), flags, group)
        self._buffer.write(0, data)
        self._size = len(data)
        self._staged = weakref.ref(stream) if isinstance(stream, Stream) else lambda: stream

    def run(self, buffers: Sequence[XrtBuffer]) -> Any:
        """Runs the staged stream, and gives the `ert_cmd_state` in which it ended."""
        assert self._buffer is not None
        for buffer in buffers:
            buffer.device_may_write = True
        handles = [buffer.handle for buffer in buffers]
        run = self._kernel(RUN_INSTRUCTIONS, self._buffer.handle, self._size, *handles)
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
