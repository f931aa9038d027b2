"""Kernels in closures, classes and notebooks, and what happens when what they use changes."""

import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from written_kernels import ramp, run_cell

import npuc as npu


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("SCALE = 3", 8),
        ("def helper(t): return t * 10", 15),
        ("helper.__code__ = (lambda t: -t).__code__", 4),
        ("TABLE['a'][0] = 9", 15),
        ("config.shift = 0", 4),
        ("Config.bias = lambda self: 0", 6),
        ("SCALE = float('2'); UNUSED = 1", 7),
    ],
)
def test_a_change_to_what_a_kernel_captures_is_noticed(change: str, expected: int) -> None:
    names = run_cell("""
        class Config:
            def bias(self):
                return 1
        SCALE, TABLE, config = 2.0, {"a": [1]}, Config()
        config.shift = 3
        def helper(t):
            return t * SCALE
        @npu.jit
        def kernel(x):
            return helper(x) + TABLE["a"][0] + config.shift + config.bias()
    """)
    kernel, one = names["kernel"], np.ones(1, np.float32)
    assert kernel.reference(one) == 7
    before = kernel._latest
    run_cell(change, names)
    assert kernel.reference(one) == expected
    assert (kernel._latest is before) == (expected == 7)


def test_a_closure_with_string_annotations() -> None:
    names = run_cell("""
        from __future__ import annotations
        def make(width, scale):
            N = npu.Dim("N")
            class Holder:
                @staticmethod
                @npu.jit
                def kernel(x: npu.Tensor[[N, width]], by: "npu.Index", note: NotImported = None):
                    return x * scale + by
            def rescale(to):
                nonlocal scale
                scale = to
            return Holder().kernel, rescale
    """)
    kernel, rescale = names["make"](2, 3)
    assert kernel.reference(ramp(1, 2), 1).tolist() == [[1, 4]]
    assert "tensor<?x2xf32>" in kernel.ir(ramp(1, 2), 1)
    rescale(5)
    assert kernel.reference(ramp(1, 2), 1).tolist() == [[1, 6]]


def test_a_method_takes_the_tensors_of_self() -> None:
    names = run_cell("""
        import logging
        class Linear:
            def __init__(self, weight):
                self.weight = weight
            def __call__(self, x):
                return x * self.weight
        class Model:
            def __init__(self, weight):
                self.log, self.layers, self.shift = logging.getLogger(), [Linear(weight)], 1
            @npu.jit
            def inner(self, x):
                return self.layers[0](x)
            @npu.jit
            def forward(self, x, activation=npu.abs):
                return activation(self.inner(x)) + self.shift
    """)
    model = names["Model"](-ramp(2))
    assert model.forward.reference(ramp(2)).tolist() == [1, 2]
    model.layers[0].weight, model.shift = ramp(2) * 5, 2
    assert model.forward.reference(ramp(2), activation=lambda t: -t).tolist() == [2, -3]


def test_a_method_may_use_super_and_private_names() -> None:
    class Base:
        def __init__(self) -> None:
            self.__weight = ramp(2) + 1

        @npu.jit
        def apply(self, x):
            return self.scaled(x)

        def scaled(self, x):
            return x * self.__weight

    class Derived(Base):
        def __init__(self) -> None:
            super().__init__()
            self.__weight = 10.0

        @npu.jit
        def apply(self, x):
            return super().apply(x) + 1

        def scaled(self, x):
            return super().scaled(x) * self.__weight

    assert Derived().apply.reference(ramp(2)).tolist() == [1, 21]


def test_lambdas_on_one_line_and_wrapped_helpers() -> None:
    names = run_cell("""
        import functools
        def doubled(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return 2 * function(*args, **kwargs)
            return wrapper
        @npu.jit
        @doubled
        def wrapped(x: npu.Tensor[[B]], *more, by=1):
            return sum(more, x) + by
        up, down = npu.jit(lambda x: (lambda y: y + 1)(x)), npu.jit(lambda x: x - 1)
    """)
    x = ramp(1)
    assert (names["up"].reference(x), names["down"].reference(x)) == (1, -1)
    assert names["wrapped"].reference(x, x + 1, x + 2, by=4) == 14


def test_an_edit_that_keeps_the_timestamp_is_seen(tmp_path: Path) -> None:
    path, kernels = tmp_path / "edited.py", []
    for scale in (2, 3):
        path.write_text(f"import npuc\n@npuc.jit\ndef kernel(x):\n    return x * {scale}\n")
        os.utime(path, (0, 0))
        kernels.append(runpy.run_path(str(path))["kernel"])
    assert [kernel.reference(ramp(2))[1] for kernel in kernels] == [2, 3]


def test_a_kernel_in_python_dash_c() -> None:
    code = "import npuc, numpy\nprint(npuc.jit(lambda x: x + 1).reference(numpy.arange(2)))"
    assert subprocess.check_output([sys.executable, "-c", code, "more"], text=True) == "[1 2]\n"


def test_a_function_without_source_is_refused() -> None:
    with pytest.raises(npu.NpuError, match="define it in a file or a notebook"):
        npu.jit(eval(compile("lambda x: x", "<none>", "eval"))).reference(ramp(1))


def test_threads_share_a_kernel() -> None:
    kernel = run_cell("kernel = npu.jit(lambda x, scale: x * scale)")["kernel"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: kernel.reference(ramp(2), n % 3)[1], range(24)))
    assert results == [0, 1, 2] * 8
    assert len(kernel._specialisations) == 3
