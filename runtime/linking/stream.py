"""Links the templates of one dispatch into its instruction stream, and patches that."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from npuc.dialect.dtypes import Array, DType
from npuc.dialect.evaluation.launches import Scalar
from npuc.dialect.evaluation.views import Storage, Terms
from npuc.dialect.plans import INDEXED
from npuc.dialect.target import WORD, Target
from npuc.runtime.interpreter import functions
from npuc.runtime.linking.fragments import waiting
from npuc.runtime.linking.templates import Chain, Lead, Template
from npuc.runtime.stream import encoder
from npuc.runtime.stream.commands import Command

_BUFFER_WORD = encoder.PATCH_BUFFER_WORD - encoder.PATCH_OFFSET_WORD  # From that of the offset.


class Place(NamedTuple):
    """Where an operand starts: a host buffer's number and a byte offset."""

    buffer: int
    offset: int
    terms: Terms = ()


class Work(NamedTuple):
    """The waves of a template from `first` up to `stop`, and about how long each takes."""

    template: Template
    first: int
    stop: int
    wave_seconds: float
    storages: Sequence[Storage]  # The root of each operand's.
    scalars: Mapping[int, Scalar]


class _Moved(NamedTuple):
    """Words that follow a variable, by how much, and if it is a table, at which of its entries."""

    at: Array
    strides: Array
    trips: Array


class Stream:
    """`variables` are the values of the call's tape. `patch` moves what follows them."""

    def __init__(
        self,
        target: Target,
        work: Sequence[tuple[Work, Sequence[Place]]],
        dump: Place,
        prefetch: bool,
        variables: Sequence[Any] = (),
    ) -> None:
        chains = self._chains = list(_chains([each for each, _ in work], prefetch))
        self._wait = waiting(chains[-1].last.columns, target)
        lengths = np.array([chain.length for chain in chains])
        self._starts = encoder.HEADER_WORDS + np.cumsum(lengths) - lengths
        records = sum(chain.records for chain in chains) + self._wait.records
        header = encoder.header(target, records, int(lengths.sum()) + len(self._wait.words))
        pieces = [words for chain in chains for words in chain.words]
        self.words: Array = np.concatenate([header, *pieces, self._wait.words])
        self._moved: dict[int, _Moved] = {}
        self._fields: dict[int, list[tuple[Array, DType]]] = {}
        self._place([(*places, dump) for _, places in work], variables)
        self._fill([each.scalars for each, _ in work])

    def _place(self, places: Sequence[Sequence[Place]], variables: Sequence[Any]) -> None:
        """The dump is the last of each chain's places, and so is found by its number, -1."""
        counts = [len(chain.patches) for chain in self._chains]
        at, operands, offsets = np.concatenate([chain.patches for chain in self._chains]).T
        at = at + np.repeat(self._starts, counts)
        sizes = np.array([len(each) for each in places])
        owners = operands % np.repeat(sizes, counts) + np.repeat(np.cumsum(sizes) - sizes, counts)
        buffers, bases, terms = zip(*(place for each in places for place in each), strict=True)
        trips, offsets = np.divmod(np.array(bases)[owners] + offsets, INDEXED)
        self.words[at + _BUFFER_WORD] = np.array(buffers)[owners]
        self.words[at] = offsets
        strides: dict[int, Array] = {}
        for number, own in enumerate(terms):
            for variable, stride in own:
                if variable not in strides:
                    strides[variable] = np.zeros(len(terms), np.int64)
                strides[variable][number] += stride
        by_owner = np.flatnonzero(np.array([bool(each) for each in terms])[owners])
        for variable, of_places in strides.items():
            chosen = by_owner[of_places[owners[by_owner]] != 0]
            self._moved[variable] = _Moved(at[chosen], of_places[owners[chosen]], trips[chosen])
            if isinstance(table := variables[variable], np.ndarray):
                self.patch(variable, 0, table)

    def _fill(self, scalars: Sequence[Mapping[int, Scalar]]) -> None:
        """The integers in the cores' code."""
        origins, fields = [], dict[tuple[Scalar, DType], list[Array]]()
        for chain, start, own in zip(self._chains, self._starts.tolist(), scalars, strict=True):
            if len(chain.origins):
                origins.append(chain.origins + np.array([2 * start, 0]))
            for (argument, dtype), at in chain.scalars.items():
                fields.setdefault((own[argument], dtype), []).append(at + 2 * start)
        if origins:
            self._set_halves(*np.concatenate(origins).T)
        for ((value, variable), dtype), found in fields.items():
            self._set_scalar(at := np.concatenate(found), value, dtype)
            if variable is not None:
                self._fields.setdefault(variable, []).append((at, dtype))

    def _set_scalar(self, at: Array, value: int, dtype: DType) -> None:
        if dtype.kind == "float":
            value = int(functions.scalar(value, dtype).view(np.uint32))
        self._set_halves(at, value)

    def _set_halves(self, at: Array, value: Any) -> None:
        halves = self.words.view(np.uint16)
        halves[at], halves[at + 1] = value & 0xFFFF, value >> 16 & 0xFFFF

    def patch(self, variable: int, old: Any, new: Any) -> None:
        if variable in self._moved:
            at, strides, trips = self._moved[variable]
            change = (new - old)[trips] if isinstance(new, np.ndarray) else new - old
            self.words[at] += (strides * change).astype(np.uint32)
        for at, dtype in self._fields.get(variable, ()):
            self._set_scalar(at, new, dtype)

    @cached_property
    def variables(self) -> frozenset[int]:
        """Those that it follows."""
        return frozenset(self._moved) | frozenset(self._fields)

    @cached_property
    def patchable(self) -> Array:
        """The words that `patch` may change, in order."""
        halves = [at + n for own in self._fields.values() for at, _ in own for n in (0, 1)]
        found = [*(moved.at for moved in self._moved.values()), *(at // 2 for at in halves)]
        return np.unique(np.concatenate([np.zeros(0, np.int64), *found]))

    @property
    def nbytes(self) -> int:
        return int(self.words.nbytes)

    def __len__(self) -> int:
        return self.nbytes

    def tobytes(self) -> bytes:
        return self.words.tobytes()

    def launch_at(self, offset: int) -> int:
        """The number of the work that the command at this byte of the stream belongs to."""
        starts = self._starts.tolist()
        number = max(bisect_right(starts, offset // WORD) - 1, 0)
        return number - (offset // WORD - starts[number] in self._chains[number].waited)

    def launch_ends(self) -> list[int]:
        """For each work, the byte that follows its last command."""
        following = zip(self._starts.tolist()[1:], self._chains[1:], strict=True)
        return [*(WORD * (start + chain.waited.stop) for start, chain in following), self.nbytes]

    def commands(self) -> Iterator[Command]:
        """The same stream as commands."""
        position = encoder.HEADER_WORDS
        for fragment in (*(each for chain in self._chains for each in chain.fragments), self._wait):
            yield from fragment.commands(self.words[position:])
            position += len(fragment.words)


def _chains(work: Sequence[Work], prefetch: bool) -> Iterator[Chain]:
    """The next weights load while a step still computes, unless they have to wait for it."""
    before, lead = work[0], Lead()
    yield (chain := before.template.chain(before.first, before.stop, lead, prefetch))
    for each in work[1:]:
        lead = Lead(1 - chain.last_end, chain.last.columns, recent=chain.recent)
        if prefetch and each.template.usage(each.first).can_follow(chain.last):
            held = _hazards(each, before)
            hurried = bool(held) and before.wave_seconds < each.wave_seconds
            lead = Lead(lead.end, lead.columns, True, held, hurried, lead.recent)
        yield (chain := each.template.chain(each.first, each.stop, lead, prefetch))
        before = each


def _hazards(work: Work, running: Work) -> frozenset[int]:
    """The operands of `work` that must wait until `running` has ended."""
    written = running.storages[-running.template.part.stores :]
    reads, held = len(work.storages) - work.template.part.stores, []
    for number, a in enumerate(work.storages):
        for b in written if number < reads else running.storages:
            if a.buffer is b.buffer and -b.size < b.address - a.address < a.size:
                held.append(number)
    return frozenset(held)
