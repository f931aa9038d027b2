"""Whole random kernels, in whole-tensor style and in tile style."""

import functools
import random
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from random_programs import arithmetic, edges, layouts, windows
from random_programs.endings import Expected, finish
from random_programs.estimates import FORMATS, INTEGERS, NUMPY
from random_programs.graph import DIMS, INDEX, RUNS, Graph, Parameter, Value, listed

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
    arithmetic.add_positions: 2,
    arithmetic.reduce: 7,
    arithmetic.normalise: 4,
    arithmetic.topk: 1,
    arithmetic.softmax: 3,
    arithmetic.masked_softmax: 2,
    arithmetic.matmul: 12,
    edges.own_top: 3,
    edges.own_extreme: 2,
    edges.several_users: 2,
    edges.large_integer: 3,
    edges.limit_scalar: 2,
    layouts.transpose: 5,
    layouts.cut: 5,
    layouts.window: 4,
    layouts.new_axis: 2,
    layouts.reshape: 5,
    layouts.repeat: 2,
    layouts.join: 3,
    layouts.take: 2,
    layouts.attend: 5,
    **dict.fromkeys((windows.pad, windows.pool, windows.convolve, windows.running_sum), 3),
    **dict.fromkeys((windows.flip, windows.slide, windows.take_along, windows.add_at), 2),
}
ON_FORMATS = {
    arithmetic.unpack: 8,
    **dict.fromkeys((layouts.cut, layouts.window, layouts.transpose, layouts.reshape), 3),
    **dict.fromkeys((layouts.new_axis, layouts.repeat, layouts.take), 1),
}
ON_SPECIALS = {**OPERATIONS, edges.classify: 4, arithmetic.topk: 4}
MAX_OPERATIONS = 7


@dataclass(frozen=True)
class Call:
    arguments: list[NDArray[np.generic] | int]
    expected: list[Expected]


@dataclass(frozen=True)
class Program:
    """A kernel called `program`, and calls of it that differ only in their dynamic sizes."""

    seed: int
    parameters: list[Parameter]
    body: list[str]
    calls: list[Call]
    kind: str = "plain"

    @property
    def is_refused(self) -> bool:
        """Whether it has a scalar that its tensor's type cannot hold."""
        return any("refused =" in line for line in self.body)

    def text(self) -> str:
        """As a .npu file."""
        signature = ", ".join(
            f"{p.name}: " + (INDEX if p.dtype == INDEX else f"{p.dtype}{listed(p.shape)}")
            for p in self.parameters
        )
        lines = [*(f"dim {dim}" for dim in DIMS), "", f"kernel program({signature}):"]
        return "\n".join(lines + [f"    {line}" for line in self.body]).replace("$", "") + "\n"

    def python(self) -> str:
        """As a Python module."""
        signature = ", ".join(
            f"{p.name}: $"
            + (INDEX if p.dtype == INDEX else f"Tensor[{listed(p.shape)}, ${p.dtype}]")
            for p in self.parameters
        )
        lines = ["import npuc as npu", *(f'{dim} = $Dim("{dim}")' for dim in DIMS)]
        lines += ["@$jit", f"def program({signature}):", *(f"    {line}" for line in self.body)]
        return "\n".join(lines).replace("$", "npu.") + "\n"


def generate(seed: int, kind: str = "plain") -> Program:
    """The program of a seed. A draw whose sizes do not work out is drawn again."""
    choose = random.Random(seed)
    tiled = choose.choice([0, 0, 0, 0, 1, 1, 2])
    while True:
        graph = Graph(choose.getrandbits(48), tiled, kind)
        if (result := _grow(graph)) is None or not _shows_its_kind(graph, result):
            continue
        body, expected = finish(graph, result)
        calls = [
            Call([p.arrays[run] for p in graph.parameters], expected[run]) for run in range(RUNS)
        ]
        sizes = {s: f"{p.name}.shape[{i}]" for p in graph.parameters for i, s in enumerate(p.shape)}
        used = [dim for dim in DIMS if re.search(rf"\b{dim}\b", " ".join(body))]
        if all(dim in sizes for dim in used):
            return Program(
                seed, graph.parameters, [f"{d} = {sizes[d]}" for d in used] + body, calls, kind
            )


def _shows_its_kind(graph: Graph, result: Value) -> bool:
    arrays = [array for parameter in graph.parameters for array in parameter.arrays]
    return {
        "plain": True,
        "formats": result.dtype in NUMPY and any(p.dtype in FORMATS for p in graph.parameters),
        "fast": any(" @ " in line or "$matmul" in line for line in graph.lines),
        "empty": 0 in map(np.size, arrays),
        "special": not all(np.isfinite(array).all() for array in arrays),
    }[graph.kind]


def _grow(graph: Graph) -> Value | None:
    choose = graph.random
    shape = [
        *graph.tiles,
        *(graph.size() for _ in range(choose.choice([1, 2, 2, 2, 3, 3, 4]) - len(graph.tiles))),
    ]
    if choose.random() < 0.3:
        choose.shuffle(shape)
    dtype = graph.float_type() if choose.random() < 0.85 else choose.choice(INTEGERS)
    if graph.kind == "formats" and choose.random() < 0.5:
        dtype = choose.choice(list(FORMATS))
    first = last = graph.attempt(lambda: graph.input(tuple(shape), dtype))
    if last is None:
        return None
    if choose.random() < 0.1:
        vector, matrix = ([choose.choice([1, 8, 16, 40, 64]) for _ in range(n)] for n in (2, 3))
        graph.lines.append(f"$tile_hint(vector={vector}, matrix={matrix})")
    remaining = choose.randint(1, MAX_OPERATIONS)
    for _ in range(10 * remaining):
        operations = ON_SPECIALS if graph.kind == "special" else OPERATIONS
        operations = ON_FORMATS if last.dtype in FORMATS else operations
        (operation,) = choose.choices(list(operations), list(operations.values()))
        if (value := graph.attempt(functools.partial(operation, graph, last))) is not None:
            last, remaining = value, remaining - 1
        if remaining == 0:
            break
    return None if last is first else last
