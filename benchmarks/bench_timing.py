"""The timing model against designs whose speed on real NPUs is published."""

import argparse
from pathlib import Path

from published.plot import plot
from published.rows import ROWS, hardware_results, summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="where to write the plot, as SVG")
    options = parser.parse_args()
    modelled = {row: row.modelled_seconds() for row in ROWS}
    errors = {row: seconds / row.published_seconds - 1 for row, seconds in modelled.items()}
    print("| Row | Machine | Work | Half | Published µs | Modelled µs | Error | Limit |")
    print("| --- | --- | --- | --- | ---: | ---: | ---: | --- |")
    for row, seconds in modelled.items():
        work = hardware_results()[row.id]["work"].removeprefix("MxKxN=").removeprefix("MxK=")
        cells = [row.id, row.machine, work, "fitted" if row.fitted else "held out"]
        cells += [f"{time * 1e6:,.0f}" for time in (row.published_seconds, seconds)]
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


if __name__ == "__main__":
    main()
