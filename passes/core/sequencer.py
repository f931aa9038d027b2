"""The sequencer: the part of a core's program that runs routines (see `dialect.isa`).

Locks belong to a tile, so only `aie.core` can name them. All else is in three functions that the
cores share, and `resume` returns whenever an instruction has requests. Every instruction is decoded
in the same way, before its opcode is looked at, so a tile function costs little more than its call.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product

from npuc.dialect import isa
from npuc.dialect.aie import ops
from npuc.dialect.aie.ops import LockAction, constant
from npuc.dialect.isa import FIELD_BYTES, REGISTER_BITS, Control
from npuc.dialect.mlir import arith, func, ir, memref, scf, vector
from npuc.dialect.skeleton import STANDARD, Ring, Skeleton
from npuc.dialect.target import WORD

RESET, FETCH, RESUME = "sequencer.reset", "sequencer.fetch", "sequencer.resume"

HEAD_FIELDS = 2  # The opcode and the register numbers.
REGISTERS_NAMED = 8 * FIELD_BYTES // REGISTER_BITS
CONTROL_FIELDS = {
    Control.PASS: 0,
    Control.SET: 6,
    Control.ADD: 3,
    Control.REPEAT: 2,
}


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


def emit_sequencer(functions: Sequence[TileFunction], skeleton: Skeleton = STANDARD) -> None:
    """Builds the shared functions, for tile functions in the order of their opcodes."""
    size = skeleton.memory_bytes
    with _function(RESET, size) as (memory,):
        _reset(_Memory(memory, skeleton))
        func.return_([])
    with _function(FETCH, size) as (memory,):
        _fetch(_Memory(memory, skeleton))
        func.return_([])
    with _function(RESUME, size, [_i32(), _i32()], [_i32()]) as (memory, column, row):
        func.return_([_resume(_Memory(memory, skeleton), column, row, functions)])


def emit_core_body(
    memory: ir.Value,
    locks: Sequence[RingLocks],
    column: int,
    row: int,
    skeleton: Skeleton = STANDARD,
) -> None:
    """Builds the body of the `aie.core` in a column and a core row (0 to 3)."""
    one = constant(1)
    routines = locks[Ring.ROW]

    select_nearest_even(memory, skeleton.state_address)
    ops.call(RESET, [memory])
    forever = scf.WhileOp([], [])
    with ir.InsertionPoint(forever.before.blocks.append()):
        scf.condition(arith.constant(ir.IntegerType.get_signless(1), 1), [])
    with ir.InsertionPoint(forever.after.blocks.append()):
        ops.use_lock(routines.acquire, LockAction.ACQUIRE, one)
        ops.call(FETCH, [memory])
        ops.use_lock(routines.release, LockAction.RELEASE, one)
        routine = scf.WhileOp([], [])
        with ir.InsertionPoint(routine.before.blocks.append()):
            requests = ops.call(RESUME, [memory, constant(column), constant(row)], [_i32()]).result
            _serve(requests, locks, one)
            scf.condition(_compare("slt", requests, isa.END), [])
        with ir.InsertionPoint(routine.after.blocks.append()):
            scf.yield_([])
        scf.yield_([])


def _serve(requests: ir.Value, locks: Sequence[RingLocks], one: ir.Value) -> None:
    """Releases, then acquires. Strips turn the row ring alone, so that takes fewest branches."""
    row = Ring.ROW
    others = [ring for ring in Ring if ring != row]

    def release(ring: int) -> None:
        with _if_any(requests, isa.RELEASE << ring):
            ops.use_lock(locks[ring].release, LockAction.RELEASE, one)

    def acquire(ring: int) -> None:
        with _if_any(requests, isa.ACQUIRE << ring):
            ops.use_lock(locks[ring].acquire, LockAction.ACQUIRE, one)

    release(row)
    with _if_any(requests, sum((isa.RELEASE | isa.ACQUIRE) << ring for ring in others)):
        for serve, ring in product((release, acquire), others):
            serve(ring)
    acquire(row)


@contextmanager
def _if_any(requests: ir.Value, bits: int) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(_has(requests, bits)).then_block):
        yield
        scf.yield_([])


def select_nearest_even(memory: ir.Value, address: int = 0) -> None:
    """Has mlir-aie set nearest-even rounding, which it does for a core with a bf16 product in it.

    The product depends on a byte that was just cleared. MLIR does not see through that, so the
    mode is set, and LLVM does, so the product takes no program memory.
    """
    byte, start = ir.IntegerType.get_signless(8), _index(address)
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
    """The core's buffer, by words and by fields."""

    def __init__(self, memory: ir.Value, skeleton: Skeleton) -> None:
        self.bytes, self.skeleton = memory, skeleton
        # The state, in words from the start of the buffer.
        self.registers = skeleton.state_address // WORD
        self.next_slots = self.registers + isa.REGISTERS  # For each ring, its next slot's address.
        self.position = self.next_slots + len(Ring)  # The address of the next instruction.
        self.words = self._view(WORD, memory.type.shape[0] // WORD, _index(0))

    def _view(self, size: int, count: int, start: ir.Value) -> ir.Value:
        kind = ir.MemRefType.get([count], ir.IntegerType.get_signless(8 * size))
        return memref.view(kind, self.bytes, start, [])

    def fields(self, address: ir.Value, count: int) -> list[ir.Value]:
        view = self._view(FIELD_BYTES, count, _index(0, address))
        return [arith.extui(_i32(), memref.load(view, [_index(n)])) for n in range(count)]

    def word(self, offset: int, base: ir.Value | None = None) -> ir.Value:
        return memref.load(self.words, [_index(offset, base)])

    def set_word(self, value: ir.Value, offset: int, base: ir.Value | None = None) -> None:
        memref.store(value, self.words, [_index(offset, base)])


def _other_slot(memory: _Memory, ring: Ring, address: ir.Value) -> ir.Value:
    return arith.subi(constant(sum(memory.skeleton.slots(ring))), address)


def _take_slots(memory: _Memory, requests: ir.Value) -> None:
    """Points the register of each ring that is acquired at its next slot, without a branch."""
    registers = memory.registers + isa.FIRST_SLOT_REGISTER
    state = [(memory.word(registers + n), memory.word(memory.next_slots + n)) for n in Ring]
    for ring, (held, following) in zip(Ring, state, strict=True):
        taken = _has(requests, isa.ACQUIRE << ring)
        memory.set_word(arith.select(taken, following, held), registers + ring)
        memory.set_word(
            arith.select(taken, _other_slot(memory, ring, following), following),
            memory.next_slots + ring,
        )


def _reset(memory: _Memory) -> None:
    # The routine's area is cleared too, since decoding reads past the end of an instruction.
    zeros = ir.DenseElementsAttr.get_splat(ir.VectorType.get([isa.LANES], _i32()), ops.i32(0))
    cleared = arith.constant(zeros.type, zeros)
    for word in scf.for_(
        _index(memory.registers), _index(memory.skeleton.work_address // WORD), _index(isa.LANES)
    ):
        vector.store(cleared, memory.words, [word])
        scf.yield_([])
    for ring, address in enumerate(memory.skeleton.ring_addresses):
        memory.set_word(constant(address), memory.next_slots + ring)
    # The first word of an idle core's result slot reaches DDR, so it should not be unwritten.
    for slot in memory.skeleton.slots(Ring.RESULT):
        memory.set_word(constant(0), slot // WORD)


def _fetch(memory: _Memory) -> None:
    following = memory.next_slots + Ring.ROW
    slot = memory.word(following)
    memory.set_word(_other_slot(memory, Ring.ROW, slot), following)
    (vectors,) = memory.fields(slot, 1)
    size = _index(0, arith.muli(vectors, constant(isa.VECTOR_BYTES)))
    source, kind = (
        _index(0, slot),
        ir.VectorType.get([isa.VECTOR_BYTES], memory.bytes.type.element_type),
    )
    for offset in scf.for_(_index(0), size, _index(isa.VECTOR_BYTES)):
        data = vector.load(kind, memory.bytes, [arith.addi(source, offset)])
        vector.store(data, memory.bytes, [arith.addi(_index(memory.skeleton.code_address), offset)])
        scf.yield_([])
    memory.set_word(constant(memory.skeleton.code_address + FIELD_BYTES), memory.position)


def _resume(
    memory: _Memory, column: ir.Value, row: ir.Value, functions: Sequence[TileFunction]
) -> ir.Value:
    """Runs instructions until one has requests, and gives those."""
    loop = scf.WhileOp([_i32(), _i32()], [memory.word(memory.position)])
    with ir.InsertionPoint(block := loop.before.blocks.append(_i32())):
        widest = max([*CONTROL_FIELDS.values(), *(len(f.parameters) for f in functions)])
        instruction = _Instruction(memory, block.arguments[0], widest)
        cases = [partial(instruction.control, opcode, column, row) for opcode in Control]
        cases += [partial(instruction.call, function) for function in functions]
        advance, requests = _switch(instruction.opcode, [_i32(), _i32()], cases)
        position = arith.addi(block.arguments[0], advance)
        scf.condition(_compare("eq", requests, 0), [position, requests])
    with ir.InsertionPoint(block := loop.after.blocks.append(_i32(), _i32())):
        scf.yield_([block.arguments[0]])
    _take_slots(memory, loop.results[1])
    memory.set_word(loop.results[0], memory.position)
    return loop.results[1]


class _Instruction:
    """A decoded instruction. Running it gives the bytes to advance by, and its requests."""

    def __init__(self, memory: _Memory, position: ir.Value, fields: int) -> None:
        self._memory = memory
        self._position = position
        first, named, *self._fields = memory.fields(position, HEAD_FIELDS + fields)
        self.opcode = arith.andi(first, constant((1 << isa.REQUEST_SHIFT) - 1))
        self._requests = arith.shrui(first, constant(isa.REQUEST_SHIFT))
        numbers = [
            arith.andi(arith.shrui(named, constant(REGISTER_BITS * n)), constant(isa.REGISTERS - 1))
            for n in range(REGISTERS_NAMED)
        ]
        self._registers = numbers
        self._values = [memory.word(memory.registers, number) for number in numbers]
        # An argument that is no pointer names register 0, so the first ones can all be sums.
        sums = [arith.addi(*pair) for pair in zip(self._fields, self._values, strict=False)]
        self._arguments = sums + self._fields[len(sums) :]

    def call(self, function: TileFunction) -> list[ir.Value]:
        pairs = zip(self._arguments, function.parameters, strict=False)
        arguments = [v if v.type == kind else arith.index_castui(kind, v) for v, kind in pairs]
        ops.call(function.name, [self._memory.bytes, *arguments])
        return [constant(FIELD_BYTES * (HEAD_FIELDS + len(arguments))), self._requests]

    def control(self, opcode: Control, column: ir.Value, row: ir.Value) -> list[ir.Value]:
        advance, requests = (
            constant(FIELD_BYTES * (HEAD_FIELDS + CONTROL_FIELDS[opcode])),
            self._requests,
        )
        match opcode:
            case Control.SET:
                place = arith.addi(
                    arith.muli(self._wide(1), column), arith.muli(self._wide(2), row)
                )
                self._assign(arith.addi(self._wide(0), place))
            case Control.ADD:
                amount = arith.addi(self._wide(0), arith.muli(self._fields[2], row))
                self._assign(arith.addi(self._values[0], amount))
            case Control.REPEAT:
                left = arith.subi(self._values[0], constant(1))
                self._assign(left)
                self._assign(self._arguments[1], 1)
                jumps = _compare("sgt", left, 0)
                target = arith.addi(self._fields[0], constant(self._memory.skeleton.code_address))
                advance = arith.select(jumps, arith.subi(target, self._position), advance)
                releases = arith.andi(requests, constant(isa.RELEASES))
                requests = arith.select(jumps, requests, releases)
        return [advance, requests]

    def _wide(self, argument: int) -> ir.Value:
        low, high = self._fields[2 * argument : 2 * argument + 2]
        return arith.ori(low, arith.shli(high, constant(8 * FIELD_BYTES)))

    def _assign(self, value: ir.Value, number: int = 0) -> None:
        self._memory.set_word(value, self._memory.registers, self._registers[number])


def _switch(
    selector: ir.Value,
    results: list[ir.Type],
    cases: Sequence[Callable[[], list[ir.Value]]],
) -> list[ir.Value]:
    """Runs the case with the selector's number, or the first case if there is none."""
    numbers = ir.DenseI64ArrayAttr.get(list(range(1, len(cases))))
    operands = [_index(0, selector)]
    op = ir.Operation.create(
        "scf.index_switch", results, operands, {"cases": numbers}, regions=len(cases)
    )
    for region, case in zip(op.regions, cases, strict=True):  # The default region is the first.
        with ir.InsertionPoint(region.blocks.append()):
            scf.yield_(case())
    return list(op.results)


@contextmanager
def _function(
    name: str, size: int, parameters: Sequence[ir.Type] = (), results: Sequence[ir.Type] = ()
) -> Iterator[list[ir.Value]]:
    memory = ir.MemRefType.get([size], ir.IntegerType.get_signless(8))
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


def _has(requests: ir.Value, bits: int) -> ir.Value:
    return _compare("ne", arith.andi(requests, constant(bits)), 0)


def _compare(predicate: str, value: ir.Value, number: int) -> ir.Value:
    return arith.cmpi(getattr(arith.CmpIPredicate, predicate), value, constant(number))
