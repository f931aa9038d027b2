"""A quick run of the random programs. `benchmarks/fuzz.py` makes the long one."""

from pathlib import Path

import numpy as np
import pytest
from random_programs import KINDS, generate, judge
from random_programs.estimates import NUMPY
from random_programs.judge import compare


@pytest.mark.parametrize("seed", range(12))
def test_simulator_interpreter_and_numpy_agree(seed: int, tmp_path: Path) -> None:
    judge(generate(seed), tmp_path)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS[1:])
def test_block_formats_fast_products_and_empty_tensors(
    kind: str, seed: int, tmp_path: Path
) -> None:
    judge(generate(seed, kind), tmp_path)


@pytest.mark.parametrize("seed", range(12))
def test_a_result_of_zeros_or_no_write_fails(seed: int) -> None:
    call = generate(seed).calls[0]
    zeros = [np.zeros(e.estimate.value.shape, NUMPY[e.dtype]) for e in call.expected]
    with pytest.raises(AssertionError, match="wrong"):
        compare("idle device", lambda *arguments: zeros, call)
