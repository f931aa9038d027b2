"""Tutorial 6: finding a deadlock in a hand-written design.

An NPU answers a deadlock with a timeout and nothing more. The simulator says who waits for what.
"""

from pathlib import Path

import numpy as np

import npuc as npu

design = Path(__file__).with_suffix(".mlir").read_text(encoding="utf-8")
x, y = np.arange(256, dtype=np.int32), np.zeros(256, np.int32)

try:
    npu.Simulation(design)(x, y)
except npu.NpuError as error:
    report = str(error)
print(report)
assert "deadlock" in report and "in_free" in report

# Follow the waits backwards. The host waits for results, which wait for the core. The core waits
# for `in_full`, which the DMA gives once it has filled the buffer. The DMA waits for `in_free`, and
# nobody gives that: the core has taken the buffer, and never hands it back.
RELEASE = '"aie.use_lock"(%in_free, %one) <{action = 1 : i32}> : (index, i32) -> ()'
mended = design.replace("// The end of a round.", RELEASE)

# A seed shuffles the order in which cores and DMAs act. A sound design does not depend on it.
for seed in (None, 1, 2):
    y[:] = 0
    npu.Simulation(mended, seed=seed)(x, y)
    np.testing.assert_array_equal(y, x + 1)
print("\nwith `in_free` released at the end of each round, the result is right")
