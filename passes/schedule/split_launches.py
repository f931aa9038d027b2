"""Spreads a long sequential loop over cores that would be idle, as pieces and their merge."""

import math

from npuc.dialect.isa import GROUP
from npuc.dialect.ops.schedule import PartOp, PlanOp
from npuc.dialect.plans import Part
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.routine import NO_LOOP, Routine
from npuc.passes.schedule.base import PlanPass, Setting
from npuc.passes.schedule.choose_schedule import choice_for
from npuc.passes.schedule.replacing import Memories, numbered
from npuc.passes.schedule.stage_operands import staged
from npuc.passes.schedule.tiling.tiling import DoesNotFit

MOST_PIECES = 64
SPLIT_GAIN = 0.9  # Splitting has to save at least a tenth.


class SplitLaunches(PlanPass):
    """Run a long reduction with few results in pieces, where the estimate finds that faster."""

    name = "npu-split-launches"

    def rewrite(self, op: PartOp, plan: PlanOp, setting: Setting) -> None:
        part, memories = numbered(op)
        routine = setting.routine(part)
        splits = bool(routine.split) and len(part.extents) == len(routine.loops)
        if part.schedule is not None or any(loop.kind == "split" for loop in routine.loops):
            return
        if (pinned := routine.schedule) is not None:
            if pinned.piece and (not splits or pinned.piece % GROUP):
                reason = f"a piece is a multiple of {GROUP}" if splits else "it has no pieces"
                raise DoesNotFit(f"{reason}; leave `piece` out")
            if 0 < pinned.piece < part.extents[routine.sequential]:
                memories.replace(op, _split(part, pinned.piece, memories, setting))
        elif splits and (lengths := _lengths(part, setting)):
            best = [part]
            for length in lengths:
                other = _split(part, length, memories, setting)
                if _cycles(other, memories, setting) < SPLIT_GAIN * _cycles(
                    best, memories, setting
                ):
                    best = other
            if best != [part]:
                memories.replace(op, best)


def _cycles(parts: list[Part], memories: Memories, setting: Setting) -> float:
    regular = (each for part in parts for each in staged(part, memories, setting))
    return sum(choice_for(each, setting).cycles for each in regular)


def _lengths(part: Part, setting: Setting) -> list[int]:
    """Of pieces of which there are enough for every core, or for every column."""
    nest, target = setting.nest(part), setting.configuration.target
    batch = math.prod(nest.extents[loop] for loop in nest.parallel if loop not in nest.axes)
    extent = part.extents[nest.routine.sequential]
    counts = {min(wanted // batch, MOST_PIECES) for wanted in (target.cores, target.columns)}
    lengths = {round_up(ceil_div(extent, pieces), GROUP) for pieces in counts if pieces > 1}
    return [length for length in sorted(lengths) if 0 < 2 * length <= extent]


def _split(part: Part, length: int, memories: Memories, setting: Setting) -> list[Part]:
    """The partial and the merge routine have the part's loops and then the one over the pieces."""
    routine = setting.routine(part)
    partial, merge = (setting.program.routines[name] for name in routine.split)
    loop = routine.sequential
    whole, rest = divmod(part.extents[loop], length)
    extents = (*part.extents, whole + bool(rest))
    places = {
        (node.argument, node.indexing): (
            memory,
            operand._replace(strides=(*operand.strides, operand.strides[loop] * length)),
        )
        for node, memory, operand in zip(
            routine.transfers, part.memories, part.operands, strict=True
        )
    }
    for store in partial.stores:
        shape = [1 if axis == NO_LOOP else extents[axis] for axis in store.axes]
        place = memories.new(shape, store.dtype, store.indexing, extents)
        places[store.argument, store.indexing] = place

    def pieces(routine: Routine, first: int, count: int, size: int) -> Part:
        sizes = [*part.extents, count]
        sizes[loop] = size
        numbers, operands = zip(
            *(places[node.argument, node.indexing] for node in routine.transfers), strict=True
        )
        moved = tuple(
            operand._replace(
                offset=operand.offset + first * operand.strides[-1],
                strides=tuple(s * (n > 1) for s, n in zip(operand.strides, sizes, strict=True)),
                clobbered=operand.clobbered and routine is merge,
            )
            for operand in operands
        )
        return Part(
            routine.name, tuple(sizes), moved, numbers, len(routine.stores), (first, length)
        )

    runs = [(0, whole, length), *([(whole, 1, rest)] if rest else [])]
    return [*(pieces(partial, *run) for run in runs), pieces(merge, 0, extents[-1], 1)]
