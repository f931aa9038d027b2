"""Random ops at the edges: a value against itself, large integers, limits, and special values."""

import math
import operator

import ml_dtypes
import numpy as np

from random_programs import estimates
from random_programs.arithmetic import EQUALITIES, ORDERS, apply, partner
from random_programs.estimates import FLOATS, INTEGERS, NUMPY, Estimate
from random_programs.graph import Graph, Value, need

LARGE = 200_000  # Its square is past 32 bits.


def _inexact(graph: Graph, x: Value) -> Value:
    need(x.dtype in FLOATS and x.rank and not graph.is_tiled(x.shape[-1]))
    return apply(graph, "{} / 0.7", lambda v: v / float(np.float32(0.7)), x.dtype, x)


def _times_count(graph: Graph, x: Value, reaching: str, count: int) -> Value:
    """`x` times a count that is known exactly, however `x` was rounded."""
    code = f"$minimum($sum({reaching}, axis=-1, keepdims=True), {count})"

    def known(e: Estimate) -> Estimate:
        need(not np.isnan(e.value).any() and e.value.shape[-1] >= count)
        return Estimate.exact(np.full((*e.value.shape[:-1], 1), count))

    found = graph.emit(code, (*x.shape[:-1], 1), "i32", known, x)
    return apply(graph, "{} * {}", operator.mul, x.dtype, x, found)


def own_top(graph: Graph, x: Value) -> Value:
    """At least k elements of a row reach its k-th largest."""
    x, k = _inexact(graph, x), graph.random.randint(1, 3)
    return _times_count(graph, x, f"{x.name} >= $topk({x.name}, {k})[0][..., {k - 1}:]", k)


def own_extreme(graph: Graph, x: Value) -> Value:
    """Some element of a row equals its extreme, whether that is read directly or moved first."""
    x = _inexact(graph, x)
    source = graph.random.choice([x.name, f"$concatenate([{x.name}, {x.name}], axis=-1)"])
    kind = graph.random.choice(["max", "min"])
    return _times_count(graph, x, f"{x.name} == ${kind}({source}, axis=-1, keepdims=True)", 1)


def several_users(graph: Graph, x: Value) -> Value:
    """An earlier value decides, and is also what is chosen."""
    need(x.dtype in FLOATS)
    y = partner(graph, x, (x.dtype,))
    need(not any(np.isnan(e.value).any() for e in x.estimates + y.estimates))
    larger = apply(graph, "$where({0} > {1}, {0}, {1})", np.maximum, x.dtype, x, y)
    half = apply(graph, "{} * 0.5", lambda v: v / 2, x.dtype, x)
    return apply(graph, "{} - {}", operator.sub, x.dtype, larger, half)


def large_integer(graph: Graph, x: Value) -> Value:
    """A run-time integer beyond 32 bits meets floats, or one close to that meets integers."""
    need(x.dtype != "bool")
    if x.dtype == "i32":
        n = graph.index(lambda sample: 2**31 - 2**24)
        return graph.emit(f"({x.name} + {n.name}) - {n.name}", x.shape, "i32", lambda e: e, x)
    sizes = [size for size in x.shape if size in graph.runs[0] and not graph.is_tiled(size)]
    if sizes and graph.random.random() < 0.5:
        n, numbers = f"({sizes[0]} + 70000)", [s.sizes[sizes[0]] + 70000 for s in graph.samples]
    else:
        index = graph.index(lambda sample: LARGE)
        n, numbers = index.name, [int(e.value) for e in index.estimates]
    number = Value(n, (), "i32", [Estimate.exact(k * (k - 1) * 2.0**-33) for k in numbers])

    def estimate(e: Estimate, factor: Estimate) -> Estimate:
        return estimates.pointwise(operator.mul, e, factor).loosened(2.0**-10).stored("f32")

    code = f"{x.name}.astype($f32) * ({n} * ({n} - 1)) * {2.0**-33}"
    return graph.emit(code, x.shape, "f32", estimate, x, number)


def limit_scalar(graph: Graph, x: Value) -> Value:
    """A scalar at or past the end of the type's range. One that would be stored is an error."""
    need(x.dtype != "bool")
    choose = graph.random
    limits = (np.iinfo if x.dtype in INTEGERS else ml_dtypes.finfo)(NUMPY[x.dtype])
    low, high = (
        (limits.min, limits.max) if x.dtype in INTEGERS else map(float, (limits.min, limits.max))
    )
    past = choose.random() < 0.5
    low, high = (2 * low - 1, 2 * high + 1) if past else (low, high)
    if past and x.dtype in INTEGERS and (choose.random() < 0.1 or x.dtype == "i32"):
        graph.lines.append(f"refused = $maximum({x.name}, {high})")
    held = (-math.inf, math.inf) if past and x.dtype in FLOATS else (low, high)
    if choose.random() < 0.4:
        # A scalar is applied in f32, so a step may keep this bound where f16 would overflow.
        infinite = any(np.isinf(each.value).any() for each in x.estimates)
        need(not (past and x.dtype == "f16" and infinite))
        form = f"$clip({{}}, {low!r}, {high!r})"
        return apply(graph, form, lambda v: np.clip(v, *held), x.dtype, x)
    sign, function = choose.choice(list((ORDERS | EQUALITIES).items()))
    need(sign in ORDERS or x.dtype in FLOATS or not any(e.error.any() for e in x.estimates))
    side = choose.randrange(2)
    form = f"{{}} {sign} {(low, high)[side]!r}"
    return apply(graph, form, lambda v: function(v, held[side]), "bool", x)


def classify(graph: Graph, x: Value) -> Value:
    need(x.dtype in FLOATS)
    form, function = graph.random.choice(
        [("$isnan({})", np.isnan), ("$isinf({})", np.isinf), ("{0} != {0}", np.isnan)]
    )
    return apply(graph, form, function, "bool", x)
