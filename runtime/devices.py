"""Which device a call runs on, and which NPU it is compiled for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from npuc.dialect.errors import NpuError
from npuc.dialect.target import NPU2, Target, target_named
from npuc.runtime.device import Device
from npuc.runtime.options import Options
from npuc.runtime.sim_device import SimDevice

_supplied: ContextVar[Device | None] = ContextVar("npuc.device", default=None)
_shared: dict[str, Device] = {}
_opening = threading.Lock()


@contextmanager
def use_device(device: Device) -> Iterator[None]:
    """Runs the calls inside on this device, in this thread, whatever the options say."""
    token = _supplied.set(device)
    try:
        yield
    finally:
        _supplied.reset(token)


def resolve(options: Options) -> tuple[Device, Target]:
    """The device and the target for a call. A process has one device of each kind."""
    device = _supplied.get() or _shared_device(options.device or "sim")
    return device, target_named(options.target) if options.target else NPU2


def _shared_device(kind: str) -> Device:
    with _opening:
        if kind not in _shared:
            if kind != "sim":
                raise NpuError(f"the device {kind!r} is not available")
            _shared[kind] = SimDevice()
        return _shared[kind]
