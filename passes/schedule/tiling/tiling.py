"""One choice of tile sizes and placement, and what it makes of each operand's slots."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from npuc.dialect.configurations import Configuration
from npuc.dialect.isa import BLOCK, GROUP, LANES, SHIFT, SHORT_RUN, VECTOR_BYTES
from npuc.dialect.plans import Level, unfolded
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.routine import NO_LOOP
from npuc.dialect.schedule import DEPTHS, NOWHERE, Schedule, Tiles
from npuc.dialect.skeleton import Ring
from npuc.dialect.target import CORE_ROWS, WORD, Target
from npuc.passes.schedule.tiling.image import Image, Share
from npuc.passes.schedule.tiling.nest import MAX_STRIDE_BYTES, Layout, Nest
from npuc.passes.schedule.tiling.phases import phases_of

MAX_STRIPS = 16  # Result slots for one tile; the memtile holds them all for each of four cores.
MAX_LEFT_STRIPS, MAX_RIGHT_STRIPS = 4, 2  # Slots of an operand. Each takes a memtile descriptor.
MAX_TURNS = 8  # Slabs that one row slot can serve.


class DoesNotFit(Exception):
    """A choice breaks a limit of the hardware, so the search tries another."""


class Lasting(NamedTuple):
    """A transfer, and how many slabs of the sequential loop each of its slots serves."""

    transfer: int
    turns: int


@dataclass(frozen=True)
class Tiling:
    """A `Schedule` in the terms of one nest: a tile size for each loop, and loops by number."""

    configuration: Configuration
    nest: Nest
    tiles: tuple[int, ...]
    across: int
    down: int
    row_depth: int = DEPTHS[0]
    column_depth: int = DEPTHS[0]
    resident: bool = False
    keep: bool = False
    direct: int = 0
    columns: int = 0

    @property
    def target(self) -> Target:
        return self.configuration.target

    @property
    def width(self) -> int:
        """The most columns that it uses."""
        return min(self.columns or self.target.columns, self.target.columns)

    def slot_bytes(self, ring: Ring) -> int:
        return self.configuration.skeleton.slot_bytes[ring]

    def schedule(self) -> Schedule:
        nest = self.nest
        roles = {role for node in nest.routine.nodes for role in node.frame}
        loops = {"m": nest.axis("m"), "n": nest.axis("n"), "k": nest.axis("k")}
        names = {nest.axis("m"): "m", nest.axis("n"): "n", nest.nowhere: NOWHERE}
        return Schedule(
            Tiles(**{role: max(self.tiles[n], 1) for role, n in loops.items() if role in roles}),
            names.get(self.across, f"d{self.across}"),
            names.get(self.down, f"d{self.down}"),
            self.row_depth,
            self.column_depth,
            self.resident,
            self.keep,
            nest.piece[1] if any(loop.kind == "split" for loop in nest.routine.loops) else 0,
            self.direct,
            self.columns,
        )

    @property
    def writes_once(self) -> bool:
        """Two cores would write the same element along a loop that a result lacks."""
        results = self.nest.strides[-len(self.nest.routine.stores) :]
        spread = [loop for loop in (self.across, self.down) if self.tile_count(loop) > 1]
        return all(strides[loop] for strides in results for loop in spread)

    def tile_count(self, loop: int) -> int:
        return ceil_div(self.nest.extents[loop], self.tiles[loop])

    def spread(self, loop: int) -> int:
        """How many tiles of a loop the array works on at once."""
        columns = self.width if loop == self.across else 1
        return columns * (CORE_ROWS if loop == self.down else 1)

    def rounds(self, loop: int) -> int:
        return ceil_div(self.tile_count(loop), self.spread(loop))

    def loops_reusing(self, index: int) -> list[int]:
        """The loops whose rounds all read the same part of an operand."""
        strides = self.nest.strides[index]
        return [loop for loop in self.nest.parallel if not strides[loop] and self.rounds(loop) > 1]

    @property
    def slabs(self) -> tuple[int, int]:
        """The sequential loop's number of whole slabs, and the size of the partial one."""
        loop = self.nest.routine.sequential
        return (0, 0) if loop == NO_LOOP else divmod(self.nest.extents[loop], self.tiles[loop])

    def ring(self, index: int) -> Ring:
        """An operand that is the same for every column takes the row stream."""
        if self.nest.routine.transfers[index].op == "store":
            return Ring.RESULT
        strides = self.nest.strides[index]
        if not strides[self.across] and (strides[self.down] or self.tile_count(self.across) > 1):
            return Ring.ROW
        return Ring.COLUMN

    def share(self, index: int) -> Share:
        """How the four cores of a column divide an operand."""
        if not self.nest.strides[index][self.down] or self.tile_count(self.down) == 1:
            return "whole"
        layout = self.nest.layouts[index]
        return "run" if self.down == layout.run else "rows" if self.down == layout.rows else "batch"

    @cached_property
    def lasting(self) -> Lasting | None:
        """A left operand whose row slot serves several slabs, if there is one.

        A slot takes as long however little is in it, and a product of few rows fills little.
        """
        nest, routine, k = self.nest, self.nest.routine, self.nest.axis("k")
        varying = [index for index, node in enumerate(routine.transfers) if node in routine.varying]
        on_row = [index for index in varying if self.ring(index) is Ring.ROW]
        counts = any(node.op not in ("load", "map") for node in routine.varying)
        if len(on_row) != 1 or counts or nest.page or self.tiles[k] % BLOCK:
            return None
        left = routine.transfers[on_row[0]]
        far = max(nest.strides[index][k] for index in varying) * self.tiles[k] * MAX_TURNS
        if left.side != "a" or far > MAX_STRIDE_BYTES or len(phases_of(routine, False)[0]) > 3:
            return None
        size = round_up(self.tiles[nest.frame(left)[0]], BLOCK) * self.tiles[k] * left.dtype.size
        most = min(MAX_TURNS, self.slot_bytes(Ring.ROW) // size, self.slabs[0])
        turns = next((n for n in range(most, 1, -1) if self.slabs[0] % n == 0), 1)
        return Lasting(on_row[0], turns) if turns > 1 else None

    def turns(self, index: int) -> int:
        """How many slabs of the sequential loop one slot of an operand serves."""
        return self.lasting.turns if self.lasting and index == self.lasting.transfer else 1

    def slots(self, index: int) -> int:
        """How many slots of an operand the whole slabs take."""
        return self.slabs[0] // self.turns(index)

    def slab_bytes(self, index: int) -> int:
        """From one slot's tile to the next, along the sequential loop in DDR."""
        k = self.nest.routine.sequential
        slab = 0 if k == NO_LOOP else self.tiles[k] * self.turns(index)
        return self.nest.strides[index][k] * slab

    def slab_moves(self, index: int, first: int, count: int) -> tuple[int, list[Level]]:
        """Where an operand's slot `first` starts, and the steps through `count` from there.

        They must not leave a fold but by its end: see `regular`.
        """
        fold, k = self.nest.folds[index], self.nest.routine.sequential
        if not fold:
            return first * self.slab_bytes(index), [Level(count, self.slab_bytes(index))]
        (page, _), *outer = unfolded(self.nest.extents[k], 0, fold)
        offset, moves = 0, []
        for size, stride in (Level(page // self.tiles[k], self.slab_bytes(index)), *outer):
            first, at = divmod(first, size)
            offset += at * stride
            moves.append(Level(min(count, size), stride))
            count = ceil_div(count, size)
        return offset, moves

    def regular(self, first: int, most: int, levels: int) -> int:
        """How many slabs from `first` on lie evenly in so many levels of each fold."""
        for fold in filter(None, self.nest.folds):
            unit, slab = 1, self.tiles[self.nest.routine.sequential]
            sizes = [fold[0].size // slab, *(level.size for level in fold[1:]), None]
            for number, size in enumerate(sizes, 1):
                room = most if size is None else (size - first // unit % size) * unit
                if number >= levels or size is None or room != size * unit or most < room:
                    most = min(most, room) // unit * unit
                    break
                unit *= size
        return most

    @cached_property
    def images(self) -> tuple[Image, ...]:
        return tuple(self._image(index) for index in range(len(self.nest.strides)))

    def follows_in_strips(self, index: int) -> bool:
        """Whether a load is as large as the result's tile, and needed only row by row."""
        nest, node = self.nest, self.nest.routine.transfers[index]
        if node.op != "load" or node.frame != "mn" or node in nest.routine.varying:
            return False
        layout, last = nest.layouts[index], len(nest.layouts) - 1
        plain = (
            layout == Layout(nest.axis("n"), nest.axis("m"), True, False) and not nest.skews[index]
        )
        after = node in phases_of(nest.routine, False)[0][-1].nodes
        return plain and after and len(nest.routine.stores) == 1 and self._can_strip(last)

    @cached_property
    def _strip_rows(self) -> int:
        """Of the result, and of the loads that follow it in strips. 0 if each fits one slot."""
        last = len(self.nest.strides) - 1
        if not self._can_strip(last):
            return 0
        indices = [index for index in range(last) if self.follows_in_strips(index)]
        images, (*_, rows) = zip(*map(self._in_one_slot, (*indices, last)), strict=True)
        if all(image.size <= image.slot_bytes for image in images):
            return 0
        most = min(i.slot_bytes // (i.slot_pitch * (CORE_ROWS if i.stacked else 1)) for i in images)
        padded = round_up(rows, BLOCK)
        return next((size for size in range(most, 0, -1) if padded % size == 0), padded)

    def _image(self, index: int) -> Image:
        image, rows = self._in_one_slot(index)
        node, strip = self.nest.routine.transfers[index], self._strip_rows
        if strip and self.follows_in_strips(index):
            if strip * image.slot_pitch * (CORE_ROWS if image.stacked else 1) <= image.slot_bytes:
                return replace(image, streamed=strip, strips=ceil_div(rows, strip))
        elif index == len(self.nest.strides) - 1 and strip:
            image = replace(image, rows=strip, strips=ceil_div(rows, strip))
        if image.size > image.slot_bytes and (most := self.most_strips(index)) > 1:
            unit = BLOCK if node.side == "a" else GROUP
            units = max(image.slot_bytes // (image.slot_pitch * unit), 1)
            strip = round_up(ceil_div(rows, min(ceil_div(image.rows, units * unit), most)), unit)
            image = replace(image, rows=strip, strips=ceil_div(rows, strip))
        if image.size > image.slot_bytes or image.strips > MAX_STRIPS:
            most = MAX_STRIPS if image.strips > MAX_STRIPS else image.strips
            raise DoesNotFit(
                f"the tile of operand {index} takes {image.size * image.strips:,} bytes, and can "
                f"have {most * image.slot_bytes:,} of the {image.ring.name.lower()} stream's slots"
            )
        return image

    def _in_one_slot(self, index: int) -> tuple[Image, int]:
        """An operand's whole tile, whether or not a slot holds that; and its unpadded rows."""
        node, layout = self.nest.routine.transfers[index], self.nest.layouts[index]
        ring, share = self.ring(index), self.share(index)
        element = node.dtype.size if layout.dense else WORD
        run, rows = self._run_and_rows(index, element)
        direct = element == node.dtype.size and not layout.transposed and layout.granule == 1
        skew, long = self.nest.skews[index], min(run, rows) >= BLOCK
        turned = bool(node.function("transpose")) and layout.transposed and layout.dense and long
        room = self.slot_bytes(ring) // (
            CORE_ROWS if ring is Ring.COLUMN and share != "whole" else 1
        )
        turned &= round_up(run, GROUP) * element * rows <= room
        turned &= ring is not Ring.COLUMN or share != "run" or run % GROUP == 0
        below = self.nest.halo(index, layout.rows)
        beyond = self.nest.halo(index, layout.run) + skew // element
        shared = ring is Ring.COLUMN
        halo = below * (shared and share == "rows"), beyond * (shared and share == "run")
        run, rows = run + beyond - halo[1], rows + below - halo[0]
        direct &= not skew or (SHIFT in self.configuration.costs and run > SHORT_RUN)
        panel, padded_rows, turned = 0, rows, turned and not skew
        if node.side:  # A product takes blocks, and those of its right operand in pairs.
            panel = BLOCK * element
            row_block = LANES if node.side == "bt" else BLOCK
            run_block = LANES if node.side == "b" else BLOCK
            padded_rows, pitch = round_up(rows, row_block), round_up(run, run_block) * element
        elif (direct or turned) and node.functions:
            pitch = round_up(run, GROUP) * element
        else:
            whole_vectors = direct and share != "run"  # So that a copy can take vectors.
            direct, pitch = False, round_up(run * element, VECTOR_BYTES if whole_vectors else WORD)
        if ring is Ring.COLUMN and (
            (share == "rows" and padded_rows != rows) or (share == "run" and pitch != run * element)
        ):
            raise DoesNotFit(
                f"the tile of operand {index} needs padding along the loop that goes down, so the "
                "four cores' parts of a slot would not be adjacent"
            )
        size = self.slot_bytes(ring)
        image = Image(ring, size, share, padded_rows, pitch, element, direct, panel, turned=turned)
        tail = round_up(halo[1], GROUP if direct or turned else WORD) * element
        image = replace(image, halo=(halo[0], tail)) if any(halo) else image
        if skew and direct and 0 <= size - image.size < VECTOR_BYTES:
            raise DoesNotFit(
                f"operand {index} starts inside a word, so its tile is read a vector past its end, "
                "and may not fill a slot"
            )
        return image, rows

    def _run_and_rows(self, index: int, element: int) -> tuple[int, int]:
        """A tile's elements in each run, and its runs. A block format counts rows of
        micro-tiles.
        """
        layout = self.nest.layouts[index]
        run, rows = (1 if loop == NO_LOOP else self.tiles[loop] for loop in layout[:2])
        run *= self.turns(index)
        if layout.granule > 1:
            cut = [loop for loop in layout[:2] if loop != NO_LOOP and self.tile_count(loop) > 1]
            if any(self.tiles[loop] % layout.granule for loop in cut):
                raise DoesNotFit(
                    f"packed weights need tiles that are multiples of {layout.granule}"
                )
            run, rows = round_up(run, layout.granule), ceil_div(rows, layout.granule)
        if layout.run != NO_LOOP and self.tile_count(layout.run) > 1 and run * element % WORD:
            raise DoesNotFit(f"the tiles of operand {index} would start inside a word")
        return run, rows

    def most_strips(self, index: int) -> int:
        """How many slots an operand's tile may take. Each strip is multiplied and then dropped.

        A tall left operand reads least from DDR. Keys and values in strips make a long slab of an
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
            return MAX_LEFT_STRIPS if self.ring(index) is Ring.ROW and user.accumulates else 1
        along_steps = self.nest.layouts[index].rows == routine.sequential
        shared = self.ring(index) is Ring.COLUMN and self.share(index) != "batch"
        softmax = node is user.operands[1] and user.local
        return MAX_RIGHT_STRIPS if along_steps and shared and softmax else 1

    def _can_strip(self, index: int) -> bool:
        """A product's result leaves in strips of rows, since it is far larger than a slot."""
        layout = self.nest.layouts[index]
        return self.nest.routine.has_large_tiles and layout.rows == self.nest.axis("m")
