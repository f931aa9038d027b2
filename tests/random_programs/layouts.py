"""Random ops that move elements, and attention, which is built from ops of both kinds."""

from collections.abc import Callable, Sequence

import numpy as np

from random_programs import arithmetic
from random_programs.estimates import FLOATS, Estimate, Floats
from random_programs.graph import Graph, Size, Value, listed, need


def moved(
    graph: Graph, code: str, shape: Sequence[Size], x: Value, move: Callable[[Floats], Floats]
) -> Value:
    return graph.emit(code, shape, x.dtype, lambda e: e.moved(move), x)


def free_axis(graph: Graph, x: Value) -> int:
    """An axis that no loop tiles."""
    axes = [axis for axis, size in enumerate(x.shape) if not graph.is_tiled(size)]
    need(axes)
    return graph.random.choice(axes)


def resized(x: Value, axis: int, *sizes: Size) -> tuple[Size, ...]:
    return (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def combined(a: Size, sign: str, b: Size) -> Size:
    text = f"({a} {sign} {b})"
    return int(eval(text)) if isinstance(a, int) and isinstance(b, int) else text


def transpose(graph: Graph, x: Value) -> Value:
    need(x.rank >= 2)
    order = graph.random.sample(range(x.rank), x.rank)
    code = f"{x.name}.T" if order == [1, 0] else f"$transpose({x.name}, {order})"
    return moved(graph, code, [x.shape[axis] for axis in order], x, lambda v: v.transpose(order))


def cut(graph: Graph, x: Value) -> Value:
    axis = free_axis(graph, x)
    size, shortest = x.shape[axis], min(e.value.shape[axis] for e in x.estimates)
    start, step = graph.random.randrange(shortest), graph.random.choice([1, 1, 1, 2, 3])
    stop = graph.random.randint(start + 1, shortest)
    part: int | slice
    if graph.random.random() < 0.25:
        part = start - graph.random.choice([0, shortest])
        text, sizes = str(part), []
    elif isinstance(size, int):
        part = slice(start, stop, step)
        text, sizes = f"{start}:{stop}:{step}", [len(range(start, stop, step))]
        if sizes == [1] and any(" : " in line for line in graph.lines):
            text = f"{start}, None"  # A window's size is dynamic, and only a static 1 broadcasts.
    else:
        part = slice(start, None)
        text, sizes = f"{start}:", [combined(size, "-", start) if start else size]
    code, index = f"{x.name}[{':, ' * axis}{text}]", (*[slice(None)] * axis, part)
    return moved(graph, code, resized(x, axis, *sizes), x, lambda v: v[index])


def window(graph: Graph, x: Value) -> Value:
    """A slice at an offset that each call gives."""
    axis = free_axis(graph, x)
    length = graph.random.randint(1, min(e.value.shape[axis] for e in x.estimates))
    start = graph.index(lambda sample: sample.shape(x.shape)[axis] - length)

    def estimate(e: Estimate, first: Estimate) -> Estimate:
        return e.moved(lambda v: v.take(int(first.value) + np.arange(length), axis))

    code = f"{x.name}[{':, ' * axis}{start.name} : {start.name} + {length}]"
    return graph.emit(code, resized(x, axis, length), x.dtype, estimate, x, start)


def new_axis(graph: Graph, x: Value) -> Value:
    axis = graph.random.randint(0, x.rank)
    code, shape = f"{x.name}[{':, ' * axis}None]", (*x.shape[:axis], 1, *x.shape[axis:])
    return moved(graph, code, shape, x, lambda v: np.expand_dims(v, axis))


def reshape(graph: Graph, x: Value) -> Value:
    need(not any(map(graph.is_tiled, x.shape)))
    axis = free_axis(graph, x)
    size = x.shape[axis]
    factors = [f for f in range(2, size) if size % f == 0] if isinstance(size, int) else []
    if factors and graph.random.random() < 0.5:
        factor = graph.random.choice(factors)
        shape = resized(x, axis, factor, int(size) // factor)
    else:
        need(axis + 1 < x.rank)
        shape = (*x.shape[:axis], combined(size, "*", x.shape[axis + 1]), *x.shape[axis + 2 :])
    return graph.emit(
        f"$reshape({x.name}, {listed(shape)})",
        shape,
        x.dtype,
        lambda e, sample: e.moved(lambda v: v.reshape(sample.shape(shape))),
        x,
        graph.samples,
    )


def _repeated(graph: Graph, x: Value, count: int, axis: int) -> Value:
    shape = resized(x, axis, combined(x.shape[axis], "*", count))
    code = f"$repeat({x.name}, {count}, axis={axis})"
    return moved(graph, code, shape, x, lambda v: v.repeat(count, axis))


def repeat(graph: Graph, x: Value) -> Value:
    return _repeated(graph, x, graph.random.randint(2, 4), free_axis(graph, x))


def join(graph: Graph, x: Value) -> Value:
    axis, stacked = free_axis(graph, x), graph.random.random() < 0.3
    if graph.random.random() < 0.5:
        y = graph.random.choice(
            [y for y in graph.values if (y.shape, y.dtype) == (x.shape, x.dtype)]
        )
    else:
        y = graph.input(x.shape if stacked else resized(x, axis, graph.size()), x.dtype)
    name = "stack" if stacked else "concatenate"
    sizes = (2, x.shape[axis]) if stacked else (combined(x.shape[axis], "+", y.shape[axis]),)

    def estimate(a: Estimate, b: Estimate) -> Estimate:
        return Estimate(*(getattr(np, name)(pair, axis) for pair in zip(a, b, strict=True)))

    code = f"${name}([{x.name}, {y.name}], axis={axis})"
    return graph.emit(code, resized(x, axis, *sizes), x.dtype, estimate, x, y)


def take(graph: Graph, x: Value) -> Value:
    axis, count = free_axis(graph, x), graph.random.choice([1, 2, 5, 17])
    shortest = min(e.value.shape[axis] for e in x.estimates)
    indices = graph.input((count,), "i32", (-shortest, shortest))

    def estimate(e: Estimate, chosen: Estimate) -> Estimate:
        return e.moved(lambda v: v.take(chosen.value.astype(int), axis))

    code = f"$take({x.name}, {indices.name}, axis={axis})"
    return graph.emit(code, resized(x, axis, count), x.dtype, estimate, x, indices)


def attend(graph: Graph, q: Value) -> Value:
    """Attention with `q` as the queries, and grouped heads if its shape allows them."""
    need(q.rank >= 2 and q.dtype in FLOATS)
    batch, keys = list(q.shape[:-2]), graph.size()
    heads = batch[-1] if batch else None
    groups = [g for g in (2, 3, 4, 8) if isinstance(heads, int) and heads % g == 0]
    group = graph.random.choice(groups) if groups else 1

    def cache(width: Size) -> Value:
        if group == 1:
            return graph.input((*batch, keys, width), q.dtype)
        shared = graph.input((*batch[:-1], int(batch[-1]) // group, keys, width), q.dtype)
        return _repeated(graph, shared, group, q.rank - 3)

    scores = arithmetic.multiply(graph, q, cache(q.shape[-1]), transposed=True)
    scores = arithmetic.apply(graph, "{} * 0.0625", lambda v: v / 16, scores.dtype, scores)
    normalise = graph.random.choice([arithmetic.softmax, arithmetic.masked_softmax])
    weights = normalise(graph, scores)
    need(weights.dtype == q.dtype)
    return arithmetic.multiply(graph, weights, cache(graph.size()))
