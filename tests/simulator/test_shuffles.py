"""npuc's own designs do not depend on the order in which cores and DMAs act."""

import numpy as np
from ml_dtypes import bfloat16

import npuc as npu
from npuc.runtime.devices import SimDevice, use_device

SCHEDULES = 20


@npu.jit
def layer(x, weight, other):  # type: ignore[no-untyped-def]
    hidden = x @ weight + 1.0
    return (hidden * hidden) @ other.T, npu.sum(hidden, axis=1)


def test_twenty_shuffled_schedules_give_the_same_bits(target: str) -> None:
    rng = np.random.default_rng(0)
    operands = [
        rng.normal(size=shape).astype(bfloat16) for shape in ((70, 130), (130, 257), (33, 257))
    ]
    with npu.options(target=target):
        expected = layer(*operands)
        with use_device(SimDevice(seed=1)):  # Each dispatch draws a schedule of its own.
            for _ in range(SCHEDULES):
                assert [r.tobytes() for r in layer(*operands)] == [r.tobytes() for r in expected]
    assert np.isfinite(expected[0].astype(np.float32)).all() and expected[0].any()
