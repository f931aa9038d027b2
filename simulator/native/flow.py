"""A core's loops and branches as LLVM code, for the simulator and the timing model alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from npuc.dialect.generic.tree import Block, Operation, Value
from npuc.simulator.native.primitives import I64


class Host(Protocol):
    """What an emitter does its own way."""

    builder: Any

    def block(self) -> Any: ...

    def jump(self, target: Any, then: Any = None) -> None:
        """Goes on in `then`, or else in the target."""

    def value(self, value: Value) -> Any: ...

    def assign(self, values: Sequence[Value], results: Sequence[Any]) -> None: ...

    def run(self, block: Block) -> list[Any]:
        """Emits a block of a structured op, and gives the operands of its terminator."""


Emit = Callable[[], None]


def for_loop(e: Host, op: Operation, body: Emit, turn: Emit) -> None:
    """The counter and the carried values are set already. `body` carries those to the next turn."""
    b, counter, (_, stop, step) = e.builder, op.regions[0][0].arguments[0], op.operands[:3]
    head, inside, after = e.block(), e.block(), e.block()
    e.jump(head)
    compare = b.icmp_unsigned if op.attributes.get("unsignedCmp") else b.icmp_signed
    b.cbranch(compare("<", e.value(counter), e.value(stop)), inside, after)
    b.position_at_end(inside)
    body()
    e.assign([counter], [b.add(e.value(counter), e.value(step))])
    turn()
    e.jump(head, after)


def while_loop(e: Host, op: Operation, turn: Emit) -> None:
    (before,), (body,) = op.regions
    e.assign(before.arguments, [e.value(operand) for operand in op.operands])
    head, inside, after = e.block(), e.block(), e.block()
    e.jump(head)
    proceed, *passed = e.run(before)
    e.assign(body.arguments, passed)
    e.assign(op.results, passed)
    e.builder.cbranch(proceed, inside, after)
    e.builder.position_at_end(inside)
    e.assign(before.arguments, e.run(body))
    turn()
    e.jump(head, after)


def choice(e: Host, op: Operation) -> None:
    """An `scf.if` or an `scf.index_switch`."""
    arms, after = [e.block() for _ in op.regions], e.block()
    selector = e.value(op.operands[0])
    if op.name == "scf.if":
        e.builder.cbranch(selector, *arms)
    else:
        switch = e.builder.switch(selector, arms[0])
        for number, arm in zip(op.attributes["cases"], arms[1:], strict=True):
            switch.add_case(I64(number), arm)
    for region, arm in zip(op.regions, arms, strict=True):
        e.builder.position_at_end(arm)
        if region:
            e.assign(op.results, e.run(region[0]))
        e.jump(after)


def branch(e: Host, op: Operation, labels: Mapping[Block, Any]) -> None:
    """A `cf.br`, `cf.cond_br` or `cf.switch`."""
    b, operands = e.builder, iter([e.value(operand) for operand in op.operands])
    selector = None if op.name == "cf.br" else next(operands)
    edges = [e.block() for _ in op.successors]
    if op.name == "cf.switch":
        switch = b.switch(selector, edges[0])
        cases = op.attributes["case_values"].patterns if edges[1:] else ()
        for number, edge in zip(cases, edges[1:], strict=True):
            switch.add_case(number, edge)
    elif op.name == "cf.cond_br":
        b.cbranch(selector, *edges)
    else:
        b.branch(edges[0])
    for edge, successor in zip(edges, op.successors, strict=True):
        b.position_at_end(edge)
        e.assign(successor.arguments, [next(operands) for _ in successor.arguments])
        b.branch(labels[successor])
