"""The devices behind `npuc.runtime.device.Device`, and the choice between them."""

from npuc.runtime.devices.choice import resolve, use_device
from npuc.runtime.devices.simulated import SimDevice

__all__ = ["SimDevice", "resolve", "use_device"]
