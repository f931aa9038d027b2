"""A part of a plan as words with relocations, which serve every call of its shape."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from npuc.dialect.core_code import Immediate
from npuc.dialect.dtypes import Array
from npuc.dialect.plans import Part
from npuc.dialect.target import Target
from npuc.dialect.waves import DUMP, Transfers, Usage
from npuc.runtime.linking.fragments import EncodedWave, Fragment, waiting
from npuc.runtime.stream import encoder

KEPT_CHAINS = 16  # Of one template.
HALF = 2  # Bytes. The fields of the cores' code are halves of words.


Recent = tuple[EncodedWave | None, EncodedWave | None]  # The last wave but one, and the last.


class Lead(NamedTuple):
    """How a chain's first wave meets the wave before it, if there is one."""

    end: int = 0  # Of the resources.
    columns: int = 0  # Of the wave before.
    overlaps: bool = False  # Whether it is set up while that one runs.
    held: frozenset[int] = frozenset()
    hurried: bool = False
    recent: Recent = (None, None)


class Chain(NamedTuple):
    """Waves that follow each other, without the wait for the last. Places count from its start."""

    fragments: list[Fragment]
    words: list[Array]
    length: int
    records: int
    waited: range  # The words that wait for the wave before the chain.
    patches: Array  # Rows of (the word with the offset, operand, offset).
    origins: Array  # Rows of (half, value).
    scalars: dict[Immediate, Array]  # The halves at which each goes.
    last: Usage
    last_end: int
    recent: Recent


class Template:
    def __init__(self, part: Part, target: Target) -> None:
        self.part, self._target = part, target
        self._waves: list[Transfers] = [wave.transfers for wave in part.waves if wave.transfers]
        self._encoded: dict[tuple[int, int], EncodedWave] = {}
        self._chains: dict[tuple[int, int, Lead, bool], Chain] = {}

    @cached_property
    def order(self) -> Array:
        """A row for each wave that runs: its number, whether it is fresh, and its indices."""
        return np.concatenate([sweep.unrolled() for sweep in self.part.sweeps])

    def usage(self, position: int) -> Usage:
        return self._waves[int(self.order[position, 0])].usage

    def chain(self, first: int, stop: int, lead: Lead, prefetch: bool) -> Chain:
        """Without `prefetch`, each wave is set up only when the one before has ended."""
        key = first, stop, lead, prefetch
        if (chain := self._chains.get(key)) is None:
            if len(self._chains) >= KEPT_CHAINS:
                self._chains.clear()
            chain = self._chains[key] = self._chain(self.order[first:stop], lead, prefetch)
        return chain

    def _chain(self, order: Array, lead: Lead, prefetch: bool) -> Chain:
        numbers = order[:, 0].tolist()
        fragments, waited = self._set_up(numbers[0], lead)
        recent: Recent = lead.recent[1], self._encoded[numbers[0], lead.end]
        owners = [0] * len(fragments)  # For each fragment, its row of `order`.
        known: dict[tuple[int, Recent], list[Fragment]] = {}
        for row in range(1, len(numbers)):
            number, end = numbers[row], (lead.end + row) % 2
            if (key := (number, recent)) not in known:
                earlier, usage = self._waves[numbers[row - 1]].usage, self._waves[number].usage
                follows = Lead(end, earlier.columns, prefetch and usage.can_follow(earlier))
                known[key], _ = self._set_up(number, follows._replace(recent=recent))
            recent = recent[1], self._encoded[number, end]
            fragments += known[key]
            owners += [row] * len(known[key])
        lengths = np.array([len(fragment.words) for fragment in fragments])
        starts = np.cumsum(lengths) - lengths
        counts = [len(fragment.patches) for fragment in fragments]
        at, operands, offsets = np.concatenate([fragment.patches for fragment in fragments]).T
        at += np.repeat(starts, counts) + encoder.PATCH_OFFSET_WORD
        moves = order[:, 2:] @ np.array([*self.part.strides, [0] * (order.shape[1] - 2)]).T
        assert DUMP == -1  # And so it has the last row of strides.
        offsets += moves[np.repeat(owners, counts), operands]
        return Chain(
            fragments,
            [fragment.words for fragment in fragments],
            int(lengths.sum()),
            sum(fragment.records for fragment in fragments),
            waited,
            np.stack([at, operands, offsets], 1),
            *self._in_code(fragments, starts, order[owners]),
            self._waves[numbers[-1]].usage,
            (lead.end + len(numbers) - 1) % 2,
            recent,
        )

    def _set_up(self, number: int, lead: Lead) -> tuple[list[Fragment], range]:
        """A wave's fragments with the wait for the one before, and the words of that wait."""
        if (number, lead.end) not in self._encoded:
            self._encoded[number, lead.end] = EncodedWave(
                self._waves[number], lead.end, self._target
            )
        earlier, between = lead.recent
        intact = earlier and between and between.usage.can_follow(earlier.usage)
        wave = self._encoded[number, lead.end]
        early, late = wave.fragments(lead.held, lead.hurried, earlier if intact else None)
        if not lead.columns:
            return [early, late], range(0)
        wait = waiting(lead.columns, self._target)
        start = len(early.words) * lead.overlaps
        order = [early, wait, late] if lead.overlaps else [wait, early, late]
        return order, range(start, start + len(wait.words))

    def _in_code(
        self, fragments: list[Fragment], starts: Array, rows: Array
    ) -> tuple[Array, dict[Immediate, Array]]:
        """The origins and the scalars. `rows` has that of `order` for each fragment."""
        origins, scalars = [np.zeros((0, 2), np.int64)], dict[Immediate, list[Array]]()
        if any(wave.load.origins or wave.load.scalars for wave in self._waves):
            counts = [len(fragment.code_starts) for fragment in fragments]
            words = np.concatenate([each.code_starts for each in fragments]) + np.repeat(
                starts, counts
            )
            rows = np.repeat(rows, counts, axis=0)
            for number in np.unique(rows[:, 0]):
                own, load = rows[:, 0] == number, self._waves[number].load
                for at, loop, scale, base in load.origins:
                    values = (rows[own, 2 + loop] + base) * scale
                    origins.append(np.stack([2 * words[own] + at // HALF, values], 1))
                for at, scalar in load.scalars:
                    scalars.setdefault(scalar, []).append(2 * words[own] + at // HALF)
        return np.concatenate(origins), {s: np.concatenate(found) for s, found in scalars.items()}
