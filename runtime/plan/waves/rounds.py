"""Cuts a launch into rounds, in which each core has one tile, and those into waves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import compress, product
from typing import NamedTuple

from npuc.dialect.routine import NO_LOOP
from npuc.dialect.skeleton import RINGS, ROW_RING
from npuc.dialect.target import MAX_ITERATIONS, MAX_RUNS
from npuc.runtime.plan.code.segments import Segment, TileCode
from npuc.runtime.plan.tiles.nest import MAX_STRIDE_BYTES
from npuc.runtime.plan.tiles.tiling import DoesNotFit, Tiling
from npuc.runtime.plan.waves.inputs import chunk_of
from npuc.runtime.plan.waves.residents import resident_of
from npuc.runtime.plan.waves.transfers import Rounds
from npuc.runtime.plan.waves.wave import Index, Slice, Wave

Span = tuple[int, int]  # Tiles of the sequential loop: the first, and the one after the last.


class PlacedWave(NamedTuple):
    """A wave, and how many bytes into each transfer's tensor its first round starts.

    A dispatch can end before a wave that is `fresh`: it needs nothing that is left in the array.
    """

    wave: Wave
    offsets: tuple[int, ...]
    fresh: bool


class Schedule:
    """All the waves of launches with one nest. Raises DoesNotFit if its first cannot be built."""

    def __init__(
        self, tiling: Tiling, code: TileCode, functions: tuple[str, ...], replay: bool
    ) -> None:
        self.tiling, self.code, self.functions = tiling, code, functions
        nest = tiling.nest
        # What stays has to be read by one task.
        whole = [s for s in code.segments if s.size and self._longest(s, s.count) >= s.count]
        found = [resident_of(tiling, segment) for segment in whole if replay]
        self.resident = next(filter(None, found), None)
        repeated = [loop for loop in nest.parallel if tiling.rounds(loop) > 1]
        # Rounds follow each other along one loop, and can share a wave only along that.
        self.inner = max(repeated, key=tiling.rounds) if repeated else tiling.across
        if self.resident:
            reusing = tiling.loops_reusing(self.resident.use.index)
            self.inner = next(i for i in (tiling.across, tiling.down, *reusing) if i in reusing)
        self.outer = [loop for loop in repeated if loop != self.inner]
        self._pack = lru_cache(maxsize=None)(self._pack_uncached)
        self._place = lru_cache(maxsize=64)(self._place_uncached)
        self._wave = lru_cache(maxsize=None)(self._wave_uncached)
        self.all_tiles = (0, tiling.steps[0] + bool(tiling.steps[1]))
        self._place(None)

    def spans(self, scalars: Mapping[int, int]) -> tuple[Span, ...] | None:
        """For each round, the tiles that the routine's bands leave. None if they leave all."""
        if not self.tiling.nest.routine.bands:
            return None
        spans = tuple(self._span(start, scalars) for start in self._starts())
        return None if all(span == self.all_tiles for span in spans) else spans

    def waves(self, spans: tuple[Span, ...] | None) -> list[PlacedWave]:
        return self._place(spans)

    def _starts(self) -> Iterator[list[int]]:
        """The first index in each loop, for each round in turn."""
        tiling, loops = self.tiling, [*self.outer, self.inner]
        for position in product(*(range(tiling.rounds(loop)) for loop in loops)):
            start = [0] * len(tiling.tiles)
            for loop, number in zip(loops, position, strict=True):
                start[loop] = number * self._reach(loop)
            yield start

    def _reach(self, loop: int) -> int:
        return self.tiling.tiles[loop] * self.tiling.spread(loop)

    def _valid(self, start: Sequence[int]) -> tuple[int, ...]:
        extents = self.tiling.nest.extents
        return tuple(max(1, min(self._reach(i), extents[i] - at)) for i, at in enumerate(start))

    def _ramp(self, loop: int) -> tuple[int, int]:
        """A loop's index i stands for (origin + i) * scale."""
        nest = self.tiling.nest
        return nest.piece if nest.routine.loops[loop].kind == "split" else (0, 1)

    def _span(self, start: Sequence[int], scalars: Mapping[int, int]) -> Span:
        routine, valid = self.tiling.nest.routine, self._valid(start)
        low, high = 0, self.tiling.nest.extents[routine.sequential] - 1
        for band in routine.bands:
            slack = band.constant + sum(scalars[i] * factor for i, factor in band.scalars)
            for loop, factor in enumerate(band.loops):
                if factor and loop != routine.sequential:
                    origin, scale = self._ramp(loop)
                    best = start[loop] + (valid[loop] - 1 if factor > 0 else 0)
                    slack += factor * (origin + best) * scale
            factor = band.loops[routine.sequential]
            if factor > 0:
                low = max(low, -(slack // factor))
            elif factor < 0:
                high = min(high, slack // -factor)
            elif slack < 0:
                return 0, 0
        tile = self.tiling.tiles[routine.sequential]
        return (low // tile, high // tile + 1) if low <= high else (0, 0)

    def _place_uncached(self, spans: tuple[Span, ...] | None) -> list[PlacedWave]:
        strides, starts = self.tiling.nest.strides, list(self._starts())
        placed: list[PlacedWave] = []
        number, in_memtile = 0, None
        while number < len(starts):
            start, span = starts[number], spans[number] if spans else self.all_tiles
            alike = (self.tiling.nest.extents[self.inner] - start[self.inner]) // self._reach(
                self.inner
            )
            if spans:
                alike = next((i for i in range(alike) if spans[number + i] != span), alike)
            offsets = tuple(sum(a * b for a, b in zip(start, row, strict=True)) for row in strides)
            valid = self._valid(start)
            wanted = self._resident_part(offsets, valid)
            fills = wanted != in_memtile
            in_memtile = wanted
            indices = tuple(
                Index(register, loop, self._ramp(loop)[0] + start[loop], self._ramp(loop)[1])
                for loop, register in self.code.indices.items()
            )
            waves = self._pack(valid, min(max(alike, 1), MAX_RUNS), span, fills)
            for position, wave in enumerate(waves):
                fresh = position == 0 and (fills or not self.resident)
                placed.append(PlacedWave(self._wave(wave, indices), offsets, fresh))
            number += waves[0].rounds.count
        return placed

    def _resident_part(
        self, offsets: Sequence[int], valid: Sequence[int]
    ) -> tuple[int, ...] | None:
        """What a round needs of it. With overlapping views, a ragged one starts where others do."""
        if self.resident is None:
            return None
        index = self.resident.use.index
        return offsets[index], *compress(valid, self.tiling.nest.strides[index])

    @staticmethod
    def _wave_uncached(wave: Wave, indices: tuple[Index, ...]) -> Wave:
        return replace(wave, indices=indices)

    def _pack_uncached(
        self, valid: tuple[int, ...], most: int, span: Span, fills: bool
    ) -> list[Wave]:
        """As many whole rounds as one wave can take, or else one round in several waves."""
        slices = [piece for segment in self.code.segments for piece in self._slices(segment, span)]
        indices = tuple(Index(register, loop, 0, 1) for loop, register in self.code.indices.items())
        template = Wave(
            self.tiling,
            self.functions,
            Rounds(valid, self.inner, 1),
            (),
            indices,
            self.resident,
            fills,
        )
        longest = max(piece.count for piece in slices)
        limits = (MAX_RUNS // longest, MAX_ITERATIONS, MAX_ITERATIONS // longest)
        for count in sorted({min(most, limits[0], limit) for limit in limits}, reverse=True):
            rounds = Rounds(valid, self.inner, count)
            wave = replace(template, rounds=rounds, slices=tuple(slices))
            if count > 1 and _fits(wave) is not None:
                return [wave]
        waves = [template]
        if _fits(whole := replace(waves[0], slices=tuple(slices))):
            return [whole]
        for piece in slices:
            longer = replace(waves[-1], slices=(*waves[-1].slices, piece))
            roomy = _fits(longer)
            moves = any(earlier.segment.transfers for earlier in waves[-1].slices)
            if roomy or (roomy is not None and not (moves and piece.segment.transfers)):
                waves[-1] = longer
            else:
                waves.append(replace(template, slices=(piece,)) if waves[-1].slices else longer)
                waves[-1].build(0)  # Raises if the piece does not fit on its own.
        return waves

    def _slices(self, segment: Segment, span: Span) -> Iterator[Slice]:
        if not segment.size:
            yield Slice(segment, 0, 1)
            return
        first, end = max(segment.first, span[0]), min(segment.first + segment.count, span[1])
        while first < end:
            count = min(end - first, self._longest(segment, end - first))
            yield Slice(segment, first, count)
            first += count

    def _longest(self, segment: Segment, count: int) -> int:
        """How many runs of a segment one wave can take."""
        tiling, loop = self.tiling, self.tiling.nest.routine.sequential
        assert loop != NO_LOOP
        chunks = []
        for ring in RINGS:
            indices = [index for index in segment.transfers if tiling.ring(index) is ring]
            if indices and not (ring is ROW_RING and segment.turns > 1):
                chunks.append(1 if ring is RINGS[-1] else chunk_of(tiling, indices, count))
        step = max((tiling.nest.strides[i][loop] for i in segment.transfers), default=0)
        if step * tiling.tiles[loop] * max(chunks, default=1) > MAX_STRIDE_BYTES:
            return 1
        chunk = min(chunks, default=MAX_RUNS)
        longest = min(MAX_RUNS, MAX_ITERATIONS * chunk)
        return longest - longest % math.lcm(segment.turns, chunk)


def _fits(wave: Wave) -> bool | None:
    """None if the wave cannot be built, else whether it leaves room for a wave like it."""
    try:
        return wave.build(0).transfers.usage.within_half
    except DoesNotFit:
        return None
