"""Builders for mlir-aie's ops. The dialect is not in the wheel, so they are unregistered.

MLIR cannot look a symbol up from inside an unregistered op, so a `func.call` in an `aie.device`
would fail to verify and to parse. In memory such ops therefore go by a *deferred* name. Printing a
design gives them their own names back (see `text`), and the verifier checks their symbols.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from npuc.dialect.mlir import arith, ir
from npuc.dialect.target import FIRST_CORE_ROW, Direction, Target

CALL, GET_GLOBAL = "deferred.call", "deferred.get_global"
# Each deferred name, the op that it stands for, and the attribute that holds the symbol.
DEFERRED = {CALL: ("func.call", "callee"), GET_GLOBAL: ("memref.get_global", "name")}

CALLS = (CALL, "func.call")

DMA_BUNDLE = 1


class LockAction(IntEnum):
    ACQUIRE_EQUAL = 0
    RELEASE = 1
    ACQUIRE = 2  # Waits for at least the amount, and subtracts it.


@dataclass(frozen=True)
class Transfer:
    """A linear static descriptor, and the locks from which it takes 1 and to which it adds 1."""

    buffer: ir.Value
    offset: int
    length: int
    acquire: ir.Value
    release: ir.Value


@dataclass(frozen=True)
class Channel:
    """A DMA channel that runs its transfers in a circle, for ever."""

    direction: Direction
    index: int
    transfers: Sequence[Transfer]


def i32(value: int) -> ir.IntegerAttr:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(32), value)


def constant(value: int) -> ir.Value:
    return arith.constant(ir.IntegerType.get_signless(32), value)


def device(target: Target) -> ir.Operation:
    """An `aie.device` of the whole array, with a block that holds only its terminator."""
    attributes = {"device": i32(target.device_code), "sym_name": ir.StringAttr.get("main")}
    # Left alone, `index` is 64 bits wide, and each address costs a 32-bit core several operations.
    attributes["dlti.dl_spec"] = ir.Attribute.parse("#dlti.dl_spec<index = 32 : i32>")
    op = ir.Operation.create("aie.device", attributes=attributes, regions=1)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        end()
    return op


def inside(op: ir.Operation) -> ir.InsertionPoint:
    """The place before the terminator of the op's one block."""
    operations = op.regions[0].blocks[0].operations
    return ir.InsertionPoint(operations[len(operations) - 1])


def end() -> None:
    ir.Operation.create("aie.end")


def tile(column: int, row: int) -> ir.Value:
    attributes = {"col": i32(column), "row": i32(row)}
    if row >= FIRST_CORE_ROW:  # The default scheme warns about a buffer that spans banks.
        attributes["allocation_scheme"] = ir.StringAttr.get("basic-sequential")
    return ir.Operation.create("aie.tile", [ir.IndexType.get()], attributes=attributes).result


def buffer(owner: ir.Value, name: str, address: int, size: int) -> ir.Value:
    """Bytes at a given address: mlir-aie's allocator keeps too little alignment for npu2."""
    attributes = {"address": i32(address), "sym_name": ir.StringAttr.get(name)}
    kind = ir.MemRefType.get([size], ir.IntegerType.get_signless(8))
    return ir.Operation.create("aie.buffer", [kind], [owner], attributes).result


def lock(owner: ir.Value, number: int, value: int, name: str | None = None) -> ir.Value:
    attributes = {"init": i32(value), "lockID": i32(number)}
    if name is not None:
        attributes["sym_name"] = ir.StringAttr.get(name)
    return ir.Operation.create("aie.lock", [ir.IndexType.get()], [owner], attributes).result


def use_lock(which: ir.Value, action: LockAction, amount: ir.Value) -> None:
    ir.Operation.create("aie.use_lock", [], [which, amount], {"action": i32(action)})


def flow(source: ir.Value, source_channel: int, sink: ir.Value, sink_channel: int) -> None:
    attributes = {
        "source_bundle": i32(DMA_BUNDLE),
        "source_channel": i32(source_channel),
        "dest_bundle": i32(DMA_BUNDLE),
        "dest_channel": i32(sink_channel),
    }
    ir.Operation.create("aie.flow", [], [source, sink], attributes)


def core_dma(owner: ir.Value, channels: Sequence[Channel], name: str = "aie.mem") -> None:
    """The static descriptors of a core tile or, as an `aie.memtile_dma`, of a memtile."""
    region = ir.Operation.create(name, [ir.IndexType.get()], [owner], regions=1).regions[0]
    start = region.blocks.append()
    with ir.InsertionPoint(start):
        one = constant(1)
    for channel in channels:
        blocks = [region.blocks.append() for _ in channel.transfers]
        rest = region.blocks.append()
        attributes = {
            "channel_dir": i32(channel.direction),
            "channel_index": i32(channel.index),
            "repeat_count": i32(0),
        }
        with ir.InsertionPoint(start):
            flag = ir.IntegerType.get_signless(1)
            ir.Operation.create("aie.dma_start", [flag], [], attributes, [blocks[0], rest])
        for number, transfer in enumerate(channel.transfers):
            with ir.InsertionPoint(blocks[number]):
                _descriptor(transfer, one, blocks[(number + 1) % len(blocks)])
        start = rest
    with ir.InsertionPoint(start):
        end()


def _descriptor(transfer: Transfer, one: ir.Value, following: ir.Block) -> None:
    attributes = {
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 0, 0, 0, 0]),
        "static_offset": i32(transfer.offset),
        "static_len": i32(transfer.length),
    }
    use_lock(transfer.acquire, LockAction.ACQUIRE, one)
    ir.Operation.create("aie.dma_bd", [], [transfer.buffer], attributes)
    use_lock(transfer.release, LockAction.RELEASE, one)
    ir.Operation.create("aie.next_bd", successors=[following])


@contextmanager
def core(owner: ir.Value, stack_bytes: int) -> Iterator[None]:
    """What is built inside becomes the program of the tile's core."""
    attributes = {"stack_size": i32(stack_bytes)}
    op = ir.Operation.create("aie.core", [ir.IndexType.get()], [owner], attributes, regions=1)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield
        end()


def call(
    callee: str, operands: Sequence[ir.Value], results: Sequence[ir.Type] = ()
) -> ir.Operation:
    attributes = {"callee": ir.FlatSymbolRefAttr.get(callee)}
    return ir.Operation.create(CALL, list(results), list(operands), attributes)


def walk(root: ir.Operation) -> list[ir.Operation]:
    """`root` and every op inside it, outer ones first."""
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def children(op: ir.Operation) -> list[ir.Operation]:
    """The ops of the first block of the op's first region."""
    return [child.operation for child in op.regions[0].blocks[0].operations]


def symbol(op: ir.Operation, attribute: str = "sym_name") -> str:
    return str(op.attributes[attribute].value)


def defer_symbols(root: ir.Operation) -> None:
    """Gives the ops in `root` that use a symbol their deferred names."""
    _rename(root, {own: (deferred, key) for deferred, (own, key) in DEFERRED.items()})


def restore_symbols(root: ir.Operation) -> None:
    _rename(root, DEFERRED)


def _rename(root: ir.Operation, names: dict[str, tuple[str, str]]) -> None:
    for old in [op for op in walk(root) if op.name in names]:
        name, key = names[old.name]
        new = ir.Operation.create(
            name,
            [result.type for result in old.results],
            list(old.operands),
            {key: old.attributes[key]},
            loc=old.location,
            ip=ir.InsertionPoint(old),
        )
        for before, after in zip(old.results, new.results, strict=True):
            before.replace_all_uses_with(after)
        old.erase()


def producer(value: ir.Value) -> ir.Operation | None:
    """The op that gives the value, unless it is a block's argument."""
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def constant_value(value: ir.Value) -> int | None:
    op = producer(value)
    if op is None or op.name != "arith.constant":
        return None
    number = op.attributes["value"]
    return int(number.value) if isinstance(number, ir.IntegerAttr | ir.BoolAttr) else None
