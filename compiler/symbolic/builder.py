"""The state of the IR being built: scopes, run-time integers as `arith` ops, and checks."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from npuc.compiler.symbolic.captures import Captures
from npuc.compiler.symbolic.integers import (
    Atom,
    Condition,
    Integer,
    Polynomial,
    Term,
    Truth,
    from_terms,
    terms_of,
)
from npuc.compiler.symbolic.solver import Solver
from npuc.dialect import tensors
from npuc.dialect.context import source_location
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import arith, ir
from npuc.dialect.structures import Opaque

_ATOM_OPS = {"floordiv": "floordivsi", "min": "minsi", "max": "maxsi", "select": "select"}


@dataclass(eq=False)
class Scope:
    """The function's body, or the body of a run-time loop."""

    loop: ir.OpView | None = None
    induction: Polynomial | None = None
    step: Integer = 1
    values: dict[object, Any] = field(default_factory=dict)  # What is built, for sharing.
    snapshots: dict[object, ir.Value] = field(default_factory=dict)  # Reads that still hold.
    read: set[object] = field(default_factory=set)  # The storages that it reads.
    stale: bool = False  # Set when the body has to be elaborated again.


@dataclass(frozen=True)
class Text(Opaque):
    """A message with run-time integers in it."""

    pieces: tuple[str | Polynomial, ...]

    @staticmethod
    def format(template: str, *values: object) -> "Text":
        """Fill each `{}`. A tuple is written as a shape."""
        first, *rest = template.split("{}")
        pieces: list[str | Polynomial] = [first]
        for value, after in zip(values, rest, strict=True):
            pieces += [*_pieces(value), after]
        return Text(tuple(pieces))

    def __str__(self) -> str:
        return "".join(map(str, self.pieces))


def _pieces(value: object) -> Sequence[str | Polynomial]:
    if isinstance(value, tuple):
        return Text.format("[" + ", ".join(["{}"] * len(value)) + "]", *value).pieces
    if isinstance(value, Text):
        return value.pieces
    return [value if isinstance(value, Polynomial) else str(value)]


class Builder(Solver):
    """Builds an integer's ops when it is first needed, and shares them while they are in scope."""

    origin: tuple[str, int, str] | None = None  # The file, line and module, if not the kernel's.

    def __init__(self) -> None:
        super().__init__()
        self.scopes = [Scope()]
        self.captures = Captures()
        self.tensor_count = 0
        self._homes: dict[int, tuple[object, Scope]] = {}
        self.accesses: list[Any] = []  # To the kernel's arguments, in order: see `in_place`.

    @property
    def current(self) -> Scope:
        return self.scopes[-1]

    @contextmanager
    def inside(self, scope: Scope, block: ir.Block) -> Iterator[None]:
        self.scopes.append(scope)
        try:
            with self.scope(), ir.InsertionPoint(block):
                yield
        finally:
            self.scopes.pop()

    def made_here(self, value: object) -> None:
        """Note in which loop a changeable Python object was made, which alone may change it."""
        self._homes.setdefault(id(value), (value, self.current))

    @contextmanager
    def lending(self, values: Collection[object], scope: Scope) -> Iterator[None]:
        """Lets the body of a loop change these objects, which the loop carries."""
        for value in values:
            self.check_changeable(value)
        self._homes.update({id(value): (value, scope) for value in values})
        try:
            yield
        finally:
            self._homes.update({id(value): (value, self.current) for value in values})

    def check_changeable(self, value: object) -> None:
        kind = "an iterator" if isinstance(value, Iterator) else "a list or dict"
        if self.captures.holds(value):
            raise NpuError(f"a kernel cannot change {kind} that it captures; copy it first")
        if self._homes.get(id(value), (None, self.scopes[0]))[1] is not self.current:
            raise NpuError(
                f"npu.loop runs at run time, so it cannot change {kind} from outside it; "
                "write into a tensor, or unroll with range"
            )

    def warn(self, message: str) -> None:
        """A warning at the line that is being elaborated."""
        place = source_location(ir.Location.current)
        assert place is not None
        warnings.warn_explicit(message, RuntimeWarning, place.file, place.line)

    def find(self, key: object) -> Any:
        """What was built under this key and is still in scope, or None."""
        for scope in self.scopes:
            if key in scope.values:
                return scope.values[key]
        return None

    def adopt(self, value: ir.Value, name: str) -> Polynomial:
        """The run-time integer that an `index` value holds."""
        unknown = self.unknown(name)
        self.current.values[unknown] = value
        return unknown

    def index(self, integer: Integer) -> ir.Value:
        value = self.find(integer)
        if value is None:
            value = self.current.values[integer] = self._build_integer(integer)
        return value

    def indices(self, integers: Sequence[Integer]) -> list[ir.Value]:
        return [self.index(integer) for integer in integers]

    def size(self, integer: Integer) -> tensors.Size:
        return integer if isinstance(integer, int) else self.index(integer)

    def sizes(self, shape: Sequence[Integer]) -> tensors.Shape:
        return tuple(self.size(integer) for integer in shape)

    def require(self, truth: Truth, template: str, *values: object) -> None:
        """Fail now if `truth` is false, or else before the dispatch unless it is known to hold."""
        if truth is True or (isinstance(truth, Condition) and self.is_assumed(truth)):
            return
        text = Text.format(template, *values)
        if isinstance(truth, bool):
            raise NpuError(str(text))
        runs, integers = [""], []
        for piece in text.pieces:
            if isinstance(piece, str):
                runs[-1] += piece
            else:
                runs.append("")
                integers.append(piece)
        message = "{}".join(run.replace("{}", "{ }") for run in runs)
        message = message.encode(errors="backslashreplace").decode()
        tensors.require(self._condition(truth), message, self.indices(integers))
        self.assume(truth)

    def _build_integer(self, integer: Integer) -> ir.Value:
        if isinstance(integer, int):
            if not -(2**63) <= integer < 2**63:
                raise NpuError(f"the integer {integer} does not fit in 64 bits")
            return tensors.index(int(integer))
        added, subtracted = _by_sign(integer)
        if subtracted != 0:
            return _arith("subi", *self.indices([added, subtracted]))
        *others, last = integer.terms
        if others:
            return _arith("addi", *self.indices([from_terms(others), from_terms([last])]))
        return self._build_term(last)

    def _build_term(self, term: Term) -> ir.Value:
        (*others, atom), factor = term
        if factor != 1:
            return _arith("muli", *self.indices([from_terms([(term[0], 1)]), factor]))
        if others:
            rest = from_terms([(tuple(others), 1)])
            return _arith("muli", *self.indices([rest, atom.polynomial]))
        return self._build_atom(atom)

    def _build_atom(self, atom: Atom) -> ir.Value:
        if atom.kind == "unknown":
            raise NpuError(f"{atom.name} is used outside the loop in which it has a value")
        operands = [
            self._condition(each) if isinstance(each, Condition) else self.index(each)
            for each in atom.operands
        ]
        return _arith(_ATOM_OPS[atom.kind], *operands)

    def _condition(self, condition: Condition) -> ir.Value:
        value = self.find(condition)
        if value is not None:
            return value
        if condition.kind in ("ge", "eq"):
            predicate = (
                arith.CmpIPredicate.sge if condition.kind == "ge" else arith.CmpIPredicate.eq
            )
            value = arith.cmpi(predicate, *self.indices(_by_sign(condition.operands[0])))
        else:
            operands = [self._condition(operand) for operand in condition.operands]
            if condition.kind == "not":
                operands.append(arith.constant(ir.IntegerType.get_signless(1), 1))
            name = {"not": "xori", "and": "andi", "or": "ori"}[condition.kind]
            value = reduce(lambda left, right: _arith(name, left, right), operands)
        self.current.values[condition] = value
        return value


def _by_sign(integer: Integer) -> tuple[Integer, Integer]:
    """Two integers without a negative term whose difference this is."""
    terms = terms_of(integer)
    return from_terms(t for t in terms if t[1] > 0), -from_terms(t for t in terms if t[1] < 0)


def _arith(name: str, *operands: ir.Value) -> ir.Value:
    return ir.Operation.create(f"arith.{name}", [operands[-1].type], list(operands)).result
