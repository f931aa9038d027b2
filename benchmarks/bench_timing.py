"""The timing model against designs whose speed on real NPUs is published."""

import argparse
import time
from pathlib import Path

import numpy as np
from published.page import page
from published.plot import plot
from published.rows import ROWS
from published.schedules import listings

import npuc as npu

DOCS = Path(__file__).parents[1] / "docs"


def show_speed() -> None:
    """The model's own cost, beside that of computing the product with NumPy."""
    operand = np.zeros((4096, 4096), np.int8)
    with npu.profile(run=False) as profile:
        npu.kernels.matmul(operand, operand)
    start = time.process_time()
    modelled = profile.modelled_seconds
    middle = time.process_time()
    operand.astype(np.float32) @ operand.astype(np.float32)
    taken, baseline = middle - start, time.process_time() - middle
    print(f"npuc's 4096³ product in i8: modelled {modelled * 1e3:.2f} ms")
    print(f"  measured: {taken:.1f} s of CPU to model, {taken / baseline:.1f} times NumPy's in f32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="where to write the plot, as SVG")
    parser.add_argument("--schedules", type=Path, help="a page of schedules to bring up to date")
    parser.add_argument("--write", action="store_true", help="update those, and the page, in docs/")
    options = parser.parse_args()
    modelled = {row: row.modelled_seconds() for row in ROWS}
    print(text := page(modelled))
    if options.write:
        (DOCS / "reference" / "calibration.md").write_text(text, encoding="utf-8")
        options.plot = DOCS / "images" / "timing-fit.svg"
        options.schedules = DOCS / "reference" / "schedules.md"
    if options.plot:
        options.plot.write_text(plot(modelled), encoding="utf-8")
    if options.schedules:
        introduction = options.schedules.read_text(encoding="utf-8").partition("## ")[0]
        options.schedules.write_text(introduction + listings(), encoding="utf-8")
    show_speed()


if __name__ == "__main__":
    main()
