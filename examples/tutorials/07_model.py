"""Tutorial 7: a small model as one kernel, with its weights packed and kept on the device.

For published language models there are `npu.models.load` and `npuc generate`.
"""

from dataclasses import dataclass

import numpy as np

import npuc as npu

VOCABULARY, WIDTH, HIDDEN, LAYERS = 200, 64, 128, 2
TOKENS = npu.Dim("tokens")


# Arguments may nest in lists and dataclasses, whose methods are inlined like any helper.
@dataclass
class Layer:
    up: npu.DeviceTensor
    down: npu.DeviceTensor

    def __call__(self, x):
        return x + npu.silu(x @ self.up.T) @ self.down.T


@npu.jit
def model(ids: npu.Tensor[[TOKENS], npu.i32], table, layers):
    x = table[ids]  # The host turns the indices into transfers.
    for layer in layers:  # Unrolled: all layers share one configuration and one dispatch.
        x = layer(x)
    return npu.matmul(x, table.T, out_dtype=npu.f32)


def in_float64(ids, table, layers):
    table = table.numpy().astype(np.float64)
    x = table[ids]
    for layer in layers:
        hidden = x @ layer.up.numpy().T  # `.numpy()` gives the values that the packed bytes mean.
        x = x + hidden / (1 + np.exp(-hidden)) @ layer.down.numpy().T
    return x @ table.T


def drawn(rows, columns):
    return npu.quantize(random.standard_normal((rows, columns)) / np.sqrt(columns), "q8_0")


random = np.random.default_rng(0)
table = npu.to_device(random.standard_normal((VOCABULARY, WIDTH)).astype(npu.bf16))
layers = [Layer(drawn(HIDDEN, WIDTH), drawn(WIDTH, HIDDEN)) for _ in range(LAYERS)]

for ids in (np.array([5, 17, 199, 0, 42]), np.array([8])):
    with npu.profile() as profile:
        logits = model(ids, table, layers)
    expected = in_float64(ids, table, layers)
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    assert error < 0.01 and profile.dispatches == 1
    print(f"{len(ids)} tokens: {profile.dispatches} dispatch, relative error {error:.2%}")
