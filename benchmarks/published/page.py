"""The page of the docs that sets the timing model against what is published."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from published.loops import CASES, SIZED, TIMED
from published.rows import Row, hardware_results, summary


def page(modelled: Mapping[Row, float]) -> str:
    parts = (
        "<!-- Written by `benchmarks/bench_timing.py --write`. -->",
        "# Calibration",
        "[Modelled time](../internals/timing.md) has the method. A positive error is slower or "
        "larger.",
        *_designs(modelled),
        *_code(),
    )
    return "\n\n".join(parts) + "\n"


def _table(head: str, rows: Iterable[Sequence[str]]) -> str:
    names = head.split(", ")
    return "\n".join(f"| {' | '.join(row)} |" for row in (names, ["---"] * len(names), *rows))


def _half(fitted: bool) -> str:
    return "fitted" if fitted else "held out"


def _designs(modelled: Mapping[Row, float]) -> Iterator[str]:
    errors = {row: seconds / row.published_seconds - 1 for row, seconds in modelled.items()}

    def halves(family: str) -> Iterator[str]:
        for fitted in (True, False):
            rows = [row for row in errors if row.fitted == fitted and family in ("all", row.family)]
            yield f"{len(rows)} rows: {summary(errors[row] for row in rows)}"

    yield "## Published designs"
    families = dict.fromkeys(["all", *(row.family for row in errors)])
    yield _table("Error of the time, Fitted, Held out", ([f, *halves(f)] for f in families))
    yield _table(
        "Row, Machine, Work, Half, Published µs, Modelled µs, Error, Limit",
        (
            [
                row.id,
                row.machine,
                hardware_results()[row.id]["work"].removeprefix("MxKxN=").removeprefix("MxK="),
                _half(row.fitted),
                *(f"{each * 1e6:,.0f}" for each in (row.published_seconds, seconds)),
                f"{errors[row]:+.0%}",
                row.timing().steps[0].limit,
            ]
            for row, seconds in modelled.items()
        ),
    )


def _code() -> Iterator[str]:
    def spread(errors: list[float]) -> str:
        return f"{summary(errors)}, mean {statistics.mean(errors):+.0%}"

    yield "## Code that Peano built"
    yield _table(
        "Error, All, Held out",
        (
            [name, *(spread([c.error for c in cases if a or not c.fitted]) for a in (True, False))]
            for name, cases in (("cycles", TIMED), ("bytes", SIZED))
        ),
    )
    yield _table(
        "Code, Counted, Half, Real, Modelled, Error",
        (
            [
                c.source,
                c.unit,
                _half(c.fitted),
                f"{c.real:,.0f}",
                f"{c.modelled:,}",
                f"{c.error:+.0%}",
            ]
            for c in CASES
        ),
    )
