"""A schedule, as a user or the IR gives it, in the terms of one nest."""

from functools import lru_cache

from npuc.dialect.configurations import Configuration
from npuc.dialect.isa import GROUP
from npuc.dialect.schedule import NOWHERE, Schedule
from npuc.passes.schedule.tiling.nest import ROLES, Nest
from npuc.passes.schedule.tiling.tiling import DoesNotFit, Tiling


@lru_cache(maxsize=1024)
def tiling_for(nest: Nest, configuration: Configuration, schedule: Schedule) -> Tiling:
    """Raises DoesNotFit if the schedule makes no sense for the nest."""
    tiles = [1] * len(nest.extents)
    tiles[nest.axis("d")] = nest.extents[nest.axis("d")]
    for role, size in schedule.tiles._asdict().items():
        extent = nest.extents[nest.axis(role)]
        if not size and extent > 1:
            raise DoesNotFit(f"it has no tile size for {role}, whose extent is {extent}")
        if role == "n" and size % GROUP and size < extent:
            raise DoesNotFit(f"n is a multiple of {GROUP}, or covers its loop's {extent}")
        if role == "k" and size > 1 and nest.routine.is_ordered:
            raise DoesNotFit("an ordered loop takes one index at a time, so k is 1")
        if role == "k" and extent > 1 and nest.page % min(size, extent):
            raise DoesNotFit(f"k has to divide the {nest.page} elements that lie together")
        tiles[nest.axis(role)] = max(1, min(size, extent))
    # A size within one piece is not split, and so lacks the loop over the pieces.
    is_whole = schedule.piece and all(loop.kind != "split" for loop in nest.routine.loops)
    absent = {NOWHERE, f"d{len(nest.routine.loops)}"} if is_whole else {NOWHERE}
    across, down = (
        nest.nowhere if name in absent else _loop_named(nest, name)
        for name in (schedule.across, schedule.down)
    )
    if down in nest.indexed:
        raise DoesNotFit(f"{schedule.down} goes through a table, and so can only go across")
    if schedule.direct and (not is_plain_copy(nest) or down != nest.nowhere):
        raise DoesNotFit("only a copy of whole words, with no loop down, can be direct")
    if schedule.direct and across in nest.indexed:
        tiles[across] = min(schedule.direct, nest.extents[across])
    buffering = schedule.row_depth, schedule.column_depth, schedule.resident, schedule.keep
    tiling = Tiling(
        configuration,
        nest,
        tuple(tiles),
        across,
        down,
        *buffering,
        schedule.direct,
        schedule.columns,
    )
    if not tiling.writes_once:
        raise DoesNotFit("several cores would write the same results")
    return tiling


def is_plain_copy(nest: Nest) -> bool:
    """Whether the words that it reads are those that it writes, in the same order."""
    if not nest.routine.is_copy or nest.layouts[0] != nest.layouts[1] or any(nest.skews):
        return False
    return nest.layouts[0].dense and nest.layouts[0].granule == 1 and not nest.layouts[0].transposed


def _loop_named(nest: Nest, name: str) -> int:
    """One with a single iteration has nothing to spread."""
    loop = nest.axis(name) if name in "mn" else int(name[1:])
    if (name in "mn" or loop < len(nest.extents) - len(ROLES)) and nest.extents[loop] == 1:
        return nest.nowhere
    if loop not in nest.parallel or nest.extents[loop] == 1:
        roles = [role for role in "mn" if nest.axis(role) in nest.parallel]
        others = [f"d{n}" for n in nest.parallel if n not in nest.axes]
        raise DoesNotFit(
            f"{name} is no parallel loop; those are {', '.join([*roles, *others]) or NOWHERE}"
        )
    return loop
