"""A kernel checks an argument that cannot change only once, and any other at every call."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import npuc as npu


@dataclass(frozen=True)
class Frozen:
    parts: Any


@dataclass
class Open:
    parts: Any


@npu.jit
def first(group: Any) -> Any:
    return group.parts[0] + 1


def filled(value: float) -> npu.DeviceTensor:
    return npu.to_device(np.full(4, value, np.float32))


def test_a_change_inside_an_argument_is_seen() -> None:
    listed, opened = Frozen([filled(1)]), Open((filled(1),))
    for group in (listed, opened):
        assert first.reference(group)[0] == 2
    listed.parts[0], opened.parts = filled(5), (filled(7),)
    assert first.reference(opened)[0] == 8
    assert first.reference(listed)[0] == 6


def test_a_frozen_argument_is_not_kept_alive() -> None:
    group = Frozen((filled(1),))
    assert first.reference(group)[0] == first.reference(group)[0] == 2
    tensor = weakref.ref(group.parts[0])
    del group
    assert tensor() is None


def test_a_frozen_argument_still_has_its_dims_compared() -> None:
    @dataclass(frozen=True)
    class Row:
        values: npu.Tensor[[npu.Dim("n")]]

    @npu.jit
    def add(row: Row, x: npu.Tensor[[npu.Dim("n")]]) -> Any:
        return row.values + x

    row = Row(filled(1))
    assert add.reference(row, np.ones(4, np.float32))[0] == 2
    with pytest.raises(npu.NpuError, match="n = 4"):
        add.reference(row, np.ones(5, np.float32))
