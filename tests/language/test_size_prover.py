"""The prover may leave a truth unproven, but never claims a falsehood."""

import itertools
from typing import Any

from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.compiler.symbolic.integers import Condition, Integer
from npuc.compiler.symbolic.solver import Solver

EXPRESSIONS = st.recursive(
    st.one_of(st.sampled_from("ab"), st.integers(-3, 4)),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner),
        st.tuples(st.just("//"), inner, st.integers(1, 4)),
    ),
    max_leaves=5,
)


def build(tree: Any, names: dict[str, Any], solver: Solver | None) -> Any:
    """The expression through the solver, or without one in Python's own arithmetic."""
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    x, y = build(tree[1], names, solver), build(tree[2], names, solver)
    if solver and tree[0] in ("min", "max", "//"):
        return {"min": solver.minimum, "max": solver.maximum, "//": solver.floordiv}[tree[0]](x, y)
    return eval(f"{tree[0]}(x, y)" if tree[0] in ("min", "max") else f"x {tree[0]} y")


def value_of(integer: Integer, names: dict[str, int]) -> int:
    return int(eval(repr(integer), {}, names))


@settings(max_examples=150)
@given(st.lists(st.tuples(EXPRESSIONS, EXPRESSIONS), max_size=2), EXPRESSIONS, EXPRESSIONS)
def test_what_is_proven_holds_wherever_the_facts_do(facts: list[Any], low: Any, high: Any) -> None:
    solver = Solver()
    unknowns = {name: solver.unknown(name) for name in "ab"}
    for pair in facts:
        solver.assume(solver.le(*(build(side, unknowns, solver) for side in pair)))
    sides = [build(side, unknowns, solver) for side in (low, high)]
    at_most, equal = solver.le(*sides), solver.eq(*sides)
    for a, b in itertools.product(range(-4, 6), repeat=2):
        names = {"a": a, "b": b}
        if all(build(x, names, None) <= build(y, names, None) for x, y in facts):
            x, y = build(low, names, None), build(high, names, None)
            assert [value_of(side, names) for side in sides] == [x, y]
            assert isinstance(at_most, Condition) or at_most == (x <= y)
            assert isinstance(equal, Condition) or equal == (x == y)


def test_the_last_tile_is_known_to_start_inside() -> None:
    solver = Solver()
    n = solver.unknown("n")
    count = solver.ceildiv(n, 8)
    with solver.scope():
        i = solver.unknown("i")
        solver.assume(solver.lt(i, count))
        assert solver.proves_le(1, solver.minimum(8, n - 8 * i))
        assert not solver.proves_le(2, n - 8 * i)
    assert not solver.proves_le(1, n - 8 * i)
