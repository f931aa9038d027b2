"""Which operand stays in the memtiles from round to round, and so is not read from DDR again.

The row stream's operand stays whole if it fits. A large product keeps the last tiles of its column
stream's operand instead: a core's accumulator limits its tile, and so such a product waits for DDR.
"""

from typing import NamedTuple

from npuc.dialect.core_code import Segment
from npuc.dialect.skeleton import Ring
from npuc.dialect.target import CORE_ROWS, MAX_ITERATIONS, MEMTILE
from npuc.dialect.waves import Middle
from npuc.passes.schedule.tiling.tiling import Tiling
from npuc.passes.schedule.waves.inputs import DEEPEST_RING
from npuc.passes.schedule.waves.transfers import Use, use_of

WHOLE_BYTES = MEMTILE.memory_bytes * 33 // 128
TAIL_TILES = 14  # What the rings of two waves leave room for.
# So many tiles go before a tail. That is more than a ring holds, so a new tail arrives only when
# the wave before has sent the old one.
HEAD_TILES = DEEPEST_RING + 2
TAIL_ROUNDS = 3  # In fewer, a tail saves less than its further commands cost.


class Resident(NamedTuple):
    """So many slots of a transfer, from `use` to the end of its whole slabs."""

    use: Use
    slots: int
    middle: Middle


def resident_of(tiling: Tiling, segment: Segment) -> Resident | None:
    if segment.count == 1 or tiling.nest.routine.bands or tiling.nest.page:
        return None
    on_row, on_column = (
        [index for index in segment.transfers if tiling.ring(index) is ring]
        for ring in (Ring.ROW, Ring.COLUMN)
    )
    if len(on_row) != 1:
        return None
    if tiling.images[on_row[0]].strips == 1:
        index, slots = on_row[0], tiling.slots(on_row[0])
        fits = 1 < slots <= min(MAX_ITERATIONS, WHOLE_BYTES // tiling.images[index].size)
    elif len(on_column) == 1 and not tiling.slabs[1]:  # With a third task, waves cannot overlap.
        index, slots = on_column[0], TAIL_TILES
        often = any(tiling.rounds(loop) >= TAIL_ROUNDS for loop in tiling.loops_reusing(index))
        fits = often and segment.count >= HEAD_TILES + slots and tiling.share(index) == "whole"
    else:
        return None
    if not fits or not tiling.loops_reusing(index):
        return None
    first = segment.count - slots * tiling.turns(index)
    image = tiling.images[index]
    size = (slots - 1) * image.size + image.slot_bytes  # The last is sent as a whole slot too.
    results = CORE_ROWS * tiling.images[-1].strips * tiling.slot_bytes(Ring.RESULT)
    middle = Middle(size, results if image.ring is Ring.COLUMN else 0)
    return Resident(use_of(tiling, segment, index, first), slots, middle)
