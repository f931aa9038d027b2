"""Random ops that read windows, carry state along an axis, or go by indices."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from random_programs import estimates
from random_programs.estimates import FLOATS, ROUNDOFF, Estimate
from random_programs.graph import Graph, Size, Value, need
from random_programs.layouts import combined, free_axis, moved, resized


def _shortest(x: Value, axis: int) -> int:
    return min(e.value.shape[axis] for e in x.estimates)


def _places(size: Size, extra: int, stride: int) -> Size:
    return combined(combined(combined(size, "+", extra), "//", stride), "+", 1)


def _widths(rank: int, axis: int, low: int, high: int) -> list[tuple[int, int]]:
    return [(low, high) if n == axis else (0, 0) for n in range(rank)]


def _whole(graph: Graph, x: Value) -> None:
    need(not any(map(graph.is_tiled, x.shape)))


def flip(graph: Graph, x: Value) -> Value:
    axis = free_axis(graph, x)
    return moved(graph, f"$flip({x.name}, {axis})", x.shape, x, lambda v: np.flip(v, axis))


def pad(graph: Graph, x: Value) -> Value:
    _whole(graph, x)
    axis = free_axis(graph, x)
    mode = graph.random.choice(["constant", "constant", "edge", "reflect", "symmetric", "wrap"])
    need(_shortest(x, axis))
    low, high = (graph.random.randrange(min(_shortest(x, axis), 9)) for _ in "lh")
    widths = _widths(x.rank, axis, low, high)
    shape = resized(x, axis, combined(x.shape[axis], "+", low + high))
    code = f'$pad({x.name}, {widths}, "{mode}")'
    return moved(graph, code, shape, x, lambda v: np.pad(v, widths, mode))


def slide(graph: Graph, x: Value) -> Value:
    _whole(graph, x)
    axis = free_axis(graph, x)
    taps = graph.random.randint(1, min(_shortest(x, axis), 5))
    shape = (*resized(x, axis, combined(x.shape[axis], "-", taps - 1)), taps)
    code = f"$sliding_window_view({x.name}, {taps}, {axis})"
    return moved(graph, code, shape, x, lambda v: sliding_window_view(v, taps, axis))


class _Windows:
    """Drawn settings for the last `rank` axes of a value."""

    def __init__(self, graph: Graph, x: Value, rank: int) -> None:
        _whole(graph, x)
        self.axes = list(range(x.rank - rank, x.rank))
        self.taps, self.stride = graph.random.randint(1, 3), graph.random.choice([1, 1, 2, 3])
        self.padding = graph.random.randint(0, self.taps // 2)
        extra = 2 * self.padding - self.taps
        need(all(_shortest(x, axis) >= max(-extra, 1) for axis in self.axes))
        self.sizes = [_places(x.shape[axis], extra, self.stride) for axis in self.axes]

    def of(self, v, fill=0.0):
        """[..., places, taps], with the taps of all axes as one."""
        rank = len(self.axes)
        v = np.pad(v, [(0, 0)] * self.axes[0] + [(self.padding,) * 2] * rank, constant_values=fill)
        v = sliding_window_view(v, [self.taps] * rank, self.axes)
        v = v[(*[slice(None)] * self.axes[0], *[slice(None, None, self.stride)] * rank)]
        return v.reshape(*v.shape[:-rank], self.taps**rank)


def pool(graph: Graph, x: Value) -> Value:
    need(x.rank >= 2 and x.dtype != "bool")
    rank = max(x.rank - graph.random.choice([1, 2]), 1)
    windows = _Windows(graph, x, rank)
    kind = graph.random.choice(["max", "avg"]) if x.dtype in FLOATS else "max"

    def estimate(e: Estimate) -> Estimate:
        if kind == "max":
            return Estimate(windows.of(e.value, -np.inf).max(-1), windows.of(e.error).max(-1))
        total = estimates.total(e.moved(windows.of), -1, False, False)
        return total.moved(lambda v: v / windows.taps**rank).stored("f32").stored(x.dtype)

    code = f"${kind}_pool{rank}d({x.name}, {windows.taps}, {windows.stride}, {windows.padding})"
    return graph.emit(code, (*x.shape[:-rank], *windows.sizes), x.dtype, estimate, x)


def convolve(graph: Graph, x: Value) -> Value:
    need(x.rank >= 2 and x.dtype in (*FLOATS, "i8") and graph.kind not in ("fast", "special"))
    rank = min(max(x.rank - graph.random.choice([1, 2]), 1), 2)
    windows, channels = _Windows(graph, x, rank), x.shape[-rank - 1]
    need(isinstance(channels, int) and channels)
    groups = graph.random.choice([1, 1, *(g for g in (2, channels) if channels % g == 0)])
    outputs = groups * graph.random.choice([1, 2] if groups > 2 else [1, 3, 8, 20])
    weights = graph.input((outputs, channels // groups, *[windows.taps] * rank), x.dtype)
    dtype = "i32" if x.dtype == "i8" else x.dtype

    def rows(v):
        v = np.moveaxis(windows.of(v), -rank - 2, -2)
        return v.reshape(*v.shape[:-2], groups, 1, channels // groups * v.shape[-1])

    def placed(v):
        return np.moveaxis(v.reshape(*v.shape[:-3], outputs), -1, -rank - 1)

    def estimate(e: Estimate, w: Estimate) -> Estimate:
        columns = w.moved(lambda v: v.reshape(groups, outputs // groups, -1).swapaxes(1, 2))
        return estimates.product(e.moved(rows), columns, dtype == "i32").moved(placed).stored(dtype)

    settings = f"stride={windows.stride}, padding={windows.padding}, groups={groups}"
    code = f"$conv{rank}d({x.name}, {weights.name}, {settings})"
    shape = (*x.shape[: -rank - 1], outputs, *windows.sizes)
    return graph.emit(code, shape, dtype, estimate, x, weights)


def running_sum(graph: Graph, x: Value) -> Value:
    axis, dtype = free_axis(graph, x), x.dtype if x.dtype in FLOATS else "i32"

    def estimate(e: Estimate) -> Estimate:
        e = e.loosened(e.value.shape[axis] * ROUNDOFF["f32"] * (dtype in FLOATS))
        return e.moved(lambda v: v.cumsum(axis)).stored(dtype)

    return graph.emit(f"$cumsum({x.name}, {axis})", x.shape, dtype, estimate, x)


def _indices(graph: Graph, x: Value, axis: int, shape) -> Value:
    need(_shortest(x, axis))
    return graph.input(shape, "i32", (-_shortest(x, axis), _shortest(x, axis)))


def take_along(graph: Graph, x: Value) -> Value:
    axis = free_axis(graph, x)
    shape = resized(x, axis, graph.random.choice([1, 2, 5, 17, 70]))
    indices = _indices(graph, x, axis, shape)

    def estimate(e: Estimate, chosen: Estimate) -> Estimate:
        return e.moved(lambda v: np.take_along_axis(v, chosen.value.astype(int), axis))

    code = f"$take_along_axis({x.name}, {indices.name}, {axis})"
    return graph.emit(code, shape, x.dtype, estimate, x, indices)


def add_at(graph: Graph, x: Value) -> Value:
    _whole(graph, x)
    need(x.dtype != "bool")
    axis, count = free_axis(graph, x), graph.random.choice([1, 5, 17, 70])
    indices = _indices(graph, x, axis, (count,))
    terms = graph.input(resized(x, axis, count), x.dtype)

    def estimate(e: Estimate, chosen: Estimate, added: Estimate) -> Estimate:
        slack = (count + 1) * ROUNDOFF["f32"] * (x.dtype in FLOATS)
        sums = e.loosened(slack).moved(np.copy)
        for total, each in zip(sums, added.loosened(slack), strict=True):
            np.add.at(total, (*[slice(None)] * axis, chosen.value.astype(int)), each)
        return sums.stored(x.dtype)

    code = f"$scatter_add({x.name}.copy(), {indices.name}, {terms.name}, {axis})"
    return graph.emit(code, x.shape, x.dtype, estimate, x, indices, terms)
