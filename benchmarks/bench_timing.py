"""The timing model against designs whose speed on real NPUs is published."""

import argparse
import time
from pathlib import Path

import numpy as np
from published.loops import CASES, SIZED, TIMED
from published.plot import plot
from published.rows import ROWS, hardware_results, summary
from published.schedules import listings

import npuc as npu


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


def show_code() -> None:
    print("\n| Built by Peano | Counted | Half | Real | Modelled | Error |")
    print("| --- | --- | --- | ---: | ---: | ---: |")
    for case in CASES:
        cells = [case.source, case.unit, "fitted" if case.fitted else "held out"]
        print(f"| {' | '.join(cells)} | {case.real:,.0f} | {case.modelled:,} | {case.error:+.0%} |")
    for name, cases in (("cycles", TIMED), ("bytes", SIZED)):
        for half, part in (("all", cases), ("held out", [c for c in cases if not c.fitted])):
            errors = [case.error for case in part]
            print(f"{name}, {half}: {summary(errors)}, mean {np.mean(errors):+.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="where to write the plot, as SVG")
    parser.add_argument("--schedules", type=Path, help="the page of schedules to bring up to date")
    options = parser.parse_args()
    modelled = {row: row.modelled_seconds() for row in ROWS}
    errors = {row: seconds / row.published_seconds - 1 for row, seconds in modelled.items()}
    print("| Row | Machine | Work | Half | Published µs | Modelled µs | Error | Limit |")
    print("| --- | --- | --- | --- | ---: | ---: | ---: | --- |")
    for row, seconds in modelled.items():
        work = hardware_results()[row.id]["work"].removeprefix("MxKxN=").removeprefix("MxK=")
        cells = [row.id, row.machine, work, "fitted" if row.fitted else "held out"]
        cells += [f"{each * 1e6:,.0f}" for each in (row.published_seconds, seconds)]
        print(f"| {' | '.join(cells)} | {errors[row]:+.0%} | {row.timing().steps[0].limit} |")
    print()
    for name, fitted in (("fitted", True), ("held out", False)):
        half = [row for row in ROWS if row.fitted == fitted]
        print(f"{name}, {len(half)} rows: {summary(errors[row] for row in half)}")
        for family in dict.fromkeys(row.family for row in half):
            found = [errors[row] for row in half if row.family == family]
            print(f"  {family}, {len(found)} rows: {summary(found)}")
    if options.plot:
        options.plot.write_text(plot(modelled), encoding="utf-8")
    show_code()
    if options.schedules:
        introduction = options.schedules.read_text(encoding="utf-8").partition("## ")[0]
        options.schedules.write_text(introduction + listings(), encoding="utf-8")
    show_speed()


if __name__ == "__main__":
    main()
