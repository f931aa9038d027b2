"""How a random kernel hands over its last value, and the loops of one in tile style."""

import math
from dataclasses import dataclass

import numpy as np

from random_programs.estimates import FLOATS, NUMPY, Estimate
from random_programs.graph import DIMS, RUNS, Graph, Parameter, Sample, Shape, Value, listed


@dataclass(frozen=True)
class Expected:
    """A result; or with an `argument`, what the argument of that number holds after the call."""

    estimate: Estimate
    dtype: str
    argument: int | None = None


Ending = tuple[list[str], list[list[Expected]]]  # The body, and what each call must give.


def finish(graph: Graph, result: Value) -> Ending:
    chance = graph.random.random
    alike = [p for p in graph.parameters if (p.shape, p.dtype) == (result.shape, result.dtype)]
    kept = [dim for dim in graph.tiles if dim in result.shape]
    if alike and len(kept) == len(graph.tiles) and chance() < 0.6:
        return _assembled(graph, result, graph.random.choice(alike))
    if not graph.tiles:
        return _inset(graph, result) if result.rank and chance() < 0.3 else _returned(graph, result)
    if len(kept) < len(graph.tiles) and result.dtype in FLOATS and chance() < 0.7:
        return _summed(graph, result, carried=not kept and chance() < 0.7)
    return _assembled(graph, result, None)


def _returned(graph: Graph, result: Value) -> Ending:
    values = [result]
    if graph.random.random() < 0.3:
        values.append(
            graph.random.choice([v for v in graph.values if v.dtype in NUMPY][:-1] or values)
        )
    expected = [[Expected(v.estimates[run], v.dtype) for v in values] for run in range(RUNS)]
    return [*graph.lines, f"return {', '.join(value.name for value in values)}"], expected


def _inset(graph: Graph, result: Value) -> Ending:
    """Write into the middle of a larger argument, at a fixed place but for one axis."""
    sizes = _room_for(graph, result.shape)
    margins = [graph.random.randrange(6) if isinstance(size, int) else 0 for size in sizes]
    shape = tuple(
        n + more if isinstance(n, int) else n for n, more in zip(sizes, margins, strict=True)
    )
    starts: list[object] = [graph.random.randint(0, margin) for margin in margins]
    axis = graph.random.randrange(result.rank)
    moving = graph.index(lambda sample: margins[axis])
    out = _new_output(graph, shape, result.dtype)
    contents = [Estimate.exact(array) for array in out.arrays]
    for whole, part, start in zip(contents, result.estimates, moving.estimates, strict=True):
        starts[axis] = int(start.value)
        box = (slice(a, a + n) for a, n in zip(starts, part.value.shape, strict=True))
        _write(whole, tuple(box), part)
    starts[axis] = moving.name
    by_call = f"$assemble({result.name}, {listed(starts)}, out)"
    by_slice = f"out{listed(f'{start}:' for start in starts)} = {result.name}"
    return [*graph.lines, graph.random.choice([by_call, by_slice])], _holds(graph, out, contents)


def _assembled(graph: Graph, result: Value, out: Parameter | None) -> Ending:
    """Write each tile to its place. One that has lost a tiled dim gets an axis for its loop."""
    lost = [dim for dim in graph.tiles if dim not in result.shape]
    counts = [max(math.ceil(run[dim] / graph.tiles[dim]) for run in graph.runs) for dim in lost]
    out = out or _new_output(graph, (*counts, *_room_for(graph, result.shape)), result.dtype)
    contents = [Estimate.exact(array) for array in out.arrays]
    for sample, part in zip(graph.samples, result.estimates, strict=True):
        box = (*(sample.tile[dim] for dim in lost), *graph.window(result.shape, sample))
        _write(contents[sample.run], box, part)
    tile = result.name + (listed(["None"] * len(lost)) if lost else "")
    offsets = listed([*(f"at_{dim}" for dim in lost), *graph.offsets(result.shape)])
    body = _in_loops(graph, [*graph.lines, f"$assemble({tile}, {offsets}, {out.name})"])
    return body, _holds(graph, out, contents)


def _summed(graph: Graph, result: Value, carried: bool) -> Ending:
    """Add up the tiles that land on one place, in a carried value or in an argument."""
    if carried:
        contents = [Estimate.exact(np.zeros(s.shape(result.shape))) for s in _whole_calls(graph)]
    else:
        out = _new_output(graph, _room_for(graph, result.shape), "f32")
        contents = [Estimate.exact(array) for array in out.arrays]
    for sample, part in zip(graph.samples, result.estimates, strict=True):
        whole, box = contents[sample.run], graph.window(result.shape, sample)
        total = Estimate(whole.value[box] + part.value, whole.error[box] + part.error)
        _write(whole, box, total.stored("f32"))
    if carried:
        loops = _in_loops(graph, [*graph.lines, f"total = total + {result.name}"])
        body = [f"total = $zeros({listed(result.shape)}, $f32)", *loops, "return total"]
        return body, [[Expected(total, "f32")] for total in contents]
    offsets = listed(graph.offsets(result.shape))
    update = f"$assemble({graph.view_of('out', result.shape)} + {result.name}, {offsets}, out)"
    return _in_loops(graph, [*graph.lines, update]), _holds(graph, out, contents)


def _whole_calls(graph: Graph) -> list[Sample]:
    return [Sample(run, sizes, {}) for run, sizes in enumerate(graph.runs)]


def _room_for(graph: Graph, shape: Shape) -> Shape:
    """An annotation cannot hold an expression, so such a size becomes the largest it takes."""
    largest = map(max, zip(*(call.shape(shape) for call in _whole_calls(graph)), strict=True))
    return tuple(size if size in DIMS else n for size, n in zip(shape, largest, strict=True))


def _new_output(graph: Graph, shape: Shape, dtype: str) -> Parameter:
    """The argument `out`, with contents that must outlast the writes around them."""
    limit = 2 if dtype == "bool" else 9
    numbers = [graph.data.integers(0, limit, call.shape(shape)) for call in _whole_calls(graph)]
    arrays = [np.asarray(x).astype(NUMPY[dtype]) for x in numbers]
    graph.parameters.append(Parameter("out", shape, dtype, arrays))
    return graph.parameters[-1]


def _write(whole: Estimate, box: tuple[int | slice, ...], part: Estimate) -> None:
    whole.value[box], whole.error[box] = part


def _holds(graph: Graph, out: Parameter, contents: list[Estimate]) -> list[list[Expected]]:
    position = [parameter.name for parameter in graph.parameters].index(out.name)
    return [[Expected(each, out.dtype, position)] for each in contents]


def _in_loops(graph: Graph, lines: list[str]) -> list[str]:
    for dim, tile in reversed(graph.tiles.items()):
        inner = [f"valid_{dim} = min({tile}, {dim} - at_{dim} * {tile})", *lines]
        lines = [f"for at_{dim} in $loop(({dim} + {tile - 1}) // {tile}):"]
        lines += [f"    {line}" for line in inner]
    return lines
