"""Gives instructions their cycles: a list scheduler that spills, and a modulo scheduler.

Both take the instructions in the order of the source, and give each the first cycle in which its
operands are ready and a slot is free. A register is taken from the cycle in which it is written.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from npuc.dialect.core.instructions import (
    JUMP_CYCLES,
    LOAD_LATENCY,
    MOVE_LATENCY,
    File,
    Instruction,
    M,
    Register,
    bundle_bytes,
)
from npuc.dialect.core.selection import ANYWHERE, Context

Carried = Sequence[tuple[Register, Register]]  # As a turn of a loop finds it, and as it leaves it.
_NEVER = 1 << 30


@dataclass
class Placement:
    """With a `period`, the slots are those of all overlapping turns of a loop."""

    period: int = 0
    issued: list[tuple[int, Instruction]] = field(default_factory=list)
    slots: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    spilled_bits: int = 0  # The most at one time.
    ready: dict[Register, int] = field(default_factory=dict)
    first_read: dict[Register, int] = field(default_factory=dict)
    last_read: dict[Register, int] = field(default_factory=dict)
    _makers: dict[Register, Instruction] = field(default_factory=dict)
    _stored: dict[object, int] = field(default_factory=dict)  # When a load may follow,
    _touched: dict[object, int] = field(default_factory=dict)  # and when a store.

    @property
    def issue_cycles(self) -> int:
        return max((cycle + 1 for cycle, _ in self.issued), default=0)

    @property
    def cycles(self) -> int:
        """Until every result is there. Peano lets none be under way when a block ends."""
        return max((cycle + each.latency for cycle, each in self.issued), default=0)

    def program_bytes(self, cycles: int) -> int:
        return sum(bundle_bytes(self.slots.get(cycle, 0)) for cycle in range(cycles))

    def _lead(self, instruction: Instruction, register: Register) -> int:
        """How long before the register is ready the instruction may issue."""
        maker = self._makers.get(register)
        if register.file == File.ACCUMULATOR:
            is_slow = maker is None or maker.latency > MOVE_LATENCY
            return instruction.late * is_slow
        return int(maker is not None and maker.slots == instruction.slots == (M,) and register.file)

    def earliest(self, instruction: Instruction) -> int:
        cycle = 0
        for register in instruction.inputs:
            cycle = max(cycle, self.ready.get(register, 0) - self._lead(instruction, register))
        if instruction.memory is not None:
            before = self._touched if instruction.stores else self._stored
            cycle = max(cycle, before.get(instruction.memory, 0))
        return cycle

    def issue(self, instruction: Instruction, cycle: int) -> int:
        """In that cycle or the first free one after it. -1 if a period has none."""
        slots, period = self.slots, self.period or _NEVER
        last = cycle + period
        while not (free := [s for s in instruction.slots if not slots[cycle % period] & s]):
            if (cycle := cycle + 1) == last:
                return -1
        slots[cycle % period] |= free[0]
        self.issued.append((cycle, instruction))
        for register in instruction.inputs:
            read = cycle + self._lead(instruction, register)
            self.first_read[register] = min(self.first_read.get(register, read), read)
            self.last_read[register] = max(self.last_read.get(register, read), read)
        done = cycle + instruction.latency
        if (output := instruction.output) is not None:
            self.ready[output] = max(self.ready.get(output, 0), done)
            self._makers[output] = instruction
        if (memory := instruction.memory) is not None:
            self._touched[memory] = max(self._touched.get(memory, 0), cycle + 1)
            if instruction.stores:
                self._stored[memory] = max(self._stored.get(memory, 0), done)
        return cycle

    def recurrence(self, carried: Carried) -> int:
        """The fewest cycles from one turn to the next that the carried values and memory allow."""
        waits = [
            self.ready.get(after, 0) - self.first_read.get(before, _NEVER)
            for before, after in carried
        ]
        waits += [
            self._stored.get(each.memory, 0) - cycle
            for cycle, each in self.issued
            if each.memory is ANYWHERE  # Through a pointer of its own, each turn moves on.
        ]
        return max(waits, default=0)


class _ListScheduler:
    def __init__(
        self,
        code: Sequence[Instruction],
        resident: Collection[Register],
        outgoing: Collection[Register],
        context: Context,
    ) -> None:
        self.context, self.placement = context, Placement()
        self.capacity = context.generation.registers
        self.uses: dict[Register, deque[int]] = defaultdict(deque)
        for position, instruction in enumerate(code):
            for register in dict.fromkeys(instruction.inputs):
                self.uses[register].append(position)
        for register in outgoing:
            self.uses[register].append(_NEVER)
        self.taken = np.zeros((len(File), 64), np.int16)  # Of each file, in each cycle.
        self.held: list[dict[Register, None]] = [{} for _ in File]
        self.spilled: dict[Register, int] = {}  # When each may be loaded again.
        for register in resident:
            if self._fits(register):
                self._hold(register, 0)
        for instruction in code:
            self._place(instruction)
        for register in outgoing:
            if register in self.spilled and register not in self.held[register.file]:
                for instruction in context.reload(register):
                    self.placement.issue(instruction, self.placement.issue_cycles - LOAD_LATENCY)

    def _fits(self, register: Register, leaving: Collection[Register] = ()) -> bool:
        used = sum(each.room for each in self.held[register.file] if each not in leaving)
        return used + register.room <= self.capacity[register.file]

    def _span(self, register: Register, start: int, change: int) -> None:
        if start >= self.taken.shape[1] - 1:
            self.taken = np.pad(self.taken, ((0, 0), (0, start + 64)), "edge")
        self.taken[register.file, start:] += change * register.room

    def _hold(self, register: Register, start: int) -> None:
        self.held[register.file][register] = None
        self._span(register, start, 1)

    def _release(self, register: Register, not_before: int = 0) -> None:
        placement = self.placement
        del self.held[register.file][register]
        end = max(placement.last_read.get(register, 0), placement.ready.get(register, 0))
        self._span(register, max(end, not_before) + 1, -1)

    def _make_room(self, register: Register, needed: Collection[Register]) -> int:
        """Evicts what is needed last. Gives the first cycle from which the register is free."""
        while not self._fits(register):
            others = [each for each in self.held[register.file] if each not in needed]
            if not others:
                return self.placement.cycles
            victim = max(others, key=lambda each: self.uses[each][0] if self.uses[each] else _NEVER)
            if not victim.remake and victim not in self.spilled and self.uses[victim]:
                for store in self.context.spill(victim):
                    start = self.placement.earliest(store)
                    self.spilled[victim] = self.placement.issue(store, start) + 1
                bits = sum(each.bits for each in self.spilled if self.uses[each])
                self.placement.spilled_bits = max(self.placement.spilled_bits, bits)
            self._release(victim)
        limit = self.capacity[register.file] - register.room
        full = (self.taken[register.file] > limit).nonzero()[0]
        return int(full[-1]) + 1 if len(full) else 0

    def _bring(self, register: Register, wanted: int, needed: Collection[Register]) -> None:
        """Makes a constant, or loads a value again, no sooner than it is wanted."""
        making = register.remake or self.context.reload(register)
        step = 1 if making[0].latency == LOAD_LATENCY else 0
        length = making[0].latency + len(making) if step else sum(x.latency for x in making)
        written = max(self._make_room(register, needed), wanted)
        cycle = max(written - length, self.spilled.get(register, 0))
        self._hold(register, max(written - 1, 0))
        self.placement.ready.pop(register, None)
        for instruction in making:
            cycle = self.placement.issue(instruction, cycle) + (step or instruction.latency)

    def _place(self, instruction: Instruction) -> None:
        placement, inputs, output = self.placement, instruction.inputs, instruction.output
        for register in inputs:
            if register not in self.held[register.file]:
                self._bring(register, placement.earliest(instruction), inputs)
        cycle = placement.earliest(instruction)
        for register in dict.fromkeys(inputs):
            self.uses[register].popleft()
            if not self.uses[register]:
                self._release(register, cycle)
        is_new = output is not None and output not in self.held[output.file]
        if output is not None and is_new:
            cycle = max(cycle, self._make_room(output, inputs) - instruction.latency)
        cycle = placement.issue(instruction, cycle)
        if output is not None and is_new:
            self._hold(output, cycle + instruction.latency)
            if not self.uses[output]:
                self._release(output)


def place(
    code: Sequence[Instruction],
    resident: Collection[Register],
    outgoing: Collection[Register],
    context: Context,
) -> Placement:
    """`resident` are in registers at the start, and `outgoing` at the end."""
    return _ListScheduler(code, resident, outgoing, context).placement


def end_with_jump(placement: Placement, jump: Instruction) -> int:
    """The cycles of the block, whose last instructions fill the delay slots."""
    start = max(placement.earliest(jump), placement.cycles - JUMP_CYCLES)
    return placement.issue(jump, start) + JUMP_CYCLES


def peak_room(
    code: Sequence[Instruction], carried: Carried, others: Collection[Register]
) -> list[int]:
    """The most of each file that the code needs in the order of the source, without `others`."""
    live = {after for _, after in carried}
    now = [sum(each.room for each in live if each.file == file) for file in File]
    peak = now.copy()
    for instruction in reversed(code):
        if instruction.output in live:
            live.remove(instruction.output)
            now[instruction.output.file] -= instruction.output.room
        for register in instruction.inputs:
            if register not in live and register not in others:
                live.add(register)
                now[register.file] += register.room
                peak[register.file] = max(peak[register.file], now[register.file])
    return peak


def pipeline(
    code: Sequence[Instruction],
    carried: Carried,
    invariant: Collection[Register],
    limits: tuple[int, int],
    context: Context,
) -> Placement | None:
    """The shortest period that fits the registers. `limits` are the most cycles, and stages."""
    longest, stages = limits
    busiest = max(Counter(each.slots for each in code if len(each.slots) == 1).values(), default=1)
    for period in range(busiest, longest if stages > 1 else 0):
        placement = _modulo(code, period, {})
        if placement is None:
            continue
        # A load is put off until just before it is needed, so that it holds its register briefly.
        slack = context.pieces(1024) - 1
        starts = {
            each: placement.first_read[each.output] - each.latency - slack
            for _, each in placement.issued
            if each.memory is not None and each.output in placement.first_read
        }
        placement = _modulo(code, period, starts)
        if (
            placement is not None
            and placement.recurrence(carried) <= period
            and placement.issue_cycles <= period * stages
            and _fits_registers(placement, carried, invariant, context)
        ):
            return placement
    return None


def _modulo(
    code: Sequence[Instruction], period: int, starts: dict[Instruction, int]
) -> Placement | None:
    placement = Placement(period)
    for each in code:
        if placement.issue(each, max(placement.earliest(each), starts.get(each, 0))) < 0:
            return None
    return placement


def _fits_registers(
    placement: Placement, carried: Carried, invariant: Collection[Register], context: Context
) -> bool:
    period = placement.period
    taken = np.zeros((len(File), period), np.int32)
    for register in invariant:
        taken[register.file] += register.room
    ends = placement.last_read | {
        after: placement.last_read.get(before, 0) + period for before, after in carried
    }
    for register, start in placement.ready.items():
        cycles = np.arange(start, max(ends.get(register, start), start + 1)) % period
        np.add.at(taken[register.file], cycles, register.room)
    return bool((taken.max(1) <= context.generation.registers).all())
