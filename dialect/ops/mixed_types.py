"""Variadic operands and results whose values differ in type.

A dialect defined in Python is loaded through IRDL, which wants every value of a variadic group to
have one type. So a `Sequence[Operand[Any]]` or `Sequence[Result[Any]]` is declared to IRDL as many
groups, one for each run of equal types. The attribute that tells IRDL where the runs end exists
only while the op is being verified: it is never built, printed or parsed.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from npuc.dialect.mlir import ext, ir

MAX_TYPE_RUNS = 48
"""The most runs of equal types among an op's variadic operands, or its results."""

_SEGMENTS = {"operands": "operandSegmentSizes", "results": "resultSegmentSizes"}


def is_mixed(field: Any) -> bool:
    return bool(field.variadicity == ext.Variadicity.variadic and field.constraint is Any)


def split_fields(fields: Sequence[Any]) -> list[Any]:
    """An op's field declarations, with a group for each run in place of a mixed one."""
    split = []
    for field in fields:
        if is_mixed(field):
            split += [
                dataclasses.replace(field, name=f"{field.name}{i}") for i in range(MAX_TYPE_RUNS)
            ]
        else:
            split.append(field)
    return split


def mark_runs(op: ir.OpView, kind: str, leading: int) -> bool:
    """Tell IRDL the runs of the "operands" or "results" after the `leading` single ones."""
    types = [value.type for value in getattr(op.operation, kind)][leading:]
    runs = [len(list(run)) for _, run in itertools.groupby(types)]
    if len(runs) > MAX_TYPE_RUNS:
        return False
    sizes = [1] * leading + runs + [0] * (MAX_TYPE_RUNS - len(runs))
    op.attributes[_SEGMENTS[kind]] = ir.DenseI32ArrayAttr.get(sizes, op.context)
    return True


def unmark_runs(op: ir.OpView, kind: str) -> None:
    del op.attributes[_SEGMENTS[kind]]
