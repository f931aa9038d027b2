"""Tutorial 3: a residual sum and a layer norm, in one pass over memory."""

import numpy as np

import npuc as npu

Rows = npu.Tensor[[npu.Dim("rows"), 512], npu.bf16]


def normalise(x, eps):  # A plain function is inlined.
    centred = x - npu.mean(x, axis=-1, keepdims=True)
    return centred * npu.rsqrt(npu.mean(centred * centred, axis=-1, keepdims=True) + eps)


@npu.jit
def add_and_norm(x: Rows, residual: Rows, weight, bias, eps: float = 1e-5):
    total = x.astype(npu.f32) + residual  # bf16 has 8 bits, so work in f32 and round once.
    return (normalise(total, eps) * weight + bias).astype(npu.bf16)


random = np.random.default_rng(0)
x, residual = random.standard_normal((2, 1024, 512)).astype(npu.bf16)
weight, bias = random.standard_normal((2, 512)).astype(npu.bf16)

with npu.options(device="sim"), npu.profile() as profile:  # The simulator counts the traffic.
    result = add_and_norm(x, residual, weight, bias)

total = x.astype(np.float64) + residual.astype(np.float64)
expected = (total - total.mean(-1, keepdims=True)) / np.sqrt(total.var(-1, keepdims=True) + 1e-5)
expected = expected * weight.astype(np.float64) + bias.astype(np.float64)
np.testing.assert_allclose(result.astype(np.float64), expected, rtol=2**-8, atol=1e-4)

# The ops were fused, so no intermediate went to DDR: each input was read once, and the result
# written once. One intermediate in f32 would more than double this figure.
traffic = profile.ddr_bytes / (x.nbytes + residual.nbytes + result.nbytes)
assert traffic < 1.25
print(f"DDR traffic is {traffic:.2f} times the size of the inputs and the result")
