"""The sequencer: the part of a core's program that runs routines (see `dialect.isa`).

Locks belong to a tile, so only `aie.core` can name them. All else is in three functions that the
cores share, and `resume` returns whenever a routine needs a lock. Every instruction is decoded in
the same way, before its opcode is looked at, so a tile function costs little more than its call.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from npuc.dialect import isa
from npuc.dialect.aie import ops
from npuc.dialect.aie.ops import LockAction, constant
from npuc.dialect.isa import Control
from npuc.dialect.mlir import arith, func, ir, memref, scf, vector
from npuc.dialect.skeleton import (
    MEMORY_BYTES,
    RESULT_RING,
    RINGS,
    ROUTINE_ADDRESS,
    ROW_RING,
    STATE_ADDRESS,
    WORK_ADDRESS,
)
from npuc.dialect.target import WORD

RESET, FETCH, RESUME = "sequencer.reset", "sequencer.fetch", "sequencer.resume"

FIELD = 2  # Bytes.
HEAD_FIELDS = 2  # The opcode and the register numbers.
REGISTER_BITS = 4
REGISTERS_NAMED = 8 * FIELD // REGISTER_BITS
CONTROL_FIELDS = {
    Control.END: 0,
    Control.SET: 6,
    Control.ADD: 2,
    Control.REPEAT: 1,
    Control.ACQUIRE: 2,
    Control.RELEASE: 1,
}

# The state, in words from the start of the core's buffer.
REGISTER_FILE = STATE_ADDRESS // WORD
NEXT_SLOT = REGISTER_FILE + isa.REGISTERS  # For each ring, the address of its next slot,
BOTH_SLOTS = NEXT_SLOT + len(RINGS)  # and the sum of the addresses of its two.
POSITION = BOTH_SLOTS + len(RINGS)  # The next instruction, in fields from the buffer's start.

# What `resume` returns: a ring's number to acquire it, that plus RELEASING to release it, or DONE.
RELEASING = len(RINGS)
DONE = 2 * len(RINGS)
RUNNING = DONE + 1


@dataclass(frozen=True)
class TileFunction:
    """A function that routines can call, and the types of its parameters after the memory."""

    name: str
    parameters: tuple[ir.Type, ...]


@dataclass(frozen=True)
class RingLocks:
    """The locks of one ring, as the core sees them."""

    acquire: ir.Value
    release: ir.Value


def emit_sequencer(functions: Sequence[TileFunction]) -> None:
    """Builds the shared functions, for tile functions in the order of their opcodes."""
    with _function(RESET) as (memory,):
        _reset(_Memory(memory))
        func.return_([])
    with _function(FETCH) as (memory,):
        _fetch(_Memory(memory))
        func.return_([])
    with _function(RESUME, [_i32(), _i32()], [_i32()]) as (memory, column, row):
        func.return_([_resume(_Memory(memory), column, row, functions)])


def emit_core_body(memory: ir.Value, locks: Sequence[RingLocks], column: int, row: int) -> None:
    """Builds the body of the `aie.core` in a column and a core row (0 to 3)."""
    one = constant(1)
    steps = [partial(ops.use_lock, ring.acquire, LockAction.ACQUIRE, one) for ring in locks]
    steps += [partial(ops.use_lock, ring.release, LockAction.RELEASE, one) for ring in locks]
    routines = RINGS.index(ROW_RING)

    select_nearest_even(memory)
    ops.call(RESET, [memory])
    forever = scf.WhileOp([], [])
    with ir.InsertionPoint(forever.before.blocks.append()):
        scf.condition(arith.constant(ir.IntegerType.get_signless(1), 1), [])
    with ir.InsertionPoint(forever.after.blocks.append()):
        steps[routines]()
        ops.call(FETCH, [memory])
        steps[RELEASING + routines]()
        routine = scf.WhileOp([_i32()], [])
        with ir.InsertionPoint(routine.before.blocks.append()):
            request = ops.call(RESUME, [memory, constant(column), constant(row)], [_i32()]).result
            scf.condition(_compare("ne", request, DONE), [request])
        with ir.InsertionPoint(block := routine.after.blocks.append(_i32())):
            _switch(block.arguments[0], [], steps)
            scf.yield_([])
        scf.yield_([])


def select_nearest_even(memory: ir.Value) -> None:
    """Has mlir-aie set nearest-even rounding, which it does for a core with a bf16 product in it.

    The product depends on a byte that was just cleared. MLIR does not see through that, so the
    mode is set, and LLVM does, so the product takes no program memory.
    """
    byte, start = ir.IntegerType.get_signless(8), _index(0)
    zero = arith.constant(byte, 0)
    memref.store(zero, memory, [start])
    never = scf.IfOp(arith.cmpi(arith.CmpIPredicate.ne, memref.load(memory, [start]), zero))
    with ir.InsertionPoint(never.then_block):
        raw = vector.load(ir.VectorType.get([isa.VECTOR_BYTES], byte), memory, [start])

        def matrix(rows: int, columns: int, element: ir.Type) -> ir.Value:
            flat = vector.bitcast(ir.VectorType.get([rows * columns], element), raw)
            return vector.shape_cast(ir.VectorType.get([rows, columns], element), flat)

        bf16, f32 = ir.BF16Type.get(), ir.F32Type.get()
        a, b, c = matrix(4, 8, bf16), matrix(8, 4, bf16), matrix(4, 4, f32)
        m, n, k = (ir.AffineDimExpr.get(axis) for axis in range(3))
        maps = [ir.AffineMapAttr.get(ir.AffineMap.get(3, 0, e)) for e in ([m, k], [k, n], [m, n])]
        kinds = ("parallel", "parallel", "reduction")
        iterators = [ir.Attribute.parse(f"#vector.iterator_type<{kind}>") for kind in kinds]
        product = vector.contract(
            c.type, a, b, c, ir.ArrayAttr.get(maps), ir.ArrayAttr.get(iterators)
        )
        flat = vector.shape_cast(ir.VectorType.get([isa.LANES], f32), product)
        vector.store(vector.bitcast(raw.type, flat), memory, [start])
        scf.yield_([])


class _Memory:
    """The core's buffer, by fields and by words. Positions are an i32 value plus a constant."""

    def __init__(self, memory: ir.Value) -> None:
        self.bytes = memory
        self.words = self._view(WORD)
        self._fields = self._view(FIELD)

    def _view(self, size: int) -> ir.Value:
        kind = ir.MemRefType.get([MEMORY_BYTES // size], ir.IntegerType.get_signless(8 * size))
        return memref.view(kind, self.bytes, _index(0), [])

    def field(self, offset: int, base: ir.Value) -> ir.Value:
        return arith.extui(_i32(), memref.load(self._fields, [_index(offset, base)]))

    def word(self, offset: int, base: ir.Value | None = None) -> ir.Value:
        return memref.load(self.words, [_index(offset, base)])

    def set_word(self, value: ir.Value, offset: int, base: ir.Value | None = None) -> None:
        memref.store(value, self.words, [_index(offset, base)])

    def take_slot(self, ring: ir.Value) -> ir.Value:
        """The address of the ring's next slot. The other one then becomes next."""
        address = self.word(NEXT_SLOT, ring)
        self.set_word(arith.subi(self.word(BOTH_SLOTS, ring), address), NEXT_SLOT, ring)
        return address


def _reset(memory: _Memory) -> None:
    # The routine's area is cleared too, since decoding reads past the end of an instruction.
    zeros = ir.DenseElementsAttr.get_splat(ir.VectorType.get([isa.LANES], _i32()), ops.i32(0))
    cleared = arith.constant(zeros.type, zeros)
    for word in scf.for_(_index(REGISTER_FILE), _index(WORK_ADDRESS // WORD), _index(isa.LANES)):
        vector.store(cleared, memory.words, [word])
        scf.yield_([])
    for number, ring in enumerate(RINGS):
        memory.set_word(constant(ring.address), NEXT_SLOT + number)
        memory.set_word(constant(2 * ring.address + ring.slot_bytes), BOTH_SLOTS + number)
    # The first word of an idle core's result slot reaches DDR, so it should not be unwritten.
    for slot in range(RESULT_RING.address, RESULT_RING.end, RESULT_RING.slot_bytes):
        memory.set_word(constant(0), slot // WORD)


def _fetch(memory: _Memory) -> None:
    slot = memory.take_slot(constant(RINGS.index(ROW_RING)))
    vectors = memory.field(0, arith.shrui(slot, constant(1)))
    size = _index(0, arith.muli(vectors, constant(isa.VECTOR_BYTES)))
    source, kind = (
        _index(0, slot),
        ir.VectorType.get([isa.VECTOR_BYTES], memory.bytes.type.element_type),
    )
    for offset in scf.for_(_index(0), size, _index(isa.VECTOR_BYTES)):
        data = vector.load(kind, memory.bytes, [arith.addi(source, offset)])
        vector.store(data, memory.bytes, [arith.addi(_index(ROUTINE_ADDRESS), offset)])
        scf.yield_([])
    memory.set_word(constant(ROUTINE_ADDRESS // FIELD + 1), POSITION)


def _resume(
    memory: _Memory, column: ir.Value, row: ir.Value, functions: Sequence[TileFunction]
) -> ir.Value:
    """Runs instructions until one ends the routine or needs a lock, and gives that request."""
    loop = scf.WhileOp([_i32(), _i32()], [memory.word(POSITION)])
    with ir.InsertionPoint(block := loop.before.blocks.append(_i32())):
        widest = max([*CONTROL_FIELDS.values(), *(len(f.parameters) for f in functions)])
        instruction = _Instruction(memory, block.arguments[0], widest)
        cases = [partial(instruction.control, opcode, column, row) for opcode in Control]
        cases += [partial(instruction.call, function) for function in functions]
        advance, request = _switch(instruction.opcode, [_i32(), _i32()], cases)
        memory.set_word(constant(0), REGISTER_FILE)
        position = arith.addi(block.arguments[0], advance)
        scf.condition(_compare("eq", request, RUNNING), [position, request])
    with ir.InsertionPoint(block := loop.after.blocks.append(_i32(), _i32())):
        scf.yield_([block.arguments[0]])
    memory.set_word(loop.results[0], POSITION)
    return loop.results[1]


class _Instruction:
    """A decoded instruction. Running it gives the fields to advance by, and a request."""

    def __init__(self, memory: _Memory, position: ir.Value, fields: int) -> None:
        self._memory = memory
        self._position = position
        self.opcode = memory.field(0, position)
        named = memory.field(1, position)
        numbers = [
            arith.andi(arith.shrui(named, constant(REGISTER_BITS * n)), constant(isa.REGISTERS - 1))
            for n in range(REGISTERS_NAMED)
        ]
        self._register = numbers[0]
        self._values = [memory.word(REGISTER_FILE, number) for number in numbers]
        self._fields = [memory.field(HEAD_FIELDS + n, position) for n in range(fields)]
        # An argument that is no pointer names register 0, so the first ones can all be sums.
        sums = [arith.addi(*pair) for pair in zip(self._fields, self._values, strict=False)]
        self._arguments = sums + self._fields[len(sums) :]

    def call(self, function: TileFunction) -> list[ir.Value]:
        pairs = zip(self._arguments, function.parameters, strict=False)
        arguments = [v if v.type == kind else arith.index_castui(kind, v) for v, kind in pairs]
        ops.call(function.name, [self._memory.bytes, *arguments])
        return [constant(HEAD_FIELDS + len(arguments)), constant(RUNNING)]

    def control(self, opcode: Control, column: ir.Value, row: ir.Value) -> list[ir.Value]:
        advance, request = constant(HEAD_FIELDS + CONTROL_FIELDS[opcode]), constant(RUNNING)
        first, second = self._fields[:2]
        match opcode:
            case Control.END:
                request = constant(DONE)
            case Control.SET:
                place = arith.addi(
                    arith.muli(self._wide(1), column), arith.muli(self._wide(2), row)
                )
                self._assign(arith.addi(self._wide(0), place))
            case Control.ADD:
                self._assign(arith.addi(self._values[0], self._wide(0)))
            case Control.REPEAT:
                left = arith.subi(self._values[0], constant(1))
                self._assign(left)
                start = constant(ROUTINE_ADDRESS // FIELD)
                target = arith.addi(arith.shrui(first, constant(1)), start)
                jump = arith.subi(target, self._position)
                advance = arith.select(_compare("sgt", left, 0), jump, advance)
            case Control.ACQUIRE:
                self._assign(arith.addi(self._memory.take_slot(first), arith.muli(second, row)))
                request = first
            case Control.RELEASE:
                request = arith.addi(first, constant(RELEASING))
        return [advance, request]

    def _wide(self, argument: int) -> ir.Value:
        low, high = self._fields[2 * argument : 2 * argument + 2]
        return arith.ori(low, arith.shli(high, constant(8 * FIELD)))

    def _assign(self, value: ir.Value) -> None:
        self._memory.set_word(value, REGISTER_FILE, self._register)


def _switch(
    selector: ir.Value,
    results: list[ir.Type],
    cases: Sequence[Callable[[], list[ir.Value] | None]],
) -> list[ir.Value]:
    """Runs the case with the selector's number, or the first case if there is none."""
    numbers = ir.DenseI64ArrayAttr.get(list(range(1, len(cases))))
    operands = [_index(0, selector)]
    op = ir.Operation.create(
        "scf.index_switch", results, operands, {"cases": numbers}, regions=len(cases)
    )
    for region, case in zip(op.regions, cases, strict=True):  # The default region is the first.
        with ir.InsertionPoint(region.blocks.append()):
            scf.yield_(case() or [])
    return list(op.results)


@contextmanager
def _function(
    name: str, parameters: Sequence[ir.Type] = (), results: Sequence[ir.Type] = ()
) -> Iterator[list[ir.Value]]:
    memory = ir.MemRefType.get([MEMORY_BYTES], ir.IntegerType.get_signless(8))
    block = func.FuncOp(name, ([memory, *parameters], list(results))).add_entry_block()
    with ir.InsertionPoint(block):
        yield list(block.arguments)


def _i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def _index(offset: int, base: ir.Value | None = None) -> ir.Value:
    if base is None:
        return arith.constant(ir.IndexType.get(), offset)
    position = arith.index_castui(ir.IndexType.get(), base)
    return arith.addi(position, _index(offset)) if offset else position


def _compare(predicate: str, value: ir.Value, number: int) -> ir.Value:
    return arith.cmpi(getattr(arith.CmpIPredicate, predicate), value, constant(number))
