"""Limits on a kernel's source and on what it unrolls to. All lie well above real use."""

from npuc.dialect.errors import NpuError

MAX_SOURCE_BYTES = 1 << 20  # Of a .npu file.
MAX_NESTING = 200  # Levels of the syntax tree of a .npu file.
MAX_CALL_DEPTH = 32  # Of helpers that call helpers.
MAX_LOOP_DEPTH = 8  # Of run-time loops.
MAX_CARRIED = 32  # Values that one run-time loop carries.
MAX_ITEMS = 1 << 16  # Of a compile-time list or string, or a nest of unrolled loops.
MAX_EXPRESSIONS = 1_000_000  # Expressions evaluated, once everything is unrolled and inlined.
MAX_TENSORS = 50_000  # Tensors computed, likewise.
MAX_INTEGER_BITS = 4096  # Of a compile-time integer.
MAX_ELEMENTS = 1 << 48  # Of a tensor.
MAX_TOP = 1024  # The k of `topk`, whose picks so far stay in a core.


def check_unrolled(expressions: int, tensors: int) -> None:
    if tensors > MAX_TENSORS or expressions > MAX_EXPRESSIONS:
        limit = (
            f"{MAX_TENSORS} tensor operations"
            if tensors > MAX_TENSORS
            else f"{MAX_EXPRESSIONS} expressions"
        )
        raise NpuError(f"the kernel unrolls to more than {limit}; use npu.loop in place of range")
