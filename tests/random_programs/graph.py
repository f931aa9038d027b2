"""A kernel in the making: its lines, and each value's estimates at the sizes it will be run at."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from random_programs.estimates import FLOATS, FORMATS, GRID, GRID_LIMIT, NUMPY, Estimate, Unsuitable

Size = int | str  # A number, or a Python expression of the dims.
Shape = tuple[Size, ...]

DIMS = ("M", "N", "K")
SMALL_SIZES = (1, 2, 3, 4, 5, 7, 8, 9)
EDGE_SIZES = (15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 127, 128, 129, 255, 256, 257)
LONG_SIZES = (511, 513, 1023, 1025, 1031, 2049, 4097)
MAX_ELEMENTS = (150_000, 1_500_000)  # Of most programs, and of one in ten.
MAX_MAGNITUDE = 20_000  # Within f16.
MAX_RANK = 4
RUNS = 3  # Calls of a kernel. The last has the sizes of the one before, so it reuses a stream.
UNDEFINED_IF_EMPTY = (ValueError, IndexError)  # As from the largest of no elements.
INDEX = "Index"  # In place of a parameter's dtype.
# Besides the plain programs, what each kind adds.
KINDS = ("plain", "formats", "fast", "empty", "special")


@dataclass(frozen=True)
class Sample:
    """One evaluation of the body: a call, and in tile style one iteration of its loops."""

    run: int
    sizes: dict[str, int]
    tile: dict[str, int]  # The iteration's number along each tiled dim.

    def shape(self, shape: Iterable[Size]) -> tuple[int, ...]:
        return tuple(int(eval(str(size), {}, self.sizes)) for size in shape)


@dataclass(frozen=True)
class Value:
    name: str
    shape: Shape
    dtype: str
    estimates: list[Estimate]  # For each sample.

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Shape
    dtype: str
    arrays: list[Any]  # For each run.


class Graph:
    """In `lines`, a `$` stands before each name that Python takes from `npu`."""

    def __init__(self, seed: int, tiled: int, kind: str = "plain") -> None:
        self.kind = kind
        self.random = random.Random(seed)
        self.data = np.random.default_rng(seed)
        self.tiles = {dim: self.random.choice([2, 3, 8, 16, 24, 64, 200]) for dim in DIMS[:tiled]}
        self.runs = [{dim: self._dim_size(dim) for dim in DIMS} for _ in range(RUNS - 1)]
        if kind == "empty":
            self.random.choice(self.runs)[self.random.choice(DIMS)] = 0
        self.runs.append(self.runs[-1])
        self.max_elements = MAX_ELEMENTS[self.random.random() < 0.1]
        self.samples = [sample for run in range(RUNS) for sample in self._samples(run)]
        self.parameters: list[Parameter] = []
        self.values: list[Value] = []
        self.lines: list[str] = []
        self.float = self.random.choice(FLOATS)
        self.mixes_types = self.random.random() < 0.4

    def _dim_size(self, dim: str) -> int:
        if dim not in self.tiles:
            return self.static_size()
        return max(1, self.tiles[dim] * self.random.randint(1, 3) + self.random.randint(-1, 1))

    def _samples(self, run: int) -> Iterable[Sample]:
        sizes = self.runs[run]
        counts = [range(math.ceil(sizes[dim] / tile)) for dim, tile in self.tiles.items()]
        for numbers in itertools.product(*counts):
            at = dict(zip(self.tiles, numbers, strict=True))
            valid = {d: min(t, sizes[d] - at[d] * t) for d, t in self.tiles.items()}
            yield Sample(run, sizes | valid, at)

    def static_size(self) -> int:
        (sizes,) = self.random.choices([SMALL_SIZES, EDGE_SIZES, LONG_SIZES], [10, 10, 1])
        return self.random.choice(sizes)

    def size(self) -> Size:
        free = [dim for dim in DIMS if dim not in self.tiles]
        if self.kind == "empty" and self.random.random() < 0.05:
            return 0
        return self.random.choice(free) if self.random.random() < 0.4 else self.static_size()

    def float_type(self) -> str:
        return self.random.choice(FLOATS) if self.mixes_types else self.float

    def is_tiled(self, size: Size) -> bool:
        return size in self.tiles

    def input(self, shape: Shape, dtype: str, span: tuple[int, int] | None = None) -> Value:
        """A new argument; in a loop, its tile. `span` is the range of an integer's values."""
        if not all(isinstance(size, int) or size in DIMS for size in shape):
            raise Unsuitable
        name, whole = f"a{len(self.parameters)}", [Sample(0, sizes, {}) for sizes in self.runs]
        self._check_size(shape, whole)
        arrays = [self._draw(sample.shape(shape), dtype, span) for sample in whole]
        self.parameters.append(Parameter(name, shape, dtype, arrays))
        estimates = [Estimate.exact(arrays[s.run][self.window(shape, s)]) for s in self.samples]
        if not any(map(self.is_tiled, shape)):
            self.values.append(Value(name, shape, dtype, estimates))
            return self.values[-1]
        return self._record(self.view_of(name, shape), shape, dtype, estimates)

    def view_of(self, name: str, shape: Shape) -> str:
        """Code for this iteration's tile of an argument."""
        nominal = listed(self.tiles.get(str(size), size) for size in shape)
        valid = listed(map(self.extent, shape))
        return f"$view({name}, {nominal}, {listed(self.offsets(shape))}, valid_shape={valid})"

    def index(self, highest: Callable[[Sample], int]) -> Value:
        """A new `Index` argument, from 0 to what each sample of its call allows."""
        limits = [
            min((highest(s) for s in self.samples if s.run == run), default=0)
            for run in range(RUNS)
        ]
        name, numbers = f"a{len(self.parameters)}", [self.random.randint(0, n) for n in limits]
        self.parameters.append(Parameter(name, (), INDEX, numbers))
        return Value(name, (), INDEX, [Estimate.exact(numbers[s.run]) for s in self.samples])

    def _draw(
        self, shape: tuple[int, ...], dtype: str, span: tuple[int, int] | None
    ) -> NDArray[np.generic]:
        if dtype in FORMATS:
            return self._draw_blocks(shape, dtype)
        if dtype in FLOATS:
            values = self.data.standard_normal(shape)
            if self.kind == "fast":
                values = np.trunc(np.fmod(values, GRID_LIMIT) * GRID) / GRID
            if self.kind == "special":  # Halves, so that there are ties.
                rare = self.data.random(shape) < self.random.choice([0, 0.002, 0.05])
                specials = self.data.choice([np.nan, np.inf, -np.inf], shape)
                values = np.where(rare, specials, np.round(values * 2) / 2)
            return np.asarray(values).astype(NUMPY[dtype])
        low, high = span or (
            (0, 2) if dtype == "bool" else self.random.choice([(-4, 5), (-128, 128)])
        )
        return np.asarray(self.data.integers(low, high, shape)).astype(NUMPY[dtype])

    def _draw_blocks(self, shape: tuple[int, ...], format: str) -> NDArray[np.generic]:
        """Values that the format holds exactly."""
        block, span, first = FORMATS[format]
        codes = self.data.integers(span.start, span.stop, shape)
        codes[..., ::block] = first
        exponents = self.data.uniform(0, 2, codes[..., ::block].shape)
        scales = 2 ** (exponents.round() if format == "bfloat8_b" else exponents) / span.stop
        spread = scales.astype(np.float16).repeat(block, -1)[..., : shape[-1]]
        return (codes * spread.astype(np.float64)).astype(np.float32)

    def extent(self, size: Size) -> Size:
        """How the body names a size."""
        return f"valid_{size}" if self.is_tiled(size) else size

    def offsets(self, shape: Shape) -> list[Size]:
        return [f"at_{s} * {self.tiles[str(s)]}" if self.is_tiled(s) else 0 for s in shape]

    def window(self, shape: Shape, sample: Sample) -> tuple[slice, ...]:
        """Where a sample's tile lies in a whole tensor."""
        starts = [sample.tile.get(str(size), 0) * self.tiles.get(str(size), 0) for size in shape]
        return tuple(slice(a, a + n) for a, n in zip(starts, sample.shape(shape), strict=True))

    def emit(
        self,
        code: str,
        shape: Sequence[Size],
        dtype: str,
        function: Callable[..., Estimate],
        *operands: Value | list[Sample],
    ) -> Value:
        """A new value. `function` takes each operand's estimate, or the sample."""
        self._check_size(shape, self.samples)
        columns = [x.estimates if isinstance(x, Value) else x for x in operands]
        with np.errstate(all="ignore"):
            estimates = [function(*row) for row in zip(*columns, strict=True)]
        for sample, (value, error) in zip(self.samples, estimates, strict=True):
            assert value.shape == error.shape == sample.shape(shape), code
            limit = MAX_MAGNITUDE if dtype in FLOATS else 2**23
            special = ~np.isfinite(value) & (self.kind == "special" and dtype in FLOATS)
            size = np.abs(np.where(special, 0, value))
            need((size + error < limit).all())
            need(not value.size or error.mean() <= 0.1 * size.mean() + 1e-6)  # Zeros must not pass.
        return self._record(code, tuple(shape), dtype, estimates)

    def _check_size(self, shape: Sequence[Size], samples: list[Sample]) -> None:
        if len(shape) > MAX_RANK or any(shape.count(dim) > 1 for dim in self.tiles):
            raise Unsuitable
        counts = [math.prod(sample.shape(shape)) for sample in samples]
        if not all((self.kind != "empty") <= count <= self.max_elements for count in counts):
            raise Unsuitable

    def _record(self, code: str, shape: Shape, dtype: str, estimates: list[Estimate]) -> Value:
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {code}")
        self.values.append(Value(name, shape, dtype, estimates))
        return self.values[-1]

    def attempt(self, step: Callable[[], Value]) -> Value | None:
        """The step's value; or None, and no trace of it, if it is unsuitable."""
        lists = (self.parameters, self.values, self.lines)
        lengths = list(map(len, lists))
        refusals = (Unsuitable, *UNDEFINED_IF_EMPTY) if self.kind == "empty" else Unsuitable
        try:
            return step()
        except refusals:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            return None


def listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def need(condition: object) -> None:
    if not condition:
        raise Unsuitable
