"""npuc beside the published figures and the roofline, and the speed of its own tools.

`--write` puts the tables into docs/internals/performance.md. The models need about 4 GB and a few
minutes; `--quick` leaves them out.
"""

# ruff: noqa: E402  (The environment has to be set before NumPy loads.)
import os

# The baseline is NumPy on one thread, with the kernels that it picks for this processor.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

import argparse
import re
import tempfile
from pathlib import Path

from speed_measured import measured_rows
from speed_modelled import modelled_rows
from speed_ratios import ratio_rows

PAGE = Path(__file__).parents[1] / "docs" / "internals" / "performance.md"
HEADS = {
    "modelled": (
        "Work",
        "Machine",
        "npuc, modelled",
        "With the host's time",
        "Best published, measured on hardware",
        "Roofline",
        "Limit",
    ),
    "ratios": ("Work", "Modelled + host", "Ratio", "With the host's time"),
    "measured": ("Work", "Measured here", "Baseline, same run", "Ratio"),
}


def table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the language models")
    parser.add_argument("--only", choices=list(HEADS))
    parser.add_argument("--write", action="store_true", help="update docs/internals/performance.md")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NPUC_CACHE_DIR"] = cache
        for name, rows in zip(HEADS, (modelled_rows, ratio_rows, measured_rows), strict=True):
            if options.only in (None, name):
                text = table(HEADS[name], rows(not options.quick))
                print(text, end="\n\n", flush=True)
                if options.write:
                    between = rf"(?s)(?<=<!-- {name} -->\n).*?(?=\n<!-- /{name} -->)"
                    PAGE.write_text(re.sub(between, lambda _, text=text: text, PAGE.read_text()))


if __name__ == "__main__":
    main()
