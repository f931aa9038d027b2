"""The model of a core against code that Peano has built."""

import statistics
from pathlib import Path

import pytest
from published.loops import SIZED, TIMED
from published.rows import summary
from published.schedules import BEST_BY_PEANO, SHOWN, listings, quickest_turn, rate

from npuc.dialect.aie.size import MARGIN
from npuc.dialect.target import TARGETS
from npuc.dialect.vector_unit import PRODUCT_SHAPES
from npuc.simulator.timing import CODE_ERROR

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("cases", [TIMED, SIZED], ids=["cycles", "bytes"])
def test_the_model_is_close_and_errs_on_the_harsh_side(cases):
    held_out = [abs(case.error) for case in cases if not case.fitted]
    assert 2 * len(held_out) >= len(cases) - 2
    assert statistics.median(held_out) <= 0.15
    assert max(held_out) <= 0.35
    assert min(case.error for case in cases) >= -0.35
    assert statistics.mean(case.error for case in cases) > 0


def test_the_margin_in_program_memory_covers_the_usual_error():
    assert statistics.median(abs(case.error) for case in SIZED) <= MARGIN


def test_the_error_that_users_are_told_is_the_real_one():
    figures = summary(case.error for case in TIMED)
    assert CODE_ERROR.startswith(figures)
    assert figures in (DOCS / "internals" / "timing.md").read_text(encoding="utf-8")


def test_no_product_beats_peanos_best_unless_its_schedule_is_shown(target):
    for operands in PRODUCT_SHAPES[target]:
        if (TARGETS[target], operands) not in SHOWN:
            granted = rate(quickest_turn(TARGETS[target], operands))
            assert 0 < granted <= BEST_BY_PEANO[target, operands][0]
    assert (DOCS / "reference" / "schedules.md").read_text(encoding="utf-8").endswith(listings())
