"""Runs instruction streams on the NPU."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from npuc.dialect.errors import NpuError
from npuc.dialect.locks import Lock
from npuc.dialect.target import MAX_HOST_BUFFERS, MAX_STREAM_BYTES, NPU1, WATCHDOG_SECONDS, Target
from npuc.runtime.device import Buffer, Configuration
from npuc.runtime.devices.xrt.buffer import XrtBuffer
from npuc.runtime.devices.xrt.context import Context, register
from npuc.runtime.installed.npu import Npu
from npuc.runtime.linking.stream import Stream
from npuc.runtime.profiling.profile import record

HOST_GROUP = 0
WATCHDOG_MARGIN = 4  # The time of a dispatch is only modelled, and other programs share the DDR.


class XrtDevice:
    """Keeps a hardware context for each recent configuration, within the driver's limit.

    `build` gives a configuration's xclbin.
    """

    def __init__(self, npu: Npu, build: Callable[[Configuration], bytes]) -> None:
        self._npu = npu
        self._build = build
        self._uuids: dict[Configuration, Any] = {}
        self._contexts: OrderedDict[Configuration, Context] = OrderedDict()  # Oldest first.
        self._lock = Lock()
        weakref.finalize(self, _close_all, self._contexts)

    takes_patches = True

    @property
    def name(self) -> str:
        return "xrt"

    @property
    def target(self) -> Target:
        return self._npu.target

    @property
    def dispatch_seconds(self) -> float | None:
        return WATCHDOG_SECONDS / WATCHDOG_MARGIN

    def require_target(self, target: Target) -> None:
        if target != self.target:
            raise NpuError(
                f"the NPU here, {self._npu.name}, is an {self.target.name} and cannot run code "
                f'for {target.name}; leave the target out, or use device="sim"'
            )

    def allocate(self, size: int) -> Buffer:
        try:
            return XrtBuffer(self._npu, size, self._npu.pyxrt.bo.host_only, HOST_GROUP)
        except (RuntimeError, MemoryError) as error:
            raise NpuError(
                f"XRT cannot allocate {size} bytes ({error}); buffers are locked in memory, so "
                "`ulimit -l` must allow for them"
            ) from None

    def prepare(self, configuration: Configuration) -> None:
        """Builds the configuration's xclbin and hands it to XRT, without taking a context."""
        self.require_target(configuration.target)
        with self._lock:
            if configuration not in self._uuids:
                xclbin = self._build(configuration)
                try:
                    self._uuids[configuration] = register(self._npu, xclbin)
                except RuntimeError as error:
                    raise NpuError(f"XRT refuses the xclbin: {error}") from None

    def run(
        self, configuration: Configuration, stream: bytes | Stream, buffers: Sequence[Buffer]
    ) -> None:
        own = [buffer for buffer in buffers if isinstance(buffer, XrtBuffer)]
        if len(own) != len(buffers):
            raise NpuError("a tensor that lies on another device cannot be used on the NPU")
        if len(own) > MAX_HOST_BUFFERS:  # XRT does not check, and crashes.
            raise NpuError(
                f"a dispatch has {len(own)} buffers; the xclbin takes {MAX_HOST_BUFFERS}"
            )
        if not 0 < len(stream) < MAX_STREAM_BYTES:
            raise NpuError(f"a stream has {len(stream)} bytes; the driver has {MAX_STREAM_BYTES}")
        with self._lock:
            self.prepare(configuration)
            loads = next(reversed(self._contexts), None) != configuration
            context = self._staged(configuration, stream)
            record(dispatches=1, configurations=int(loads))
            completed = False
            try:
                state = context.run(own)
                completed = state == self._npu.pyxrt.ert_cmd_state.ERT_CMD_STATE_COMPLETED
            except RuntimeError as error:
                raise NpuError(f"XRT could not run the dispatch: {error}") from None
            finally:
                if not completed:  # Its cores and locks are in no known state.
                    self._evict(configuration)
        if not completed:
            raise NpuError(
                f"the dispatch ended in {state.name}, and gave no result. The next call loads the "
                'array afresh; `npuc doctor --test`, `dmesg` and device="sim" may show the cause'
            )

    def close(self) -> None:
        """Gives all hardware contexts back to the driver. The device can still be used."""
        with self._lock:
            _close_all(self._contexts)

    def _staged(self, configuration: Configuration, stream: bytes | Stream) -> Context:
        """The configuration's context, with the stream in it. Others make room if they must."""
        if (
            configuration not in self._contexts
            and len(self._contexts) >= self.target.hardware_contexts
        ):
            self._evict(next(iter(self._contexts)))
        while True:
            try:
                if configuration not in self._contexts:
                    self._contexts[configuration] = Context(self._npu, self._uuids[configuration])
                self._contexts.move_to_end(configuration)
                self._contexts[configuration].stage(stream)
                return self._contexts[configuration]
            except RuntimeError as error:
                # Other programs hold contexts too, and XRT has no one error for running out.
                reason = str(error)
            others = [held for held in self._contexts if held != configuration]
            if not others:
                self._evict(configuration)
                raise NpuError(
                    f"XRT cannot load the configuration ({reason}); the NPU has "
                    f"{self.target.hardware_contexts} contexts for all programs together, and this "
                    f"stream of {len(stream)} bytes shares a heap of {MAX_STREAM_BYTES}"
                )
            self._evict(others[0])

    def _evict(self, configuration: Configuration) -> None:
        if self.target is NPU1:  # Its firmware fails the next run unless all go at once.
            _close_all(self._contexts)
        elif configuration in self._contexts:
            self._contexts.pop(configuration).close()


def _close_all(contexts: OrderedDict[Configuration, Context]) -> None:
    while contexts:
        contexts.popitem()[1].close()
