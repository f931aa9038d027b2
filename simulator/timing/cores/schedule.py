"""How many cycles straight-line code takes, alone and as the body of an innermost loop.

Code takes as long as its busiest slot or its longest chain of dependences, whichever is longer.
The iterations of a loop overlap, unless it both loads and stores: then any load may depend on the
store before it, and the compiler has to keep their order (elementwise-04).
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npuc.dialect.generic.tree import Operation, Value
from npuc.dialect.machines import LOAD_UNITS, Generation
from npuc.simulator.timing.cores.instructions import (
    LOADS,
    RENAMINGS,
    STORES,
    Instructions,
    Slot,
    instructions_of,
)

_Code = list[tuple[Operation, Instructions]]


class Cost(NamedTuple):
    cycles: int = 0
    macs: int = 0
    multiplier_cycles: int = 0  # In which a product is issued: no schedule can be shorter.


class LoopCost(NamedTuple):
    once: Cost  # What is hoisted, and the filling of the pipeline.
    each: Cost


def straight_cost(ops: Sequence[Operation], generation: Generation) -> Cost:
    code = [(op, instructions_of(op, generation)) for op in ops]
    return _cost(code, max(_busiest(_issues(code)), _longest_chain(code)))


def loop_cost(loop: Operation, generation: Generation) -> LoopCost:
    """Of an `scf.for` that holds nothing but straight-line code."""
    counter, *carried = loop.regions[0][0].arguments
    varying, stepped = {counter, *carried}, {counter}
    hoisted: list[Operation] = []
    code: _Code = []
    for op in loop.body[:-1]:
        inputs = varying.intersection(op.operands)
        if not inputs and op.name not in LOADS + STORES:
            hoisted.append(op)
            continue
        varying.update(op.results)
        if inputs <= stepped and _is_addressing(op):
            stepped.update(op.results)  # Loads and stores step their own pointers.
        else:
            code.append((op, instructions_of(op, generation)))

    issues = _issues(code)
    held = sum(value.type.bytes for value in carried if value.type.kind == "vector")
    spilled = max(0, held - generation.accumulator_bytes) * 8 // generation.memory_port_bits
    issues.update({Slot.LOAD: spilled, Slot.STORE: spilled})
    interval, length = max(1, _busiest(issues)), _longest_chain(code)
    names = {op.name for op, _ in code}
    if names.intersection(LOADS) and names.intersection(STORES):
        interval = max(interval, length)
    for before, after in zip(carried, loop.body[-1].operands, strict=True):
        interval = max(interval, _ready_times(code, {before: 0}).get(after, 0))
    once = straight_cost(hoisted, generation)
    filling = max(0, length - interval)
    return LoopCost(once._replace(cycles=once.cycles + filling), _cost(code, interval))


def _is_addressing(op: Operation) -> bool:
    linear = op.name in RENAMINGS or op.name in ("arith.addi", "arith.subi", "arith.muli")
    views = op.name in ("memref.view", "memref.subview")
    return views or (linear and op.result.type.kind != "vector")


def _cost(code: _Code, cycles: int) -> Cost:
    products = [made for _, made in code if made.macs]
    return Cost(cycles, sum(made.macs for made in products), sum(made.issues for made in products))


def _issues(code: _Code) -> Counter[Slot]:
    issues: Counter[Slot] = Counter()
    prepared: dict[tuple[Value, int], int] = {}
    for _, made in code:
        issues[made.slot] += made.issues
        for side, (operand, moves) in enumerate(made.preparation):
            while operand.owner and operand.owner.name in RENAMINGS:
                operand = operand.owner.operands[0]
            prepared[operand, side] = moves
    issues[Slot.MOVE] += sum(prepared.values())
    return issues


def _busiest(issues: Mapping[Slot, int]) -> int:
    return max(-(-issues[slot] // (LOAD_UNITS if slot is Slot.LOAD else 1)) for slot in Slot)


def _longest_chain(code: _Code) -> int:
    ready: dict[Value, int] = {}
    stored = longest = 0
    for op, made in code:
        start = stored if op.name in LOADS else 0
        end = max([start + made.latency, *_ends(op, made, ready)])
        ready.update(dict.fromkeys(op.results, end))
        if op.name in STORES:
            stored = max(stored, end)
        longest = max(longest, end)
    return longest


def _ready_times(code: _Code, ready: dict[Value, int]) -> dict[Value, int]:
    """When each value that depends on those in `ready` is."""
    for op, made in code:
        if ends := _ends(op, made, ready):
            ready.update(dict.fromkeys(op.results, max(ends)))
    return ready


def _ends(op: Operation, made: Instructions, ready: Mapping[Value, int]) -> list[int]:
    """When the op could end, going by each operand."""
    return [
        ready[operand] + (made.accumulate_latency if operand is made.accumulator else made.latency)
        for operand in op.operands
        if operand in ready
    ]
