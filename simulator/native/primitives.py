"""What native code can do beyond loads, stores and integer arithmetic.

Each primitive is written as the LLVM IR that a call of it becomes. All values are 64-bit integers.
"""

import platform
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()
MERGE_WORDS = 32
SCAN_WORDS = 8


class Primitive:
    def __init__(self, emit: Callable[..., Any]) -> None:
        self.emit = emit
        self.__doc__ = emit.__doc__

    def __call__(self, *arguments: object) -> int:
        raise TypeError("a primitive runs only in native code")


def call_named(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """Calls an LLVM intrinsic or an external function, and declares it on its first use."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def _words(builder: Any, address: Any, count: int) -> Any:
    return builder.load(builder.inttoptr(address, POINTER), typ=ir.VectorType(I32, count), align=4)


@Primitive
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    pointers = [builder.inttoptr(address, POINTER) for address in (target, source)]
    call_named(builder, "llvm.memcpy.p0.p0.i64", VOID, [*pointers, count, I1(0)])


@Primitive
def fill_bytes(builder: Any, target: Any, byte: Any, count: Any) -> None:
    arguments = [builder.inttoptr(target, POINTER), builder.trunc(byte, I8), count, I1(0)]
    call_named(builder, "llvm.memset.p0.i64", VOID, arguments)


@Primitive
def merge_words(builder: Any, target: Any, first: Any, second: Any, count: Any) -> None:
    """Stores the larger of each of a constant number of pairs of unsigned words."""
    pair = [_words(builder, address, count.constant) for address in (first, second)]
    larger = call_named(builder, f"llvm.umax.v{count.constant}i32", pair[0].type, pair)
    builder.store(larger, builder.inttoptr(target, POINTER), align=4)


@Primitive
def words_above(builder: Any, words: Any, limit: Any) -> Any:
    """A bit for each of SCAN_WORDS words, all below 2^31, that is above `limit`."""
    values = _words(builder, words, SCAN_WORDS)
    single = builder.insert_element(values, builder.trunc(limit, I32), I32(0))
    limits = builder.shuffle_vector(single, single, values.type([0] * SCAN_WORDS))
    above = builder.icmp_signed(">", values, limits)
    return builder.zext(builder.bitcast(above, ir.IntType(SCAN_WORDS)), I64)


@Primitive
def call_address(builder: Any, function: Any, *arguments: Any) -> Any:
    """Calls the C function at an address."""
    signature = ir.FunctionType(I64, [I64] * len(arguments))
    return builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)


# The bits of the host's floating-point control register that flush subnormal inputs and results.
_ARM = platform.machine().lower() in ("aarch64", "arm64")
FLUSH_SUBNORMALS = 1 << 24 if _ARM else 0x8040


@Primitive
def float_control(builder: Any) -> Any:
    if _ARM:
        return call_named(builder, "llvm.aarch64.get.fpcr", I64, [])
    cell = builder.alloca(I32)
    call_named(builder, "llvm.x86.sse.stmxcsr", VOID, [cell])
    return builder.zext(builder.load(cell), I64)


@Primitive
def set_float_control(builder: Any, value: Any) -> None:
    if _ARM:
        call_named(builder, "llvm.aarch64.set.fpcr", VOID, [value])
        return
    cell = builder.alloca(I32)
    builder.store(builder.trunc(value, I32), cell)
    call_named(builder, "llvm.x86.sse.ldmxcsr", VOID, [cell])
