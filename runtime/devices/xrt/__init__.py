"""The real NPU, through XRT's Python binding. The calls follow mlir-aie's host runtime."""

from npuc.runtime.devices.xrt.device import XrtDevice
from npuc.runtime.installed.npu import Npu, open_npu

__all__ = ["Npu", "XrtDevice", "open_npu"]
