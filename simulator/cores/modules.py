"""Makes the LLVM module of a function, of a Python stand-in, or of a core's own body."""

from collections.abc import Mapping, Sequence
from typing import Any

from llvmlite import ir

from npuc.dialect.generic.attributes import split_list
from npuc.dialect.generic.tree import Operation, Type, Value, parse_type
from npuc.dialect.rounding import round_up
from npuc.simulator.cores import arithmetic, control, memory, products, vectors
from npuc.simulator.cores.analysis import tensor_arithmetic, values_across_pauses
from npuc.simulator.cores.emitter import Emitter, Lowerings, Mode, llvm_type
from npuc.simulator.engine.state import Pause
from npuc.simulator.native.primitives import I64, call_address
from npuc.simulator.native.records import FIELD_BYTES

ENTRY, FRAME_BYTES = "entry", "frame_bytes"

_LOWERINGS = Lowerings()
for _part in (arithmetic, control, memory, products, vectors):
    _LOWERINGS.update(_part.LOWERINGS)


def function_type(function: Operation) -> tuple[list[Type], list[Type]]:
    """The types of a `func.func`'s parameters and results."""
    parameters, _, results = function.attributes["function_type"].partition(") -> ")
    lists = parameters[1:], results[1:-1] if results.startswith("(") else results
    first, second = ([parse_type(item) for item in split_list(text)] for text in lists)
    return first, second


def _start(type_: Any, root: Operation, identity: int, mode: Mode) -> Emitter:
    function = ir.Function(ir.Module(), type_, ENTRY)
    function.attributes.add("nounwind")
    function.attributes.alignstack = 32  # Or spilled vectors straddle cache lines.
    e = Emitter(function, root, identity, mode, _LOWERINGS)
    e.tensor_ops = tensor_arithmetic(root)
    return e


def function_module(function: Operation, identity: int, mode: Mode) -> Any:
    """Its callees are imports, named by `import_name`."""
    type_ = control.signature(*function_type(function))
    e = _start(type_, function, identity, mode)
    b, module, returns = e.builder, e.function.module, type_.return_type != ir.VoidType()
    result, end = e.local(type_.return_type if returns else I64), e.block()

    def callee(name: str, signature: Any) -> Any:
        symbol = import_name(name)
        return module.globals.get(symbol) or ir.Function(module, signature, symbol)

    def leave(values: list[Any]) -> None:
        for position, value in enumerate(values):
            b.store(b.insert_value(b.load(result), value, position), result)
        b.branch(end)

    e.callee, e.leave = callee, leave
    if function.body:
        arguments = function.regions[0][0].arguments
        e.values.update(zip(arguments, e.function.args[1:], strict=True))
        control.emit_body(e, function.regions[0])
    else:
        _call_stand_in(e, function)
    for block in (end, e.abort):
        b.position_at_end(block)
        if block is end:
            e.hand_back()
        if returns:
            b.ret(b.load(result) if block is end else type_.return_type(None))
        else:
            b.ret_void()
    e.prologue.branch(e.start)
    return module


def import_name(function: str) -> str:
    return f"function.{function.encode().hex()}"


def stand_in_offsets(types: Sequence[Type]) -> list[int]:
    """Where a stand-in finds each argument and leaves each result, and then the end of them."""
    offsets = [0]
    for type_ in types:
        offsets.append(offsets[-1] + _bytes_of(type_))
    return offsets


def _call_stand_in(e: Emitter, function: Operation) -> None:
    b, (parameters, results) = e.builder, function_type(function)
    offsets = stand_in_offsets([*parameters, *results])
    area = b.ptrtoint(e.local(ir.ArrayType(I64, offsets[-1] // FIELD_BYTES + 1)), I64)
    places = [e.pointer(area, I64(offset)) for offset in offsets]
    for argument, place in zip(e.function.args[1:], places, strict=False):
        b.store(argument, place, align=1)
    call_address.emit(b, control.machine_field(e, "stand_in"), e.core, I64(e.identity), area)
    typed = zip(results, places[len(parameters) :], strict=False)
    e.leave([b.load(place, typ=llvm_type(type_), align=1) for type_, place in typed])


def _bytes_of(type_: Type) -> int:
    if type_.kind == "memref":
        return int(llvm_type(type_).count) * FIELD_BYTES
    return round_up(type_.bytes, FIELD_BYTES)


def core_module(
    core: Operation, parameters: Sequence[Value], callees: Sequence[str], identity: int, mode: Mode
) -> Any:
    """A coroutine: `entry` runs to the next pause, and keeps its values in the core's frame.

    The frame starts with the addresses of `callees`, then the numbers that `parameters` stand for.
    """
    e = _start(ir.FunctionType(I64, [I64]), core, identity, mode)
    b, before = e.builder, e.prologue
    frame = before.load(e.field("frame", before), typ=I64)
    used = 0

    def place(size: int) -> Any:
        nonlocal used
        used += size
        return e.pointer(frame, I64(used - size), before)

    addresses: Mapping[str, Any] = {
        name: before.load(place(FIELD_BYTES), typ=I64) for name in callees
    }
    for value in parameters:
        number = before.load(place(FIELD_BYTES), typ=I64)
        if value.type.kind == "memref":
            e.values[value] = memory.whole_buffer(before, number, value.type)
        else:
            e.values[value] = before.trunc(number, llvm_type(value.type))
    for value in values_across_pauses(core):
        e.cells[value] = place(_bytes_of(value.type))

    reason, end, finished = e.local(I64), e.block(), e.block()
    resumes = [e.start]

    def pause(why: int, resume: Any) -> None:
        b.store(I64(len(resumes)), e.field("resume_at"))
        resumes.append(resume)
        b.store(I64(int(why)), reason)
        b.branch(end)

    def leave(_: list[Any]) -> None:
        b.branch(finished)

    e.callee = lambda name, signature: b.inttoptr(addresses[name], signature.as_pointer())
    e.pause, e.leave = pause, leave
    control.emit_body(e, core.regions[0])
    b.position_at_end(finished)
    pause(Pause.FINISHED, finished)
    b.position_at_end(end)
    e.hand_back()
    b.ret(b.load(reason))
    b.position_at_end(e.abort)
    b.ret(I64(int(Pause.BLOCKED)))
    switch = before.switch(before.load(e.field("resume_at", before), typ=I64), e.start)
    for number, block in enumerate(resumes):
        switch.add_case(I64(number), block)

    size = ir.Function(e.function.module, ir.FunctionType(I64, []), FRAME_BYTES)
    ir.IRBuilder(size.append_basic_block()).ret(I64(used))
    return e.function.module
