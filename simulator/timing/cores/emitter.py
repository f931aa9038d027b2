"""Emits a core's program, or a function, as LLVM code that follows control and adds up cycles.

Every cost is multiplied by a *scale*. A loop whose iterations all take the same time runs only
once, with the scale multiplied by their number. A program returns at each lock operation, and is
entered again where it left, so its values live in a frame.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from llvmlite import ir

from npuc.dialect.core.lifetimes import is_call
from npuc.dialect.core.schedule import Cost, Schedule, schedule
from npuc.dialect.core.selection import LOADS
from npuc.dialect.generic.attributes import Dense
from npuc.dialect.generic.tree import Block, Operation, Region, Value
from npuc.dialect.machines import Generation
from npuc.dialect.target import CORE
from npuc.simulator.design import ACQUIRE_AT_LEAST, RELEASE, Design
from npuc.simulator.errors import DesignError
from npuc.simulator.native import flow
from npuc.simulator.native.primitives import I1, I64, POINTER, VOID, call_named
from npuc.simulator.native.records import FIELD_BYTES, field_offset
from npuc.simulator.timing.cores import values
from npuc.simulator.timing.cores.control import Control
from npuc.simulator.timing.events.loop import FUEL
from npuc.simulator.timing.events.state import Core, Request

OWN_CODE = "core"  # The account of a program's own ops.
LARGEST_ACCESS = 4096  # Bytes.
_LARGEST_SCALE = 2**31
_ITERATIONS_BETWEEN_PAUSES = 64


def _bits(value: Value) -> int:
    return value.type.bits if value.type.kind == "scalar" and value.type.bits <= 64 else 64


@dataclass
class Library:
    """The LLVM module under construction, and what its code refers to by number."""

    design: Design
    generation: Generation
    control: Control
    kernel_cycles: Mapping[str, int]
    module: Any = field(default_factory=ir.Module)
    accounts: dict[str, int] = field(default_factory=lambda: {OWN_CODE: 0})
    scratch: bytearray = field(default_factory=bytearray)  # What each core's starts with.
    _places: dict[Hashable, int] = field(default_factory=dict)
    _functions: dict[Operation, Any] = field(default_factory=dict)

    def function(self, callee: Operation) -> Any:
        """It takes the core, a scale, an account, and those arguments that control depends on."""
        if callee not in self._functions:
            self._functions[callee] = None
            needed = self.control.needed.intersection(callee.regions[0][0].arguments)
            ends = [block.operations[-1] for block in callee.regions[0]]
            results = max([len(end.operands) for end in ends if not end.successors], default=0)
            kind = ir.FunctionType(ir.LiteralStructType([I64] * results), [I64] * (3 + len(needed)))
            function = ir.Function(self.module, kind, f"function{len(self._functions)}")
            function.linkage = "internal"
            Emitter(self, function).emit(callee)
            self._functions[callee] = function
        if self._functions[callee] is None:
            raise DesignError("the timing model does not support recursion", callee.line)
        return self._functions[callee]

    def account_of(self, name: str) -> int:
        return self.accounts.setdefault(name, len(self.accounts))

    def cycles_of_kernel(self, call: Operation) -> int:
        name = call.attributes["callee"]
        if name not in self.kernel_cycles:
            details = f"the design only declares {name}, so the timing model needs its cycles"
            raise DesignError(details, call.line)
        return self.kernel_cycles[name]

    def scratch_for(self, op: Operation) -> int:
        """Where a stack variable or a global lies."""
        name = op.attributes.get("name")
        if (name or op) not in self._places:
            declared = self.design.globals.get(name or "")
            initial = declared.attributes.get("initial_value") if declared else None
            if len(self.scratch) + op.result.type.bytes > CORE.memory_bytes:
                raise DesignError(f"{op.result.type} does not fit a core's memory", op.line)
            self._places[name or op] = len(self.scratch)
            size = op.result.type.bytes
            self.scratch += initial.to_bytes() if isinstance(initial, Dense) else bytes(size)
        return self._places[name or op]


class Emitter:
    """One LLVM function. That of a program has `inputs`, which start its frame."""

    def __init__(
        self, library: Library, function: Any, inputs: Sequence[Value] | None = None
    ) -> None:
        self.library, self.control, self.function = library, library.control, function
        self.prologue = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.core, self.pauses = function.args[0], inputs is not None
        self.scale, self.account = (I64(1), I64(0)) if self.pauses else function.args[1:3]
        self.resume_at = [self.builder.block]
        self.slots: dict[Value, Any] = {}
        self.schedule = Schedule()
        self.frame = self.prologue.load(self.field("frame", self.prologue), typ=POINTER)
        for value in inputs or ():
            self.slot(value)

    def emit(self, owner: Operation) -> None:
        self.schedule = schedule(owner, self.library.generation)
        parameters = [x for x in owner.regions[0][0].arguments if x in self.control.needed]
        for parameter, argument in zip(parameters, self.function.args[3:], strict=True):
            self.set(parameter, argument)
        self.region(owner.regions[0], self.leave)
        self.builder.unreachable()
        if self.pauses:
            place = self.prologue.load(self.field("resume_at", self.prologue), typ=I64)
            switch = self.prologue.switch(place, self.resume_at[0])
            for number, block in enumerate(self.resume_at):
                switch.add_case(I64(number), block)
        else:
            self.prologue.branch(self.resume_at[0])

    def field(self, name: str, builder: Any = None) -> Any:
        builder = builder or self.builder
        return builder.inttoptr(builder.add(self.core, I64(field_offset(Core, name))), POINTER)

    def read(self, name: str) -> Any:
        return self.builder.load(self.field(name), typ=I64)

    def slot(self, value: Value) -> Any:
        if value not in self.slots:
            self.slots[value] = (
                self.prologue.gep(self.frame, [I64(len(self.slots))], source_etype=I64)
                if self.pauses
                else self.prologue.alloca(I64)
            )
        return self.slots[value]

    def value(self, value: Value) -> Any:
        kind = ir.IntType(_bits(value))
        if value not in self.control.needed:
            return kind(0)
        return self.builder.trunc(self.builder.load(self.slot(value), typ=I64), kind)

    def wide(self, value: Value) -> Any:
        return values.resized(self.builder, self.value(value), 64, signed=True)

    def set(self, value: Value, content: Any) -> None:
        self.builder.store(values.resized(self.builder, content, 64), self.slot(value))

    def assign(self, values: Sequence[Value], results: Sequence[Any]) -> None:
        for value, result in zip(values, results, strict=True):
            if value in self.control.needed:
                self.set(value, result)

    def add(self, pointer: Any, amount: Any) -> None:
        self.builder.store(self.builder.add(self.builder.load(pointer, typ=I64), amount), pointer)

    def charge(self, cost: Cost) -> None:
        builder = self.builder
        for name, amount in cost._asdict().items():
            if amount:
                self.add(self.field(name), builder.mul(self.scale, I64(amount)))
        if cost.cycles:
            address = builder.add(
                self.read("accounts"), builder.mul(self.account, I64(FIELD_BYTES))
            )
            self.add(builder.inttoptr(address, POINTER), builder.mul(self.scale, I64(cost.cycles)))

    def block(self) -> Any:
        return self.function.append_basic_block()

    def jump(self, target: Any, then: Any = None) -> None:
        self.builder.branch(target)
        self.builder.position_at_end(then or target)

    def leave(self, terminator: Operation | None = None) -> None:
        """Returns, and goes on in a block that nothing reaches."""
        result = self.function.return_value.type(None)
        for index, value in enumerate(terminator.operands if terminator else ()):
            result = self.builder.insert_value(result, self.wide(value), index)
        self.builder.ret(I64(Request.FINISH.value) if self.pauses else result)
        self.builder.position_at_end(self.function.append_basic_block())

    def pause(self, request: Request) -> None:
        self.builder.store(I64(len(self.resume_at)), self.field("resume_at"))
        self.builder.ret(I64(request.value))
        self.resume_at.append(self.block())
        self.builder.position_at_end(self.resume_at[-1])

    def spend_fuel(self) -> None:
        """On each jump that may lead back. A program then pauses, and a function gives up."""
        self.add(self.field("fuel"), I64(-1))
        pauses = self.pauses and isinstance(self.scale, ir.Constant)
        reserve = FUEL - _ITERATIONS_BETWEEN_PAUSES if pauses else 0
        empty, after = self.block(), self.block()
        spent = self.builder.icmp_signed("<=", self.read("fuel"), I64(reserve))
        self.builder.cbranch(spent, empty, after)
        self.builder.position_at_end(empty)
        if pauses:
            self.pause(Request.NOTHING)
        else:
            self.leave()
        self.jump(after)

    def region(self, region: Region, finish: Callable[[Operation], None]) -> None:
        """`finish` emits each terminator that leaves the region."""
        after, labels = self.block(), {block: self.block() for block in region}
        self.builder.branch(labels[region[0]] if region else after)
        for block in region:
            self.builder.position_at_end(labels[block])
            self.run(block)
            if block.operations[-1].successors:
                self.spend_fuel()
                flow.branch(self, block.operations[-1], labels)
            else:
                finish(block.operations[-1])
                self.builder.branch(after)
        self.builder.position_at_end(after)

    def run(self, block: Block) -> list[Any]:
        for op in block.operations:
            self.charge(self.schedule.before.get(op, Cost()))
            if op is not block.operations[-1]:
                self.statement(op)
        return [self.value(operand) for operand in block.operations[-1].operands]

    def statement(self, op: Operation) -> None:
        def finish(end: Operation) -> None:
            self.assign(op.results, [self.value(operand) for operand in end.operands])

        if op.name == "scf.for":
            self.for_loop(op)
        elif op.name == "scf.while":
            flow.while_loop(self, op, self.spend_fuel)
        elif op.name == "scf.execute_region":
            self.region(op.regions[0], finish)
        elif op.regions:
            flow.choice(self, op)
        elif op.name == "aie.use_lock":
            self.use_lock(op)
        elif is_call(op):
            self.call(op)
        else:
            self.compute(op)

    def for_loop(self, op: Operation) -> None:
        builder, (body,) = self.builder, op.regions[0]
        (counter, *carried), (start, stop, step, *initial) = body.arguments, op.operands

        def iteration() -> None:
            if op in self.schedule.turns:
                self.charge(self.schedule.turns[op].cost)
            self.assign(carried, self.run(body))

        if self.control.repeats(op):
            distance = builder.sub(self.wide(stop), self.wide(start))
            distance = values.extreme(builder, "smax", distance, I64(0))
            stride = values.extreme(builder, "smax", self.wide(step), I64(1))
            trips = builder.udiv(builder.add(distance, builder.sub(stride, I64(1))), stride)
            trips = values.extreme(builder, "umin", trips, I64(_LARGEST_SCALE))
            outer, product = self.scale, builder.mul(self.scale, trips)
            self.scale = values.extreme(builder, "umin", product, I64(_LARGEST_SCALE))
            iteration()
            self.scale = outer
            return
        self.control.needed.add(counter)
        self.assign(body.arguments, [self.value(value) for value in (start, *initial)])
        flow.for_loop(self, op, iteration, self.spend_fuel)
        self.assign(op.results, [self.value(value) for value in carried])

    def call(self, op: Operation) -> None:
        name, callee = op.attributes["callee"], self.control.callee(op)
        # A function that touches no memory is a part of its caller's work.
        helper = callee is not None and all(x.type.kind != "memref" for x in op.operands)
        account = self.account if helper else I64(self.library.account_of(name))
        if callee is None:
            outer, self.account = self.account, account
            self.charge(Cost(self.library.cycles_of_kernel(op)))
            self.account = outer
            return
        pairs = zip(op.operands, callee.regions[0][0].arguments, strict=True)
        arguments = [self.wide(x) for x, parameter in pairs if parameter in self.control.needed]
        function = self.library.function(callee)
        results = self.builder.call(function, [self.core, self.scale, account, *arguments])
        for index, result in enumerate(op.results):
            if result in self.control.needed:
                self.set(result, self.builder.extract_value(results, index))

    def use_lock(self, op: Operation) -> None:
        if not self.pauses:
            raise DesignError("the timing model does not support a lock in a function", op.line)
        action, amount = op.attributes["action"], self.wide(op.operands[1])
        self.builder.store(self.value(op.operands[0]), self.field("lock"))
        signed = self.builder.neg(amount) if action == ACQUIRE_AT_LEAST else amount
        self.builder.store(signed, self.field("amount"))
        self.pause(Request.RELEASE if action == RELEASE else Request.ACQUIRE)

    def compute(self, op: Operation) -> None:
        """The op's effect, if control depends on it."""
        in_frame = self.pauses and op.name == "arith.constant"
        if op in self.control.stores:
            self.store(op)
        elif op.results and op.result in self.control.needed and not in_frame:
            self.set(op.result, self.result_of(op))

    def result_of(self, op: Operation) -> Any:
        builder, kind = self.builder, op.result.type
        if op.name == "arith.constant":
            return I64(op.result.constant or 0)
        if op.name in LOADS:
            address = self.address(op.operands)
            if kind.kind == "vector":
                return address
            pointer = builder.inttoptr(address, POINTER)
            return builder.load(pointer, typ=ir.IntType(8 * kind.element_bytes), align=1)
        if op.name in ("memref.alloca", "memref.get_global"):
            return builder.add(self.read("scratch"), I64(self.library.scratch_for(op)))
        operands = [self.value(operand) for operand in op.operands]
        if kind.kind == "memref":
            return values.view_address(builder, op, operands)
        return values.integer_op(builder, op, operands)

    def store(self, op: Operation) -> None:
        builder, value = self.builder, op.operands[0]
        target = builder.inttoptr(self.address(op.operands[1:]), POINTER)
        if value.type.kind == "vector":
            size = I64(min(value.type.bytes, LARGEST_ACCESS))
            arguments = [target, builder.inttoptr(self.value(value), POINTER), size, I1(0)]
            call_named(builder, "llvm.memmove.p0.p0.i64", VOID, arguments)
        else:
            content = values.resized(builder, self.value(value), 8 * value.type.element_bytes)
            builder.store(content, target, align=1)

    def address(self, operands: Sequence[Value]) -> Any:
        """Of a memref's element. Whatever the indices, it lies within the model's memory."""
        builder, memref = self.builder, operands[0]
        indices = [self.value(index) for index in operands[1 : 1 + len(memref.type.shape)]]
        address = values.element_address(builder, memref.type, self.value(memref), indices)
        lowest = self.read("lowest")
        offset = values.extreme(builder, "umin", builder.sub(address, lowest), self.read("reach"))
        return builder.add(lowest, offset)
