"""Tutorial 4: a matrix product, and what its profile says."""

import numpy as np

import npuc as npu


@npu.jit
def linear(x: npu.Tensor[[npu.Dim("rows"), 512], npu.bf16], weight):
    return npu.matmul(x, weight.T, out_dtype=npu.f32)


random = np.random.default_rng(0)
weight = random.standard_normal((512, 512)).astype(npu.bf16)

for rows in (1, 256):
    x = random.standard_normal((rows, 512)).astype(npu.bf16)
    with npu.options(device="sim"), npu.profile() as profile:
        result = linear(x, weight)
    expected = x.astype(np.float64) @ weight.astype(np.float64).T
    np.testing.assert_allclose(result, expected, atol=1e-3)

    # The counts are measured by the simulator. The time is modelled, and the first call's includes
    # the load of the array, which costs more than this product does.
    print(f"\n{rows} x 512 x 512\n{profile}")

    # Two ratios say most. Tiles are padded, so a single row wastes most of the multiplier's work,
    # and each weight that it reads is used once: memory limits it. With many rows, an operand that
    # several cores need is broadcast to them, and each byte from DDR serves many products.
    useful = rows * weight.size
    print(f"{useful / profile.macs:.0%} of the MACs were useful")
    print(f"{useful / profile.ddr_bytes:.1f} useful MACs for each byte of DDR traffic")

# The timing model names what limits each step. `profile.save_trace(path)` writes its timeline.
print(f"\n{profile.timing}")
