"""One choice of tile sizes and placement, and what it makes of each operand's slots."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from npuc.dialect.isa import BLOCK, GROUP, LANES, VECTOR_BYTES
from npuc.dialect.routine import NO_LOOP
from npuc.dialect.skeleton import COLUMN_RING, RESULT_RING, ROW_RING, Ring
from npuc.dialect.target import CORE_ROWS, WORD, Target
from npuc.runtime.plan.tiles.nest import MAX_STRIDE_BYTES, Nest
from npuc.runtime.plan.tiles.phases import phases_of
from npuc.runtime.plan.trace.views import ceil_div, round_up

MAX_STRIPS = 16  # Result slots for one tile; the memtile holds them all for each of four cores.
MAX_LEFT_STRIPS, MAX_RIGHT_STRIPS = 4, 2  # Slots of an operand. Each takes a memtile descriptor.
MAX_TURNS = 8  # Steps that one row slot can serve.

Share = Literal["whole", "rows", "run", "batch"]


class DoesNotFit(Exception):
    """A choice breaks a limit of the hardware, so the search tries another."""


@dataclass(frozen=True)
class Image:
    """One operand's tile as it lies in a slot: for each core, `rows` rows of `pitch` bytes.

    A slot of the column stream is the same for four cores. Unless they want the `whole` of it,
    their tiles lie one below the other (`rows`, `batch`) or side by side (`run`). With a `panel`,
    the memtile sends the slot as strips of that many bytes. A product's result or an operand
    may take several slots, or `strips`, of `rows` rows each.
    """

    ring: Ring
    share: Share
    rows: int
    pitch: int
    element: int  # Bytes from one element of a run to the next.
    direct: bool  # Whether vectors can load or store it as it lies.
    panel: int = 0
    strips: int = 1

    @property
    def slot_rows(self) -> int:
        shared = self.share in ("rows", "batch") and self.ring is COLUMN_RING
        return self.rows * (CORE_ROWS if shared else 1)

    @property
    def slot_pitch(self) -> int:
        return self.pitch * (CORE_ROWS if self.share == "run" and self.ring is COLUMN_RING else 1)

    @property
    def size(self) -> int:
        return self.slot_rows * self.slot_pitch

    @property
    def core_offset(self) -> int:
        """Bytes from one core's part of a column slot to the next."""
        if self.share == "whole" or self.ring is not COLUMN_RING:
            return 0
        if self.share == "run":
            return self.pitch * (self.rows if self.panel else 1)
        return self.rows * (self.panel or self.pitch)


class Lasting(NamedTuple):
    """A transfer, and how many steps of the sequential loop each of its slots serves."""

    transfer: int
    turns: int


@dataclass(frozen=True)
class Tiling:
    """A tile size for each loop, and the loops that go across the columns and down the rows."""

    target: Target
    nest: Nest
    tiles: tuple[int, ...]
    across: int
    down: int

    def tile_count(self, loop: int) -> int:
        return ceil_div(self.nest.extents[loop], self.tiles[loop])

    def spread(self, loop: int) -> int:
        """How many tiles of a loop the array works on at once."""
        columns = self.target.columns if loop == self.across else 1
        return columns * (CORE_ROWS if loop == self.down else 1)

    def rounds(self, loop: int) -> int:
        return ceil_div(self.tile_count(loop), self.spread(loop))

    def loops_reusing(self, index: int) -> list[int]:
        """The loops whose rounds all read the same part of an operand."""
        strides = self.nest.strides[index]
        return [loop for loop in self.nest.parallel if not strides[loop] and self.rounds(loop) > 1]

    @property
    def steps(self) -> tuple[int, int]:
        """The sequential loop's number of whole tiles, and the size of the partial one."""
        loop = self.nest.routine.sequential
        return (0, 0) if loop == NO_LOOP else divmod(self.nest.extents[loop], self.tiles[loop])

    def ring(self, index: int) -> Ring:
        """An operand that is the same for every column takes the row stream."""
        if self.nest.routine.transfers[index].op == "store":
            return RESULT_RING
        strides = self.nest.strides[index]
        if not strides[self.across] and (strides[self.down] or self.tile_count(self.across) > 1):
            return ROW_RING
        return COLUMN_RING

    def share(self, index: int) -> Share:
        """How the four cores of a column divide an operand."""
        if not self.nest.strides[index][self.down] or self.tile_count(self.down) == 1:
            return "whole"
        layout = self.nest.layouts[index]
        return "run" if self.down == layout.run else "rows" if self.down == layout.rows else "batch"

    @cached_property
    def lasting(self) -> Lasting | None:
        """A left operand whose row slot serves several steps, if there is one.

        A slot takes as long however little is in it, and a product of few rows fills little.
        """
        nest, routine, k = self.nest, self.nest.routine, self.nest.axis("k")
        varying = [index for index, node in enumerate(routine.transfers) if node in routine.varying]
        on_row = [index for index in varying if self.ring(index) is ROW_RING]
        counts = any(node.op not in ("load", "map") for node in routine.varying)
        if len(on_row) != 1 or counts or self.tiles[k] % BLOCK:
            return None
        left = routine.transfers[on_row[0]]
        far = max(nest.strides[index][k] for index in varying) * self.tiles[k] * MAX_TURNS
        if left.side != "a" or far > MAX_STRIDE_BYTES or len(phases_of(routine, False)[0]) > 3:
            return None
        size = round_up(self.tiles[nest.frame(left)[0]], BLOCK) * self.tiles[k] * left.dtype.size
        most = min(MAX_TURNS, ROW_RING.slot_bytes // size, self.steps[0])
        turns = next((n for n in range(most, 1, -1) if self.steps[0] % n == 0), 1)
        return Lasting(on_row[0], turns) if turns > 1 else None

    def turns(self, index: int) -> int:
        """How many steps of the sequential loop one slot of an operand serves."""
        return self.lasting.turns if self.lasting and index == self.lasting.transfer else 1

    def slots(self, index: int) -> int:
        """How many slots of an operand the whole steps take."""
        return self.steps[0] // self.turns(index)

    def step_bytes(self, index: int) -> int:
        """From one slot's tile to the next, along the sequential loop in DDR."""
        k = self.nest.routine.sequential
        step = 0 if k == NO_LOOP else self.tiles[k] * self.turns(index)
        return self.nest.strides[index][k] * step

    @cached_property
    def images(self) -> tuple[Image, ...]:
        return tuple(self._image(index) for index in range(len(self.nest.strides)))

    def _image(self, index: int) -> Image:
        node, layout = self.nest.routine.transfers[index], self.nest.layouts[index]
        ring, share = self.ring(index), self.share(index)
        run, rows = (1 if loop == NO_LOOP else self.tiles[loop] for loop in layout[:2])
        run *= self.turns(index)
        element = node.dtype.size if layout.dense else WORD
        if layout.granule > 1:
            cut = [loop for loop in layout[:2] if loop != NO_LOOP and self.tile_count(loop) > 1]
            if any(self.tiles[loop] % layout.granule for loop in cut):
                raise DoesNotFit("tiles would start inside a micro-tile")
            run, rows = round_up(run, layout.granule), ceil_div(rows, layout.granule)
        if layout.run != NO_LOOP and self.tile_count(layout.run) > 1 and run * element % WORD:
            raise DoesNotFit("tiles would start inside a word")

        direct = element == node.dtype.size and not layout.transposed and layout.granule == 1
        panel, padded_rows = 0, rows
        if node.side:  # A product takes blocks, and those of its right operand in pairs.
            panel = BLOCK * element
            row_block = LANES if node.side == "bt" else BLOCK
            run_block = LANES if node.side == "b" else BLOCK
            padded_rows, pitch = round_up(rows, row_block), round_up(run, run_block) * element
        elif direct and node.functions:
            pitch = round_up(run, GROUP) * element
        else:
            whole_vectors = direct and share != "run"  # So that a copy can take vectors.
            direct, pitch = False, round_up(run * element, VECTOR_BYTES if whole_vectors else WORD)
        if ring is COLUMN_RING and (
            (share == "rows" and padded_rows != rows) or (share == "run" and pitch != run * element)
        ):
            raise DoesNotFit("the cores' parts of a slot would not be adjacent")

        image = Image(ring, share, padded_rows, pitch, element, direct, panel)
        if ring is RESULT_RING and image.size > ring.slot_bytes and self._can_strip(index):
            padded = round_up(rows, BLOCK)
            fitting = range(ring.slot_bytes // pitch, 0, -1)
            strip = next((size for size in fitting if padded % size == 0), padded)
            image = Image(ring, share, strip, pitch, element, direct, strips=ceil_div(rows, strip))
        if image.size > ring.slot_bytes and (most := self.most_strips(index)) > 1:
            unit = BLOCK if node.side == "a" else GROUP
            units = max(ring.slot_bytes // (image.slot_pitch * unit), 1)
            strip = round_up(ceil_div(rows, min(ceil_div(padded_rows, units * unit), most)), unit)
            image = replace(image, rows=strip, strips=ceil_div(rows, strip))
        if image.size > ring.slot_bytes or image.strips > MAX_STRIPS:
            raise DoesNotFit("a tile is larger than its slot")
        return image

    def most_strips(self, index: int) -> int:
        """How many slots an operand's tile may take. Each strip is multiplied and then dropped.

        A tall left operand reads least from DDR. Keys and values in strips make a long step of an
        online softmax, which rescales its sums once in each.
        """
        routine = self.nest.routine
        node = routine.transfers[index]
        if not node.side or node not in routine.varying:
            return 1
        user, *others = routine.users(node)
        if others or len(user.terms) > 1 or user.function("gemv"):
            return 1
        if node.side == "a":
            return MAX_LEFT_STRIPS if self.ring(index) is ROW_RING and user.accumulates else 1
        along_steps = self.nest.layouts[index].rows == routine.sequential
        shared = self.ring(index) is COLUMN_RING and self.share(index) != "batch"
        softmax = node is user.operands[1] and user.local
        return MAX_RIGHT_STRIPS if along_steps and shared and softmax else 1

    def _can_strip(self, index: int) -> bool:
        """A product's result leaves in strips of rows, since it is far larger than a slot."""
        layout = self.nest.layouts[index]
        return self.nest.routine.has_large_tiles and layout.rows == self.nest.axis("m")
