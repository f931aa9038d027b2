"""Whole random kernels, in whole-tensor style and in tile style."""

import functools
import itertools
import math
import random
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from random_programs import arithmetic, layouts
from random_programs.estimates import FLOATS, INTEGERS, NUMPY, Estimate
from random_programs.graph import DIMS, RUNS, Graph, Parameter, Sample, Value, listed

OPERATIONS = {
    arithmetic.unary: 8,
    arithmetic.of_positive: 3,
    arithmetic.divide: 2,
    arithmetic.with_scalar: 4,
    arithmetic.negate: 1,
    arithmetic.binary: 10,
    arithmetic.compare: 1,
    arithmetic.where: 3,
    arithmetic.cast: 4,
    arithmetic.add_positions: 1,
    arithmetic.reduce: 7,
    arithmetic.normalise: 4,
    arithmetic.topk: 1,
    arithmetic.softmax: 3,
    arithmetic.causal_softmax: 1,
    arithmetic.matmul: 12,
    layouts.transpose: 5,
    layouts.cut: 5,
    layouts.new_axis: 2,
    layouts.reshape: 5,
    layouts.repeat: 2,
    layouts.join: 3,
    layouts.take: 2,
    layouts.attend: 5,
}
MAX_OPERATIONS = 7


@dataclass(frozen=True)
class Expected:
    """A result; or with an `argument`, what the argument of that number holds after the call."""

    estimate: Estimate
    dtype: str
    argument: int | None = None


@dataclass(frozen=True)
class Call:
    arguments: list[NDArray[np.generic]]
    expected: list[Expected]


@dataclass(frozen=True)
class Program:
    """A kernel called `program`, and calls of it that differ only in their dynamic sizes."""

    seed: int
    parameters: list[Parameter]
    body: list[str]
    calls: list[Call]

    def text(self) -> str:
        """As a .npu file."""
        signature = ", ".join(f"{p.name}: {p.dtype}{listed(p.shape)}" for p in self.parameters)
        lines = [*(f"dim {dim}" for dim in DIMS), "", f"kernel program({signature}):"]
        return "\n".join(lines + [f"    {line}" for line in self.body]).replace("$", "") + "\n"

    def python(self) -> str:
        """As a Python module."""
        signature = ", ".join(
            f"{p.name}: $Tensor[{listed(p.shape)}, ${p.dtype}]" for p in self.parameters
        )
        lines = ["import npuc as npu", *(f'{dim} = $Dim("{dim}")' for dim in DIMS)]
        lines += ["@$jit", f"def program({signature}):", *(f"    {line}" for line in self.body)]
        return "\n".join(lines).replace("$", "npu.") + "\n"


def generate(seed: int) -> Program:
    """The program of a seed. A draw whose sizes do not work out is drawn again."""
    choose = random.Random(seed)
    tiled = choose.choice([0, 0, 0, 0, 1, 1, 2])
    while True:
        graph = Graph(choose.getrandbits(48), tiled)
        if (result := _grow(graph)) is None:
            continue
        body, expected = _looped(graph, result) if tiled else _whole(graph, result)
        calls = [
            Call([p.arrays[run] for p in graph.parameters], expected[run]) for run in range(RUNS)
        ]
        sizes = {s: f"{p.name}.shape[{i}]" for p in graph.parameters for i, s in enumerate(p.shape)}
        used = [dim for dim in DIMS if re.search(rf"\b{dim}\b", " ".join(body))]
        if all(dim in sizes for dim in used):
            return Program(
                seed, graph.parameters, [f"{d} = {sizes[d]}" for d in used] + body, calls
            )


def _grow(graph: Graph) -> Value | None:
    choose = graph.random
    shape = [
        *graph.tiles,
        *(graph.size() for _ in range(choose.choice([1, 2, 2, 2, 3, 3, 4]) - len(graph.tiles))),
    ]
    if choose.random() < 0.3:
        choose.shuffle(shape)
    dtype = graph.float_type() if choose.random() < 0.85 else choose.choice(INTEGERS)
    first = last = graph.attempt(lambda: graph.input(tuple(shape), dtype))
    if last is None:
        return None
    remaining = choose.randint(1, MAX_OPERATIONS)
    for _ in range(10 * remaining):
        (operation,) = choose.choices(list(OPERATIONS), list(OPERATIONS.values()))
        if (value := graph.attempt(functools.partial(operation, graph, last))) is not None:
            last, remaining = value, remaining - 1
        if remaining == 0:
            break
    return None if last is first else last


def _output(
    graph: Graph, shape: tuple[int | str, ...], shapes: list[tuple[int, ...]], dtype: str
) -> list[Estimate]:
    """Add the argument `out`, and give its contents, which must outlast what is not written."""
    arrays = [
        graph.data.integers(0, 2 if dtype == "bool" else 9, s).astype(NUMPY[dtype]) for s in shapes
    ]
    graph.parameters.append(Parameter("out", shape, dtype, arrays))
    return [Estimate.exact(array) for array in arrays]


def _write(whole: Estimate, window: tuple[int | slice, ...], part: Estimate) -> None:
    whole.value[window], whole.error[window] = part


def _whole(graph: Graph, result: Value) -> tuple[list[str], list[list[Expected]]]:
    """Return one or two values, or write one into the middle of an argument."""
    choose = graph.random
    static = [isinstance(size, int) for size in result.shape]
    if (
        choose.random() < 0.25
        and result.rank
        and all(s or n in DIMS for s, n in zip(static, result.shape, strict=True))
    ):
        starts = [choose.randrange(4) if fixed else 0 for fixed in static]
        shape = tuple(
            n + start + choose.randrange(3) if isinstance(n, int) else n
            for n, start in zip(result.shape, starts, strict=True)
        )
        outs = _output(
            graph, shape, [sample.shape(shape) for sample in graph.samples], result.dtype
        )
        for out, part in zip(outs, result.estimates, strict=True):
            _write(
                out,
                tuple(slice(a, a + n) for a, n in zip(starts, part.value.shape, strict=True)),
                part,
            )
        ending = choose.choice(
            [
                f"$assemble({result.name}, {starts}, out)",
                f"out{listed(f'{start}:' for start in starts)} = {result.name}",
            ]
        )
        return [*graph.lines, ending], [[Expected(out, result.dtype, -1)] for out in outs]
    returned = [result, *([choose.choice(graph.values[:-1])] if choose.random() < 0.3 else [])]
    expected = [[Expected(v.estimates[run], v.dtype) for v in returned] for run in range(RUNS)]
    return [*graph.lines, f"return {', '.join(v.name for v in returned)}"], expected


def _looped(graph: Graph, result: Value) -> tuple[list[str], list[list[Expected]]]:
    """Assemble each iteration's tile, or sum them in a carried value."""
    gone = [dim for dim in graph.tiles if dim not in result.shape]
    named = all(isinstance(size, int) or size in DIMS for size in result.shape)
    if len(gone) == len(graph.tiles) and result.dtype in FLOATS and graph.random.random() < 0.8:
        return _carried(graph, result)
    # An iteration whose tile has lost a dim writes to a place of its own along a new axis.
    counts = {
        dim: max(math.ceil(sizes[dim] / graph.tiles[dim]) for sizes in graph.runs) for dim in gone
    }
    whole = [Sample(run, sizes, {}) for run, sizes in enumerate(graph.runs)]
    sizes = (
        result.shape
        if named
        else tuple(
            s if isinstance(s, int) or s in DIMS else max(w.shape([s])[0] for w in whole)
            for s in result.shape
        )
    )
    shape = (*counts.values(), *sizes)
    outs = _output(graph, shape, [sample.shape(shape) for sample in whole], result.dtype)
    for sample, part in zip(graph.samples, result.estimates, strict=True):
        _write(
            outs[sample.run],
            (*(sample.tile[dim] for dim in gone), *graph.window(result.shape, sample)),
            part,
        )
    tile = result.name + (listed(["None"] * len(gone)) if gone else "")
    offsets = listed([*(f"at_{dim}" for dim in gone), *graph.offsets(result.shape)])
    body = _in_loops(graph, [*graph.lines, f"$assemble({tile}, {offsets}, out)"])
    return body, [[Expected(out, result.dtype, -1)] for out in outs]


def _carried(graph: Graph, result: Value) -> tuple[list[str], list[list[Expected]]]:
    expected = []
    pairs = zip(graph.samples, result.estimates, strict=True)
    for _, group in itertools.groupby(pairs, lambda pair: pair[0].run):
        parts = [part for _, part in group]
        total = Estimate.exact(np.zeros_like(parts[0].value))
        for part in parts:
            total = Estimate(total.value + part.value, total.error + part.error).stored("f32")
        expected.append([Expected(total, "f32")])
    loops = _in_loops(graph, [*graph.lines, f"total = total + {result.name}"])
    return [f"total = $zeros({listed(result.shape)}, $f32)", *loops, "return total"], expected


def _in_loops(graph: Graph, lines: list[str]) -> list[str]:
    for dim, tile in reversed(graph.tiles.items()):
        inner = [f"valid_{dim} = min({tile}, {dim} - at_{dim} * {tile})", *lines]
        lines = [f"for at_{dim} in $loop(({dim} + {tile - 1}) // {tile}):"]
        lines += [f"    {line}" for line in inner]
    return lines
