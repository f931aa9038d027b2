"""A wave as encoded commands, whose addresses and scalars are yet to be filled in.

The stream writes a wave's descriptors and starts its tasks, waits for the wave before it, and only
then starts the shim tasks that touch what that wave touched. So a wave is two fragments, one for
each side of the wait. Each command is encoded once, and NumPy repeats it over its group's columns.

A memtile keeps its descriptors, so a wave leaves out those that the last one at its end has
written.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.skeleton import WRITE_CHANNEL
from npuc.dialect.target import MEMTILE_ROW, SHIM_ROW, WORD, Direction, Target
from npuc.dialect.waves import Reserved, Task, Transfers, Usage
from npuc.runtime.stream import encoder
from npuc.runtime.stream.commands import (
    Command,
    PatchAddress,
    PushTask,
    Sync,
    WriteDescriptor,
    WriteMemory,
)


class Fragment(NamedTuple):
    """A PatchAddress among the `originals` holds an operand's number in place of a buffer's."""

    words: Array
    records: int
    patches: Array  # Rows of (word, operand, offset).
    code_starts: Array  # The words at which the cores' code begins.
    originals: Sequence[Command]
    order: Array  # Rows of (original, column, the command's first word).

    def commands(self, words: Array) -> Iterator[Command]:
        """With the addresses and the code that these, its words in a finished stream, hold."""
        for number, column, at in self.order.tolist():
            command = self.originals[number]._replace(column=column)
            if isinstance(command, PatchAddress):
                buffer, offset = words[
                    [at + encoder.PATCH_BUFFER_WORD, at + encoder.PATCH_OFFSET_WORD]
                ]
                command = command._replace(buffer=int(buffer), offset=int(offset))
            elif isinstance(command, WriteMemory):
                data = words[at + encoder.MEMORY_DATA_WORD :][: len(command.data) // WORD]
                command = command._replace(data=data.tobytes())
            yield command


class _Encoded:
    """Commands for column 0, from which fragments are picked."""

    def __init__(self, commands: Sequence[Command], target: Target) -> None:
        self.commands = commands
        plain = [c._replace(buffer=0, offset=0) if type(c) is PatchAddress else c for c in commands]
        encoded = encoder.encode(plain, target)
        self._words, self._starts = encoded.words, encoded.positions
        self._steps = encoder.column_steps(plain, encoded)
        self._lengths = np.diff(self._starts, append=len(self._words))
        self._records = np.array([1 + (type(c) is PushTask and c.token) for c in commands])
        self._is_patch = np.array([type(c) is PatchAddress for c in commands])
        self._is_code = np.array([type(c) is WriteMemory for c in commands])
        self._operands = np.array([getattr(c, "buffer", 0) for c in commands])

    def fragment(self, picks: Sequence[tuple[int, int, int]]) -> Fragment:
        """Each pick is a command's number, its column, and its offset if it is a patch."""
        numbers, columns, offsets = np.array(picks, np.int64).reshape(-1, 3).T
        lengths = self._lengths[numbers]
        starts = np.cumsum(lengths) - lengths
        sources = np.arange(lengths.sum()) + np.repeat(self._starts[numbers] - starts, lengths)
        moved = self._steps[sources] * np.repeat(columns, lengths).astype(np.uint32)
        return Fragment(
            self._words[sources] + moved,
            int(self._records[numbers].sum()),
            np.stack([starts, self._operands[numbers], offsets], 1)[self._is_patch[numbers]],
            starts[self._is_code[numbers]] + encoder.MEMORY_DATA_WORD,
            self.commands,
            np.stack([numbers, columns, starts], 1),
        )


class EncodedWave:
    """A wave at one end of the resources."""

    def __init__(self, transfers: Transfers, end: int, target: Target) -> None:
        self._transfers = transfers
        load, buffers = transfers.load, transfers.buffers
        code = WriteMemory(0, MEMTILE_ROW, buffers[load.memory].start(end), load.code)
        commands: list[Command] = [code] * bool(load.columns)
        self._leaves: dict[tuple[Command, tuple[int, ...]], int] = {}  # With columns: its number.
        for group in transfers.groups:
            for task in group.tasks:
                first = len(commands)
                commands += _commands(task.mirrored() if end else task, buffers, end)
                for number, descriptor in (
                    enumerate(task.chain, first) if task.tile != "shim" else ()
                ):
                    if (
                        task.runs % (descriptor.iteration or (1,))[0] == 0
                    ):  # It has come full circle.
                        self._leaves[commands[number], group.columns] = number
        self._encoded = _Encoded(commands, target)
        self._fragments: dict[object, tuple[Fragment, Fragment]] = {}

    @property
    def usage(self) -> Usage:
        return self._transfers.usage

    def fragments(
        self, held: frozenset[int], hurried: bool, earlier: "EncodedWave | None"
    ) -> tuple[Fragment, Fragment]:
        """What goes before the wait, and after it. The tasks of the `held` operands go after.

        A `hurried` wave starts on its inputs first, and gets its result stream while it computes.
        All that the `earlier` wave wrote is still there.
        """
        load, found = self._transfers.load, earlier._leaves if earlier else {}
        present = {number for key, number in self._leaves.items() if key in found}
        if earlier is self and load.columns and not (load.origins or load.scalars):
            present.add(0)
        key = held, hurried or bool(self.usage.middle.results), frozenset(present)
        if key not in self._fragments:
            early, late = (
                [p for p in picks if p[0] not in present] for picks in self._divided(*key[:2])
            )
            self._fragments[key] = self._encoded.fragment(early), self._encoded.fragment(late)
        return self._fragments[key]

    def _divided(self, held: frozenset[int], hurried: bool) -> list[list[tuple[int, int, int]]]:
        early, late = (
            [(0, column, 0) for column in self._transfers.load.columns],
            list[tuple[int, int, int]](),
        )
        blocked = set()  # A channel's tasks keep their order.
        number = int(bool(early))
        for group in self._transfers.groups:
            picks, first = late if hurried and group.results else early, number
            for place, column in enumerate(group.columns):
                number = first
                for task in group.tasks:
                    channel = task.tile, column, task.direction, task.channel
                    for descriptor in task.chain:
                        picks.append((number, column, 0))
                        number += 1
                        if task.tile == "shim":
                            offset = descriptor.offset + place * descriptor.advance
                            picks.append((number, column, offset))
                            number += 1
                            blocked.update([channel] * (descriptor.memory in held))
                    (late if channel in blocked else picks).append((number, column, 0))
                    number += 1
        return [early, late]


def _commands(task: Task, buffers: Sequence[Reserved], end: int) -> Iterator[Command]:
    row = SHIM_ROW if task.tile == "shim" else MEMTILE_ROW
    for d, following in zip_longest(task.chain, [each.id for each in task.chain[1:]]):
        address = 0 if row == SHIM_ROW else (buffers[d.memory].start(end) + d.offset) // WORD
        walk = d.dimensions, d.iteration
        yield WriteDescriptor(
            0, row, d.id, d.length, address, *walk, following, d.acquire, d.release
        )
        if row == SHIM_ROW:
            yield PatchAddress(0, d.id, d.memory, d.offset)
    yield PushTask(0, row, task.direction, task.channel, task.chain[0].id, task.runs, task.token)


@cache
def waiting(columns: int, target: Target) -> Fragment:
    """Waits for the end of a wave with so many columns."""
    encoded = _Encoded([Sync(0, Direction.S2MM, WRITE_CHANNEL)], target)
    return encoded.fragment([(0, column, 0) for column in range(columns)])
