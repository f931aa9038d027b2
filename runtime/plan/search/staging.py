"""Turns any launch into launches whose transfers a DMA can make.

A DMA moves whole, aligned words. Narrow elements that lie otherwise are first spread to a word
each, where every offset and stride is within reach, and packed again after a write. An operand
that the launch itself would overwrite, or that must arrive in panels and cannot, is copied.
"""

from dataclasses import replace

from npuc.dialect.routine import NO_LOOP
from npuc.dialect.target import WORD
from npuc.runtime.plan.tiles.nest import Nest, nest_of
from npuc.runtime.plan.trace.launch import Access, Launch, access_of, copy
from npuc.runtime.plan.trace.views import View, allocate, round_up


def regular_launches(launch: Launch, pinned: set[int]) -> list[Launch]:
    """Launches with the effect of `launch`. Variables that these depend on join `pinned`."""
    if launch.empty:
        return []
    if 0 in launch.extents:  # An empty reduction reads nothing.
        irregular = range(len(launch.reads), len(launch.accesses))
    else:
        irregular = range(len(launch.accesses))
    nest = nest_of(launch)
    for index in irregular:
        access = launch.accesses[index]
        node = launch.routine.transfers[index]
        if node.tiled_loops:  # The compiler lets only whole micro-tiles through.
            continue
        pinned.update(variable for variable, step in access.terms if step % WORD)
        aligned = _aligned(nest, index, access, pinned)
        if node.op == "load" and (
            (node.side and not (aligned and nest.layouts[index].dense))
            or _overwritten(launch, access, pinned)
        ):
            before, staged, after = _copied(launch, nest, index)
        elif not aligned:
            pinned.update(variable for variable, _ in access.terms)
            before, staged, after = _spread(launch, access, node.op == "store")
        else:
            continue
        accesses = (*launch.accesses[:index], staged, *launch.accesses[index + 1 :])
        parts = [*before, replace(launch, accesses=accesses), *after]
        return [regular for part in parts for regular in regular_launches(part, pinned)]
    return [launch]


def _aligned(nest: Nest, index: int, access: Access, pinned: set[int]) -> bool:
    """Whether every run starts on a word and, for a store, owns the word that it ends in."""
    layout = nest.layouts[index]
    run = layout.run if layout.dense else NO_LOOP
    others = [stride for loop, stride in enumerate(nest.strides[index]) if loop != run]
    if access.offset % WORD or any(stride % WORD for stride in others):
        return False
    length = access.dtype.size * (nest.extents[run] if run != NO_LOOP else 1)
    if nest.routine.transfers[index].op == "load" or length % WORD == 0:
        return True
    storage = access.storage
    pinned.update(variable for variable, step in access.terms if step % storage.pitch)
    at_row_end = (access.offset + length) % storage.pitch == storage.row_bytes
    return at_row_end and not any(stride % storage.pitch for stride in others)


def _overwritten(launch: Launch, read: Access, pinned: set[int]) -> bool:
    """Whether one core could write what another has yet to read."""
    for write in launch.writes:
        if read.storage is not write.storage:
            continue
        pinned.update(variable for variable, _ in read.terms + write.terms)
        if (read.offset, read.strides) == (write.offset, write.strides):
            continue
        read_end, write_end = (a.offset + a.view(launch.extents).span for a in (read, write))
        if read.offset < round_up(write_end, WORD) and write.offset < round_up(read_end, WORD):
            return True
    return False


def _copied(launch: Launch, nest: Nest, index: int) -> tuple[list[Launch], Access, list[Launch]]:
    """Reads an operand from a fresh copy, whose rows run along the tile's columns."""
    source = launch.accesses[index].view(launch.extents)
    columns = nest.frame(launch.routine.transfers[index])[1]
    order = [loop for loop, size in enumerate(source.shape) if size > 1 and loop != columns]
    order.sort(key=lambda loop: -source.strides[loop])
    last = columns if columns < len(source.shape) and source.shape[columns] > 1 else NO_LOOP
    shape = (*(source.shape[loop] for loop in order), 1 if last == NO_LOOP else source.shape[last])
    staged = access_of(allocate(shape, source.dtype), (*order, last), launch.extents)
    return [copy(source, staged.view(launch.extents))], staged, []


def _spread(
    launch: Launch, access: Access, written: bool
) -> tuple[list[Launch], Access, list[Launch]]:
    """Works on a copy, with a word for each element, of all the words that the access touches."""
    size = access.dtype.size
    first = access.offset // WORD * WORD
    count = (round_up(access.offset + access.view(launch.extents).span, WORD) - first) // size
    packed = View(access.storage, first, (count,), (size,), access.dtype)
    spread = replace(allocate((count, 1), access.dtype), shape=(count,), strides=(WORD,))
    scale = WORD // size
    strides = tuple(stride * scale for stride in access.strides)
    staged = Access(spread.storage, (access.offset - first) * scale, strides, access.dtype)
    return [copy(packed, spread)], staged, [copy(spread, packed)] if written else []
