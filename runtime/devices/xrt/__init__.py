"""The real NPU, through XRT's Python binding. The calls follow mlir-aie's host runtime.

- Buffers are `host_only`, and locked in memory. A new one adds a quarter of what is stored, or what
  it must hold. Only the range that the host writes or reads is synced.
- Each context has one `cacheable` buffer object for streams. Of a stream that runs again, only the
  patched words are copied and flushed.
- Each recent configuration has a context, up to the driver's limit, and fewer if other programs
  hold some. The one unused for longest goes first; on npu1 all go at once, as its firmware needs.
- Any state but `ERT_CMD_STATE_COMPLETED` is an error that names it, and the context is dropped.
- A call is cut into dispatches of a modelled 0.5 s, for the watchdog. A wait is given up after 10
  s, and goes on after a signal.
"""

from npuc.runtime.devices.xrt.device import XrtDevice
from npuc.runtime.installed.npu import Npu, open_npu

__all__ = ["Npu", "XrtDevice", "open_npu"]
