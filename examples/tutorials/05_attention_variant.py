"""Tutorial 5: attention of one's own, with a soft cap and a penalty for distance."""

import math

import numpy as np

import npuc as npu

LENGTH = npu.Dim("length")
Heads = npu.Tensor[[npu.STATIC, LENGTH, 32], npu.bf16]


# Write the whole score matrix, as a textbook does. The compiler sees that the repeated heads share
# their keys, and fuses both products around an online softmax. It knows no kernel by name.
@npu.jit
def attend(q: Heads, k: Heads, v: Heads, cap: float, slope: float):
    k, v = (npu.repeat(x, q.shape[0] // k.shape[0], axis=0) for x in (k, v))
    scores = npu.matmul(q, k.mT, out_dtype=npu.f32) / math.sqrt(q.shape[-1])
    key, query = npu.arange(k.shape[1]), npu.arange(q.shape[1])[:, None]
    scores = cap * npu.tanh(scores * (1 / cap)) - slope * (query - key)
    weights = npu.softmax(npu.where(key <= query, scores, -math.inf))
    return weights.astype(npu.bf16) @ v


def in_float64(q, k, v, cap, slope):
    q, k, v = (x.astype(np.float64).repeat(len(q) // len(x), axis=0) for x in (q, k, v))
    distance = np.subtract.outer(np.arange(q.shape[1]), np.arange(k.shape[1]))
    scores = cap * np.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / cap) - slope * distance
    weights = np.exp(np.where(distance >= 0, scores, -np.inf))
    return weights / weights.sum(-1, keepdims=True) @ v


random = np.random.default_rng(0)
q, k, v = (random.standard_normal((heads, 100, 32)).astype(npu.bf16) for heads in (4, 2, 2))
with npu.options(device="sim"), npu.profile() as profile:
    result = attend(q, k, v, cap=2.0, slope=0.05)

expected = in_float64(q, k, v, cap=2.0, slope=0.05)
error = np.linalg.norm(result.astype(np.float64) - expected) / np.linalg.norm(expected)
assert error < 0.005  # Rounding the weights and the result to bf16 gives half of that.

# One step is one pass over DDR, so the scores never left the cores. The last column of the table
# says which of your functions their time goes to.
assert len(profile.timing.steps) == 1
print(f"relative error {error:.2%}\n\n{profile.timing}")
