"""Fits the timing model's free parameters to the fitted half of the published designs.

It prints values for dialect/machines.py, and never looks at the rows that are held out.
"""

import math
from dataclasses import replace

from published.rows import ROWS, Row, summary

from npuc.dialect.machines import MACHINES, Machine

# The figures that no row gives directly, as (machine, field).
PARAMETERS = (("krackan", "ddr_bandwidth"), ("krackan", "ddr_combined_bandwidth"))
STEPS = (1.2, 1.08, 1.03, 1.01)  # Factors by which a parameter is tried, from coarse to fine.
NOTICEABLE = 0.01  # A parameter bears on a row if the largest step moves its time by this much.


def rows_on(machine: Machine) -> list[Row]:
    return [row for row in ROWS if row.fitted and row.machine == machine.name]


def scaled(machine: Machine, field: str, factor: float) -> Machine:
    return replace(machine, **{field: getattr(machine, field) * factor})


def loss(machine: Machine) -> float:
    return sum(math.log1p(row.error(machine)) ** 2 for row in rows_on(machine))


def improve(machine: Machine, field: str, step: float) -> Machine:
    """Moves one parameter for as long as that gains more than a rounding error."""
    best = loss(machine)
    for factor in (step, 1 / step):
        while (found := loss(tried := scaled(machine, field, factor))) < best - 1e-4:
            machine, best = tried, found
    return machine


def bears_on(machine: Machine, field: str) -> list[str]:
    high, low = (scaled(machine, field, factor) for factor in (STEPS[0], 1 / STEPS[0]))
    return [row.id for row in rows_on(machine) if row.error(low) - row.error(high) > NOTICEABLE]


def main() -> None:
    machines = dict(MACHINES)
    for step in STEPS:
        for name, field in PARAMETERS:
            machines[name] = improve(machines[name], field, step)
    for name, field in PARAMETERS:
        before, after = (getattr(each[name], field) for each in (MACHINES, machines))
        print(f"{name} {field}: {after:.3g} (now {before:.3g})")
        print(f"  bears on {', '.join(bears_on(machines[name], field))}")
    errors = [row.error(machines[row.machine]) for row in ROWS if row.fitted]
    print(f"error of the fitted rows: {summary(errors)}")


if __name__ == "__main__":
    main()
