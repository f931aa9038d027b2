"""Assembles the sequencer's code into the bytes that a core reads. `isa` gives the encoding."""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

from npuc.dialect import isa
from npuc.dialect.core_code import (
    SLAB_COUNTER,
    Acquire,
    AddToRegister,
    Call,
    Code,
    Instruction,
    Pointer,
    Release,
    Repeat,
    SetRegister,
)
from npuc.dialect.isa import (
    FIELD_BYTES,
    FIRST_FUNCTION,
    REGISTER_BITS,
    VECTOR_BYTES,
    Control,
    members,
)
from npuc.dialect.rounding import ceil_div
from npuc.dialect.waves import Scalar
from npuc.passes.schedule.tiling.tiling import DoesNotFit


def halves(value: int) -> tuple[int, int]:
    return value & 0xFFFF, value >> 16 & 0xFFFF


def _request(item: Acquire | Release) -> int:
    return (isa.ACQUIRE if isinstance(item, Acquire) else isa.RELEASE) << item.ring


def _leading(code: Iterable[Instruction], kind: type[Acquire | Release]) -> list[int]:
    """The requests of this kind that the code starts with."""
    run = takewhile(lambda item: isinstance(item, kind), code)
    return [_request(item) for item in run if isinstance(item, kind)]


def ending_with(body: Sequence[Instruction], more: Code) -> tuple[Instruction, ...]:
    """A loop's body with `more` before its last releases, which the jump can then make."""
    end = len(body) - len(_leading(body[::-1], Release))
    return (*body[:end], *more, *body[end:])


def only_requests(code: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """Takes and gives the same slots in the same order, and computes nothing."""
    kept: Code = []
    for item in code:
        if isinstance(item, Acquire | Release):
            kept.append(item)
        elif isinstance(item, Repeat) and (body := only_requests(item.body)):
            kept.append(Repeat(item.register, item.times, body))
    return tuple(kept)


@lru_cache(maxsize=64)
def _opcodes(functions: tuple[str, ...]) -> dict[str, list[int]]:
    """Each plain function's opcode, and its number in a merged one."""
    return {
        member: [opcode, *[variant] * ("+" in name)]
        for opcode, name in enumerate(functions, FIRST_FUNCTION)
        for variant, member in enumerate(members(name))
    }


class Assembler:
    """Lays out one wave's code for a configuration with these tile functions."""

    def __init__(self, functions: tuple[str, ...]) -> None:
        self._opcodes = _opcodes(functions)
        self._fields = [0]
        self._open: int | None = None  # The field of an instruction that can take more requests.
        self.scalars: list[Scalar] = []

    @property
    def position(self) -> int:
        return FIELD_BYTES * len(self._fields)

    def add(self, code: Sequence[Instruction]) -> None:
        for item in code:
            match item:
                case Call():
                    self._call(item)
                case SetRegister():
                    self.set(item)
                case AddToRegister(register, value, per_row):
                    self._emit(Control.ADD, [register], (*halves(value), per_row))
                case Repeat(times=1):
                    self.add(item.body)
                case Repeat():
                    self._loop(item)
                case _:
                    self._ask(_request(item))

    def set(self, item: SetRegister, requests: int = 0) -> int:
        """Gives the byte at which the value lies."""
        fields = (*halves(item.value), *halves(item.per_column), *halves(item.per_row))
        self._emit(Control.SET, [item.register], fields, requests)
        return self.position - FIELD_BYTES * len(fields)

    def branch_from(self, column: int = 0, row: int = 0) -> int:
        """Starts a jump that the cores of this column, or row, and beyond take. `land` ends it."""
        self.set(SetRegister(SLAB_COUNTER, 2 - column - row, int(column > 0), int(row > 0)))
        self._emit(Control.REPEAT, [SLAB_COUNTER], [0, 0])
        return len(self._fields) - 2

    def land(self, branch: int) -> None:
        self._fields[branch], self._open = self.position, None

    def end(self) -> None:
        self._ask(isa.END)

    def finish(self) -> bytes:
        self._fields[0] = ceil_div(self.position, VECTOR_BYTES)
        fields = self._fields + [0] * (len(self._fields) % 2)
        if not 0 <= min(fields) <= max(fields) <= 0xFFFF:
            raise DoesNotFit("an instruction has an argument beyond 16 bits")
        return struct.pack(f"<{len(fields)}H", *fields)

    def _call(self, call: Call) -> None:
        if call.function not in self._opcodes:
            raise DoesNotFit(f"the configuration has no function {call.function}")
        opcode, *variant = self._opcodes[call.function]
        registers = [each.register for each in call.arguments if isinstance(each, Pointer)]
        fields = [each.address if isinstance(each, Pointer) else each for each in call.arguments]
        self._emit(opcode, registers, fields)
        if call.scalar is not None:
            self.scalars.append(Scalar(self.position - 2 * FIELD_BYTES, call.scalar))
        self._fields += variant

    def _loop(self, loop: Repeat) -> None:
        """The jump makes the requests at the body's two ends, and its last addition."""
        if not loop.times:
            return
        first, last = _leading(loop.body, Acquire), _leading(loop.body[::-1], Release)
        self.set(SetRegister(loop.register, loop.times), sum(first))
        start, self._open = self.position, None
        body, step = list(loop.body[len(first) : len(loop.body) - len(last)]), AddToRegister(0, 0)
        match body:
            case [*_, AddToRegister(_, value, 0) as final] if 0 <= value <= 0xFFFF:
                body, step = body[:-1], final
        self.add(body)
        registers = [loop.register, step.register]
        self._emit(Control.REPEAT, registers, [start, step.value], sum(first + last))

    def _ask(self, request: int) -> None:
        """Adds it to the instruction before, where that serves it in the right order.

        A ring is released before it is acquired, and each at most once.
        """
        clashes = request | (request * isa.ACQUIRE if request & isa.RELEASES else 0)
        if self._open is None or self._fields[self._open] & clashes << isa.REQUEST_SHIFT:
            self._emit(Control.PASS, [], [], request)
        else:
            self._fields[self._open] |= request << isa.REQUEST_SHIFT

    def _emit(
        self, opcode: int, registers: Sequence[int], fields: Sequence[int], requests: int = 0
    ) -> None:
        self._open = None if opcode == Control.REPEAT else len(self._fields)
        named = sum(register << REGISTER_BITS * i for i, register in enumerate(registers))
        self._fields += (opcode | requests << isa.REQUEST_SHIFT, named, *fields)
