"""A test double of pyxrt that runs what it is given on the simulator. It is not XRT.

It has only the calls that npuc may use, with the real binding's signatures, and is as strict as
the binding, the driver and the hardware are known to be:

- a buffer has a host copy and a device copy, and a sync moves whole cache lines between them;
- contexts are few, come back only when their last reference goes, and stay dead after a failed run;
- on npu1, a new context fails if only some of the earlier ones were given back;
- an open device locks its heap, and each buffer is locked and flushed whole when it is made;
- that heap holds the streams and each context's configuration;
- a signal ends a wait with an error, and the run goes on.

What would crash the real one, or be undefined, is an AssertionError or is noted in `violations`.
"""

import enum
import operator
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from devices.stand_in_tools import MARK

from npuc.dialect.errors import NpuError
from npuc.dialect.target import MAX_STREAM_BYTES, NPU1, Target
from npuc.runtime.device import Configuration
from npuc.runtime.devices import SimDevice

LINE = 64
STREAM_GROUP = 65537
CONFIGURATION_BYTES = 768 * 2**10  # 32 programs, with their descriptors and routes.
DEVICE_NAMES = {"npu1": "RyzenAI-npu1", "npu2": "NPU Strix"}

Flags = enum.Enum("flags", "normal cacheable device_only host_only p2p svm")
Info = type("xrt_info_device", (), {})  # Not an Enum, since its member is called `name`.
Info.name = Info()
Sync = enum.Enum("xclBOSyncDirection", "XCL_BO_SYNC_BO_TO_DEVICE XCL_BO_SYNC_BO_FROM_DEVICE")
State = enum.Enum(
    "ert_cmd_state",
    [f"ERT_CMD_STATE_{name}" for name in ("COMPLETED", "ERROR", "ABORT", "TIMEOUT", "NORESPONSE")],
)


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"incompatible function arguments: {value!r} is no {kind.__name__}")
    return value


def _unsigned(value: Any, bits: int = 64) -> int:
    if not 0 <= operator.index(value) < 2**bits:
        raise TypeError(f"incompatible function arguments: {value} is out of range")
    return operator.index(value)


class Hardware:
    """The NPU behind the double: what a test sets up, and what it can see afterwards."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.name = DEVICE_NAMES[target.name]
        self.present = True
        self.foreign_contexts = 0  # Held by other programs.
        self.memory_limit = 2**40  # `ulimit -l`.
        self.signals = 0  # How many waits are still to be interrupted.
        self.buffers: weakref.WeakSet[Bo] = weakref.WeakSet()
        self.failures: list[State | RuntimeError] = []  # How the next runs end.
        self.violations: list[str] = []
        self.synced_bytes = dict.fromkeys(Sync, 0)
        self.contexts_made = 0
        self.contexts: weakref.WeakSet[HwContext] = weakref.WeakSet()
        self.streams: weakref.WeakSet[Bo] = weakref.WeakSet()
        self.partly_evicted = False
        self.fault = ""  # What the simulator said, where hardware would only hang.
        self.simulator = SimDevice()

    @property
    def locked_bytes(self) -> int:
        return MAX_STREAM_BYTES + sum(buffer.size() for buffer in self.buffers)

    @property
    def free_heap(self) -> int:
        streams = sum(stream.size() for stream in self.streams)
        return MAX_STREAM_BYTES - streams - CONFIGURATION_BYTES * len(self.contexts)

    def module(self) -> SimpleNamespace:
        """What `import pyxrt` gives."""
        return SimpleNamespace(
            device=lambda index: Device(self, index),
            xclbin=Xclbin,
            hw_context=HwContext,
            kernel=Kernel,
            bo=Bo,
            xclBOSyncDirection=Sync,
            ert_cmd_state=State,
            xrt_info_device=Info,
        )


class Xclbin:
    def __init__(self, path: str, /) -> None:
        data = Path(_typed(path, str)).read_bytes()
        if not data.startswith(MARK):
            raise RuntimeError("Invalid xclbin")
        self._design = data.removeprefix(MARK).decode()
        self._uuid = Uuid()

    def get_uuid(self) -> "Uuid":
        return self._uuid


class Uuid:
    pass


class Device:
    def __init__(self, hardware: Hardware, index: int) -> None:
        if _unsigned(index, 32) != 0 or not hardware.present:
            raise RuntimeError(f"No such device with index '{index}'")
        if hardware.memory_limit < MAX_STREAM_BYTES:
            raise RuntimeError("mmap(addr=0, len=67108864) failed (err=-11)")
        self._hardware = hardware
        self._designs: dict[Uuid, str] = {}

    def get_info(self, key: Info, /) -> str:
        _typed(key, Info)
        return self._hardware.name

    def register_xclbin(self, xclbin: Xclbin) -> Uuid:
        self._designs[_typed(xclbin, Xclbin)._uuid] = xclbin._design
        return xclbin._uuid


class HwContext:
    def __init__(self, device: Device, uuid: Uuid) -> None:
        hardware = _typed(device, Device)._hardware
        if _typed(uuid, Uuid) not in device._designs:
            raise RuntimeError("xclbin has not been registered")
        if len(hardware.contexts) + hardware.foreign_contexts >= hardware.target.hardware_contexts:
            raise RuntimeError("DRM_IOCTL_AMDXDNA_CREATE_HWCTX IOCTL failed (err=-2)")
        if hardware.free_heap < CONFIGURATION_BYTES:
            raise RuntimeError("DRM_IOCTL_AMDXDNA_CREATE_BO IOCTL failed (err=-12)")
        self._hardware = hardware
        self._configuration = Configuration(hardware.target, device._designs[uuid], ())
        self._dead = hardware.partly_evicted and hardware.target is NPU1
        self._dependants: weakref.WeakSet[Kernel | Bo] = weakref.WeakSet()
        hardware.contexts.add(self)
        hardware.contexts_made += 1

    def __del__(self) -> None:
        if hasattr(self, "_dependants"):
            self._hardware.partly_evicted = any(c is not self for c in self._hardware.contexts)
            if self._dependants:
                self._hardware.violations.append("a kernel or a stream outlived its context")


class Bo:
    normal, cacheable, host_only = Flags.normal, Flags.cacheable, Flags.host_only

    def __init__(self, device: Device, size: int, flags: Flags, group: int) -> None:
        hardware, size = _typed(device, Device)._hardware, _unsigned(size)
        self._hardware, self._kind = hardware, (_typed(flags, Flags), _unsigned(group, 32))
        is_stream = flags is Flags.cacheable
        room = hardware.free_heap if is_stream else hardware.memory_limit - hardware.locked_bytes
        if not 0 < size <= room:
            raise RuntimeError("DRM_IOCTL_AMDXDNA_CREATE_BO IOCTL failed (err=-12)")
        self._host = np.full(size, 0xA5, np.uint8)
        self._device = hardware.simulator.allocate(size)
        (hardware.streams if is_stream else hardware.buffers).add(self)
        hardware.synced_bytes[Sync.XCL_BO_SYNC_BO_TO_DEVICE] += size

    def size(self) -> int:
        return self._host.size

    def map(self) -> memoryview:
        return memoryview(self._host)

    def sync(self, direction: Sync, size: int | None = None, offset: int | None = None, /) -> None:
        whole = size is None and offset is None
        size, offset = (self.size(), 0) if whole else (_unsigned(size), _unsigned(offset))
        if not size or offset + size > self.size():
            raise RuntimeError("Invalid BO offset and size for sync'ing")
        start, end = offset // LINE * LINE, min(-(-(offset + size) // LINE) * LINE, self.size())
        self._hardware.synced_bytes[_typed(direction, Sync)] += end - start
        if direction is Sync.XCL_BO_SYNC_BO_TO_DEVICE:
            self._device.write(start, self._host[start:end])
        else:
            self._host[start:end] = self._device.read(start, end - start)


class Kernel:
    def __init__(self, hw_context: HwContext, name: str) -> None:
        if _typed(name, str) != "MLIR_AIE":
            raise RuntimeError(f"No such kernel '{name}'")
        self._context = weakref.ref(_typed(hw_context, HwContext))
        hw_context._dependants.add(self)

    def group_id(self, argument: int, /) -> int:
        return STREAM_GROUP if _unsigned(argument, 31) == 1 else 0

    def __call__(self, *arguments: Any) -> "Run":
        run = self._start(*arguments)
        del self, arguments  # The real binding leaves no frame to keep these alive in a traceback.
        if isinstance(run, RuntimeError):
            raise run
        return run

    def _start(self, opcode: int, stream: Bo, length: int, *buffers: Bo) -> "Run | RuntimeError":
        context = self._context()
        assert context is not None, "the kernel's context has gone"
        assert _unsigned(opcode, 31) == 3, "only opcode 3 runs an instruction stream"
        assert _typed(stream, Bo)._kind == (Flags.cacheable, STREAM_GROUP)
        assert _unsigned(length, 31) <= stream.size()
        assert len(buffers) <= 5, "XRT crashes on more buffers than the xclbin declares"
        assert all(_typed(buffer, Bo)._kind == (Flags.host_only, 0) for buffer in buffers)
        context._dependants.add(stream)
        if context._dead:
            return RuntimeError("DRM_IOCTL_AMDXDNA_EXEC_CMD IOCTL failed (err=-2)")
        if context._hardware.failures:
            context._dead, failure = True, context._hardware.failures.pop(0)
            return (
                failure
                if isinstance(failure, RuntimeError)
                else Run(context._hardware, lambda: failure)
            )
        words, devices = stream._device.read(0, length).tobytes(), [b._device for b in buffers]
        return Run(context._hardware, lambda: _execute(context, words, devices))


class Run:
    """Nothing happens until it is waited for, so a missed wait leaves no results."""

    def __init__(self, hardware: Hardware, finish: Any) -> None:
        self._hardware, self._finish = hardware, finish

    def wait(self, timeout_ms: int = 0, /) -> State:
        _unsigned(timeout_ms, 32)
        if self._hardware.signals:
            self._hardware.signals -= 1
            raise RuntimeError("DRM_IOCTL_AMDXDNA_WAIT_CMD IOCTL failed (err=-4): Interrupted")
        with ThreadPoolExecutor(1) as elsewhere:  # So that the simulator adds to no open profile.
            return elsewhere.submit(self._finish).result()


def _execute(context: HwContext, stream: bytes, buffers: list[Any]) -> State:
    try:
        context._hardware.simulator.run(context._configuration, stream, buffers)
    except NpuError as error:
        context._dead, context._hardware.fault = True, str(error)
        return State.ERT_CMD_STATE_TIMEOUT
    return State.ERT_CMD_STATE_COMPLETED
