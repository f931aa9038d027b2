"""Loops, branches, calls and lock operations."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from npuc.dialect.generic.tree import Operation, Region, Type
from npuc.simulator.cores import intrinsics, lanes
from npuc.simulator.cores.analysis import is_leaf_loop, may_spin
from npuc.simulator.cores.emitter import Emitter, Lowerings, llvm_type, unsupported
from npuc.simulator.cores.grouping import casts_to
from npuc.simulator.design import ACQUIRE_AT_LEAST, RELEASE
from npuc.simulator.engine.state import Agent, Fault, Machine, Pause
from npuc.simulator.native import flow
from npuc.simulator.native.primitives import I64, VOID
from npuc.simulator.native.records import field_offset

LOWERINGS = Lowerings()
MAX_TRIPS = 1 << 31  # Of an innermost loop. More would outlast the driver's watchdog.
_SPINS = 4096  # Turns of a core's own loops before it lets the others run.


def signature(parameters: Sequence[Type], results: Sequence[Type]) -> Any:
    """The LLVM type of a function, which takes the core first."""
    types = [llvm_type(result) for result in results]
    result = ir.LiteralStructType(types) if types else VOID
    return ir.FunctionType(result, [I64, *map(llvm_type, parameters)])


def emit_body(e: Emitter, region: Region) -> None:
    """The blocks of a function or a core, which `cf` ops may join."""
    e.blocks = {block: e.block() for block in region}
    if len(region) > 1:
        for block in region:
            for value in [*block.arguments, *(v for op in block.operations for v in op.results)]:
                if value not in e.values:
                    e.cell(value)
    e.builder.branch(e.blocks[region[0]])
    for block in region:
        e.builder.position_at_end(e.blocks[block])
        e.emit(block.operations)


def _turn(e: Emitter, op: Operation) -> None:
    """Ends an iteration so that neither Ctrl-C nor the rest of the array waits for ever."""
    b, empty, fuelled = e.builder, e.block(), e.block()
    b.cbranch(b.icmp_signed(">=", e.add_to(e.fuel, I64(-1)), I64(0)), fuelled, empty).set_weights(
        [1 << 20, 1]
    )
    b.position_at_end(empty)
    e.unless(e.call_engine("core_refuel"), e.abort)
    e.jump(fuelled)
    if e.pause and may_spin(op):
        tired, following = e.block(), e.block()
        b.cbranch(b.icmp_signed("<", e.add_to(e.spins, I64(1)), I64(_SPINS)), following, tired)
        b.position_at_end(tired)
        e.pause(Pause.SPINNING, following)
        b.position_at_end(following)


@LOWERINGS.of("scf.for")
def _for(e: Emitter, op: Operation) -> None:
    b, (body,) = e.builder, op.regions[0]
    (_, *carried), (start, stop, step, *initial) = body.arguments, op.operands
    for argument, value in zip(body.arguments, (start, *initial), strict=True):
        e.assign([argument], [e.fresh(value)])
    leaf = is_leaf_loop(op) and not (e.pause and may_spin(op))
    if leaf:
        span, size = (
            lanes.resize(b, number, 64, signed=True)
            for number in (b.sub(e.value(stop), e.value(start)), e.value(step))
        )
        e.require(b.icmp_signed(">", size, I64(0)), op, Fault.CORE_RUNAWAY)
        trips = lanes.apply(b, "smax", b.sdiv(span, size), I64(0))
        e.require(b.icmp_signed("<", trips, I64(MAX_TRIPS)), op, Fault.CORE_RUNAWAY)
        e.add_to(e.fuel, b.neg(trips))

    def iteration() -> None:
        pairs = zip(carried, body.operations[-1].operands, e.run(body, carried), strict=True)
        for value, source, result in pairs:
            if e.homes.get(casts_to(source)[-1]) is not e.cell(value):  # Or it changed in place.
                e.assign([value], [result])

    flow.for_loop(e, op, iteration, lambda: None if leaf else _turn(e, op))
    for result, value in zip(op.results, carried, strict=True):
        if result in e.cells or result.type != value.type:
            e.assign([result], [e.value(value)])
        else:
            e.cells[result] = e.cell(value)


@LOWERINGS.of("scf.while")
def _while(e: Emitter, op: Operation) -> None:
    flow.while_loop(e, op, lambda: _turn(e, op))


LOWERINGS.of("scf.if", "scf.index_switch")(flow.choice)


@LOWERINGS.of("cf.br", "cf.cond_br", "cf.switch")
def _branch(e: Emitter, op: Operation) -> None:
    _turn(e, op)
    flow.branch(e, op, e.blocks)


@LOWERINGS.of("cf.assert")
def _assert(e: Emitter, op: Operation) -> None:
    e.require(e.value(op.operands[0]), op, Fault.CORE_ASSERTION)


@LOWERINGS.of("func.return", "aie.end")
def _return(e: Emitter, op: Operation) -> None:
    e.settle_counts()
    e.leave(e.operands(op))


@LOWERINGS.of("aie.event")
def _event(e: Emitter, op: Operation) -> None:
    """Only a trace unit would see it."""


def machine_field(e: Emitter, name: str) -> Any:
    machine = e.builder.load(e.pointer(e.core, I64(field_offset(Agent, "machine"))), typ=I64)
    return e.builder.load(e.pointer(machine, I64(field_offset(Machine, name))), typ=I64)


@LOWERINGS.of("func.call")
def _call(e: Emitter, op: Operation) -> Any:
    if op.attributes["callee"].startswith(intrinsics.PREFIX):
        return intrinsics.lower_intrinsic(e, op)
    b = e.builder
    type_ = signature([v.type for v in op.operands], [v.type for v in op.results])
    e.save_fuel()
    if e.stack_bytes:
        b.store(b.add(e.stack, I64(e.stack_bytes)), e.field("stack"))
    results = b.call(e.callee(op.attributes["callee"], type_), [e.core, *e.operands(op)])
    if e.stack_bytes:
        b.store(e.stack, e.field("stack"))
    e.reload(b)
    e.unless(b.icmp_signed("==", machine_field(e, "fault"), I64(0)), e.abort)
    for position, value in enumerate(op.results):
        e.define(value, b.extract_value(results, position))
    return None


@LOWERINGS.of("aie.use_lock")
def _use_lock(e: Emitter, op: Operation) -> None:
    if e.pause is None or op.attributes.get("blocking", 1) != 1:
        raise unsupported(op, "a lock operation in a function, or one that does not block,")
    e.settle_counts()
    b, action = e.builder, op.attributes["action"]
    again, blocked, done = e.block(), e.block(), e.block()
    e.jump(again)
    b.store(I64(e.sites[op]), e.field("site"))
    lock, amount = e.operands(op)
    amount = b.sext(amount, I64)
    if action == RELEASE:
        b.cbranch(e.call_engine("core_release", lock, amount), done, blocked)
    elif action == ACQUIRE_AT_LEAST:
        e.unless(b.icmp_signed("!=", amount, I64(0)), done)
        b.cbranch(e.call_engine("core_acquire", lock, b.neg(amount)), done, blocked)
    else:
        b.cbranch(e.call_engine("core_acquire", lock, amount), done, blocked)
    b.position_at_end(blocked)
    e.pause(Pause.BLOCKED, again)
    b.position_at_end(done)
