"""Routines as lists of instructions, and their assembly into the bytes that a core reads."""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from npuc.dialect import isa
from npuc.dialect.dtypes import DType
from npuc.dialect.isa import FIRST_FUNCTION, VECTOR_BYTES, Control, family_of, members
from npuc.dialect.skeleton import RINGS, Ring
from npuc.runtime.plan.trace.views import ceil_div

FIELD_BYTES = 2

# Registers with fixed uses. Those from FIRST_FREE on follow loops.
SLOT_REGISTERS = {ring: isa.FIRST_SLOT_REGISTER + number for number, ring in enumerate(RINGS)}
STEP_COUNTER, ROUND_COUNTER, FIRST_FREE = 4, 5, 6
TURN_COUNTER = isa.REGISTERS - 1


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


class Instruction(NamedTuple):
    """A launch puts the value of `scalar` in the last two fields."""

    operation: Control | str
    registers: tuple[int, ...]
    fields: tuple[int, ...]
    scalar: Immediate | None = None
    requests: int = 0


class Repeat(NamedTuple):
    """Runs `body` `times` times, counting in `register`."""

    register: int
    times: int
    body: Sequence["Instruction | Repeat"]


Code = list[Instruction | Repeat]


def halves(value: int) -> tuple[int, int]:
    return value & 0xFFFF, value >> 16 & 0xFFFF


def call(function: str, *arguments: Pointer | int) -> Instruction:
    assert len(arguments) == len(family_of(function).parameters), function
    registers = tuple(a.register for a in arguments if isinstance(a, Pointer))
    fields = tuple(a.address if isinstance(a, Pointer) else a for a in arguments)
    return Instruction(function, registers, fields)


def set_register(register: int, value: int, per_column: int = 0, per_row: int = 0) -> Instruction:
    fields = (*halves(value), *halves(per_column), *halves(per_row))
    return Instruction(Control.SET, (register,), fields)


def add_to_register(register: int, value: int, per_row: int = 0) -> Instruction:
    return Instruction(Control.ADD, (register,), (*halves(value), per_row))


def acquire(ring: Ring) -> Instruction:
    return _request(isa.ACQUIRE << RINGS.index(ring))


def release(ring: Ring) -> Instruction:
    return _request(isa.RELEASE << RINGS.index(ring))


def _request(bits: int) -> Instruction:
    """The assembler adds it to the instruction before, where it can."""
    return Instruction(Control.PASS, (), (), requests=bits)


def _leading(code: Iterable[Instruction | Repeat], kinds: int) -> list[int]:
    """The requests of these kinds that the code starts with."""
    requests = (item.requests if isinstance(item, Instruction) else 0 for item in code)
    return list(takewhile(lambda bits: bits & kinds, requests))


def ending_with(body: Code, more: Code) -> Code:
    """A loop's body with `more` before its last releases, which the jump can then make."""
    end = len(body) - len(_leading(body[::-1], isa.RELEASES))
    return [*body[:end], *more, *body[end:]]


def only_requests(code: Sequence[Instruction | Repeat]) -> Code:
    """Takes and gives the same slots in the same order, and computes nothing."""
    kept: Code = []
    for item in code:
        if isinstance(item, Instruction):
            kept += [item] * bool(item.requests)
        elif body := only_requests(item.body):
            kept.append(item._replace(body=body))
    return kept


@lru_cache(maxsize=64)
def _opcodes(functions: tuple[str, ...]) -> dict[str, list[int]]:
    """Each plain function's opcode, and its number in a merged one."""
    return {
        member: [opcode, *[variant] * ("+" in name)]
        for opcode, name in enumerate(functions, FIRST_FUNCTION)
        for variant, member in enumerate(members(name))
    }


class Assembler:
    """Lays out one wave's routine for a configuration with these tile functions."""

    def __init__(self, functions: Sequence[str]) -> None:
        self._opcodes = _opcodes(tuple(functions))
        self._fields = [0]
        self._open: int | None = None  # The field of an instruction that can take more requests.
        self.scalars: list[tuple[int, Immediate]] = []  # Each after the byte offset of its lane.

    @property
    def position(self) -> int:
        return FIELD_BYTES * len(self._fields)

    def add(self, code: Sequence[Instruction | Repeat]) -> None:
        for item in code:
            if isinstance(item, Instruction):
                self._add(item)
            elif item.times == 1:
                self.add(item.body)
            elif item.times:
                self._loop(item)

    def _loop(self, loop: Repeat) -> None:
        """The jump makes the requests at the body's two ends, so they cost one call, not two."""
        first, last = _leading(loop.body, isa.ACQUIRES), _leading(loop.body[::-1], isa.RELEASES)
        self._add(set_register(loop.register, loop.times)._replace(requests=sum(first)))
        start, self._open = self.position, None
        self.add(loop.body[len(first) : len(loop.body) - len(last)])
        self._add(
            Instruction(Control.REPEAT, (loop.register,), (start,), requests=sum(first + last))
        )

    def branch_from(self, column: int = 0, row: int = 0) -> int:
        """Starts a jump that the cores of this column, or row, and beyond take. `land` ends it."""
        self._add(set_register(STEP_COUNTER, 2 - column - row, int(column > 0), int(row > 0)))
        self._add(Instruction(Control.REPEAT, (STEP_COUNTER,), (0,)))
        return len(self._fields) - 1

    def land(self, branch: int) -> None:
        self._fields[branch], self._open = self.position, None

    def end(self) -> None:
        self._add(_request(isa.END))

    def finish(self) -> bytes:
        self._fields[0] = ceil_div(self.position, VECTOR_BYTES)
        fields = self._fields + [0] * (len(self._fields) % 2)
        return struct.pack(f"<{len(fields)}H", *fields)

    def _add(self, instruction: Instruction) -> None:
        operation, requests = instruction.operation, instruction.requests << isa.REQUEST_SHIFT
        if operation is Control.PASS and self._open is not None:
            # A ring is released before it is acquired, and each at most once.
            clashes = requests | (
                requests * isa.ACQUIRE if instruction.requests & isa.RELEASES else 0
            )
            if not self._fields[self._open] & clashes:
                self._fields[self._open] |= requests
                return
        self._open = None if operation is Control.REPEAT else len(self._fields)
        opcode, *variant = self._opcodes[operation] if isinstance(operation, str) else [operation]
        registers = sum(register << 4 * i for i, register in enumerate(instruction.registers))
        self._fields += (opcode | requests, registers, *instruction.fields)
        if instruction.scalar is not None:
            self.scalars.append((self.position - 2 * FIELD_BYTES, instruction.scalar))
        self._fields += variant
