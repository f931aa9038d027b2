"""What is known about run-time integers, and the operations that simplify by it.

Knowing that `i` is below `n` gives `x[i : i + 1]` a static size and spares it a check. The prover
is sound and incomplete: what it cannot show is left to `npu.require`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from npuc.compiler.symbolic.integers import (
    Atom,
    Condition,
    Integer,
    Polynomial,
    Truth,
    from_terms,
    sort_key,
    terms_of,
)

_EFFORT = 300  # Steps for one question.


class Solver:
    """Makes atoms, and holds the facts: polynomials that are at least 0, by their latest atom."""

    def __init__(self) -> None:
        self.atom_count = 0
        self._atoms: dict[tuple[Any, ...], Atom] = {}
        self._facts: dict[Atom, tuple[Polynomial, ...]] = {}
        self._assumed: set[Condition] = set()
        self._proven: set[Polynomial] = set()
        self._effort = 0

    def unknown(self, name: str) -> Polynomial:
        self.atom_count += 1
        return Atom(self.atom_count, "unknown", name=name).polynomial

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets, at its end, what was assumed inside."""
        saved = dict(self._facts), set(self._assumed), set(self._proven)
        try:
            yield
        finally:
            self._facts, self._assumed, self._proven = saved

    def assume(self, truth: Truth) -> None:
        if isinstance(truth, bool):
            return
        self._assumed.add(truth)
        if truth.kind == "and":
            for operand in truth.operands:
                self.assume(operand)
        elif truth.kind in ("ge", "eq"):
            value = truth.operands[0]
            facts = (value, -value) if truth.kind == "eq" else (value,)
            self._facts[value.latest] = facts + self._facts.get(value.latest, ())

    def is_assumed(self, condition: Condition) -> bool:
        return condition in self._assumed

    def proves_le(self, low: Integer, high: Integer) -> bool:
        self._effort = _EFFORT
        return self._proves(high - low)

    def proves_eq(self, first: Integer, second: Integer) -> bool:
        return first == second or (self.proves_le(first, second) and self.proves_le(second, first))

    def le(self, low: Integer, high: Integer) -> Truth:
        if self.proves_le(low, high):
            return True
        return False if self.proves_le(high + 1, low) else Condition("ge", (high - low,))

    def lt(self, low: Integer, high: Integer) -> Truth:
        return self.le(low + 1, high)

    def eq(self, first: Integer, second: Integer) -> Truth:
        if self.proves_eq(first, second):
            return True
        if self.proves_le(first + 1, second) or self.proves_le(second + 1, first):
            return False
        difference = first - second
        return Condition("eq", (difference if terms_of(difference)[0][1] > 0 else -difference,))

    def minimum(self, first: Integer, second: Integer) -> Integer:
        first, second = sorted((first, second), key=sort_key)  # Of two equals, an int wins.
        if self.proves_le(first, second):
            return first
        return second if self.proves_le(second, first) else self._atom("min", first, second)

    def maximum(self, first: Integer, second: Integer) -> Integer:
        first, second = sorted((first, second), key=sort_key)
        if self.proves_le(second, first):
            return first
        return second if self.proves_le(first, second) else self._atom("max", first, second)

    def select(self, truth: Truth, if_true: Integer, if_false: Integer) -> Integer:
        if isinstance(truth, bool) or if_true == if_false:
            return if_true if truth else if_false
        return self._atom("select", truth, if_true, if_false)

    def floordiv(self, dividend: Integer, divisor: Integer) -> Integer:
        """The divisor must be positive."""
        if isinstance(dividend, int) and isinstance(divisor, int):
            return dividend // divisor
        whole, rest = divide(dividend, divisor)
        if isinstance(rest, int) and isinstance(divisor, int):
            return whole + rest // divisor
        if self.proves_le(0, rest) and self.proves_le(rest + 1, divisor):
            return whole
        return whole + self._atom("floordiv", rest, divisor)

    def ceildiv(self, dividend: Integer, divisor: Integer) -> Integer:
        return self.floordiv(dividend + divisor - 1, divisor)

    def _atom(self, kind: Literal["floordiv", "min", "max", "select"], *operands: Any) -> Integer:
        key = (kind, *operands)
        if key not in self._atoms:
            self.atom_count += 1
            self._atoms[key] = Atom(self.atom_count, kind, operands)
        return self._atoms[key].polynomial

    def _proves(self, value: Integer) -> bool:
        """Whether `value >= 0` follows."""
        if isinstance(value, int):
            return value >= 0
        if value in self._proven:
            return True
        self._effort -= 1
        if self._effort < 0 or not self._eliminate(value, value.latest):
            return False
        self._proven.add(value)
        return True

    def _eliminate(self, value: Polynomial, atom: Atom) -> bool:
        """Replace the latest atom by each of its bounds in turn, as Fourier and Motzkin do."""
        linear = value.linear_in(atom)
        if linear is None:
            positive = all(factor > 0 for _, factor in value.terms)
            return positive and all(self._proves(each.polynomial) for each in value.atoms)
        slope, rest = linear
        sign = 1 if self._proves(slope) else -1 if self._proves(-slope) else 0
        for fact in (*_definition(atom), *self._facts.get(atom, ())) if sign else ():
            weight, offset = fact.linear_in(atom) or (0, 0)
            if self._proves(sign * weight - 1):
                # This bounds |weight| * value from below, and value is whole: hence the slack.
                bound = sign * (weight * rest - slope * offset)
                if self._proves(bound + sign * weight - 1):
                    return True
        if atom.kind in ("min", "max", "select"):
            return all(self._proves(slope * choice + rest) for choice in atom.operands[-2:])
        return False


def divide(dividend: Integer, divisor: Integer) -> tuple[Integer, Integer]:
    """`whole` and `rest` in `dividend == whole * divisor + rest`, by the terms that divide."""
    if dividend == divisor:
        return 1, 0
    (atoms, scale), *others = terms_of(divisor)
    if others or scale == 0:
        return 0, dividend
    whole, rest = [], []
    for monomial, factor in terms_of(dividend):
        if factor % scale or any(monomial.count(atom) < atoms.count(atom) for atom in atoms):
            rest.append((monomial, factor))
            continue
        remaining = list(monomial)
        for atom in atoms:
            remaining.remove(atom)
        whole.append((tuple(remaining), factor // scale))
    return from_terms(whole), from_terms(rest)


def _definition(atom: Atom) -> list[Polynomial]:
    """The facts that hold of an atom by what it is."""
    value = atom.polynomial
    if atom.kind == "min":
        return [operand - value for operand in atom.operands]
    if atom.kind == "max":
        return [value - operand for operand in atom.operands]
    if atom.kind == "floordiv":
        dividend, divisor = atom.operands
        return [dividend - value * divisor, value * divisor + divisor - 1 - dividend]
    return []
