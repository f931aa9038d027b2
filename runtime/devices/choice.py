"""Which device a call runs on, and which NPU it is compiled for."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from npuc.dialect.errors import NpuError
from npuc.dialect.locks import Lock
from npuc.dialect.target import DEFAULT_TARGET, Target, target_named
from npuc.runtime.device import Device
from npuc.runtime.devices.simulated import SimDevice
from npuc.runtime.devices.xrt import XrtDevice, open_npu
from npuc.runtime.installed.npu import UnknownNpu, UnusableNpu
from npuc.runtime.options import Options, with_target
from npuc.runtime.toolchain import build_xclbin, find_toolchain


class Hardware(NamedTuple):
    device: XrtDevice | None
    target: Target | None  # If there is an NPU, and it is known.
    missing: list[str]
    is_present: bool = False
    assuming: Callable[[Target], "Hardware"] | None = None  # For an NPU of an unknown name.


class SimulatorWarning(UserWarning):
    """There is an NPU, but calls run on the simulator."""


_supplied: ContextVar[Device | None] = ContextVar("npuc.device", default=None)


def _find_hardware(assumed: Target | None = None) -> Hardware:
    try:
        npu = open_npu(assumed)
    except NpuError as error:
        assuming = cache(_find_hardware) if isinstance(error, UnknownNpu) else None
        return Hardware(None, None, [error.message], isinstance(error, UnusableNpu), assuming)
    toolchain = find_toolchain()
    if toolchain.missing:
        return Hardware(None, npu.target, toolchain.missing, True)
    device = XrtDevice(npu, lambda configuration: build_xclbin(configuration, toolchain).data)
    return Hardware(device, npu.target, [], True)


class LocalDevices:
    """The devices of one machine. Each is opened once, when it is first asked for."""

    def __init__(self, find_hardware: Callable[[], tuple[Any, ...]] = _find_hardware) -> None:
        self._lock = Lock()
        self._simulator = cache(SimDevice)
        self._hardware = cache(lambda: Hardware(*find_hardware()))
        self._warned: list[list[str]] = []

    def resolve(self, kind: str | None, target_name: str | None) -> tuple[Device, Target]:
        named = target_named(target_name) if target_name else None
        with self._lock:
            if kind == "sim" and named:
                return self._simulator(), named
            found = self._hardware()
            found = found.assuming(named) if found.assuming and named else found
            target = named or found.target or DEFAULT_TARGET
            if kind is None and found.device is None and found.is_present:
                self._warn_once(found.missing)
            if kind == "sim" or (kind is None and found.device is None):
                return self._simulator(), target
        if found.device is None:
            raise NpuError("\n  ".join(['device="xrt" cannot be used:', *found.missing]))
        found.device.require_target(target)
        return found.device, target

    @property
    def awaits_a_target(self) -> bool:
        """Whether there is an NPU that would be used if a target were named."""
        return self._hardware().assuming is not None

    def _warn_once(self, missing: list[str]) -> None:
        if missing not in self._warned:
            self._warned.append(missing)
            first = 'calls run on the simulator (device="sim" says so), since the NPU is unusable:'
            warnings.warn("\n  ".join([f"npuc: {first}", *missing]), SimulatorWarning, stacklevel=1)


_local = LocalDevices()


@contextmanager
def use_device(device: Device) -> Iterator[None]:
    """Runs the calls inside on this device, in this thread, whatever the option `device` says."""
    token = _supplied.set(device)
    try:
        yield
    finally:
        _supplied.reset(token)


def settled(options: Options) -> Options:
    """The options with their target. One that is only the default does not name an unknown NPU."""
    _, target = resolve(options)
    is_open = options.target is None and options.device is None and _supplied.get() is None
    options = replace(options, device="sim") if is_open and _local.awaits_a_target else options
    return with_target(options, target.name)


def resolve(options: Options) -> tuple[Device, Target]:
    """The device and the target for a call. A process shares one device of each kind."""
    device = _supplied.get()
    if device is None:
        return _local.resolve(options.device, options.target)
    if not isinstance(device, XrtDevice):
        return device, target_named(options.target or DEFAULT_TARGET.name)
    device.require_target(target_named(options.target or device.target.name))
    return device, device.target
