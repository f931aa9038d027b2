"""Checks a design against the limits of the array, those that mlir-aie does not check included."""

from collections.abc import Sequence

from npuc.dialect.aie.text import device_of
from npuc.dialect.aie.verify import descriptors, layout, locks, programs
from npuc.dialect.aie.verify.design import read_design
from npuc.dialect.errors import NpuError
from npuc.dialect.generic import errors
from npuc.dialect.mlir import ir
from npuc.dialect.target import Target

RULES = (
    layout.check_tiles,
    layout.check_buffers,
    layout.check_routes,
    layout.check_sequences,
    descriptors.check_channels,
    locks.check_locks,
    programs.check_programs,
    programs.check_sizes,
)
SHOWN = 8


class DesignError(errors.DesignError):
    """A design or a stream that the hardware would not run as written."""

    def __init__(self, subject: str, problems: Sequence[str]) -> None:
        self.problems = list(problems)
        lines = [f"{subject}:", *self.problems[:SHOWN]]
        if len(problems) > SHOWN:
            lines.append(f"and {len(problems) - SHOWN} more")
        super().__init__("\n  ".join(lines))


def verify_design(op: ir.Operation, target: Target) -> None:
    """Checks an `aie.device`, or the one in `op`. A DesignError lists every problem."""
    try:
        with op.context:
            design = read_design(device_of(op), target)
            problems = dict.fromkeys(problem for rule in RULES for problem in rule(design))
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        # The ops are unregistered, so MLIR has checked neither their attributes nor their operands.
        raise NpuError(f"the design is malformed; `aie-opt` can say where ({error!r})") from error
    if problems:
        raise DesignError(f"the design does not fit {target.name}", list(problems))
