"""Which device a call runs on, and which NPU it is compiled for."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from npuc.dialect.errors import NpuError
from npuc.dialect.target import DEFAULT_TARGET, Target, target_named
from npuc.runtime.device import Device
from npuc.runtime.devices.simulated import SimDevice
from npuc.runtime.devices.xrt import XrtDevice, open_npu
from npuc.runtime.options import Options
from npuc.runtime.toolchain import build_xclbin, find_toolchain

# The device if it can be used, the NPU's target if there is one, and what is missing.
Hardware = tuple[XrtDevice | None, Target | None, list[str]]

_supplied: ContextVar[Device | None] = ContextVar("npuc.device", default=None)


def _find_hardware() -> Hardware:
    try:
        npu = open_npu()
    except NpuError as error:
        return None, None, [error.message]
    toolchain = find_toolchain()
    if toolchain.missing:
        return None, npu.target, toolchain.missing
    device = XrtDevice(npu, lambda configuration: build_xclbin(configuration, toolchain).data)
    return device, npu.target, []


class LocalDevices:
    """The devices of one machine. Each is opened once, when it is first asked for."""

    def __init__(self, find_hardware: Callable[[], Hardware] = _find_hardware) -> None:
        self._lock = threading.Lock()
        self._simulator = cache(SimDevice)
        self._hardware = cache(find_hardware)

    def resolve(self, kind: str | None, target_name: str | None) -> tuple[Device, Target]:
        named = target_named(target_name) if target_name else None
        with self._lock:
            if kind == "sim" and named:
                return self._simulator(), named
            npu, present, missing = self._hardware()
            target = named or present or DEFAULT_TARGET
            if kind == "sim" or (kind is None and npu is None):
                return self._simulator(), target
        if npu is None:
            raise NpuError("\n  ".join(['device="xrt" cannot be used:', *missing]))
        npu.require_target(target)
        return npu, target


_local = LocalDevices()


@contextmanager
def use_device(device: Device) -> Iterator[None]:
    """Runs the calls inside on this device, in this thread, whatever the option `device` says."""
    token = _supplied.set(device)
    try:
        yield
    finally:
        _supplied.reset(token)


def resolve(options: Options) -> tuple[Device, Target]:
    """The device and the target for a call. A process shares one device of each kind."""
    device = _supplied.get()
    if device is None:
        return _local.resolve(options.device, options.target)
    if not isinstance(device, XrtDevice):
        return device, target_named(options.target or DEFAULT_TARGET.name)
    device.require_target(target_named(options.target or device.target.name))
    return device, device.target
