"""Memrefs and their accesses. Each access is checked, and stamped for the race finder.

An address counts bytes from the start of the core's own memory. Bounds are those of the buffer
that a view was cut from, since that is what the hardware would overrun.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from npuc.dialect.generic.tree import DYNAMIC, Operation, Type, Value, parse_type
from npuc.dialect.rounding import ceil_div, round_up
from npuc.dialect.target import WORD
from npuc.simulator.cores import lanes
from npuc.simulator.cores.emitter import STACK_ALIGNMENT, Emitter, Lowerings, llvm_type, unsupported
from npuc.simulator.cores.grouping import ACCESSES, LOADS, STORES, accessed
from npuc.simulator.engine.state import (
    GRANULE,
    GRANULE_READS,
    GRANULE_WRITES,
    PAGE,
    PAGE_TOUCHES,
    WORD_READS,
    WORD_WRITES,
    Fault,
)
from npuc.simulator.native.primitives import I8, I32, I64

LOWERINGS = Lowerings()


class MemRef(NamedTuple):
    address: Any
    low: Any
    high: Any
    sizes: Sequence[Any]
    strides: Sequence[Any]  # In elements.
    base: Any  # Where `reinterpret_cast` counts from. A view moves it, and a subview does not.

    def packed(self, builder: Any) -> Any:
        parts = [self.address, self.low, self.high, *self.sizes, *self.strides, self.base]
        result = ir.ArrayType(I64, len(parts))(None)
        for position, part in enumerate(parts):
            result = builder.insert_value(result, part, position)
        return result


def _dense_strides(builder: Any, sizes: Sequence[Any]) -> list[Any]:
    strides = [I64(1)] * len(sizes)
    for axis in range(len(sizes) - 1, 0, -1):
        strides[axis - 1] = builder.mul(strides[axis], sizes[axis])
    return strides


def whole_buffer(builder: Any, address: Any, type_: Type) -> Any:
    sizes = [I64(size) for size in type_.sizes]
    end = builder.add(address, I64(type_.bytes))
    strides = _dense_strides(builder, sizes)
    return MemRef(address, address, end, sizes, strides, address).packed(builder)


def unpack(e: Emitter, value: Value) -> MemRef:
    """The memref's parts, as constants wherever its type fixes them."""
    packed, type_, rank = e.value(value), value.type, len(value.type.shape)

    def part(position: int, static: int | None = None) -> Any:
        return e.builder.extract_value(packed, position) if static is None else I64(static)

    sizes = [part(3 + axis, size) for axis, size in enumerate(type_.shape)]
    if type_.strides is None:
        strides = _dense_strides(e.builder, sizes)
    else:
        strides = [part(3 + rank + axis, stride) for axis, stride in enumerate(type_.strides)]
    return MemRef(part(0), part(1), part(2), sizes, strides, part(3 + 2 * rank))


def _offset(e: Emitter, memref: MemRef, indices: Sequence[Any], element_bytes: int) -> Any:
    b, address = e.builder, memref.address
    for index, stride in zip(indices, memref.strides, strict=True):
        address = b.add(address, b.mul(b.mul(index, stride), I64(element_bytes)))
    return address


def alignment_of(type_: Type, vector_alignment: int) -> int:
    """What an access of this type needs. The hardware drops the low bits of the address."""
    return math.gcd(type_.bytes, vector_alignment)


def _address(e: Emitter, op: Operation) -> tuple[MemRef, Any]:
    """The memref of a load or a store, and the address that its indices name."""
    value, (source, *rest) = accessed(op)
    type_ = value.type
    rank, inner = len(source.type.shape), len(type_.shape) - 1
    _check_plain(op)
    if type_.bits % 8 and type_.kind == "vector":
        raise unsupported(op, f"an access of {type_}")
    if math.prod(type_.sizes[:-1]) > 1 and (
        source.type.strides is not None or type_.shape[1:] != source.type.shape[-inner:]
    ):
        raise unsupported(op, f"an access of {type_} whose rows are not adjacent")
    memref = unpack(e, source)
    return memref, _offset(e, memref, [e.value(i) for i in rest[:rank]], source.type.element_bytes)


@LOWERINGS.of(ACCESSES)
def _check_run(e: Emitter, run: Operation) -> None:
    members: list[Operation] = run.attributes["members"]
    first, type_ = members[0], accessed(members[0])[0].type
    memref, address = _address(e, first)
    _check(e, members, memref, address, type_, first.name in STORES)
    for number, op in enumerate(members):
        e.checked[op] = e.pointer(e.memory, e.builder.add(address, I64(number * type_.bytes)))


def _check(
    e: Emitter, ops: Sequence[Operation], memref: MemRef, address: Any, type_: Type, writes: bool
) -> None:
    """Checks and stamps one access for each of `ops`, each just after the one before."""
    b, size = e.builder, type_.bytes
    alignment = alignment_of(type_, e.mode.target.vector_alignment)

    def fits(start: Any, count: int) -> Any:
        last = b.sub(memref.high, I64(count * size))
        inside = b.and_(b.icmp_signed(">=", start, memref.low), b.icmp_signed("<=", start, last))
        return b.and_(inside, b.icmp_signed("==", b.and_(start, I64(alignment - 1)), I64(0)))

    if len(ops) == 1:
        e.require(fits(address, 1), ops[0], Fault.CORE_ACCESS, address)
    else:  # On the way to a fault they go one by one, which finds the op.
        slow, passed, failed = e.block(), e.block(), e.block()
        number = e.local(I64, I64(0))
        with b.goto_block(slow):
            position = b.load(number)
            start = b.add(address, b.mul(position, I64(size)))
            b.cbranch(fits(start, 1), passed, failed)
            b.position_at_end(passed)
            _stamp(e, start, size, alignment, writes)
            e.add_to(number, I64(1))
            b.branch(slow)
            b.position_at_end(failed)
            sites = ir.VectorType(I64, len(ops))([e.sites[op] for op in ops])
            e.fail(Fault.CORE_ACCESS, b.extract_element(sites, position), start)
        e.unless(fits(address, len(ops)), slow)
    _stamp(e, address, len(ops) * size, alignment, writes)


def _shifted(e: Emitter, address: Any, unit: int) -> Any:
    return e.builder.ashr(address, I64(unit.bit_length() - 1))


def _put_stamp(e: Emitter, stamp: Any, table: int, index: Any) -> None:
    offset = e.builder.mul(e.builder.add(index, I64(table)), I64(WORD))
    e.builder.store(stamp, e.pointer(e.stamps, offset), align=WORD)


def _stamp(e: Emitter, address: Any, size: int, alignment: int, writes: bool) -> None:
    b = e.builder
    stamp, by_word = b.trunc(b.load(e.stamp), I32), alignment % GRANULE != 0

    def cover(table: int, unit: int, value: Any) -> None:
        count = ceil_div(size, unit)
        _put_stamp(e, lanes.broadcast(b, value, count), table, _shifted(e, address, unit))
        if size + unit - alignment > count * unit:  # It may reach into one more.
            _put_stamp(e, value, table, _shifted(e, b.add(address, I64(size - 1)), unit))

    cover(PAGE_TOUCHES, PAGE, stamp)
    cover(GRANULE_WRITES if writes else GRANULE_READS, GRANULE, b.or_(stamp, I32(int(by_word))))
    if by_word:
        cover(WORD_WRITES if writes else WORD_READS, WORD, stamp)
    if writes and by_word:
        for offset in sorted({*range(0, size, WORD), size - min(alignment, WORD)}):
            _mark_word(e, b.add(address, I64(offset)))
    elif writes:
        bits = e.pointer(e.written, _shifted(e, address, GRANULE))
        b.store(ir.IntType(size // WORD)(-1), bits, align=1)


def _mark_word(e: Emitter, address: Any) -> None:
    b, bits = e.builder, e.pointer(e.written, _shifted(e, address, GRANULE))
    bit = b.shl(I8(1), b.trunc(b.and_(_shifted(e, address, WORD), I64(7)), I8))
    b.store(b.or_(b.load(bits, typ=I8), bit), bits)


def _check_plain(op: Operation) -> None:
    """mlir-aie makes a transfer a plain access, whatever its mask and padding say."""
    if op.name.startswith("vector.transfer"):
        inputs, _, outputs = op.attributes["permutation_map"].partition("->")
        axes = outputs.strip(" ()>")
        if op.segments()[-1] or not inputs.rstrip(" )").endswith(axes):
            raise unsupported(op, f"a masked or permuted {op.name}")


@LOWERINGS.of(*LOADS)
def _load(e: Emitter, op: Operation) -> None:
    e.load(op.result, e.checked[op])


@LOWERINGS.of(*STORES)
def _store(e: Emitter, op: Operation) -> None:
    e.builder.store(e.fresh(op.operands[0]), e.checked[op], align=1)


@LOWERINGS.of("memref.copy")
def _copy(e: Emitter, op: Operation) -> None:
    type_ = op.operands[0].type
    if any(None in v.type.shape or v.type.strides not in (None, (1,)) for v in op.operands):
        raise unsupported(op, "memref.copy of a dynamic or strided memref")
    b, element = e.builder, parse_type(type_.element)
    memrefs = [unpack(e, operand) for operand in op.operands]
    offset, head, inside, after = e.local(I64), e.block(), e.block(), e.block()
    b.store(I64(0), offset)
    e.jump(head)
    b.cbranch(b.icmp_signed("<", b.load(offset), I64(type_.bytes)), inside, after)
    b.position_at_end(inside)
    addresses = [b.add(memref.address, b.load(offset)) for memref in memrefs]
    for memref, address, writes in zip(memrefs, addresses, (False, True), strict=True):
        _check(e, [op], memref, address, element, writes)
    source, target = (e.pointer(e.memory, address) for address in addresses)
    b.store(b.load(source, typ=llvm_type(element), align=1), target, align=1)
    e.add_to(offset, I64(element.bytes))
    e.jump(head, after)


def _sizes(type_: Type, dynamic: Sequence[Any]) -> list[Any]:
    rest = iter(dynamic)
    return [next(rest) if size is None else I64(size) for size in type_.shape]


def _mixed(e: Emitter, static: Sequence[int], dynamic: Sequence[Value]) -> list[Any]:
    rest = iter(dynamic)
    return [e.value(next(rest)) if number == DYNAMIC else I64(number) for number in static]


@LOWERINGS.of("memref.view")
def _view(e: Emitter, op: Operation) -> Any:
    source, (_, shift, *dynamic) = unpack(e, op.operands[0]), e.operands(op)
    sizes = _sizes(op.result.type, dynamic)
    address, strides = e.builder.add(source.address, shift), _dense_strides(e.builder, sizes)
    return MemRef(address, source.low, source.high, sizes, strides, address).packed(e.builder)


@LOWERINGS.of("memref.subview", "memref.reinterpret_cast")
def _subview(e: Emitter, op: Operation) -> Any:
    b, source, type_ = e.builder, unpack(e, op.operands[0]), op.result.type
    offsets, sizes, strides = (
        _mixed(e, op.attributes[f"static_{name}"], dynamic)
        for name, dynamic in zip(("offsets", "sizes", "strides"), op.segments()[1:], strict=True)
    )
    if op.name == "memref.reinterpret_cast":
        address = b.add(source.base, b.mul(offsets[0], I64(type_.element_bytes)))
    else:
        address = _offset(e, source, offsets, type_.element_bytes)
        strides = [b.mul(*pair) for pair in zip(strides, source.strides, strict=True)]
        ones = [axis for axis, size in enumerate(op.attributes["static_sizes"]) if size == 1]
        for axis in reversed(ones[: len(sizes) - len(type_.shape)]):
            del sizes[axis], strides[axis]
    return source._replace(address=address, sizes=sizes, strides=strides).packed(b)


@LOWERINGS.of("memref.collapse_shape", "memref.expand_shape")
def _reshape(e: Emitter, op: Operation) -> Any:
    source, type_ = unpack(e, op.operands[0]), op.result.type
    if None in type_.shape or None in (type_.strides or ()):
        raise unsupported(op, f"{op.name} to {type_}")
    sizes = _sizes(type_, [])
    strides = [I64(s) for s in type_.strides] if type_.strides else _dense_strides(e.builder, sizes)
    return source._replace(sizes=sizes, strides=strides).packed(e.builder)


@LOWERINGS.of("memref.cast", "memref.assume_alignment", "memref.memory_space_cast")
def _cast(e: Emitter, op: Operation) -> Any:
    return e.value(op.operands[0]) if op.results else None


@LOWERINGS.of("memref.dim")
def _dim(e: Emitter, op: Operation) -> Any:
    return unpack(e, op.operands[0]).sizes[e.constant(op, 1)]


@LOWERINGS.of("memref.alloca")
def _allocate(e: Emitter, op: Operation) -> Any:
    if op.operands:
        raise unsupported(op, "memref.alloca of a run-time size")
    b, type_ = e.builder, op.result.type
    address = b.add(e.stack, I64(e.stack_bytes))
    e.stack_bytes += round_up(type_.bytes, STACK_ALIGNMENT)
    end = b.add(address, I64(type_.bytes))
    fits = b.icmp_signed("<=", end, b.load(e.field("stack_limit"), typ=I64))
    e.require(fits, op, Fault.CORE_STACK, end)
    return whole_buffer(b, address, type_)
