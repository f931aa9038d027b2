"""The timing model against results from real NPUs."""

import statistics
from functools import cache
from pathlib import Path

import pytest
from published.page import page
from published.plot import plot
from published.rows import ROWS, Row, hardware_results, summary

from npuc.dialect.machines import MACHINES
from npuc.simulator.timing import KNOWN_ERROR

DOCS = Path(__file__).parents[2] / "docs"
HELD_OUT = [row for row in ROWS if not row.fitted]


@cache
def modelled() -> dict[Row, float]:
    return {row: row.modelled_seconds() for row in ROWS}


def errors(rows: list[Row]) -> list[float]:
    return [abs(modelled()[row] / row.published_seconds - 1) for row in rows]


def test_half_of_the_rows_are_held_out_across_kinds_and_targets() -> None:
    assert 2 * len(HELD_OUT) >= len({row.id for row in ROWS}) >= 25
    assert {row.family for row in HELD_OUT} == {"gemm", "gemv", "elementwise", "ddr"}
    assert {MACHINES[row.machine].target.name for row in HELD_OUT} == {"npu1", "npu2"}
    for row in ROWS:
        assert MACHINES[row.machine].target.name == hardware_results()[row.id]["target"]


def test_the_rows_held_out_are_modelled_well() -> None:
    assert statistics.median(errors(HELD_OUT)) <= 0.1
    assert max(errors(HELD_OUT)) <= 0.5


def test_copies_are_modelled_well_though_held_out() -> None:
    copies = [row for row in HELD_OUT if row.id in ("ddr-17", "ddr-18", "ddr-19")]
    assert len(copies) == 3 and max(errors(copies)) <= 0.12


def test_the_error_that_users_are_told_is_the_real_one() -> None:
    figures = summary(errors(HELD_OUT))
    assert KNOWN_ERROR.startswith(figures)
    assert figures in (DOCS / "internals" / "timing.md").read_text(encoding="utf-8")
    assert page(modelled()) == (DOCS / "reference" / "calibration.md").read_text(encoding="utf-8")
    assert plot(modelled()) == (DOCS / "images" / "timing-fit.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize("row", [row for row in ROWS if row.family != "gemm"], ids=lambda r: r.id)
def test_a_rebuilt_design_moves_its_bytes_no_faster_than_ddr_can(row: Row) -> None:
    (step,) = row.timing().steps
    assert step.ddr_bytes >= row.work
    assert step.seconds >= step.ddr_bytes / MACHINES[row.machine].ddr_combined_bandwidth > 0
