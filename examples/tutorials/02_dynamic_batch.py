"""Tutorial 2: one compilation for every batch size."""

import numpy as np

import npuc as npu

# An unannotated tensor is compiled for as it is given, so another shape compiles again. A `Dim` is
# known only at the call, and an `Index` is an integer that is.
BATCH = npu.Dim("batch")


@npu.jit
def add_row(x: npu.Tensor[[BATCH, 96], npu.f32], table, row: npu.Index):
    return x + table[row]


random = np.random.default_rng(0)
table = random.standard_normal((10, 96), np.float32)
resident = npu.to_device(table)  # Copied once. A NumPy array is copied at each call.

add_row(np.zeros((8, 96), np.float32), resident, 0)
with npu.profile() as profile:
    for batch, row in [(1, 3), (37, 9), (500, 0)]:
        x = random.standard_normal((batch, 96), np.float32)
        np.testing.assert_allclose(add_row(x, resident, row), x + table[row], rtol=0, atol=2**-20)

# Only the instruction stream differs between the calls. The array is not even loaded again.
assert (profile.compilations, profile.configurations) == (0, 0)
print(f"{profile.dispatches} more sizes took {profile.compilations} compilations")

# What cannot be checked at compile time is checked before the dispatch.
try:
    add_row(x, resident, 10)
except npu.NpuError as error:
    print(error)
