"""Runs the designs of `handmade` on 256 words."""

import numpy as np
import pytest

from npuc import Simulation
from npuc.dialect.dtypes import Array
from npuc.simulator.errors import SimulatorFault
from simulator.handmade import Design

SEEDS = (None, 1, 2, 3, 4)


def arrays() -> list[Array]:
    return [np.arange(256, dtype=np.int32), np.zeros(256, np.int32)]


def fault_of(design: Design, kind: str, *phrases: str) -> SimulatorFault:
    """Every schedule must find the same fault."""
    for seed in SEEDS:
        with pytest.raises(SimulatorFault) as caught:
            Simulation(str(design), seed=seed)(*arrays())
        assert caught.value.kind == kind, caught.value
        for phrase in phrases:
            assert phrase in str(caught.value)
    return caught.value


def run(design: Design, seed: int | None = None) -> Array:
    source, result = arrays()
    Simulation(str(design), seed=seed)(source, result)
    return result
