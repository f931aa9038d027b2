"""What the interpreter promises beyond NumPy's arithmetic, which the random programs cover."""

import gc

import numpy as np
import pytest

import npuc as npu
from npuc.dialect.context import parse_module
from npuc.dialect.evaluation.functions import entry_function, read_function
from npuc.runtime.interpreter import interpret


def test_every_op_rounds() -> None:
    @npu.jit
    def there_and_back(x):
        return x + 256.0 - 256.0

    assert there_and_back.reference(np.array([0.75, 1.5], npu.bf16)).tolist() == [0.0, 2.0]


def test_floats_truncate_and_saturate() -> None:
    x = np.array([1.9, -1.9, 200.0, -np.inf, 3e9, np.nan], np.float32)
    narrow, wide = npu.jit(lambda v: (v.astype(npu.i8), v.astype(npu.i32))).reference(x)
    assert narrow.tolist() == [1, -1, 127, -128, 127, 0]
    assert wide.tolist() == [1, -1, 200, -(2**31), 2**31 - 1, 0]


def test_softmax_of_a_masked_row_is_zero() -> None:
    x = np.array([[-np.inf, -np.inf], [1e4, -np.inf]], np.float32)
    assert npu.jit(lambda v: npu.softmax(v)).reference(x).tolist() == [[0, 0], [1, 0]]


def test_a_read_is_a_snapshot() -> None:
    @npu.jit
    def swap(x):
        first, second = x[:2] + 0, x[2:] + 0
        x[:2] = second
        x[2:] = first
        return first

    x = np.arange(4, dtype=np.int32)
    assert swap.reference(x).tolist() == [0, 1]
    assert x.tolist() == [2, 3, 0, 1]


def test_an_error_leaves_the_arguments_alone() -> None:
    @npu.jit
    def fill(out, count: npu.Index):
        for i in npu.loop(count):
            npu.assemble(npu.full([1], 1.0, npu.f32), [i], out)

    out = np.zeros(3, np.float32)
    with pytest.raises(npu.NpuError, match=r"test_interpreter\.py:\d+"):
        fill.reference(out, 4)
    assert not out.any()


def test_a_program_outlives_its_module() -> None:
    x = np.arange(3, dtype=np.float32)
    module = parse_module(npu.jit(lambda v: v * v).ir(x))
    program = read_function(entry_function(module))
    del module
    gc.collect()
    assert interpret(program, [x])[0].tolist() == [0, 1, 4]
