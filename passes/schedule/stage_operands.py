"""Turns any part into parts whose transfers a DMA can make.

A DMA moves whole, aligned words. Rows that all start at the same place in a word are read from its
start, and the cores shift them. Narrow elements that lie otherwise are first spread to a word each,
where every offset and stride is within reach, and packed again after a write. An operand that the
part itself would overwrite, or that must arrive in panels and cannot, is copied.
"""

import math
from itertools import accumulate
from operator import mul

from npuc.dialect.isa import BLOCK, SHIFT, SHORT_RUN
from npuc.dialect.ops.schedule import PartOp, PlanOp
from npuc.dialect.plans import COPY, INDEXED, Operand, Part, unfolded
from npuc.dialect.rounding import round_up
from npuc.dialect.routine import NO_LOOP, along
from npuc.dialect.target import WORD
from npuc.dialect.tensors import with_size
from npuc.passes.schedule.base import PlanPass, Setting
from npuc.passes.schedule.replacing import Memories, numbered
from npuc.passes.schedule.tiling.nest import Nest

Place = tuple[int, Operand]  # A memory's number, and where in it.
Staging = tuple[
    list[Part], Place, list[Part]
]  # What runs before, the new operand, what runs after.


class StageOperands(PlanPass):
    """Copy the operands that a DMA cannot reach, or that the step would overwrite."""

    name = "npu-stage-operands"

    def rewrite(self, op: PartOp, plan: PlanOp, setting: Setting) -> None:
        part, memories = numbered(op)
        if (parts := staged(part, memories, setting)) != [part]:
            memories.replace(op, parts)


def staged(part: Part, memories: Memories, setting: Setting) -> list[Part]:
    """Parts with the effect of `part`. A sum over nothing still writes its zeros."""
    routine = setting.routine(part)
    empty = [any(part.extents[loop] == 0 for loop in node.loops) for node in routine.transfers]
    if all(empty[-len(routine.stores) :]):
        return []
    nest = setting.nest(part)
    for index, (node, operand) in enumerate(zip(routine.transfers, part.operands, strict=True)):
        is_load = node.op == "load"
        if node.tiled_loops or empty[index]:
            continue  # Only whole micro-tiles get this far, and an empty sum reads nothing.
        aligned, skew = _aligned(nest, index, operand), operand.offset % WORD
        skewed = operand._replace(offset=operand.offset - skew, skew=skew)
        if operand.fold and not _can_stay_folded(nest, index, operand):
            before, (memory, new), after = _unfolded(part, routine.sequential, index, memories)
        elif operand.clobbered or (node.side and not (aligned and nest.layouts[index].dense)):
            before, (memory, new), after = _copied(part, nest, index, memories)
        elif skew and is_load and _aligned(nest, index, skewed) and _can_skew(nest, index, setting):
            before, (memory, new), after = [], (part.memories[index], skewed), []
        elif not aligned:
            before, (memory, new), after = _spread(part, index, memories, written=not is_load)
        else:
            continue
        changed = part._replace(
            operands=(*part.operands[:index], new, *part.operands[index + 1 :]),
            memories=(*part.memories[:index], memory, *part.memories[index + 1 :]),
        )
        return [p for each in (*before, changed, *after) for p in staged(each, memories, setting)]
    return [part]


def _aligned(nest: Nest, index: int, operand: Operand) -> bool:
    """Whether every run starts on a word and, for a store, owns the word that it ends in."""
    layout = nest.layouts[index]
    run = layout.run if layout.dense else NO_LOOP
    others = [stride for loop, stride in enumerate(nest.strides[index]) if loop != run]
    if operand.offset % WORD or any(stride % WORD for stride in others):
        return False
    length = operand.dtype.size * (nest.extents[run] if run != NO_LOOP else 1)
    is_load = nest.routine.transfers[index].op == "load"
    return is_load or length % WORD == 0 or length == operand.owned


def _can_skew(nest: Nest, index: int, setting: Setting) -> bool:
    """Whether the cores can take a tile that starts inside a word, and quickly enough."""
    layout = nest.layouts[index]
    short = layout.run == NO_LOOP or nest.extents[layout.run] <= SHORT_RUN
    return short or not layout.dense or layout.transposed or SHIFT in setting.configuration.costs


def _can_stay_folded(nest: Nest, index: int, operand: Operand) -> bool:
    layout = nest.layouts[index]
    whole_words = all(level.stride % WORD == 0 for level in operand.fold) and (
        layout.run != nest.routine.sequential or nest.page * operand.dtype.size % WORD == 0
    )
    long = nest.page >= BLOCK or nest.axis("k") != nest.routine.sequential
    return (
        _aligned(nest, index, operand)
        and layout.dense
        and whole_words
        and long
        and not operand.clobbered
    )


def _unfolded(part: Part, loop: int, index: int, memories: Memories) -> Staging:
    """Reads an operand from a copy in which its folded loop is one axis."""
    operand = part.operands[index]
    levels = unfolded(part.extents[loop], operand.strides[loop], operand.fold)
    sizes = [n if s else 1 for n, s in zip(part.extents, operand.strides, strict=True)]
    sizes[loop] = math.prod(level.size for level in levels)
    order = sorted(range(len(sizes)), key=lambda n: (sizes[n] > 1, -operand.strides[n]))
    memory, new = memories.new([sizes[n] for n in order], operand.dtype, along(order), tuple(sizes))
    spans = list(accumulate((level.size for level in levels[:-1]), mul))
    extents = (*with_size(sizes, loop, levels[0].size), *(level.size for level in levels[1:]))
    source = operand._replace(strides=(*operand.strides, *(s for _, s in levels[1:])), fold=())
    target = new._replace(strides=(*new.strides, *(n * new.strides[loop] for n in spans)), owned=0)
    copy = _copy(extents, (part.memories[index], source), (memory, target))
    return [copy], (memory, new._replace(owned=0)), []


def _copy(extents: tuple[int, ...], source: Place, destination: Place) -> Part:
    load = source[1]._replace(owned=0, clobbered=False)
    return Part(COPY, extents, (load, destination[1]), (source[0], destination[0]))


def _copied(part: Part, nest: Nest, index: int, memories: Memories) -> Staging:
    """Reads an operand from a fresh copy, whose rows run along the tile's columns."""
    operand = part.operands[index]
    sizes = tuple(n if s else 1 for n, s in zip(part.extents, operand.strides, strict=True))
    columns = nest.frame(nest.routine.transfers[index])[1]
    order = [loop for loop, size in enumerate(sizes) if size > 1 and loop != columns]
    order.sort(key=lambda loop: -operand.strides[loop])
    order.append(columns if columns < len(sizes) and sizes[columns] > 1 else NO_LOOP)
    shape = [1 if loop == NO_LOOP else sizes[loop] for loop in order]
    memory, new = memories.new(shape, operand.dtype, along(order), sizes)
    copy = _copy(sizes, (part.memories[index], operand), (memory, new))
    return [copy], (memory, new._replace(owned=0)), []


def _spread(part: Part, index: int, memories: Memories, written: bool) -> Staging:
    """Works on a copy, with a word for each element, of all the words that the operand touches.

    Along a loop whose places come from a table, each trip has such a copy.
    """
    operand = part.operands[index]
    dtype, first, scale = operand.dtype, operand.offset // WORD * WORD, WORD // operand.dtype.size
    loops = list(zip(part.extents, operand.strides, strict=True))
    end = operand.offset + dtype.size + sum((n - 1) * s for n, s in loops if s < INDEXED)
    count = (round_up(end, WORD) - first) // dtype.size
    extents, strides = zip(
        *[(n, s) for n, s in loops if s >= INDEXED], (count, dtype.size), strict=True
    )
    packed = part.memories[index], Operand(dtype, strides, first)
    memory, spread = memories.new(
        (*extents, 1), dtype, along([*range(len(extents)), NO_LOOP]), extents
    )
    moved = tuple(count * WORD if s >= INDEXED else s * scale for s in operand.strides)
    new = Operand(dtype, moved, (operand.offset - first) * scale, dtype.size * written)
    after = [_copy(extents, (memory, spread), packed)] * written
    return [_copy(extents, packed, (memory, spread))], (memory, new), after
