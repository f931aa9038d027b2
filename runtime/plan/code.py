"""Routines as lists of instructions, and their assembly into the bytes that a core reads."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from npuc.dialect.isa import FIRST_FUNCTION, VECTOR_BYTES, Control, family_of, plain
from npuc.dialect.skeleton import RINGS, Ring
from npuc.runtime.plan.views import ceil_div

FIELD_BYTES = 2

# Registers with fixed uses. Those from FIRST_FREE on follow loops.
SLOT_REGISTERS = {ring: 1 + number for number, ring in enumerate(RINGS)}
STEP_COUNTER, ROUND_COUNTER, FIRST_FREE = 4, 5, 6


class Pointer(NamedTuple):
    """An address in a core: a constant plus a register."""

    address: int
    register: int = 0

    def moved(self, offset: int) -> "Pointer":
        return Pointer(self.address + offset, self.register)


class Instruction(NamedTuple):
    """`scalar` names the step's argument whose value a launch puts in the last two fields."""

    operation: Control | str
    registers: tuple[int, ...]
    fields: tuple[int, ...]
    scalar: int | None = None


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


def add_to_register(register: int, value: int) -> Instruction:
    return Instruction(Control.ADD, (register,), halves(value))


def acquire(ring: Ring, per_row: int = 0) -> Instruction:
    return Instruction(Control.ACQUIRE, (SLOT_REGISTERS[ring],), (RINGS.index(ring), per_row))


def release(ring: Ring) -> Instruction:
    return Instruction(Control.RELEASE, (), (RINGS.index(ring),))


def code_bytes(code: Sequence[Instruction | Repeat]) -> int:
    """An upper bound on the assembled size."""
    loop = code_bytes_of(set_register(0, 0)) + 3 * FIELD_BYTES
    return sum(
        loop + code_bytes(item.body) if isinstance(item, Repeat) else code_bytes_of(item)
        for item in code
    )


def code_bytes_of(instruction: Instruction) -> int:
    return FIELD_BYTES * (2 + len(instruction.fields))


class Assembler:
    """Lays out one wave's routine for a configuration with these tile functions."""

    def __init__(self, functions: Sequence[str]) -> None:
        self._opcodes = {plain(name)[0]: FIRST_FUNCTION + i for i, name in enumerate(functions)}
        self._fields = [0]
        self.scalars: list[tuple[int, int]] = []  # (byte offset of a 32-bit value, argument)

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
                self._add(set_register(item.register, item.times))
                start = self.position
                self.add(item.body)
                self._add(Instruction(Control.REPEAT, (item.register,), (start,)))

    def branch_from_column(self, column: int) -> int:
        """Starts a jump that the cores of this column and beyond take. `land` ends it."""
        self._add(set_register(STEP_COUNTER, 2 - column, per_column=1))
        self._add(Instruction(Control.REPEAT, (STEP_COUNTER,), (0,)))
        return len(self._fields) - 1

    def land(self, branch: int) -> None:
        self._fields[branch] = self.position

    def end(self) -> None:
        self._add(Instruction(Control.END, (), ()))

    def finish(self) -> bytes:
        self._fields[0] = ceil_div(self.position, VECTOR_BYTES)
        fields = self._fields + [0] * (len(self._fields) % 2)
        return struct.pack(f"<{len(fields)}H", *fields)

    def _add(self, instruction: Instruction) -> None:
        operation = instruction.operation
        opcode = self._opcodes[operation] if isinstance(operation, str) else int(operation)
        registers = sum(register << 4 * i for i, register in enumerate(instruction.registers))
        self._fields += (opcode, registers, *instruction.fields)
        if instruction.scalar is not None:
            self.scalars.append((self.position - 2 * FIELD_BYTES, instruction.scalar))
