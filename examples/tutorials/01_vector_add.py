"""Tutorial 1: a kernel, its meaning, and its run on the array."""

import numpy as np

import npuc as npu


# A kernel is the mathematics, on whole tensors. The compiler cuts the work up for the cores, and
# plans every transfer. Nothing needs padding: 100,003 is no multiple of any tile.
@npu.jit
def add(x, y):
    return x + y


random = np.random.default_rng(0)
x, y = random.standard_normal((2, 100_003)).astype(npu.bf16)

# The first call compiles. It runs on an NPU if there is one, and otherwise on the simulator.
result = add(x, y)
np.testing.assert_array_equal(result, x + y)

# The interpreter defines what a kernel means, and needs no compilation. Use it while you write.
np.testing.assert_array_equal(add.reference(x, y), result)

# With `check`, each step of the device is compared with the interpreter, under a derived bound.
with npu.options(check=True):
    add(x, y)

print(add.ir(x, y))
print(f"{len(result):,} sums are equal to NumPy's")
