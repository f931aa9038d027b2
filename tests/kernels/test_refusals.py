"""Arguments with which a library kernel would give a plausible wrong result."""

import numpy as np
import pytest

import npuc as npu
from npuc.kernels import append_kv, attention, rope


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("kernel", "arguments", "keywords", "message"),
    [
        (append_kv, (ones(1, 4, 4, 8), ones(1, 2, 1, 4), 0), {}, "4 heads of 8"),
        (attention, [ones(1, 1, 4, 8, dtype=np.int8)] * 3, {}, "q must be bf16"),
        (attention, [ones(1, 1, 4, 8)] * 3, {"bias": ones(4, dtype=bool)}, "for a mask"),
        (rope, (ones(1, 1, 3, 4), ones(3, 2), ones(3, 7)), {}, "but sin 7"),
    ],
)
def test_they_are_refused(kernel, arguments, keywords, message):
    with pytest.raises(npu.NpuError, match=message):
        kernel(*arguments, **keywords)


def test_integers_saturate_in_an_i8_cache():
    cache = np.zeros((1, 1, 1, 4), np.int8)
    append_kv(cache, np.array([[[[200, -300, 5, 0]]]], np.int32), 0)
    assert cache.ravel().tolist() == [127, -128, 5, 0]
