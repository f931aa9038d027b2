"""Spreads a long sequential loop over cores that would be idle, as pieces and their merge."""

import math

from npuc.dialect.isa import BLOCK, GROUP
from npuc.dialect.ops.schedule import PartOp, PlanOp
from npuc.dialect.plans import Part
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.routine import NO_LOOP, Routine, along
from npuc.dialect.tensors import with_size
from npuc.passes.schedule.base import PlanPass, Setting
from npuc.passes.schedule.choose_schedule import choice_for
from npuc.passes.schedule.replacing import Memories, numbered
from npuc.passes.schedule.stage_operands import staged
from npuc.passes.schedule.tiling.tiling import DoesNotFit

MOST_PIECES = 64
LONG_PIECE = 1024  # In a shorter one, a partial slab costs more than a further part.
SPLIT_GAIN = 0.9  # Splitting has to save at least a tenth.


class SplitLaunches(PlanPass):
    """Run a long reduction with few results in pieces, where the estimate finds that faster."""

    name = "npu-split-launches"

    def rewrite(self, op: PartOp, plan: PlanOp, setting: Setting) -> None:
        part, memories = numbered(op)
        routine = setting.routine(part)
        splits = bool(routine.split) and len(part.extents) == len(routine.loops)
        splits &= not any(operand.clobbered for operand in part.operands) or not routine.varying & {
            *routine.stores
        }
        if part.schedule is not None or any(loop.kind == "split" for loop in routine.loops):
            return
        splits = splits and all(len(fold) < 2 for fold in setting.nest(part).folds)
        if (pinned := routine.schedule) is not None:
            unit = math.lcm(BLOCK, setting.nest(part).page or 1)
            if pinned.piece and (not splits or pinned.piece % unit):
                reason = f"a piece is a multiple of {unit}" if splits else "it has no pieces"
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
    if not extent:
        return []
    lengths = {_even(extent, pieces, nest.page) for pieces in counts if pieces > 1}
    return [length for length in sorted(lengths) if 0 < 2 * length <= extent]


def _even(extent: int, pieces: int, page: int) -> int:
    """Pieces that are all alike are one part."""
    length = ceil_div(extent, pieces)
    exact = extent % length == 0 and length % BLOCK == 0 and length >= LONG_PIECE and not page
    return length if exact else round_up(length, math.lcm(GROUP, page or 1))


def _split(part: Part, length: int, memories: Memories, setting: Setting) -> list[Part]:
    """The routines have the part's loops, then one over the pieces, and perhaps a whole one too."""
    routine = setting.routine(part)
    routines, loop = [setting.program.routines[name] for name in routine.split], routine.sequential
    whole, rest = divmod(part.extents[loop], length)
    count, added = whole + bool(rest), len(routines[0].loops) - len(routine.loops)
    extents = (*part.extents, *[count] * added)
    places = {}
    for node, memory, operand in zip(routine.transfers, part.memories, part.operands, strict=True):
        page, stride = operand.fold[0] if operand.fold else (1, operand.strides[loop])
        strides = (*operand.strides, length // page * stride, 0)[: len(extents)]
        places[node.argument, node.indexing] = memory, operand._replace(strides=strides)
    for store in (store for each in routines[:-1] for store in each.stores):
        shape = [1 if axis == NO_LOOP else extents[axis] for axis in store.axes]
        memory, operand = memories.new(shape, store.dtype, store.indexing, extents)
        places[store.argument, store.indexing] = memory, operand
        across = along(a + (a == len(part.extents)) for a in store.axes)
        strides = (*operand.strides[: len(part.extents)], 0, operand.strides[len(part.extents)])
        places[store.argument, across] = memory, operand._replace(strides=strides)

    def pieces(routine: Routine, first: int, number: int, size: int) -> Part:
        sizes = (*with_size(part.extents, loop, size), number, count)[: len(extents)]
        numbers, operands = zip(
            *(places[node.argument, node.indexing] for node in routine.transfers), strict=True
        )
        moved = tuple(
            operand._replace(
                offset=operand.offset + first * operand.strides[len(part.extents)],
                strides=tuple(s * (n > 1) for s, n in zip(operand.strides, sizes, strict=True)),
                clobbered=operand.clobbered and routine is routines[-1],
                fold=operand.fold if operand.fold and size > operand.fold[0].size else (),
            )
            for operand in operands
        )
        return Part(routine.name, sizes, moved, numbers, len(routine.stores), (first, length))

    runs = [(0, whole, length), *([(whole, 1, rest)] if rest else [])]
    merging = {"split": runs, "sequential": [(0, count, 1)], "parallel": [(0, 1, 1)]}
    return [
        pieces(each, *run)
        for each in routines
        for run in merging[each.loops[len(part.extents)].kind]
    ]
