"""A hardware context: one configuration in the driver, with its kernel and its stream's buffer."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npuc.dialect.target import MAX_STREAM_BYTES, WATCHDOG_SECONDS
from npuc.runtime.devices.xrt.buffer import XrtBuffer
from npuc.runtime.devices.xrt.npu import Npu
from npuc.runtime.toolchain.xclbin import KERNEL_NAME, XCLBIN

RUN_INSTRUCTIONS = 3  # The kernel's first argument: its second is a stream to run.
STREAM_ARGUMENT = 1
# The driver's watchdog should end a stuck run first. It looks once a period, and can be turned off.
WAIT_MILLISECONDS = int(5000 * WATCHDOG_SECONDS)


def register(npu: Npu, xclbin: bytes) -> Any:
    """Makes the xclbin known to XRT, which reads it only from a file, and gives its UUID."""
    with tempfile.TemporaryDirectory(prefix="npuc-") as folder:
        path = Path(folder) / XCLBIN
        path.write_bytes(xclbin)
        loaded = npu.pyxrt.xclbin(str(path))
    npu.handle.register_xclbin(loaded)
    return loaded.get_uuid()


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
        self._stream = b""
        if self._buffer is None or self._buffer.size < len(stream):
            self._buffer = None
            size = min(len(stream) * 5 // 4, MAX_STREAM_BYTES)  # Streams grow with the context.
            group = self._kernel.group_id(STREAM_ARGUMENT)
            self._buffer = XrtBuffer(self._npu, size, self._npu.pyxrt.bo.cacheable, group)
        self._buffer.write(0, np.frombuffer(stream, np.uint8))
        self._stream = stream

    def run(self, buffers: Sequence[XrtBuffer]) -> Any:
        """Runs the staged stream, and gives the `ert_cmd_state` in which it ended."""
        assert self._buffer is not None
        for buffer in buffers:
            buffer.device_may_write = True
        handles = [buffer.handle for buffer in buffers]
        run = self._kernel(RUN_INSTRUCTIONS, self._buffer.handle, len(self._stream), *handles)
        return run.wait(WAIT_MILLISECONDS)

    def close(self) -> None:
        self._buffer = None  # What depends on the context must go first.
        self._kernel = None
        self._context = None
