"""Prints each f32 function's worst error on a simulated core.

The operands and the float64 references are those of the tests, with many more samples.
"""

import argparse
import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from core_code.lane_cases import measure

from npuc.dialect.accuracy import HALF_ULP
from npuc.dialect.elementwise import FULL, ROUGH, accuracy_of
from npuc.dialect.target import TARGETS
from npuc.passes.core.footprint import program_bytes
from npuc.passes.core.library import elementwise_function

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "accuracy.md"
HEAD = """<!-- Written by `benchmarks/accuracy.py --write`. -->

# Accuracy of the functions

Measured on the simulator: the worst of {:,} seeded operands on each target, against float64,
beyond the absolute part. u is 2^-24, the relative error of rounding to f32. For `add` and `sub` the
error is relative to the larger operand. The last column is what the function adds to an otherwise
empty core. Functions share subroutines, so together they take less.

| Function | Worst ulp | Worst relative, u | Bound, u | Absolute part | Estimated bytes, {} |
| --- | --- | --- | --- | --- | --- |"""


def row(fn: str, rough: bool, samples: int) -> tuple[str, bool]:
    """A line of the table, and whether the function kept its bound."""
    bound, name = accuracy_of(fn, rough), elementwise_function(fn, "f32", rough)
    errors = [measure(target, fn, rough, samples) for target in TARGETS]
    relative = max(error.relative for error in errors)
    sizes = [program_bytes([name], t) - program_bytes([], t) for t in TARGETS.values()]
    cells = (
        f"`{fn}`" + (", rough" if rough else ""),
        f"{max(error.ulps for error in errors):.{0 if rough else 2}f}",
        f"{relative / HALF_ULP:.{0 if rough else 2}f}",
        f"{bound.relative / HALF_ULP:g}",
        f"2^{math.log2(bound.absolute):.0f}",
        " / ".join(map(str, sizes)),
    )
    return f"| {' | '.join(cells)} |", relative <= bound.relative


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2_000_000, help="for each row and target")
    parser.add_argument("--write", action="store_true", help="update the page in docs/reference")
    options = parser.parse_args()
    variants = [(fn, False) for fn in FULL if FULL[fn].relative] + [(fn, True) for fn in ROUGH]
    print(text := HEAD.format(options.samples, " / ".join(TARGETS)))
    failed = []
    for fn, rough in variants:
        line, within = row(fn, rough, options.samples)
        print(line, flush=True)
        text += f"\n{line}"
        failed += [] if within else [fn]
    if options.write:
        PAGE.write_text(f"{text}\n", encoding="utf-8")
    if failed:
        print(f"Beyond their bounds: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
