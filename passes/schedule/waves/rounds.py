"""Cuts a part into rounds, in which each core has one tile, and packs those into waves.

Rounds follow each other along one *inner* loop, and can share a wave only along that. A *line* is
all the rounds along it, at one place in the outer loops. Lines that are alike are worked out once,
so the time taken here does not follow the number of rounds.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import compress, groupby, product
from typing import NamedTuple

from npuc.dialect.core_code import Segment, TileCode
from npuc.dialect.plans import Mask, Span, Start, Sweep
from npuc.dialect.skeleton import Ring
from npuc.dialect.target import MAX_ITERATIONS, MAX_RUNS
from npuc.dialect.waves import Slice, Transfers, Wave
from npuc.passes.schedule.tiling.nest import MAX_STRIDE_BYTES
from npuc.passes.schedule.tiling.tiling import DoesNotFit, Tiling
from npuc.passes.schedule.waves.direct import direct_transfers
from npuc.passes.schedule.waves.inputs import chunk_of
from npuc.passes.schedule.waves.residents import resident_of
from npuc.passes.schedule.waves.wave import transfers_of

Index = tuple[int, ...]  # One for each loop.


class _Run(NamedTuple):
    """Waves that start at round `first` of a line, and run again for the rounds after theirs."""

    waves: tuple[Wave, ...]
    first: int
    times: int


@lru_cache(maxsize=256)
def rounds_of(tiling: Tiling, code: TileCode) -> "Rounds":
    return Rounds(tiling, code)


class Rounds:
    """Its methods raise DoesNotFit."""

    def __init__(self, tiling: Tiling, code: TileCode) -> None:
        self.tiling, self._code = tiling, code
        self._levels = 1 + max(map(len, tiling.nest.folds))  # Of a fold, that one slice may cross.
        # What stays has to be read by one task.
        whole = [s for s in code.segments if s.size and self._longest(s, s.count) >= s.count]
        found = [resident_of(tiling, segment) for segment in whole if tiling.resident]
        self.resident = next(filter(None, found), None)
        repeated = [loop for loop in tiling.nest.parallel if tiling.rounds(loop) > 1]
        self._inner = max(repeated, key=tiling.rounds) if repeated else tiling.across
        if self.resident:
            reusing = tiling.loops_reusing(self.resident.use.operand)
            self._inner = next(i for i in (tiling.across, tiling.down, *reusing) if i in reusing)
        self._outer = [loop for loop in repeated if loop != self._inner]
        self._masked = [
            loop
            for loop in repeated
            if any(loop < len(b.loops) and b.loops[loop] for b in tiling.nest.routine.bands)
        ]
        self._all_slabs = Span(0, tiling.slabs[0] + bool(tiling.slabs[1]))
        self._built: dict[Wave, Transfers | DoesNotFit] = {}
        self._packed: dict[tuple[Wave, Span], tuple[Wave, ...]] = {}
        first = Wave(self._valid(self._start([])), self._inner, 1, ())
        while self._levels > 1 and not all(
            self._builds(first._replace(slices=(piece,)))
            for piece in self._slices(self._all_slabs)[:3]
        ):
            self._levels -= 1

    def checked(self) -> "Rounds":
        """Builds a wave of each kind: the first, a later one and the last along each loop."""
        samples = [sorted({0, 1, self.tiling.rounds(loop) - 1}) for loop in self._outer]
        for _ in self._lines(product(*samples), None):
            pass
        return self

    @cached_property
    def mask(self) -> Mask | None:
        """It has a row for each round along the loops that a band follows."""
        nest, bands = self.tiling.nest, self.tiling.nest.routine.bands
        k = nest.routine.sequential
        if not bands or not nest.extents[k]:
            return None
        slacks = []
        for position in product(*(range(self.tiling.rounds(loop)) for loop in self._masked)):
            start = self._start(zip(self._masked, position, strict=True))
            valid, row = self._valid(start), []
            for band in bands:
                best = (
                    factor
                    * (nest.ramp(n)[0] + start[n] + (valid[n] - 1) * (factor > 0))
                    * nest.ramp(n)[1]
                    for n, factor in enumerate(band.loops)
                    if n != k
                )
                row.append(band.constant + sum(best))
            slacks.append(tuple(row))
        along = tuple(type(band)(0, (band.loops[k],), band.scalars) for band in bands)
        return Mask(along, tuple(slacks), nest.extents[k], self.tiling.tiles[k])

    def placed(self, spans: Sequence[Span] | None) -> tuple[tuple[Wave, ...], tuple[Sweep, ...]]:
        """The distinct waves, and their order. `spans` are those of `mask`."""
        positions = product(*(range(self.tiling.rounds(loop)) for loop in self._outer))
        numbers: dict[Wave, int] = {}
        sweeps: list[Sweep] = []
        for _, alike in groupby(self._lines(positions, spans), key=lambda line: id(line[1])):
            starts, (runs, *_) = zip(*alike, strict=True)
            body = tuple(self._sweep(run, numbers) for run in runs)
            for at, times, by in _progressions(starts):
                sweeps += [Sweep(body, at, times, by)] if any(at) or times > 1 else body
        return tuple(numbers), tuple(sweeps)

    def transfers(self, wave: Wave) -> Transfers:
        if wave not in self._built:
            try:
                self._built[wave] = (
                    direct_transfers(self.tiling, wave)
                    if self.tiling.direct
                    else transfers_of(self.tiling, self._code, self.resident, wave)
                )
            except DoesNotFit as reason:
                self._built[wave] = DoesNotFit(*reason.args)
        if isinstance(built := self._built[wave], DoesNotFit):
            raise DoesNotFit(*built.args)
        return built

    def fault(self, wave: Wave) -> str | None:
        """What keeps a wave that was written by hand from being one of this part."""
        extents, segments = self.tiling.nest.extents, self._code.segments
        if len(wave.valid) != len(extents):
            return f"needs a valid size for each of the {len(extents)} loops"
        if any(size > self._reach(loop) for loop, size in enumerate(wave.valid)):
            return "covers more in a round than the array does"
        if not all(
            0 <= piece.segment < len(segments) and piece.first >= 0 for piece in wave.slices
        ):
            return "runs a segment or a slab that the code lacks"
        return None

    def _lines(
        self, positions: Iterable[Index], spans: Sequence[Span] | None
    ) -> Iterator[tuple[Index, tuple[_Run, ...]]]:
        """Where each line starts, and its runs. Lines that are alike share one tuple."""
        known: dict[object, tuple[_Run, ...]] = {}
        in_memtile = None
        for position in positions:
            rounds = dict(zip(self._outer, position, strict=True))
            start = self._start(rounds.items())
            valid = self._valid(start)
            wanted = self._resident_part(start, valid)
            key = valid, self._line_spans(rounds, spans), wanted != in_memtile
            if key not in known:
                known[key] = tuple(self._line(*key))
            in_memtile = wanted
            yield start, known[key]

    def _line_spans(self, rounds: dict[int, int], spans: Sequence[Span] | None) -> tuple[Span, ...]:
        """One for each round of a line, or one for all of them."""
        if spans is None:
            return (self._all_slabs,)
        count = self.tiling.rounds(self._inner) if self._inner in self._masked else 1
        found = []
        for number in range(count):
            row = 0
            for loop in self._masked:
                row = row * self.tiling.rounds(loop) + rounds.get(loop, number)
            found.append(spans[row])
        return tuple(found)

    def _line(self, valid: Index, spans: tuple[Span, ...], fills: bool) -> Iterator[_Run]:
        inner, number = self._inner, 0
        whole, rest = divmod(self.tiling.nest.extents[inner], self._reach(inner))
        run: _Run | None = None
        while number < whole + bool(rest):
            span, alike = spans[min(number, len(spans) - 1)], max(whole - number, 1)
            if len(spans) > 1:
                alike = next((i for i in range(alike) if spans[number + i] != span), alike)
            sizes = valid if number < whole else (*valid[:inner], rest, *valid[inner + 1 :])
            waves = self._pack(Wave(sizes, inner, min(alike, MAX_RUNS), (), fills), span)
            count = waves[0].rounds
            # The same choice is made again while as many rounds are left as one wave could take.
            least = 1 if count == 1 < alike and not self._repeats(waves[0], span) else MAX_RUNS
            times = 1 if fills else max(alike - least, 0) // count + 1
            if run is not None and run.waves == waves:
                run = run._replace(times=run.times + times)
            else:
                yield from filter(None, [run])
                run = _Run(waves, number, times)
            number, fills = number + times * count, False
        yield from filter(None, [run])

    def _sweep(self, run: _Run, numbers: dict[Wave, int]) -> Sweep:
        first = run.waves[0]
        starts = tuple(
            Start(
                numbers.setdefault(wave, len(numbers)), not n and (wave.fills or not self.resident)
            )
            for n, wave in enumerate(run.waves)
        )
        by = self._start([(self._inner, first.rounds)]) if run.times > 1 else ()
        return Sweep(starts, self._start([(self._inner, run.first)]), run.times, by)

    def _reach(self, loop: int) -> int:
        return self.tiling.tiles[loop] * self.tiling.spread(loop)

    def _start(self, rounds: Iterable[tuple[int, int]]) -> Index:
        """The first index in each loop, after so many rounds along some."""
        start = [0] * len(self.tiling.tiles)
        for loop, number in rounds:
            start[loop] = number * self._reach(loop)
        return tuple(start)

    def _valid(self, start: Index) -> Index:
        extents = self.tiling.nest.extents
        return tuple(max(1, min(self._reach(i), extents[i] - at)) for i, at in enumerate(start))

    def _resident_part(self, start: Index, valid: Index) -> Index | None:
        """What a round needs of it. With overlapping views, a ragged one starts where others do."""
        if self.resident is None:
            return None
        strides = self.tiling.nest.strides[self.resident.use.operand]
        return sum(a * b for a, b in zip(start, strides, strict=True)), *compress(valid, strides)

    def _pack(self, most: Wave, span: Span) -> tuple[Wave, ...]:
        """As many of its rounds as one wave can take, or else one round in several waves."""
        if (most, span) not in self._packed:
            self._packed[most, span] = self._several_rounds(most, span) or self._one_round(
                most._replace(rounds=1), span
            )
        return self._packed[most, span]

    def _repeats(self, wave: Wave, span: Span) -> bool:
        """Whether two rounds can share a wave. If not, no more can."""
        return self._builds(wave._replace(rounds=2, slices=self._slices(span)))

    def _several_rounds(self, most: Wave, span: Span) -> tuple[Wave, ...]:
        if most.rounds == 1 or not self._repeats(most, span):
            return ()
        slices = self._slices(span)
        longest = max(piece.count for piece in slices)
        limits = (MAX_RUNS // longest, MAX_ITERATIONS, MAX_ITERATIONS // longest)
        counts = sorted({min(most.rounds, limits[0], limit) for limit in limits}, reverse=True)
        waves = (most._replace(rounds=count, slices=slices) for count in counts if count > 1)
        return next(((wave,) for wave in waves if self._builds(wave)), ())

    def _one_round(self, empty: Wave, span: Span) -> tuple[Wave, ...]:
        """Waves that leave room for another like them, where the slices allow that."""
        slices, segments = self._slices(span), self._code.segments
        if self._is_roomy(whole := empty._replace(slices=slices)):
            return (whole,)
        waves = [empty]
        for piece in slices:
            longer = empty._replace(slices=(*waves[-1].slices, piece))
            moves = any(segments[earlier.segment].transfers for earlier in waves[-1].slices)
            adds_transfers = moves and segments[piece.segment].transfers
            if self._is_roomy(longer) or (self._builds(longer) and not adds_transfers):
                waves[-1] = longer
            else:
                waves.append(empty._replace(slices=(piece,)))
                self.transfers(waves[-1])
        return tuple(waves)

    def _builds(self, wave: Wave) -> bool:
        try:
            self.transfers(wave)
        except DoesNotFit:
            return False
        return True

    def _is_roomy(self, wave: Wave) -> bool:
        return self._builds(wave) and self.transfers(wave).usage.within_half

    def _slices(self, span: Span) -> tuple[Slice, ...]:
        slices = []
        for number, segment in enumerate(self._code.segments):
            first, end = (
                max(segment.first, span.first),
                min(segment.first + segment.count, span.end),
            )
            if not segment.size:
                slices.append(Slice(number, 0, 1))
            while segment.size and first < end:
                most = min(end - first, self._longest(segment, end - first))
                slices.append(Slice(number, first, self.tiling.regular(first, most, self._levels)))
                first += slices[-1].count
        return tuple(slices)

    def _runs_on(self, index: int) -> bool:
        """Whether an operand's slabs are just further rows, so that no stride spans a slab."""
        layout = self.tiling.nest.layouts[index]
        follows = layout.rows == self.tiling.nest.routine.sequential
        return follows and layout.dense and self.tiling.share(index) != "batch"

    def _longest(self, segment: Segment, count: int) -> int:
        """How many runs of a segment one wave can take."""
        tiling, loop = self.tiling, self.tiling.nest.routine.sequential
        chunks, stride = [], 0
        for ring in Ring:
            indices = [index for index in segment.transfers if tiling.ring(index) is ring]
            if indices and not (ring is Ring.ROW and segment.turns > 1):
                chunks.append(1 if ring is Ring.RESULT else chunk_of(tiling, indices, count))
            if not (ring is not Ring.RESULT and len(indices) == 1 and self._runs_on(indices[0])):
                stride = max([stride, *(tiling.nest.strides[index][loop] for index in indices)])
        if stride * tiling.tiles[loop] * max(chunks, default=1) > MAX_STRIDE_BYTES:
            return 1
        chunk = 1 if tiling.nest.page else min(chunks, default=MAX_RUNS)
        longest = min(MAX_RUNS, MAX_ITERATIONS * (MAX_RUNS if self._levels > 1 else chunk))
        return max(1, longest - longest % math.lcm(segment.turns, chunk))


def _progressions(starts: Sequence[Index]) -> Iterator[tuple[Index, int, Index]]:
    """Evenly spaced runs of the indices: the first, how many, and what each adds."""
    first = 0
    while first < len(starts):
        end, by = first + 1, Index()
        while end < len(starts):
            gap = tuple(b - a for a, b in zip(starts[end - 1], starts[end], strict=True))
            if by and gap != by:
                break
            end, by = end + 1, gap
        yield starts[first], end - first, by
        first = end
