"""The smallest form of each kind of fault that the random programs have shown."""

from typing import Any

import numpy as np

import npuc as npu


def whole_numbers(dtype: npu.DType, *shape: int) -> Any:
    return np.random.default_rng(shape).integers(-4, 5, shape, np.int8).astype(dtype)


def assert_as_interpreted(kernel: npu.Kernel, *arguments: Any, target: str = "npu2") -> None:
    with npu.options(target=target, device="sim", check=True):
        np.testing.assert_array_equal(kernel(*arguments), kernel.reference(*arguments))


def test_a_slot_of_one_panel_with_more_rows_than_a_descriptor_wraps() -> None:
    a, b = whole_numbers(npu.i8, 1, 34), whole_numbers(npu.i8, 513, 34)
    assert_as_interpreted(npu.jit(lambda x, y: x @ y.T), a, b, target="npu1")


def test_a_repeat_of_a_computed_value_of_dynamic_size() -> None:
    @npu.jit
    def repeated(x: npu.Tensor[[npu.DYNAMIC, 5], npu.f32]):
        return npu.repeat(x.astype(npu.f16), 3, axis=1)

    assert_as_interpreted(repeated, whole_numbers(npu.f32, 7, 5))
