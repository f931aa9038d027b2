"""Schedules a whole function or core: its blocks, its loops, and what it keeps on the stack."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import NamedTuple

from npuc.dialect.core import instructions as core
from npuc.dialect.core.instructions import (
    HARDWARE_LOOP_BUNDLES,
    HARDWARE_LOOP_BYTES,
    LONG,
    A,
    B,
    File,
    Instruction,
    M,
    Register,
    S,
    V,
    X,
)
from npuc.dialect.core.lifetimes import Lifetimes, breaks_flow, is_call
from npuc.dialect.core.placement import (
    Carried,
    Placement,
    end_with_jump,
    peak_room,
    pipeline,
    place,
)
from npuc.dialect.core.selection import (
    ANYWHERE,
    LOADS,
    RENAMINGS,
    STORES,
    VIEWS,
    Context,
    Selection,
    is_static,
    origin,
)
from npuc.dialect.generic.errors import DesignError
from npuc.dialect.generic.tree import Block, Operation, Value
from npuc.dialect.machines import Generation
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.target import WORD
from npuc.dialect.vector_unit import ASSUME

LABEL_BYTES = (
    10  # A little over the mean padding that brings a jump's target to a multiple of 16 bytes.
)
FRAME_ALIGNMENT = 64
UNROLLED_TRIPS, UNROLLED_OPS, PARTLY_UNROLLED_TRIPS = 32, 200, 4  # The most, for a constant loop.
# Of eight banks, a DMA channel at full rate takes one in every fourth cycle, and an access may span
# two. Two loads in one bundle meet in a bank every fourth time.
DMA_STALL, PAIR_STALL = 1 / 16, 1 / 4
_SWITCH_CYCLES, _SWITCH_BYTES = 2 + core.LOAD_LATENCY + core.JUMP_CYCLES, 44  # Through its table.
_OVERLAP_ROOM = (2, 2, 0)  # Of each file, what a loop leaves free before it hoists constants.
_GREATER = 4  # The predicate `sgt`.
_STRUCTURES = ("scf.for", "scf.while", "scf.if", "scf.index_switch", "scf.execute_region")


class Cost(NamedTuple):
    cycles: int = 0  # With the expected stalls.
    macs: int = 0
    multiplier_cycles: int = 0  # In which a product is issued: no schedule can be shorter.


class Turn(NamedTuple):
    """One turn of an innermost loop."""

    cost: Cost
    bundles: int
    placement: Placement


@dataclass
class Schedule:
    before: dict[Operation, Cost] = field(default_factory=dict)  # Since the last such op.
    turns: dict[Operation, Turn] = field(default_factory=dict)
    program_bytes: int = 0
    frame_bytes: int = 0
    data_bytes: int = 0  # Jump tables, which lie in data memory.
    callees: set[str] = field(default_factory=set)


def schedule(
    function: Operation, generation: Generation, least_trips: Mapping[Operation, int] | None = None
) -> Schedule:
    """Of a `func.func` or an `aie.core`. Each terminator and each break of the flow has a cost.

    `least_trips` stands for the metadata that C++ can give a loop, and that MLIR cannot.
    """
    return _Scheduler(function, generation, least_trips or {}).result


def trip_count(loop: Operation) -> int | None:
    start, stop, step = (origin(value).constant for value in loop.operands[:3])
    if start is None or stop is None or not step:
        return None
    return max(0, ceil_div(stop - start, step))


class _Scheduler:
    def __init__(
        self, function: Operation, generation: Generation, least_trips: Mapping[Operation, int]
    ) -> None:
        self.least_trips = least_trips
        self.result, self.lifetimes = Schedule(), Lifetimes(function)
        ops, lifetimes = self.lifetimes.ops, self.lifetimes
        named = [op for op in ops if not op.results or origin(op.result) is op.result]
        uses = Counter(origin(value) for op in named for value in op.operands)
        parameters = zip(
            function.regions[0][0].arguments, function.attributes.get("arg_attrs", ()), strict=False
        )
        unaliased = {value for value, marks in parameters if "llvm.noalias" in marks}
        self.context = Context(generation, uses, lifetimes.yielded, unaliased)
        assumptions = [op for op in ops if op.attributes.get("callee") == ASSUME]
        self.hints = {*assumptions, *(op.operands[0].owner for op in assumptions)}
        self.positive = {
            op.operands[0]
            for op in self.hints
            if op and op.attributes.get("predicate") == _GREATER and op.operands[1].constant == 0
        }
        self.spilled_bits = self.argument_bytes = 0
        self.is_first = True
        for block in function.regions[0]:
            self.block(block, function)
        allocated = sum(_aligned(op.result.type.bytes) for op in ops if op.name == "memref.alloca")
        scalars = WORD * lifetimes.saved + self.argument_bytes
        vectors = (lifetimes.stacked_bits + self.spilled_bits) // 8
        self.result.frame_bytes = _aligned(scalars + vectors) + allocated

    def block(self, block: Block, owner: Operation) -> None:
        run: list[Operation] = []
        for op in block.operations:
            if op is not block.operations[-1] and not breaks_flow(op):
                run.append(op)
                continue
            if op.regions and op.name not in _STRUCTURES:
                raise DesignError(f"the timing model does not support {op.name}", op.line)
            if op.name == "scf.for" and not any(map(breaks_flow, op.body)):
                self.innermost(run, op)
            else:
                self.straight(run, op, owner)
                for inner in (inner for region in op.regions for inner in region):
                    self.block(inner, op)
            run = []

    def select(self, ops: Sequence[Operation], free: Sequence[Value] = ()) -> Selection:
        selection = Selection(self.context, set(free))
        for op in filterfalse(self.hints.__contains__, ops):
            selection.add(op)
            for value in self.lifetimes.stacked.intersection(op.results):
                selection.code += self.context.spill(selection.use(value))
        selection.sink_loads()
        return selection

    def resident(self, selection: Selection) -> dict[Register, Value]:
        """What is in registers when the block starts. The rest is made or loaded when needed."""
        for (value, _), register in selection.incoming.items():
            if value in self.lifetimes.stacked:
                register.remake = self.context.reload(register)
        return {r: value for (value, _), r in selection.incoming.items() if not r.remake}

    def straight(
        self, ops: Sequence[Operation], end: Operation, owner: Operation, extra: int = 0
    ) -> None:
        """Ops up to `end`, and what it takes to get past that."""
        selection, lifetimes = self.select(ops), self.lifetimes
        if self.is_first or end.name == "func.return":
            slots, name = ((S,), "save") if self.is_first else ((A,), "restore")
            latency = 1 if self.is_first else core.LOAD_LATENCY
            frame = [Instruction(name, slots, latency)] * lifetimes.saved
            selection.code[:0] = frame + [Instruction("frame", (LONG,))] * bool(frame)
            self.is_first = False
        jump = self.leaving(selection, end, owner)
        outgoing = [
            selection.use(value)
            for value in list(selection.defined)
            if lifetimes.outlives(value, end) and value not in lifetimes.stacked
        ]
        outgoing += jump.inputs if jump else ()
        placement = place(selection.code, self.resident(selection), outgoing, self.context)
        cycles = end_with_jump(placement, jump) if jump else placement.cycles
        self.result.program_bytes += placement.program_bytes(cycles) + LABEL_BYTES * bool(jump)
        if end.name == "scf.index_switch":
            cycles += _SWITCH_CYCLES
            self.result.program_bytes += _SWITCH_BYTES
            self.result.data_bytes += WORD * len(end.regions)
        self.result.before[end] = self.cost(placement, cycles + extra)

    def leaving(self, selection: Selection, end: Operation, owner: Operation) -> Instruction | None:
        """Adds what `end` needs, and gives its jump if it has one."""
        context, inputs = self.context, []
        if is_call(end):
            self.result.callees.add(end.attributes["callee"])
            self.pass_arguments(selection, end)
        elif end.name == "aie.use_lock":
            lock = Instruction("lock", (X,), core.LOCK_CYCLES, selection.use_all(end.operands))
            selection.code.append(lock)
            return None
        elif end.name == "scf.for":
            carried = zip(end.operands[3:], end.regions[0][0].arguments[1:], strict=True)
            for initial, argument in carried:
                selection.code.append(
                    Instruction("", (0,), 0, [selection.use(initial, context.home(argument))])
                )
            selection.scalar("counter", [], slots=(A, X, M))
            if (
                trip_count(end) is not None
                or end in self.least_trips
                or end.operands[1] in self.positive
            ):
                return None
            inputs = [self.compare(selection, end)]
        elif end.name == "scf.yield" and owner.name == "scf.for":
            counter = selection.scalar("addi", selection.use_all(owner.regions[0][0].arguments[:1]))
            inputs = [self.compare(selection, owner, counter)]
        elif end.name == "scf.yield":
            for value in end.operands:  # Each arm leaves its results in the same registers.
                if origin(value) not in selection.defined and is_static(origin(value)):
                    selection.scalar("mov", [], slots=(A, X, M))
            is_last = (
                end is [block for region in owner.regions for block in region][-1].operations[-1]
            )
            if is_last and (owner.name != "scf.while" or len(owner.regions[1][0].operations) == 1):
                return None
        elif end.name in ("scf.while", "scf.execute_region", "aie.end"):
            return None
        elif end.name != "func.return":
            inputs = selection.use_all([x for x in end.operands[:1] if not is_static(origin(x))])
            selection.code.append(Instruction("", (0,), 0, inputs))
        return Instruction("jump", (X,) if end.name == "func.return" else (LONG,), 1, inputs)

    def compare(self, selection: Selection, loop: Operation, *others: Register) -> Register:
        inputs = [*others, selection.use(loop.operands[1])]
        for _ in range(5 if loop.operands[1].type.element == "i64" else 1):
            inputs = [selection.scalar("cmpi", inputs)]
        return inputs[0]

    def pass_arguments(self, selection: Selection, call: Operation) -> None:
        scalars = 0
        for value in call.operands:
            is_vector = value.type.kind == "vector"
            register = selection.use(value, File.VECTOR if is_vector else None)
            scalars += value.type.kind == "scalar"
            if value.type.kind == "scalar" and scalars > core.REGISTER_ARGUMENTS:
                selection.code.append(Instruction("store", (S,), 1, [register]))
            elif self.lifetimes.outlives(origin(value), call, past=True) and not register.remake:
                selection.code.append(Instruction("mov", (M,), 1, [register]))
            else:
                selection.code.append(Instruction("", (0,), 0, [register]))
        stacked = WORD * (scalars - core.REGISTER_ARGUMENTS)
        self.argument_bytes = max(self.argument_bytes, stacked)

    def innermost(self, before: Sequence[Operation], loop: Operation) -> None:
        """Peano overlaps the turns of a loop only if it knows how many there are at least."""
        context, trips = self.context, trip_count(loop)
        hoisted, body, free = _split(loop, context)
        selection, arguments = self.select(body, free), loop.regions[0][0].arguments
        if (arguments[0], File.SCALAR) in selection.incoming:
            selection.defined[loop.operands[2]] = selection.use(loop.operands[2])
            selection.scalar("addi", [selection.use(arguments[0])])
        carried = [
            (selection.use(argument), selection.use(value, context.home(argument)))
            for argument, value in zip(arguments[1:], loop.body[-1].operands, strict=True)
        ]
        resident, pinned = self.keep_in_registers(selection, carried)
        outgoing = [*pinned, *(after for before, after in carried if not before.remake)]
        placement = place(selection.code, resident, outgoing, context)
        bundles = max(1, placement.issue_cycles, placement.recurrence(carried))
        size, ops = placement.program_bytes(bundles), max(len(body), 1)
        filling = max(0, placement.cycles - bundles)
        setup = sum(len(register.remake) for register in pinned)
        limits = bundles, self.least_trips.get(loop, trips or 1)
        faster = pipeline(selection.code, carried, pinned, limits, context)
        if faster is not None:
            placement, bundles, filling = faster, faster.period, faster.cycles - faster.period
        if trips is not None and trips <= UNROLLED_TRIPS and trips * ops <= UNROLLED_OPS:
            size *= trips
        else:
            edge = 0  # The bytes that fill the pipeline, and again those that drain it.
            if faster is not None:
                size = faster.program_bytes(bundles)
                edge = filling + (faster.issue_cycles - 1) // bundles * (size // 2 - bundles)
            elif trips is not None:
                size *= max(1, min(PARTLY_UNROLLED_TRIPS, UNROLLED_OPS // ops))
            size = max(edge + size + 2 * LABEL_BYTES, HARDWARE_LOOP_BYTES) + max(edge, 2 * filling)
            setup += 3 + max(0, HARDWARE_LOOP_BUNDLES - bundles - filling * bool(edge)) // 2
        self.result.program_bytes += size + 5 * setup
        self.straight([*before, *hoisted], loop, loop, filling + setup)
        self.result.turns[loop] = Turn(self.cost(placement, bundles), bundles, placement)

    def keep_in_registers(
        self, selection: Selection, carried: Carried
    ) -> tuple[list[Register], list[Register]]:
        """What is in registers at the start of a turn, and what of that no turn changes.

        Carried values come first, then the most used of the rest, while they leave room to work.
        """
        context, code = self.context, selection.code
        self.resident(selection)
        changing = [before for before, _ in carried]
        fixed = [each for each in selection.incoming.values() if each not in changing]
        room = [total - 1 for total in context.generation.registers]
        for before, after in carried:
            room[before.file] -= before.room
            if room[before.file] < -1 or (room[before.file] < 0 and len(carried) > 4):
                before.remake = context.reload(before)
                last = max((n for n, each in enumerate(code) if each.output is after), default=-1)
                code[last + 1 : last + 1] = context.spill(after)
                self.lifetimes.stacked_bits += before.bits
        peak = peak_room(code, carried, fixed)
        room = [context.generation.registers[f] - peak[f] - _OVERLAP_ROOM[f] for f in File]
        uses, pinned = Counter(register for each in code for register in each.inputs), []
        for register in sorted(fixed, key=lambda each: (bool(each.remake), -uses[each])):
            if register.room <= room[register.file]:
                room[register.file] -= register.room
                pinned.append(register)
            elif not register.remake:
                register.remake = context.reload(register)
                self.lifetimes.stacked_bits += register.bits
        return [*(each for each in changing if not each.remake), *pinned], pinned

    def cost(self, placement: Placement, cycles: int) -> Cost:
        self.spilled_bits = max(self.spilled_bits, placement.spilled_bits)
        code = [each for _, each in placement.issued]
        accesses = sum(x.memory is not None or x.name in ("reload", "spill") for x in code)
        pairs = sum(slots & (A | B) == A | B for slots in placement.slots.values())
        products = [each for each in code if each.macs and each.slots == (V,)]
        stalls = round(accesses * DMA_STALL + pairs * PAIR_STALL)
        return Cost(cycles + stalls, sum(each.macs for each in products), len(products))


def _split(
    loop: Operation, context: Context
) -> tuple[list[Operation], list[Operation], list[Value]]:
    """What is hoisted, what stays, and the addresses that loads and stores step on their own."""
    counter, *carried = loop.regions[0][0].arguments
    varying, stepped = {counter, *carried}, {counter: None}
    hoisted, body = [], []
    written = [context.memory_of(op) for op in loop.body if op.name in STORES]
    for op in loop.body[:-1]:
        inputs = varying.intersection(op.operands)
        is_pure = op.name not in LOADS + STORES
        if not inputs and (is_pure or context.memory_of(op) not in (ANYWHERE, *written)):
            hoisted.append(op)
            continue
        varying.update(op.results)
        body.append(op)
        linear = op.name in RENAMINGS or op.name in ("arith.addi", "arith.subi", "arith.muli")
        if (
            inputs <= stepped.keys()
            and (op.name in VIEWS or linear)
            and op.result.type.kind != "vector"
        ):
            stepped[op.result] = None
    users = [op for op in body if op.name not in LOADS + STORES and op.results[0] not in stepped]
    needed = {value for op in (*users, loop.body[-1]) for value in op.operands}
    needed.update([value for value in stepped if value.type.kind == "memref"][core.POINTERS :])
    for op in reversed(body):
        if op.results and op.result in needed:
            needed.update(op.operands)
    return hoisted, body, [value for value in stepped if value not in needed]


def _aligned(size: int) -> int:
    return round_up(size, FRAME_ALIGNMENT)
