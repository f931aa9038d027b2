"""One wave: as much of a launch as one set of descriptors can describe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from npuc.dialect.skeleton import COLUMN_RING, RESULT_RING, ROUTINE_BYTES, ROW_RING, Ring
from npuc.dialect.target import CORE_ROWS, MAX_RUNS
from npuc.runtime.plan.code.instructions import (
    ROUND_COUNTER,
    STEP_COUNTER,
    Assembler,
    Code,
    Immediate,
    Repeat,
    acquire,
    add_to_register,
    ending_with,
    only_requests,
    release,
    set_register,
)
from npuc.runtime.plan.code.segments import Segment
from npuc.runtime.plan.tiles.tiling import DoesNotFit, Tiling
from npuc.runtime.plan.waves.inputs import add_column_stream, add_row_stream
from npuc.runtime.plan.waves.residents import Resident
from npuc.runtime.plan.waves.resources import Middle, Usage
from npuc.runtime.plan.waves.results import DUMP, add_result_stream
from npuc.runtime.plan.waves.transfers import Rounds, Task, Use, WaveTransfers, use_of


@dataclass(frozen=True)
class Slice:
    """`count` runs of a segment, from tile `first` of the sequential loop."""

    segment: Segment
    first: int
    count: int


class Index(NamedTuple):
    """A register that holds the first index of a core's tile in a parallel loop."""

    register: int
    loop: int
    origin: int
    scale: int


class Built(NamedTuple):
    transfers: WaveTransfers
    inputs: int  # How many of the commands are for the inputs. Those for the results follow.
    scalars: list[tuple[int, Immediate]]  # Where the routine takes the step's integer arguments.


@dataclass(frozen=True, eq=False)
class Wave:
    """Its offsets count from the start of its first round, so many rounds can share it."""

    tiling: Tiling
    functions: tuple[str, ...]
    rounds: Rounds
    slices: tuple[Slice, ...]
    indices: tuple[Index, ...] = ()
    resident: Resident | None = None
    fills_resident: bool = False  # If it is sent in this wave.

    def build(self, end: int) -> Built:
        """The wave's commands, using one end of the resources. Raises DoesNotFit."""
        usage = Usage(end, middle=self.resident.middle if self.resident else Middle())
        wave = WaveTransfers(self.tiling, self.rounds, usage)
        row, column, result = (self._tasks(ring) for ring in (ROW_RING, COLUMN_RING, RESULT_RING))
        if not self._ends_in_result:
            result = _joined(result, Task((Use(DUMP),), 1))
        column = [part for task in column for part in self._around_resident(task)]
        for tasks in (row, column, result):
            if self.rounds.count > 1 and len(tasks) > 1:
                raise DoesNotFit("only one task on a stream can repeat")
            if any(task.count * self.rounds.count > MAX_RUNS for task in tasks):
                raise DoesNotFit("a task has too many runs")
        images = self.tiling.images
        slots = sum(task.count * images[use.index].strips for task in row for use in task.uses)
        assembler = self._assemble(wave.columns, wave.rows, self.rounds.count * slots)
        kept = self.resident and Task((self.resident.use,), self.resident.slots)
        add_row_stream(wave, assembler.finish(), row, kept, self.fills_resident)
        add_column_stream(wave, column, kept, self.fills_resident)
        inputs = len(wave.setup)
        add_result_stream(wave, result)
        if not usage.spares(usage.middle):
            raise DoesNotFit("no room for a resident operand")
        return Built(wave, inputs, assembler.scalars)

    @property
    def _ends_in_result(self) -> bool:
        order = [index for piece in self.slices for index in piece.segment.transfers]
        return bool(order) and self.tiling.ring(order[-1]) is RESULT_RING

    def _tasks(self, ring: Ring) -> list[Task]:
        tasks: list[Task] = []
        for piece in self.slices:
            segment, first, count = piece.segment, piece.first, piece.count
            indices = [index for index in segment.transfers if self.tiling.ring(index) is ring]
            if indices:
                uses = tuple(use_of(self.tiling, segment, index, first) for index in indices)
                turns = segment.turns if ring is ROW_RING else 1
                tasks = _joined(tasks, Task(uses, count // turns))
        return tasks

    def _around_resident(self, task: Task) -> list[Task]:
        """A task that ends in the resident tail becomes two."""
        if self.resident is None:
            return [task]
        tail, slots, _ = self.resident
        if task != Task((replace(tail, first=0),), tail.first + slots):
            return [task]
        return [Task(task.uses, tail.first), Task((tail,), slots)]

    def _assemble(self, columns: int, rows: int, row_slots: int) -> Assembler:
        tiling, assembler = self.tiling, Assembler(self.functions)
        idle = assembler.branch_from(column=columns) if columns < tiling.target.columns else None
        spare = assembler.branch_from(row=rows) if rows < CORE_ROWS else None
        body: Code = []
        for piece in self.slices:
            segment, first, count = piece.segment, piece.first, piece.count
            counters = segment.counters.items()
            body += [set_register(register, first * step) for register, step in counters]
            advance: Code = [add_to_register(*counter) for counter in counters if count > 1]
            runs = count // segment.turns
            body.append(Repeat(STEP_COUNTER, runs, ending_with(segment.code, advance)))
        if not self._ends_in_result:
            body += (acquire(RESULT_RING), release(RESULT_RING))
        for register, loop, origin, scale in self.indices:
            tile = tiling.tiles[loop] * scale
            per_row = tile if loop == tiling.down else 0
            per_column = (per_row * CORE_ROWS or tile) if loop == tiling.across else 0
            assembler.add([set_register(register, origin * scale, per_column, per_row)])
            if loop == self.rounds.loop and self.rounds.count > 1:
                body.append(add_to_register(register, tile * tiling.spread(loop)))
        assembler.add([Repeat(ROUND_COUNTER, self.rounds.count, body)])
        assembler.end()
        if spare is not None:  # These cores have no tile, but must keep step with their column.
            assembler.land(spare)
            assembler.add(only_requests([Repeat(ROUND_COUNTER, self.rounds.count, body)]))
            assembler.end()
        if idle is not None:  # Cores with no work still get their row's slots.
            assembler.land(idle)
            assembler.add([Repeat(STEP_COUNTER, row_slots, [acquire(ROW_RING), release(ROW_RING)])])
            assembler.end()
        if assembler.position > ROUTINE_BYTES:
            raise DoesNotFit("a routine is too long")
        return assembler


def _joined(tasks: Sequence[Task], task: Task) -> list[Task]:
    """Transfers that happen once can share a chain."""
    if tasks and tasks[-1].count == task.count == 1:
        return [*tasks[:-1], Task(tasks[-1].uses + task.uses, 1)]
    return [*tasks, task]
