"""The state of one function's translation to LLVM IR: its values, counters and ways out."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from npuc.dialect.generic.attributes import Dense
from npuc.dialect.generic.tree import Block, Operation, Type, Value
from npuc.dialect.target import Target
from npuc.simulator.cores.grouping import casts_to, count_uses, keeps_memory, regroup
from npuc.simulator.cores.lanes import F32, F64, Rounding, literal
from npuc.simulator.engine.state import Core, Fault
from npuc.simulator.errors import DesignError
from npuc.simulator.native.primitives import I8, I64, POINTER, call_named
from npuc.simulator.native.records import field_offset

COUNTERS = ("macs", "vector_elements", "scalar_elements")
STACK_ALIGNMENT = 64
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, StopIteration)

# A lowering gives the op's one result, or None if it has none or has defined them itself.
Lowering = Callable[["Emitter", Operation], Any]


class Lowerings(dict[str, Lowering]):
    def of(self, *names: str) -> Callable[[Lowering], Lowering]:
        def register(lowering: Lowering) -> Lowering:
            self.update(dict.fromkeys(names, lowering))
            return lowering

        return register


@dataclass(frozen=True)
class Mode:
    """What a core's arithmetic depends on. Its registers are set once, at the core's entry."""

    target: Target
    rounding: Rounding
    saturates: bool


def llvm_type(type_: Type) -> Any:
    """A memref is its address, the bounds of its buffer, then its sizes and strides."""
    if type_.kind == "memref":
        return ir.ArrayType(I64, 4 + 2 * len(type_.shape))
    if type_.kind not in ("scalar", "vector"):
        raise DesignError(f"the simulator does not support the type {type_}")
    element = {"f32": F32, "f64": F64}.get(type_.element) or ir.IntType(type_.bits)
    return ir.VectorType(element, type_.count) if type_.kind == "vector" else element


def unsupported(op: Operation, what: str = "") -> DesignError:
    return DesignError(f"the simulator does not support {what or op.name} in a core", op.line)


class Emitter:
    """Translates an `aie.core` or a `func.func`. The LLVM function's first argument is the core."""

    def __init__(
        self, function: Any, root: Operation, identity: int, mode: Mode, lowerings: Lowerings
    ) -> None:
        self.function, self.identity, self.mode, self.lowerings = (
            function,
            identity,
            mode,
            lowerings,
        )
        self.sites = {op: number for number, op in enumerate(root.walk())}
        self.prologue = ir.IRBuilder(function.append_basic_block())
        self.start, self.abort = self.block(), self.block()
        self.builder = ir.IRBuilder(self.start)
        self.core = function.args[0]
        self.values: dict[Value, Any] = {}
        self.cells: dict[Value, Any] = {}
        self.uses = count_uses(root)
        self.carried: Sequence[Value] = ()  # By the loop whose own block is being translated.
        self.homes: dict[Value, Any] = {}  # Memory that still holds a value.
        self.checked: dict[Operation, Any] = {}  # The pointer for each load and store.
        self.tensor_ops: set[Operation] = set()  # Scalar integer ops that work on data.
        self.blocks: dict[Block, Any] = {}
        # Whoever makes the function says how it calls, returns and pauses.
        self.callee: Callable[[str, Any], Any]
        self.leave: Callable[[list[Any]], None]
        self.pause: Callable[[int, Any], None] | None = None  # Only a core's own body can.

        self.memory, self.written, self.stamps, self.stack = (
            self.prologue.load(self.field(name, self.prologue), typ=I64)
            for name in ("memory", "written", "stamps", "stack")
        )
        self.stack_bytes = 0
        self.pending: Counter[str] = Counter()
        self.counters = {name: self.local(I64, I64(0)) for name in COUNTERS}
        self.counted: set[str] = set()
        self.fuel, self.stamp = self.local(I64), self.local(I64)
        self.spins = self.local(I64, I64(0))
        self.reload(self.prologue)

    def block(self) -> Any:
        return self.function.append_basic_block()

    def jump(self, target: Any, then: Any = None) -> None:
        self.builder.branch(target)
        self.builder.position_at_end(then or target)

    def local(self, type_: Any, initial: Any = None) -> Any:
        cell = self.prologue.alloca(type_)
        cell.align = STACK_ALIGNMENT if isinstance(type_, ir.VectorType) else None
        if initial is not None:
            self.prologue.store(initial, cell)
        return cell

    def copy(self, result: Any) -> Any:
        """New memory that holds an LLVM value."""
        cell = self.local(result.type)
        self.builder.store(result, cell, align=1)
        return cell

    def field(self, name: str, builder: Any = None) -> Any:
        return self.pointer(self.core, I64(field_offset(Core, name)), builder)

    def pointer(self, base: Any, offset: Any, builder: Any = None) -> Any:
        builder = builder or self.builder
        pointer = builder.gep(builder.inttoptr(base, POINTER), [offset], source_etype=I8)
        pointer.type = POINTER
        return pointer

    # Values

    def cell(self, value: Value) -> Any:
        """Where a value lives that is assigned more than once, or that outlives a pause."""
        if value not in self.cells:
            self.cells[value] = self.local(llvm_type(value.type))
        return self.cells[value]

    def assign(self, values: Sequence[Value], results: Sequence[Any]) -> None:
        for value, result in zip(values, results, strict=True):
            self.builder.store(result, self.cell(value), align=1)

    def define(self, value: Value, result: Any) -> None:
        if value in self.cells:
            self.assign([value], [result])
        else:
            self.values[value] = result

    def value(self, value: Value) -> Any:
        if value in self.values:
            return self.values[value]
        if value.owner is not None and value.owner.name == "arith.constant":
            return _constant(value.owner)
        return self.builder.load(self.cells[value], typ=llvm_type(value.type), align=1)

    def load(self, value: Value, pointer: Any) -> None:
        """Defines a value as what the memory holds now."""
        self.define(value, self.builder.load(pointer, typ=llvm_type(value.type), align=1))
        self.homes[value] = pointer

    def fresh(self, value: Value) -> Any:
        """The value, read again if memory still holds it, so that it needs no register till now."""
        home = self.homes.get(casts_to(value)[-1])
        if home is None:
            return self.value(value)
        return self.builder.load(home, typ=llvm_type(value.type), align=1)

    def operands(self, op: Operation) -> list[Any]:
        return [self.value(operand) for operand in op.operands]

    def constant(self, op: Operation, operand: int) -> int:
        number = op.operands[operand].constant
        if number is None:
            name = op.attributes.get("callee", op.name)
            raise unsupported(op, f"{name} with a run-time operand {operand}")
        return number

    def emit(self, operations: Sequence[Operation], carried: Sequence[Value] = ()) -> None:
        self.homes.clear()
        with _reading("a block", operations[0].line if operations else 0):
            grouped = regroup(operations, self.uses)
        for op in grouped:
            if op.name == "arith.constant":
                continue
            if op.name not in self.lowerings:
                raise unsupported(op)
            if op.regions or op.successors:
                self.settle_counts()
            self.carried = carried
            with _reading(op.name, op.line):
                result = self.lowerings[op.name](self, op)
            if result is not None:
                self.define(op.result, result)
            if not keeps_memory(op):
                self.homes.clear()
        self.settle_counts()

    def run(self, block: Block, carried: Sequence[Value] = ()) -> list[Any]:
        """Emits a block of a structured op, and gives the operands of its terminator."""
        self.emit(block.operations[:-1], carried)
        return self.operands(block.operations[-1])

    # Counting

    def count_arithmetic(self, op: Operation, type_: Type) -> None:
        if type_.kind == "vector":
            self.pending["vector_elements"] += type_.count
        elif type_.is_float or op in self.tensor_ops:
            self.pending["scalar_elements"] += 1

    def count_macs(self, count: int) -> None:
        self.pending.update(macs=count, vector_elements=count)

    def settle_counts(self) -> None:
        """Adds what the ops since the last branch have counted, all at once."""
        for name, count in self.pending.items():
            self.add_to(self.counters[name], I64(count))
            self.counted.add(name)
        self.pending.clear()

    def hand_back(self) -> None:
        """Gives the core the counts and the fuel, on the way out of the function."""
        self.save_fuel()
        for name in sorted(self.counted):
            self.add_to(self.field(name), self.builder.load(self.counters[name]))

    def add_to(self, pointer: Any, amount: Any) -> Any:
        total = self.builder.add(self.builder.load(pointer, typ=I64), amount)
        self.builder.store(total, pointer)
        return total

    # Calls and faults

    def reload(self, builder: Any) -> None:
        for name, cell in (("fuel", self.fuel), ("stamp", self.stamp)):
            builder.store(builder.load(self.field(name, builder), typ=I64), cell)

    def save_fuel(self) -> None:
        self.builder.store(self.builder.load(self.fuel), self.field("fuel"))

    def call_engine(self, name: str, *arguments: Any) -> Any:
        """Calls one of the engine's entry points, and gives whether it succeeded."""
        self.save_fuel()
        result = call_named(self.builder, name, I64, [self.core, *arguments])
        self.reload(self.builder)
        return self.builder.icmp_signed("!=", result, I64(0))

    def unless(self, good: Any, otherwise: Any) -> None:
        """Goes on if `good`, which it nearly always is."""
        following = self.block()
        self.builder.cbranch(good, following, otherwise).set_weights([1 << 20, 1])
        self.builder.position_at_end(following)

    def require(self, good: Any, op: Operation, fault: Fault, detail: Any = None) -> None:
        failed = self.block()
        with self.builder.goto_block(failed):
            self.fail(fault, I64(self.sites[op]), detail or I64(0))
        self.unless(good, failed)

    def fail(self, fault: Fault, site: Any, detail: Any) -> None:
        arguments = [self.core, I64(int(fault)), I64(self.identity), site, detail]
        call_named(self.builder, "core_fail", I64, arguments)
        self.builder.branch(self.abort)


@contextmanager
def _reading(what: str, line: int) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise DesignError(f"{what} is malformed ({error!r})", line) from error


def _constant(op: Operation) -> Any:
    type_, value = llvm_type(op.result.type), op.attributes.get("value")
    if isinstance(value, int) and isinstance(type_, ir.IntType):
        return type_(int(value))
    if not isinstance(value, Dense) or op.result.type.kind == "memref":
        raise unsupported(op, "this constant")
    element = op.result.type.element
    texts = [_literal(bits, element) for bits in value.patterns]
    if not isinstance(type_, ir.VectorType):
        return literal(type_, texts[0])
    return literal(type_, f"<{', '.join(f'{type_.element} {t}' for t in texts)}>")


def _literal(bits: int, element: str) -> str:
    """LLVM writes every float as the bits of a double."""
    if element == "f32" and bits >> 23 & 0xFF == 0xFF:
        bits = bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
    elif element == "f32":
        (number,) = struct.unpack("<f", struct.pack("<I", bits))
        (bits,) = struct.unpack("<Q", struct.pack("<d", number))
    return f"0x{bits:016X}" if element in ("f32", "f64") else str(bits)
