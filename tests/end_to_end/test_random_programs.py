"""A quick run of the random programs. `benchmarks/fuzz.py` makes the long one."""

import re
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from random_programs import KINDS, generate, judge
from random_programs.estimates import NUMPY
from random_programs.judge import compare

from npuc.dialect import tensors
from npuc.runtime.interpreter import functions


@pytest.mark.parametrize("seed", range(12))
def test_simulator_interpreter_and_numpy_agree(seed: int, tmp_path: Path) -> None:
    judge(generate(seed), tmp_path)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS[1:])
def test_block_formats_fast_products_empty_tensors_and_special_values(
    kind: str, seed: int, tmp_path: Path
) -> None:
    judge(generate(seed, kind), tmp_path)


@pytest.mark.parametrize("seed", [*range(8), *range(9, 13)])  # The result of seed 8 is all zeros.
def test_a_result_of_zeros_or_no_write_fails(seed: int) -> None:
    call = generate(seed).calls[0]
    zeros = [np.zeros(e.estimate.value.shape, NUMPY[e.dtype]) for e in call.expected]
    with pytest.raises(AssertionError, match="wrong"):
        compare("idle device", lambda *arguments: zeros, call)


def finds_a_fault(pattern, tmp_path):
    """In one of the first programs whose text has the pattern."""
    programs = (generate(seed) for seed in range(400))
    for program in islice((each for each in programs if re.search(pattern, each.text())), 6):
        (folder := tmp_path / str(program.seed)).mkdir()
        try:
            judge(program, folder)
        except AssertionError:
            return True
    return False


def test_the_programs_notice_a_value_with_two_roundings(tmp_path, monkeypatch):
    monkeypatch.setattr("npuc.lowering._cached", lambda key, compile_it: compile_it())
    monkeypatch.setattr("npuc.passes.settle_values._round", lambda value: None)
    reduce = tensors.reduce

    def rounding_for_itself(kind, source, *settings):
        return reduce(kind, tensors.cast(source, tensors.dtype(source)), *settings)

    monkeypatch.setattr(tensors, "reduce", rounding_for_itself)
    assert finds_a_fault(r"(?s)a0: [^\n]*f16.*t0 == (npu\.)?(max|min)\(t0", tmp_path)


def test_the_programs_notice_a_size_that_wraps(tmp_path, monkeypatch):
    exact = functions.scalar
    monkeypatch.setattr(functions, "scalar", lambda n, to: exact((n + 2**31) % 2**32 - 2**31, to))
    assert finds_a_fault(r"\+ 70000\) - 1\)", tmp_path)


def test_a_slice_that_starts_inside_a_word_is_not_read_past_its_slot(tmp_path: Path) -> None:
    judge(generate(371, "plain"), tmp_path)
