"""Calls from several threads at once, on the one simulated device."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import npuc as npu

THREADS, CALLS = 4, 5


@npu.jit
def shifted(x: npu.Tensor[[npu.DYNAMIC, 32], npu.i32], table, row: npu.Index, total):
    total += 1
    return x + table[row]


def test_threads_share_compilations_and_weights_but_not_options_or_profiles() -> None:
    table = np.arange(THREADS * 32, dtype=np.int32).reshape(THREADS, 32)
    resident, together = npu.to_device(table), threading.Barrier(THREADS)

    def work(number: int) -> npu.Profile:
        total = npu.to_device(np.zeros(8, np.int32))
        with npu.options(target=("npu1", "npu2")[number % 2]), npu.profile() as counts:
            together.wait()
            for call in range(CALLS):
                x = np.full((1 + 7 * call + number % 3, 32), 1000 * number + call, np.int32)
                result = shifted(x, resident, number, total)
                np.testing.assert_array_equal(result, x + table[number])
        assert total.numpy().tolist() == [CALLS] * 8
        return counts

    with ThreadPoolExecutor(THREADS) as pool:
        profiles = list(pool.map(work, range(THREADS)))
    assert [each.dispatches for each in profiles] == [CALLS] * THREADS
    assert [sum(each.compilations for each in profiles[first::2]) for first in (0, 1)] == [1, 1]
