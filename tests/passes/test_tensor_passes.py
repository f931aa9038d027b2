"""The tensor-level passes keep a program's meaning, by the interpreter."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from random_programs import generate
from random_programs.judge import compare, load

import npuc as npu
from npuc.dialect.context import parse_module, print_module
from npuc.passes.decompose import Decompose
from npuc.passes.group_heads import GroupHeads
from npuc.passes.pipeline import run_passes
from npuc.passes.simplify import Simplify
from npuc.passes.spread_loops import SpreadLoops
from npuc.runtime.interpreter import interpret

PASSES = [Simplify(), GroupHeads(), Decompose(), Simplify(), SpreadLoops()]


def rewritten(kernel: npu.Kernel, *examples: Any) -> Callable[..., list[Any]]:
    """The kernel after the passes, each of which reads the text that the one before printed."""
    module = parse_module(kernel.ir(*examples))
    for pass_ in PASSES:
        run_passes(module, [pass_])
        module = parse_module(print_module(module))
    return lambda *arguments: interpret(module, arguments)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed: int, tmp_path: Path) -> None:
    program = generate(seed)
    run = rewritten(load(program, tmp_path), *program.calls[0].arguments)
    for call in program.calls:
        compare("rewritten program", run, call)


@npu.jit
def rank(x):
    return (*npu.topk(x, 4), npu.argmax(x, axis=1))


def ranked(row: list[float]) -> list[int]:
    return sorted(range(len(row)), key=lambda i: (0, 0) if np.isnan(row[i]) else (1, -row[i]))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [(np.float16, [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0]), (np.int8, [-128, -1, 127])],
)
def test_topk_and_argmax_with_ties_and_extremes(dtype: type, values: list[float]) -> None:
    decomposed = rewritten(rank, np.zeros((8, 5), dtype))

    @settings(max_examples=40)
    @given(arrays(dtype, (8, 5), elements=st.sampled_from(values), fill=st.nothing()))
    def check(x: Any) -> None:
        order = np.array([ranked(row)[:4] for row in x.tolist()])
        for largest, indices, first in (decomposed(x), rank.reference(x)):
            np.testing.assert_array_equal(indices, order)
            np.testing.assert_array_equal(largest, np.take_along_axis(x, order, 1))
            np.testing.assert_array_equal(first, order[:, 0])

    check()


@pytest.mark.parametrize("indices", [[0, 4], [-5, 1], [4]])
def test_take_checks_its_range(indices: list[int]) -> None:
    @npu.jit
    def gather(x, ids):
        return npu.take(x, ids, axis=0)

    arguments = np.zeros((4, 2), np.float32), np.array(indices, np.int32)
    for run in (gather.reference, rewritten(gather, *arguments)):
        with pytest.raises(npu.NpuError, match=r"index (4|-5) is out of range"):
            run(*arguments)


def test_grouping_with_a_dynamic_number_of_heads_and_a_bias() -> None:
    heads = npu.Tensor[[npu.Dim("H"), ...]]

    @npu.jit
    def attend(q: heads, k: heads, v: heads, bias: heads):
        q, bias = (npu.reshape(x, [3 * k.shape[0], *x.shape[2:]]) for x in (q, bias))
        scores = q @ npu.repeat(k, 3, axis=0) + bias
        weights = npu.exp(scores - npu.max(scores, axis=-1, keepdims=True))
        return weights @ npu.repeat(v, 3, axis=0) / npu.sum(weights, -1, keepdims=True), scores

    shapes = [(2, 3, 4, 8), (2, 8, 5), (2, 5, 8), (2, 3, 4, 5)]
    arguments = [np.random.default_rng(0).standard_normal(s, np.float32) for s in shapes]
    module = parse_module(attend.ir(*arguments))
    run_passes(module, PASSES)
    assert "npu.repeat" not in print_module(module)
    for got, wanted in zip(interpret(module, arguments), attend.reference(*arguments), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)
