"""The core level as plain data: what the sequencer does for one tile. `isa` gives its encoding."""

from dataclasses import dataclass
from typing import NamedTuple

from npuc.dialect import isa
from npuc.dialect.dtypes import DType
from npuc.dialect.skeleton import Ring

# Registers with fixed uses. Those from FIRST_FREE on follow loops.
SLAB_COUNTER, ROUND_COUNTER, FIRST_FREE = 4, 5, 6
TURN_COUNTER = isa.REGISTERS - 1


def slot_register(ring: Ring) -> int:
    """It holds the address of the ring's slot that the core has."""
    return isa.FIRST_SLOT_REGISTER + ring


class Pointer(NamedTuple):
    """An address in a core: a constant plus a register."""

    address: int
    register: int = 0

    def moved(self, offset: int) -> "Pointer":
        return Pointer(self.address + offset, self.register)


class Immediate(NamedTuple):
    """A step's integer argument, as a lane of this type."""

    argument: int
    dtype: DType


@dataclass(frozen=True, slots=True)
class Call:
    """Of a tile function. The linker puts the value of `scalar` in the last two arguments."""

    function: str
    arguments: tuple[Pointer | int, ...]
    scalar: Immediate | None = None


@dataclass(frozen=True, slots=True)
class SetRegister:
    """To `value`, plus so much for each column and each row of the core's place."""

    register: int
    value: int
    per_column: int = 0
    per_row: int = 0


@dataclass(frozen=True, slots=True)
class AddToRegister:
    register: int
    value: int
    per_row: int = 0


@dataclass(frozen=True, slots=True)
class Acquire:
    """Waits for the ring's next slot."""

    ring: Ring


@dataclass(frozen=True, slots=True)
class Release:
    ring: Ring


@dataclass(frozen=True, slots=True)
class Repeat:
    """Runs `body` `times` times, counting in `register`."""

    register: int
    times: int
    body: tuple["Instruction", ...]


Instruction = Call | SetRegister | AddToRegister | Acquire | Release | Repeat
Code = list[Instruction]


class Counter(NamedTuple):
    """A register that holds the slab's number times `stride`."""

    register: int
    stride: int


class Position(NamedTuple):
    """A register that holds the first index of the core's tile along a parallel loop."""

    register: int
    loop: int


class Segment(NamedTuple):
    """Code, and the transfers that each run of it takes or gives, in order.

    A wave may end between two segments, or between two runs of one: cores keep their state. A
    segment with a `size` runs for `count` slabs from `first` on, which have so many valid elements,
    and its code spans `turns` of them.
    """

    code: tuple[Instruction, ...]
    transfers: tuple[int, ...] = ()
    size: int = 0
    first: int = 0
    count: int = 1  # type: ignore[assignment]
    turns: int = 1
    counters: tuple[Counter, ...] = ()


class TileCode(NamedTuple):
    """All that a core does for one tile of the parallel loops."""

    segments: tuple[Segment, ...]
    positions: tuple[Position, ...] = ()
    work_bytes: int = 0  # How much of the work area it uses.
