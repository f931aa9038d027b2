"""The cycles of one call of a function, for given numbers as its arguments."""

import operator
from collections.abc import Callable, Mapping, Sequence

from npuc.dialect.core.lifetimes import is_call
from npuc.dialect.core.schedule import Schedule
from npuc.dialect.core.selection import origin
from npuc.dialect.generic.tree import Operation, Value

Functions = Mapping[str, tuple[Operation, Schedule]]

_INTEGER_OPS: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.andi": operator.and_,
    "arith.shrui": operator.rshift,
    "arith.minsi": min,
}


def call_cycles(name: str, arguments: Sequence[int], functions: Functions) -> int:
    """For code of counted loops and switches, whose turns all take as long as the first."""
    function, schedule = functions[name]
    numbers = dict(zip(function.regions[0][0].arguments, arguments, strict=False))

    def number(value: Value) -> int:
        return numbers.get(origin(value), origin(value).constant or 0)

    def cycles_of(ops: Sequence[Operation]) -> int:
        total = 0
        for op in ops:
            total += schedule.before[op].cycles if op in schedule.before else 0
            if op.name in _INTEGER_OPS and op.result.type.kind == "scalar":
                numbers[op.result] = _INTEGER_OPS[op.name](*map(number, op.operands))
            elif is_call(op):
                total += call_cycles(op.attributes["callee"], (), functions)
            elif op.name == "scf.index_switch":
                cases = [None, *op.attributes["cases"]]
                chosen = (
                    cases.index(number(op.operands[0])) if number(op.operands[0]) in cases else 0
                )
                total += cycles_of(op.regions[chosen][0].operations)
            elif op.name == "scf.for":
                turn = (
                    schedule.turns[op].cost.cycles if op in schedule.turns else cycles_of(op.body)
                )
                total += turn * len(range(*map(number, op.operands[:3])))
        return total

    return cycles_of(function.body)
