"""Spreads a long sequential loop over cores that would be idle, as a partial and a merge launch."""

import math
from collections.abc import Mapping
from dataclasses import replace

from npuc.dialect.isa import GROUP
from npuc.dialect.routine import NO_LOOP, Routine
from npuc.dialect.target import Target
from npuc.runtime.plan.tiles.nest import nest_of
from npuc.runtime.plan.trace.launch import Access, Launch, access_of
from npuc.runtime.plan.trace.views import allocate, ceil_div, round_up

MOST_PIECES = 64


def split_choices(
    launch: Launch, routines: Mapping[str, Routine], target: Target
) -> list[list[Launch]]:
    """Ways to run the launch in pieces, with enough of those for every core or every column."""
    if not launch.routine.split or len(launch.extents) > len(launch.routine.loops):
        return []
    nest = nest_of(launch)
    batch = math.prod(nest.extents[loop] for loop in nest.parallel if loop not in nest.axes)
    extent = launch.extents[launch.routine.sequential]
    counts = {min(wanted // batch, MOST_PIECES) for wanted in (target.cores, target.columns)}
    lengths = {round_up(ceil_div(extent, pieces), GROUP) for pieces in counts if pieces > 1}
    partial, merge = (routines[name] for name in launch.routine.split)
    return [
        _split(launch, partial, merge, length)
        for length in sorted(lengths)
        if 0 < 2 * length <= extent
    ]


def _split(launch: Launch, partial: Routine, merge: Routine, length: int) -> list[Launch]:
    """Both routines have the launch's loops and then the one over the pieces."""
    loop = launch.routine.sequential
    whole, rest = divmod(launch.extents[loop], length)
    extents = (*launch.extents, whole + bool(rest))
    given = {
        (node.op, node.argument, node.axes): access
        for node, access in zip(launch.routine.transfers, launch.accesses, strict=True)
    }
    states = {
        store.argument: allocate(
            [1 if a == NO_LOOP else extents[a] for a in store.axes], store.dtype
        )
        for store in partial.stores
    }

    def bound(routine: Routine, first: int, count: int, size: int) -> Launch:
        sizes = [*launch.extents, count]
        sizes[loop] = size
        accesses = []
        for node in routine.transfers:
            if node.argument in states:
                access = access_of(states[node.argument], node.axes, extents)
            else:
                access = given[node.op, node.argument, node.axes]
                access = access._replace(strides=(*access.strides, access.strides[loop] * length))
            accesses.append(_piece(access, first, sizes))
        return replace(
            launch,
            routine=routine,
            extents=tuple(sizes),
            accesses=tuple(accesses),
            piece=(first, length),
        )

    pieces = [(0, whole, length), *([(whole, 1, rest)] if rest else [])]
    return [*(bound(partial, *piece) for piece in pieces), bound(merge, 0, extents[-1], 1)]


def _piece(access: Access, first: int, extents: list[int]) -> Access:
    strides = tuple(s if n > 1 else 0 for s, n in zip(access.strides, extents, strict=True))
    return access._replace(offset=access.offset + first * access.strides[-1], strides=strides)
