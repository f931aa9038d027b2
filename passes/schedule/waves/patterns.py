"""Address patterns: the order in which a tile's words leave DDR and enter a memtile."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.routine import NO_LOOP
from npuc.dialect.target import MAX_ITERATIONS, MAX_RUNS, SHIM, WORD
from npuc.dialect.waves import MAX_DIMENSIONS, Dimension
from npuc.passes.schedule.tiling.tiling import DoesNotFit, Tiling

Pattern = list[Dimension]  # Innermost first.


class Walk(NamedTuple):
    """One descriptor's way through memory."""

    length: int
    dimensions: tuple[Dimension, ...]
    iteration: Dimension | None = None

    def iterated(self, iteration: Dimension) -> "Walk":
        return self._replace(iteration=iteration if iteration.size > 1 else None)


def words(pattern: Sequence[Dimension]) -> int:
    return math.prod(size for size, _ in pattern)


def merged(pattern: Sequence[Dimension]) -> Pattern:
    """The same addresses in as few dimensions as possible."""
    result: Pattern = []
    for size, stride in pattern:
        if result and stride == result[-1].size * result[-1].stride:
            result[-1] = Dimension(result[-1].size * size, result[-1].stride)
        elif size != 1:
            result.append(Dimension(size, stride))
    return result


def descriptor_dimensions(pattern: Sequence[Dimension]) -> tuple[Dimension, ...] | None:
    """A pattern within a descriptor's fields, or None if it has no such form."""
    simple = merged(pattern)
    result: Pattern = []
    for size, stride in simple[:-1]:
        if size > SHIM.max_wrap:
            factor = next(f for f in range(SHIM.max_wrap, 0, -1) if size % f == 0)
            result.append(Dimension(factor, stride))
            size, stride = size // factor, stride * factor
        result.append(Dimension(size, stride))
    if any(size > SHIM.max_wrap for size, _ in result):
        return None
    result += simple[-1:]
    if len(result) > MAX_DIMENSIONS or not all(0 < d.stride <= SHIM.max_stride for d in result):
        return None
    return () if len(result) == 1 and result[0].stride == 1 else tuple(result)


def walk(pattern: Sequence[Dimension], iteration: Dimension | None = None) -> Walk:
    dimensions = descriptor_dimensions(pattern)
    if dimensions is None:
        raise DoesNotFit("a transfer does not fit a descriptor")
    return Walk(words(pattern), dimensions, iteration)


def shim_task(chain: Sequence[tuple[Pattern, Pattern]]) -> tuple[list[Walk], int]:
    """Descriptors that take turns, each a block that moves along an outer pattern; and the runs."""
    runs = words(chain[0][1])
    walks = []
    for block, outer in chain:
        moving = merged(outer)
        if moving and moving[-1].stride == 0:  # The task's runs repeat it.
            moving.pop()
        if len(chain) == 1:  # With no turns to take, the block can grow.
            while moving and descriptor_dimensions([*block, moving[0]]) is not None:
                runs //= moving[0].size
                block = [*block, moving.pop(0)]
        if len(moving) > 1 or runs > MAX_RUNS:
            raise DoesNotFit("a transfer has too many dimensions")
        if moving and (
            moving[0].size > MAX_ITERATIONS or not 0 < moving[0].stride <= SHIM.max_stride
        ):
            raise DoesNotFit("a transfer's iteration does not fit")
        walks.append(walk(block, moving[0] if moving else None))
    return walks, runs


def tile_patterns(
    tiling: Tiling, index: int, valid: Sequence[int], cores: int = 1, chunk: Dimension | None = None
) -> tuple[Pattern, Pattern]:
    """A tile's valid words in DDR, and their places in its slot.

    `valid` has a count for each loop. `cores` tiles of a batch loop go in one slot, and a `chunk`
    takes that many tiles of the sequential loop at once, to slots that many words apart.
    """
    nest, image = tiling.nest, tiling.images[index]
    layout, strides = nest.layouts[index], nest.strides[index]
    length, rows = (1 if n == NO_LOOP else valid[n] + nest.halo(index, n) for n in layout[:2])
    length, rows = round_up(length, layout.granule), ceil_div(rows, layout.granule)
    run_words = ceil_div(length * image.element + nest.skews[index] * layout.dense, WORD)
    run_stride = 1 if layout.dense else strides[layout.run] // WORD
    row_stride = 0 if layout.rows == NO_LOOP else strides[layout.rows] * layout.granule // WORD
    ddr = [Dimension(run_words, run_stride), Dimension(rows, row_stride)]
    slot = [Dimension(run_words, 1), Dimension(rows, image.slot_pitch // WORD)]
    if cores > 1:
        ddr.append(Dimension(cores, strides[tiling.down] // WORD))
        slot.append(Dimension(cores, image.rows * image.pitch // WORD))
    if chunk is not None:  # Along a run, a chunk makes DDR's bursts longer.
        at = 1 if layout.run == nest.routine.sequential else len(ddr)
        ddr.insert(at, Dimension(chunk.size, tiling.slab_bytes(index) // WORD))
        slot.insert(at, chunk)
    return ddr, slot
