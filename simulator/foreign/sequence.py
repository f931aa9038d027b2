"""Evaluates an `aie.runtime_sequence` into the instruction stream that aiecc would make of it."""

import math
import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

from npuc.dialect.generic.tree import Block, Operation, Type, Value
from npuc.dialect.target import MAX_STREAM_BYTES, MEMTILE_ROW, SHIM_ROW, WORD, Direction, Tile
from npuc.simulator.chains import descriptor_parts, place_in
from npuc.simulator.design import Buffer, Design, Lock, Port
from npuc.simulator.errors import DesignError
from npuc.simulator.foreign.records import Records, address_in, control_address, descriptor_address
from npuc.simulator.registers import CORE_CONTROL, LAYOUTS, LOCK_PITCH, Field, pack_descriptor
from npuc.simulator.transfers import Transfer, mixed

_MAX_EXPRESSIONS = 10**7

_ARITHMETIC: dict[str, Callable[..., int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
    "arith.divsi": lambda a, b: math.trunc(Fraction(a, b)),
    "arith.remsi": lambda a, b: a - b * math.trunc(Fraction(a, b)),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.shli": operator.lshift,
    "arith.shrui": operator.rshift,
    "arith.minsi": min,
    "arith.maxsi": max,
    "arith.select": lambda chosen, a, b: a if chosen else b,
    **dict.fromkeys(("arith.index_cast", "arith.extsi", "arith.extui", "arith.trunci"), int),
}
_PREDICATES = (operator.eq, operator.ne, *[operator.lt, operator.le, operator.gt, operator.ge] * 2)
_FIRST_UNSIGNED_PREDICATE = 6

# The attributes of `aiex.npu.writebd` that are fields as they stand.
_RAW_FIELDS = {
    "buffer_length": Field.LENGTH,
    "enable_packet": Field.PACKET_ENABLE,
    "packet_id": Field.PACKET_ID,
    "packet_type": Field.PACKET_TYPE,
    "d0_size": Field.WRAP0,
    "d1_size": Field.WRAP1,
    **{f"d{axis}_stride": Field(Field.STRIDE0 + axis) for axis in range(3)},
    **{f"d{axis}_zero_before": Field(Field.BEFORE0 + axis) for axis in range(3)},
    **{f"d{axis}_zero_after": Field(Field.AFTER0 + axis) for axis in range(3)},
    "iteration_current": Field.ITERATION_CURRENT,
    "iteration_size": Field.ITERATION_WRAP,
    "iteration_stride": Field.ITERATION_STRIDE,
    "next_bd": Field.NEXT,
    "use_next_bd": Field.USE_NEXT,
    "valid_bd": Field.VALID,
    "lock_rel_val": Field.RELEASE_VALUE,
    "lock_rel_id": Field.RELEASE_ID,
    "lock_acq_enable": Field.ACQUIRE_ENABLE,
    "lock_acq_val": Field.ACQUIRE_VALUE,
    "lock_acq_id": Field.ACQUIRE_ID,
}


class _Host(NamedTuple):
    """A place in one of the call's buffers."""

    buffer: int
    offset: int


class _Task(NamedTuple):
    port: Port
    descriptors: list[int]
    runs: int
    token: bool


@dataclass(frozen=True)
class Stream:
    instructions: bytes
    offsets: Sequence[int] = ()  # Where the commands of each op start,
    lines: Sequence[int] = ()  # and that op's line.

    def line_at(self, offset: int) -> int | None:
        position = bisect_right(self.offsets, offset)
        return self.lines[position - 1] if position and offset < len(self.instructions) else None


def assemble(
    designs: Sequence[Design], design: Design, sequence: Operation, scalars: Sequence[int]
) -> Stream:
    """`scalars` are the values of the arguments that are no memrefs."""
    assembler, numbers, buffers = _Assembler(designs, design), iter(scalars), iter(range(2**16))
    arguments = (
        [
            _Host(next(buffers), 0) if value.type.kind == "memref" else next(numbers)
            for value in sequence.regions[0][0].arguments
        ]
        if sequence.regions[0]
        else []
    )
    for block in sequence.regions[0][:1]:
        assembler.run(block, arguments)
    instructions = assembler.records.finish(design.target, design.columns)
    return Stream(instructions, assembler.offsets, assembler.lines)


def _wrapped(number: Any, type_: Type, signed: bool = True) -> Any:
    """An integer as its type holds it. `arith.select` may also give a place in a buffer."""
    if not isinstance(number, int):
        return number
    half = 1 << type_.bits - 1 if signed else 0
    return (number + half) % (1 << type_.bits) - half


def _read_as(op: Operation, operands: Sequence[Any], signed: bool) -> list[Any]:
    return [_wrapped(n, value.type, signed) for n, value in zip(operands, op.operands, strict=True)]


class _Assembler:
    """An op `aiex.npu.x` or `aiex.x` is the method `on_x`, which gives the op's results."""

    def __init__(self, designs: Sequence[Design], design: Design) -> None:
        self.designs, self.design = designs, design
        self.records = Records()
        self.values: dict[Value, Any] = {}
        self.taken: dict[Tile, set[int]] = defaultdict(set)
        self.offsets: list[int] = []
        self.lines: list[int] = []
        self.steps = 0

    def value(self, value: Value) -> Any:
        for known in (self.values, self.design.tiles, self.design.resources):
            if value in known:
                return known[value]
        if value.constant is None:
            raise ValueError("an operand has no value")
        return value.constant

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        for op in block.operations:
            self.steps += 1
            if self.steps > _MAX_EXPRESSIONS or self.records.offset > MAX_STREAM_BYTES:
                raise DesignError("the runtime sequence is too long for one stream", op.line)
            if op.name in ("scf.yield", "aie.end"):
                return [self.value(operand) for operand in op.operands]
            if op.name == "arith.constant":
                continue
            self.offsets.append(self.records.offset)
            self.lines.append(op.line)
            try:
                results = self.evaluate(op, [self.value(operand) for operand in op.operands])
            except ValueError as error:
                raise DesignError(f"{op.name}: {error}", op.line) from None
            except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
                raise DesignError(f"{op.name} is malformed ({error!r})", op.line) from None
            self.values.update(zip(op.results, results or [], strict=True))
        return []

    def evaluate(self, op: Operation, operands: list[Any]) -> list[Any] | None:
        if op.name in _ARITHMETIC:
            values = _read_as(op, operands, signed=not op.name.endswith("ui"))
            return [_wrapped(_ARITHMETIC[op.name](*values), op.result.type)]
        method = getattr(self, f"on_{op.name.rpartition('.')[2]}", None)
        if method is None:
            raise DesignError(f"the simulator does not support {op.name} in a sequence", op.line)
        results: list[Any] | None = method(op, *operands)
        return results

    # Control and host addresses

    def on_cmpi(self, op: Operation, left: int, right: int) -> list[int]:
        predicate = op.attributes["predicate"]
        values = _read_as(op, [left, right], signed=predicate < _FIRST_UNSIGNED_PREDICATE)
        return [int(_PREDICATES[predicate](*values))]

    def on_for(self, op: Operation, start: int, stop: int, step: int, *initial: Any) -> list[Any]:
        carried = list(initial)
        for counter in range(start, stop, step):
            carried = self.run(op.regions[0][0], [counter, *carried])
        return carried

    def on_if(self, op: Operation, condition: int) -> list[Any]:
        region = op.regions[0 if condition else 1]
        return self.run(region[0], []) if region else []

    def on_subview(self, op: Operation, source: _Host, *_: int) -> list[_Host]:
        type_ = op.operands[0].type
        offsets = mixed(op.attributes["static_offsets"], op.segments()[1], self.value)
        dense = [math.prod(type_.sizes[axis + 1 :]) for axis in range(len(type_.shape))]
        elements = sum(o * (s or 0) for o, s in zip(offsets, type_.strides or dense, strict=True))
        return [_Host(source.buffer, source.offset + elements * type_.element_bytes)]

    def on_reinterpret_cast(self, op: Operation, source: _Host, *_: int) -> list[_Host]:
        """mlir-aie keeps a subview's offset through this cast."""
        if any(mixed(op.attributes["static_offsets"], op.segments()[1], self.value)):
            raise ValueError("the simulator supports only an offset of 0")
        return [source]

    def on_cast(self, op: Operation, source: _Host) -> list[_Host]:
        return [source]

    def on_get_global(self, op: Operation) -> list[tuple[int, ...]]:
        constant = self.design.globals[op.attributes["name"]].attributes["initial_value"]
        return [tuple(memoryview(constant.to_bytes()).cast("I"))]

    # Other devices

    def load(self, name: str) -> Design:
        number = [design.name for design in self.designs].index(name)
        self.records.load(number + 1)
        return self.designs[number]

    def on_load_pdi(self, op: Operation) -> None:
        self.load(op.attributes["device_ref"])

    def on_configure(self, op: Operation) -> None:
        outer, self.design = self.design, self.load(op.attributes["symbol"])
        for block in op.regions[0]:
            self.run(block, [])
        self.design = outer

    def on_run(self, op: Operation, *arguments: Any) -> None:
        self.taken.clear()
        sequence = self.design.sequences[op.attributes["runtime_sequence_symbol"]]
        self.run(sequence.regions[0][0], arguments)

    # Registers

    def address(self, op: Operation, address: int) -> int:
        get = op.attributes.get
        if name := get("buffer"):
            buffer = {buffer.name: buffer for buffer in self.design.buffers}[name]
            if not 0 <= address * WORD < buffer.type.bytes:
                raise ValueError(f"word {address} lies outside buffer {name}")
            return address_in(buffer.tile, buffer.address + address * WORD)
        if get("column") is None or get("row") is None:
            return address
        return address_in(Tile(op.attributes["column"], op.attributes["row"]), address)

    def on_write32(self, op: Operation, address: int, value: int) -> None:
        self.records.write(self.address(op, address), value)

    def on_maskwrite32(self, op: Operation, address: int, value: int, mask: int) -> None:
        self.records.write(self.address(op, address), value, mask)

    def on_blockwrite(self, op: Operation, words: Sequence[int]) -> None:
        self.records.write_block(self.address(op, op.attributes["address"]), words)

    def on_rtp_write(self, op: Operation, value: int) -> None:
        self.records.write(self.address(op, op.attributes["index"]), value)

    def on_set_lock(self, op: Operation, lock: Lock) -> None:
        offset = LAYOUTS[lock.tile.kind].locks + lock.id * LOCK_PITCH
        self.records.write(address_in(lock.tile, offset), op.attributes["value"])

    def on_address_patch(self, op: Operation, *operands: int) -> None:
        address = operands[0] if len(operands) == 2 else op.attributes["addr"]
        self.records.patch(address, op.attributes["arg_idx"], operands[-1])

    def on_writebd(self, op: Operation) -> None:
        attributes = op.attributes
        tile = Tile(attributes["column"], attributes["row"])
        if attributes.get("out_of_order_id"):
            raise ValueError("the simulator does not support out-of-order completion")
        layout, offset = LAYOUTS[tile.kind], attributes["buffer_offset"]
        values = {field: attributes[name] for name, field in _RAW_FIELDS.items()}
        values[Field.ADDRESS] = offset if tile.row == MEMTILE_ROW else offset // WORD
        words = [0] * layout.descriptor_words
        for field, (word, high, low) in layout.fields.items():
            words[word] |= values.get(field, 0) % (1 << high - low + 1) << low
        self.records.write_block(descriptor_address(tile, attributes["bd_id"]), words)

    def on_push_queue(self, op: Operation, repeats: int, descriptor: int) -> None:
        get = op.attributes.__getitem__
        port = Port(Tile(get("column"), get("row")), Direction(get("direction")), get("channel"))
        self.records.push(port, descriptor, repeats + 1, get("issue_token"))

    def on_sync(self, op: Operation, column: int, row: int, direction: int, *rest: int) -> None:
        self.records.sync(Port(Tile(column, row), Direction(direction), rest[0]), *rest[1:])

    def on_core_reset(self, op: Operation, tile: Tile) -> None:
        self.records.pulse_reset(address_in(tile, CORE_CONTROL))

    def on_dma_channel_reset(self, op: Operation, tile: Tile) -> None:
        port = Port(tile, Direction(op.attributes["direction"]), op.attributes["channel"])
        self.records.pulse_reset(control_address(port))

    def on_preempt(self, op: Operation) -> None:
        """Nothing else wants the simulated array."""

    # Transfers

    def write_descriptor(
        self, port: Port, number: int, transfer: Transfer, memory: _Host | Buffer, **parts: Any
    ) -> None:
        tile = port.tile
        descriptor = replace(transfer.for_task().descriptor(tile.kind), **parts)
        if isinstance(memory, _Host) != (tile.row == SHIM_ROW):
            raise ValueError(f"{tile} cannot reach that memory")
        if isinstance(memory, Buffer):
            descriptor = place_in(memory, tile, transfer, descriptor)
        place = descriptor_address(tile, number)
        self.records.write_block(place, pack_descriptor(descriptor, tile.kind))
        if isinstance(memory, _Host):
            self.records.patch(
                place + WORD, memory.buffer, memory.offset + descriptor.address * WORD
            )

    def on_dma_memcpy_nd(self, op: Operation, memory: _Host, *_: int) -> None:
        get = op.attributes.get
        port, packet = self.design.allocations[op.attributes["metadata"]]
        offsets, sizes, strides = (
            mixed(op.attributes[f"static_{name}"], dynamic, self.value)
            for name, dynamic in zip(
                ("offsets", "sizes", "strides"), op.segments()[1:], strict=True
            )
        )
        if any(get(f"d{axis}_zero_{side}") for axis in range(3) for side in ("before", "after")):
            raise ValueError("a shim cannot pad")
        start, dimensions = (
            sum(map(operator.mul, offsets, strides)),
            list(zip(sizes, strides, strict=True)),
        )
        transfer = Transfer(op, op.operands[0].type, start, math.prod(sizes[1:]), dimensions)
        parts = {"packet": packet} if packet and not get("packet") else {}
        self.write_descriptor(port, op.attributes["id"], transfer, memory, **parts)
        token = get("issue_token", False) or port.direction == Direction.S2MM
        self.records.push(port, op.attributes["id"], sizes[0], token)

    def on_dma_wait(self, op: Operation) -> None:
        self.records.sync(self.design.allocations[op.attributes["symbol"]][0])

    def on_dma_configure_task(self, op: Operation, tile: Tile, *_: int) -> list[_Task]:
        port = Port(tile, Direction(op.attributes["direction"]), op.attributes["channel"])
        repeats, chosen = op.segments()[1:]
        if chosen:
            raise ValueError("the simulator does not support pools of descriptors")
        packet = op.attributes.get("packet")
        return [self.task(op, port, repeats, packet and (packet["pkt_id"], packet["pkt_type"]))]

    def on_dma_configure_task_for(self, op: Operation, *_: int) -> list[_Task]:
        port, packet = self.design.allocations[op.attributes["alloc"]]
        return [self.task(op, port, op.operands, packet)]

    def task(self, op: Operation, port: Port, repeats: list[Value], packet: Any) -> _Task:
        """Like aiecc, this takes the lowest free ids, whatever the tile's static chains use."""
        transfers = {
            block: inner
            for block in op.regions[0]
            for inner in block.operations
            if inner.name == "aie.dma_bd"
        }
        taken = self.taken[port.tile]
        ids = {
            block: bd.attributes["bd_id"]
            for block, bd in transfers.items()
            if "bd_id" in bd.attributes
        }
        taken.update(ids.values())
        for block in transfers:
            taken.add(ids.setdefault(block, min(set(range(len(taken) + 1)) - taken)))
        for block, bd in transfers.items():
            self.run(
                Block([], [inner for inner in block.operations if inner.name.startswith("arith.")]),
                [],
            )
            parts = descriptor_parts(self.design, port.tile, block, self.value)
            if packet and "packet" not in bd.attributes:
                parts.setdefault("packet", packet)
            following = next(
                (ids[after] for after in block.operations[-1].successors if after in ids), None
            )
            transfer, memory = Transfer.of(bd, self.value), self.value(bd.operands[0])
            self.write_descriptor(port, ids[block], transfer, memory, next=following, **parts)
        runs = 1 + (self.value(repeats[0]) if repeats else op.attributes.get("repeat_count", 0))
        return _Task(
            port, [ids[block] for block in transfers], runs, op.attributes.get("issue_token", False)
        )

    def on_dma_start_task(self, op: Operation, task: _Task) -> None:
        self.records.push(task.port, task.descriptors[0], task.runs, task.token)

    def on_dma_await_task(self, op: Operation, task: _Task) -> None:
        self.records.sync(task.port)
        self.on_dma_free_task(op, task)

    def on_dma_free_task(self, op: Operation, task: _Task) -> None:
        self.taken[task.port.tile].difference_update(task.descriptors)
