"""Emits a core's program, or a function, as LLVM code that follows control and adds up cycles.

Every cost is multiplied by a *scale*. A loop whose iterations all take the same time runs only
once, with the scale multiplied by their number. A program returns at each lock operation, and is
entered again where it left, so its values live in a frame.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from npuc.dialect.generic.tree import Block, Operation, Region, Value
from npuc.dialect.machines import BRANCH_CYCLES, LOAD_LATENCY, LOCK_CYCLES
from npuc.simulator.design import ACQUIRE_AT_LEAST, RELEASE
from npuc.simulator.errors import DesignError
from npuc.simulator.native.primitives import I1, I64, POINTER, VOID, call_named
from npuc.simulator.native.records import FIELD_BYTES, field_offset
from npuc.simulator.timing.cores import values
from npuc.simulator.timing.cores.control import passed_values
from npuc.simulator.timing.cores.instructions import LOADS, is_intrinsic
from npuc.simulator.timing.cores.schedule import Cost, loop_cost, straight_cost
from npuc.simulator.timing.events.loop import FUEL
from npuc.simulator.timing.events.state import Core, Request

if TYPE_CHECKING:
    from npuc.simulator.timing.cores.program import Library

LARGEST_ACCESS = 4096  # Bytes.
_LARGEST_SCALE = 2**31
_ITERATIONS_BETWEEN_PAUSES = 64


def _breaks_flow(op: Operation) -> bool:
    calls = op.name == "func.call" and not is_intrinsic(op)
    return bool(op.regions) or calls or op.name == "aie.use_lock"


def _bits(value: Value) -> int:
    return value.type.bits if value.type.kind == "scalar" and value.type.bits <= 64 else 64


class Emitter:
    """One LLVM function. That of a program has `inputs`, which start its frame."""

    def __init__(
        self, library: "Library", function: Any, inputs: Sequence[Value] | None = None
    ) -> None:
        self.library, self.control, self.function = library, library.control, function
        self.prologue = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.core, self.pauses = function.args[0], inputs is not None
        self.scale, self.account = (I64(1), I64(0)) if self.pauses else function.args[1:3]
        self.resume_at = [self.builder.block]
        self.slots: dict[Value, Any] = {}
        self.frame = self.prologue.load(self.field("frame", self.prologue), typ=POINTER)
        for value in inputs or ():
            self.slot(value)

    def emit(self, owner: Operation) -> None:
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

    def get(self, value: Value) -> Any:
        kind = ir.IntType(_bits(value))
        if value not in self.control.needed:
            return kind(0)
        return self.builder.trunc(self.builder.load(self.slot(value), typ=I64), kind)

    def wide(self, value: Value) -> Any:
        return values.resized(self.builder, self.get(value), 64, signed=True)

    def set(self, value: Value, content: Any) -> None:
        self.builder.store(values.resized(self.builder, content, 64), self.slot(value))

    def copy(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        pairs = zip(sources, targets, strict=True)
        for target, content in [(t, self.get(s)) for s, t in pairs if t in self.control.needed]:
            self.set(target, content)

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

    def new_blocks(self, count: int) -> list[Any]:
        return [self.function.append_basic_block() for _ in range(count)]

    def jump(self, target: Any, then: Any = None) -> None:
        self.builder.branch(target)
        self.builder.position_at_end(then or self.function.append_basic_block())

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
        self.resume_at += self.new_blocks(1)
        self.builder.position_at_end(self.resume_at[-1])

    def spend_fuel(self) -> None:
        """On each jump that may lead back. A program then pauses, and a function gives up."""
        self.add(self.field("fuel"), I64(-1))
        pauses = self.pauses and isinstance(self.scale, ir.Constant)
        reserve = FUEL - _ITERATIONS_BETWEEN_PAUSES if pauses else 0
        empty, after = self.new_blocks(2)
        spent = self.builder.icmp_signed("<=", self.read("fuel"), I64(reserve))
        self.builder.cbranch(spent, empty, after)
        self.builder.position_at_end(empty)
        if pauses:
            self.pause(Request.NOTHING)
        else:
            self.leave()
        self.jump(after, after)

    def region(self, region: Region, finish: Callable[[Operation], None]) -> None:
        """`finish` emits each terminator that leaves the region."""
        after, *starts = self.new_blocks(1 + len(region))
        labels = dict(zip(region, starts, strict=True))
        self.builder.branch(starts[0] if region else after)
        for block in region:
            self.builder.position_at_end(labels[block])
            self.statements(block.operations[:-1])
            if block.operations[-1].successors:
                self.branch(block.operations[-1], labels)
            else:
                finish(block.operations[-1])
                self.builder.branch(after)
        self.builder.position_at_end(after)

    def branch(self, op: Operation, labels: dict[Block, Any]) -> None:
        if op.name not in ("cf.br", "cf.cond_br"):
            raise DesignError(f"the timing model does not support {op.name}", op.line)
        self.charge(Cost(BRANCH_CYCLES))
        self.spend_fuel()
        edges = self.new_blocks(len(op.successors))
        self.builder.cbranch(self.get(op.operands[0]) if edges[1:] else I1(1), edges[0], edges[-1])
        for edge, passed, block in zip(edges, passed_values(op), op.successors, strict=True):
            self.builder.position_at_end(edge)
            self.copy(passed, block.arguments)
            self.builder.branch(labels[block])

    def statements(self, ops: Sequence[Operation]) -> None:
        structures = {
            "scf.for": self.for_loop,
            "scf.while": self.while_loop,
            "scf.if": self.choice,
            "scf.index_switch": self.choice,
            "scf.execute_region": lambda op: self.yielding(op.regions[0], op.results),
            "func.call": self.call,
            "aie.use_lock": self.use_lock,
        }
        straight: list[Operation] = []
        for op in ops:
            if not _breaks_flow(op):
                straight.append(op)
                self.compute(op)
                continue
            if op.name not in structures:
                raise DesignError(f"the timing model does not support {op.name}", op.line)
            self.charge(straight_cost(straight, self.library.generation))
            straight = []
            structures[op.name](op)
        self.charge(straight_cost(straight, self.library.generation))

    def yielding(self, region: Region, results: Sequence[Value]) -> None:
        self.region(region, lambda terminator: self.copy(terminator.operands, results))

    def choice(self, op: Operation) -> None:
        after, *arms = self.new_blocks(1 + len(op.regions))
        if op.name == "scf.if":
            self.charge(Cost(BRANCH_CYCLES))
            self.builder.cbranch(self.get(op.operands[0]), *arms)
        else:  # Through a table, and back.
            self.charge(Cost(LOAD_LATENCY + 2 * BRANCH_CYCLES))
            switch = self.builder.switch(self.get(op.operands[0]), arms[0])
            for case, arm in zip(op.attributes["cases"], arms[1:], strict=True):
                switch.add_case(I64(case), arm)
        for region, arm in zip(op.regions, arms, strict=True):
            self.builder.position_at_end(arm)
            self.yielding(region, op.results)
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def while_loop(self, op: Operation) -> None:
        (before,), (body,) = op.regions
        head, inside, after = self.new_blocks(3)
        self.copy(op.operands, before.arguments)
        self.jump(head, head)
        self.statements(before.operations[:-1])
        self.charge(Cost(BRANCH_CYCLES))
        proceed, *passed = before.operations[-1].operands
        self.copy(passed, body.arguments)
        self.copy(passed, op.results)
        self.builder.cbranch(self.get(proceed), inside, after)
        self.builder.position_at_end(inside)
        self.yielding([body], before.arguments)
        self.spend_fuel()
        self.jump(head, after)

    def for_loop(self, op: Operation) -> None:
        builder = self.builder
        counter, *carried = op.regions[0][0].arguments
        innermost = not any(map(_breaks_flow, op.body))
        costs = loop_cost(op, self.library.generation) if innermost else None
        self.charge(Cost(BRANCH_CYCLES))  # Over the loop, if it is empty.
        if costs:
            self.charge(costs.once)

        def iteration() -> None:
            self.charge(costs.each if costs else Cost(BRANCH_CYCLES))
            if costs:
                for inner in op.body[:-1]:
                    self.compute(inner)
            else:
                self.statements(op.body[:-1])

        start, stop, step = op.operands[:3]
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
        head, inside, after = self.new_blocks(3)
        self.set(counter, self.get(start))
        self.copy(op.operands[3:], carried)
        self.jump(head, head)
        position = builder.trunc(builder.load(self.slot(counter), typ=I64), self.get(stop).type)
        builder.cbranch(builder.icmp_signed("<", position, self.get(stop)), inside, after)
        builder.position_at_end(inside)
        iteration()
        self.copy(op.body[-1].operands, carried)
        self.add(self.slot(counter), self.wide(step))
        self.spend_fuel()
        self.jump(head, after)
        self.copy(carried, op.results)

    def call(self, op: Operation) -> None:
        name, callee = op.attributes["callee"], self.control.callee(op)
        self.charge(Cost(2 * BRANCH_CYCLES))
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
        self.charge(Cost(LOCK_CYCLES))
        action, amount = op.attributes["action"], self.wide(op.operands[1])
        self.builder.store(self.get(op.operands[0]), self.field("lock"))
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
        operands = [self.get(operand) for operand in op.operands]
        if kind.kind == "memref":
            return values.view_address(builder, op, operands)
        return values.integer_op(builder, op, operands)

    def store(self, op: Operation) -> None:
        builder, value = self.builder, op.operands[0]
        target = builder.inttoptr(self.address(op.operands[1:]), POINTER)
        if value.type.kind == "vector":
            size = I64(min(value.type.bytes, LARGEST_ACCESS))
            arguments = [target, builder.inttoptr(self.get(value), POINTER), size, I1(0)]
            call_named(builder, "llvm.memmove.p0.p0.i64", VOID, arguments)
        else:
            content = values.resized(builder, self.get(value), 8 * value.type.element_bytes)
            builder.store(content, target, align=1)

    def address(self, operands: Sequence[Value]) -> Any:
        """Of a memref's element. Whatever the indices, it lies within the model's memory."""
        builder, memref = self.builder, operands[0]
        indices = [self.get(index) for index in operands[1 : 1 + len(memref.type.shape)]]
        address = values.element_address(builder, memref.type, self.get(memref), indices)
        lowest = self.read("lowest")
        offset = values.extreme(builder, "umin", builder.sub(address, lowest), self.read("reach"))
        return builder.add(lowest, offset)
