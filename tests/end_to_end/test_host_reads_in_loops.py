"""Elements that the host reads while the iterations of a loop are being gathered."""

from typing import Any

import numpy as np
import pytest

import npuc as npu

ROWS = np.arange(45, dtype=np.float32).reshape(9, 5)


def test_a_table_that_a_reshape_has_to_copy() -> None:
    @npu.jit
    def gather(x: Any, table: Any, out: Any) -> None:
        for i in npu.loop(4):
            out[i] = x[npu.reshape(table.T, (-1,))[i + 1]]

    out = np.zeros((4, 5), np.float32)
    gather(ROWS, np.array([[1, 2, 3], [4, 5, 6]]), out)
    np.testing.assert_array_equal(out, ROWS[[4, 2, 5, 3]])


def test_a_computed_table_that_is_first_read_after_an_iteration_has_begun() -> None:
    @npu.jit
    def combine(x: Any, table: Any, out: Any) -> Any:
        chosen = table + 1
        for i in npu.loop(4):
            doubled = x[i] * 2
            out[i, 0] = doubled
            out[i, 1] = doubled + x[chosen[i]] + chosen[0:1]
        tripled = x[8] * 3  # It takes whatever memory the loop is thought to have left.
        out[0, 0] += tripled
        return x[0] + tripled

    x = np.arange(9 * 1024, dtype=np.float32).reshape(9, 1024)
    table, out = np.array([7, 0, 3, 5]), np.zeros((4, 2, 1024), np.float32)
    np.testing.assert_array_equal(combine(x, table, out), x[0] + 3 * x[8])
    np.testing.assert_array_equal(out[1:, 0], 2 * x[1:4])
    np.testing.assert_array_equal(out[:, 1], 2 * x[:4] + x[table + 1] + 8)


@pytest.mark.parametrize("written", [0, 1])
def test_an_element_that_nothing_has_written(written: int) -> None:
    @npu.jit
    def pick(x: Any, count: npu.Index) -> Any:
        table = npu.empty([3], npu.i32)
        table[:count] = 1
        return x[table[2]]

    with pytest.raises(npu.NpuError, match=r"element \[2\] of this tensor is used before it is"):
        pick(ROWS, written)
