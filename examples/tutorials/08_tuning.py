"""Tutorial 8: reading a product's schedule, and trying others."""

import re

import numpy as np

import npuc as npu


@npu.jit
def linear(x, weight, schedule=None):
    npu.schedule_hint(schedule)  # With None, the compiler searches.
    return x @ weight.T


# Small whole numbers add up exactly in any order, so every schedule has to give the same bits.
random = np.random.default_rng(0)
x, weight = (random.integers(-2, 3, (rows, 256)).astype(npu.bf16) for rows in (320, 512))
expected = linear.reference(x, weight)

# `explain` runs nothing. It prints each step's schedule as text that `schedule_hint` takes back.
report = linear.explain(x, weight)
print(report, end="\n\n")
found = re.search(r"#npu\.schedule<.*>", report)[0]

# The search tries only some tile sizes. Four rows of cores with 40 rows each cover these 320 in two
# rounds, with no core left idle. A taller tile also reads the weights fewer times.
for rows in (8, 40, 160):
    schedule = re.sub(r"m = \d+", f"m = {rows}", found)
    try:
        with npu.options(device="sim"), npu.profile() as profile:
            result = linear(x, weight, schedule)
    except npu.NpuError as error:  # A schedule is obeyed or refused, and never changed quietly.
        print(f"m = {rows}: {error.message}")
        continue
    np.testing.assert_array_equal(result, expected)
    time = profile.timing.total.seconds * 1e6
    print(f"m = {rows}: {time:.0f} us modelled, {profile.ddr_bytes:,} bytes of DDR traffic")
