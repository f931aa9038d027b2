"""A core's instruction word and register files, as Peano's listings show them."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache

from npuc.dialect.rounding import ceil_div

# The slots of a bundle: two loads, a store, a scalar op, a move and a vector op. Shuffles and
# integer vector ops take the move slot, and the way out of an accumulator takes the store slot.
A, B, S, X, M, V = (1 << n for n in range(6))
SLOT_BITS = {A: 20, B: 17, S: 20, X: 20, M: 22, V: 26}
LONG = X | M  # A 32-bit immediate takes both.

LOAD_LATENCY = 7
FLOAT_LATENCY, INTEGER_LATENCY = 6, 5  # Of the multiplier and the adder.
MOVE_LATENCY = 2  # One less from a move to a move.
BLOCK_FLOAT_LATENCY = 4
HARDWARE_LOOP_BUNDLES, HARDWARE_LOOP_BYTES = 7, 112  # The least from its set-up to its end.
FREE_SCALARS = 20  # Scalars and pointers that a function may use without saving them.
JUMP_CYCLES = 6  # With the five delay slots, which the end of the block fills.
LOCK_CYCLES = 4  # Assumed, as is the next.
EMULATED_CYCLES = 40  # A scalar division or floating-point op, for which there is no hardware.
POINTERS = 6  # Of eight, those that a loop can spend on its addresses.
REGISTER_ARGUMENTS = 8
SAVED_REGISTERS = 10  # The scalars and pointers that a callee keeps. It keeps no vector.


class File(IntEnum):
    SCALAR = 0
    VECTOR = 1
    ACCUMULATOR = 2


@dataclass(eq=False, slots=True)
class Register:
    """A value in one file. `bits` are what it holds, and `room` what it keeps from other values."""

    file: File
    bits: int
    room: int
    remake: tuple["Instruction", ...] = ()  # What brings it back, if it need not be spilled.


@dataclass(eq=False, slots=True)
class Instruction:
    name: str
    slots: tuple[int, ...]  # Any one of these.
    latency: int = 1  # For a store, until a load may see it.
    inputs: list[Register] = field(default_factory=list)
    output: Register | None = None
    late: int = 0  # An accumulator is read so many cycles after the issue.
    memory: object = None  # What it loads from or stores to. Only equal ones may overlap.
    macs: int = 0

    @property
    def stores(self) -> bool:
        return self.memory is not None and self.output is None


@cache
def bundle_bytes(slots: int) -> int:
    if slots == LONG or slots.bit_count() < 2:
        return 2 + 2 * slots.bit_count()
    bits = 7 + sum(width for slot, width in SLOT_BITS.items() if slots & slot)
    return min(16, ceil_div(bits, 16) * 2)
