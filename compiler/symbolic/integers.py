"""Run-time integers in a normal form, so that sizes which are equal also compare equal.

An integer is a polynomial over atoms. An atom is an unknown (a size, an `Index`, a loop's variable,
an element) or an operation that polynomials cannot express.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from npuc.dialect.errors import NpuError
from npuc.dialect.structures import Opaque

_MAX_TERMS, _MAX_DEGREE = 256, 32


@dataclass(frozen=True, eq=False)
class Atom:
    """`order` counts atoms as they are made, so an atom comes after those in its operands."""

    order: int
    kind: Literal["unknown", "floordiv", "min", "max", "select"]
    operands: tuple[Any, ...] = ()
    name: str = ""

    @property
    def polynomial(self) -> Polynomial:
        return Polynomial((((self,), 1),))

    def __str__(self) -> str:
        if self.kind == "floordiv":
            return "(({}) // {})".format(*self.operands)
        return self.name or f"{self.kind}({', '.join(map(str, self.operands))})"


Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int]


@dataclass(frozen=True, repr=False)
class Polynomial(Opaque):
    """An integer known only at run time. Arithmetic that leaves no atom gives a plain int."""

    terms: tuple[Term, ...]

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial, _ in self.terms for atom in monomial}

    @property
    def latest(self) -> Atom:
        return max(self.atoms, key=lambda atom: atom.order)

    def linear_in(self, atom: Atom) -> tuple[Integer, Integer] | None:
        """The slope and the rest, if this is `slope * atom + rest`."""
        if any(monomial.count(atom) > 1 for monomial, _ in self.terms):
            return None
        slope = [(tuple(a for a in m if a is not atom), c) for m, c in self.terms if atom in m]
        return from_terms(slope), from_terms(term for term in self.terms if atom not in term[0])

    def __add__(self, other: Integer) -> Integer:
        return from_terms(self.terms + terms_of(other))

    def __mul__(self, other: Integer) -> Integer:
        return from_terms(
            (tuple(sorted(left + right, key=lambda atom: atom.order)), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Polynomial:
        return Polynomial(tuple((monomial, -factor) for monomial, factor in self.terms))

    def __sub__(self, other: Integer) -> Integer:
        return self + -other

    def __rsub__(self, other: Integer) -> Integer:
        return -self + other

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in self.terms:
            number = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            text += (" - " if factor < 0 else " + ") + " * ".join([*number, *map(str, monomial)])
        return text[3:] if text.startswith(" + ") else f"-{text[3:]}"


Integer: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Integer, ...]


@dataclass(frozen=True, repr=False)
class Condition(Opaque):
    """A truth value known only at run time. "ge" and "eq" compare one polynomial with zero."""

    kind: Literal["ge", "eq", "not", "and", "or"]
    operands: tuple[Any, ...]

    def __repr__(self) -> str:
        if self.kind in ("ge", "eq"):
            return f"{self.operands[0]} {'>=' if self.kind == 'ge' else '=='} 0"
        if self.kind == "not":
            return f"not {self.operands[0]}"
        return "(" + f" {self.kind} ".join(map(repr, self.operands)) + ")"


Truth: TypeAlias = bool | Condition


def terms_of(value: Integer) -> tuple[Term, ...]:
    return value.terms if isinstance(value, Polynomial) else (((), int(value)),)


def from_terms(terms: Iterable[Term]) -> Integer:
    factors: dict[Monomial, int] = defaultdict(int)
    for monomial, factor in terms:
        factors[monomial] += factor
    constant = factors.pop((), 0)
    kept = [term for term in factors.items() if term[1]]
    if not kept:
        return constant
    if len(kept) > _MAX_TERMS or any(len(monomial) > _MAX_DEGREE for monomial, _ in kept):
        raise NpuError("this run-time integer expression is too large")
    kept.sort(key=lambda term: [atom.order for atom in term[0]])
    return Polynomial((*kept, ((), constant)) if constant else tuple(kept))


def sort_key(value: Integer) -> list[tuple[list[int], int]]:
    """An order on integers that is the same in every run."""
    return [([atom.order for atom in monomial], factor) for monomial, factor in terms_of(value)]


def product(values: Iterable[Integer]) -> Integer:
    result: Integer = 1
    for value in values:
        result = result * value
    return result


def newest_order(value: Integer) -> int:
    """The order of the latest atom that the value depends on, or -1."""
    return value.latest.order if isinstance(value, Polynomial) else -1


def negation(truth: Truth) -> Truth:
    if isinstance(truth, bool):
        return not truth
    if truth.kind == "ge":
        return Condition("ge", (-truth.operands[0] - 1,))
    return truth.operands[0] if truth.kind == "not" else Condition("not", (truth,))


def all_of(*truths: Truth) -> Truth:
    return _join("and", False, truths)


def any_of(*truths: Truth) -> Truth:
    return _join("or", True, truths)


def _join(kind: Literal["and", "or"], decisive: bool, truths: tuple[Truth, ...]) -> Truth:
    if any(truth is decisive for truth in truths):
        return decisive
    unknown = tuple(dict.fromkeys(truth for truth in truths if isinstance(truth, Condition)))
    if not unknown:
        return not decisive
    return unknown[0] if len(unknown) == 1 else Condition(kind, unknown)
