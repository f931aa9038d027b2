"""What each f32 function should give, operands on which to try it, and its error on a core."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from core_code.one_core import DATA, run_function

from npuc.dialect.accuracy import Accuracy
from npuc.dialect.dtypes import Array
from npuc.dialect.elementwise import FUNCTIONS, accuracy_of
from npuc.dialect.isa import LANES, VECTOR_BYTES, family_of
from npuc.dialect.skeleton import STANDARD
from npuc.passes.core.library import elementwise_function

_BATCH_BYTES = 15 * 1024

Sampler = Callable[[np.random.Generator, int], Array]


def apply(target: str, name: str, *operands: Array) -> Array:
    """Runs an elementwise tile function on equally long arrays of 32-bit elements. Gives i32."""
    size, batch = len(operands[0]), _BATCH_BYTES // 4
    dst, *sources = family_of(name).pointers
    results = []
    for start in range(0, size, batch):
        count = min(batch, size - start)
        memory = np.zeros(STANDARD.memory_bytes, np.uint8)
        parameters = {"rows": 1, "vectors": math.ceil(count / LANES)}
        for n, pointer in enumerate([dst, *sources]):
            address = DATA + n * _BATCH_BYTES
            parameters |= {pointer: address, f"{pointer}_row": 0, f"{pointer}_stride": VECTOR_BYTES}
        for pointer, operand in zip(sources, operands, strict=True):
            memory[parameters[pointer] :][: 4 * count] = operand[start:][:count].view(np.uint8)
        after = run_function(target, name, memory, **parameters)
        results.append(after[DATA:][: 4 * count].view(np.int32))
    return np.concatenate(results)


def uniform(low: float, high: float) -> Sampler:
    return lambda random, count: random.uniform(low, high, count)


def octaves(low: float, high: float, signed: bool = True) -> Sampler:
    def sample(random: np.random.Generator, count: int) -> Array:
        signs = random.choice([-1.0, 1.0], count) if signed else 1.0
        return np.asarray(signs * 2.0 ** random.uniform(low, high, count))

    return sample


def _near_quarter_turns(random: np.random.Generator, count: int) -> Array:
    return np.asarray(random.integers(0, 2_670_000, count) * (math.pi / 2))


def _integers(random: np.random.Generator, count: int) -> Array:
    return random.integers(-12, 13, count)


def _below_powers_of_two(random: np.random.Generator, count: int) -> Array:
    """Where the adder drops a last bit."""
    near = 1 - 2.0 ** random.uniform(-24, -6, count)
    return np.asarray(random.choice([-1, 1], count) * near * 2.0 ** random.integers(-8, 9, count))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


@dataclass(frozen=True)
class Case:
    """A function in float64, and groups of samplers with one for each operand."""

    reference: Callable[..., Array]
    samplers: tuple[tuple[Sampler, ...], ...]


def _unary(reference: Callable[[Array], Array], *samplers: Sampler) -> Case:
    return Case(reference, tuple((sampler,) for sampler in samplers))


_ANY = octaves(-103, 127.99)
_POSITIVE = octaves(-126, 127.99, signed=False)
_PAIRS = (
    (_ANY, _ANY),
    (_below_powers_of_two, uniform(0.9, 1.1)),
    (uniform(1, 2), uniform(-2, -1)),
    (_integers, _integers),
)
_ACTIVATIONS = (uniform(-100, 100), uniform(-8, 8), uniform(-1, 1), _ANY, _below_powers_of_two)
_ANGLES = (
    uniform(-4e6, 4e6),
    uniform(-7, 7),
    octaves(-103, 22),
    _near_quarter_turns,
    _below_powers_of_two,
)

CASES = {
    "add": Case(np.add, _PAIRS),
    "sub": Case(np.subtract, _PAIRS),
    "mul": Case(np.multiply, _PAIRS),
    "div": Case(np.divide, (*_PAIRS, (_POSITIVE, _POSITIVE))),
    "pow": Case(
        np.power,
        (
            (_POSITIVE, uniform(-1.1, 1.1)),
            (uniform(0.5, 2), uniform(-260, 260)),
            (uniform(-9, 9), _integers),
            (_ANY, _ANY),
        ),
    ),
    "maximum": Case(np.maximum, _PAIRS),
    "minimum": Case(np.minimum, _PAIRS),
    "neg": _unary(np.negative, _ANY),
    "abs": _unary(np.abs, _ANY),
    "round": _unary(np.rint, _ANY, octaves(-2, 25), lambda random, n: _integers(random, n) + 0.5),
    "beyond_bf16": _unary(FUNCTIONS["beyond_bf16"].meaning, _ANY, _below_powers_of_two),
    "floor": _unary(np.floor, _ANY, octaves(-2, 25), _below_powers_of_two),
    "ceil": _unary(np.ceil, _ANY, octaves(-2, 25), _below_powers_of_two),
    "log1p": _unary(np.log1p, _POSITIVE, uniform(-1, 2), octaves(-30, 0), _below_powers_of_two),
    "expm1": _unary(np.expm1, *_ACTIVATIONS),
    "erf": _unary(np.vectorize(math.erf), *_ACTIVATIONS),
    "reciprocal": _unary(np.reciprocal, _ANY, uniform(1, 2)),
    "sqrt": _unary(np.sqrt, _POSITIVE, uniform(1, 4), _below_powers_of_two),
    "rsqrt": _unary(lambda x: 1 / np.sqrt(x), _POSITIVE, uniform(1, 4), _below_powers_of_two),
    "exp": _unary(np.exp, *_ACTIVATIONS),
    "log": _unary(np.log, _POSITIVE, uniform(0.5, 2), uniform(0.99, 1.01), _below_powers_of_two),
    "sin": _unary(np.sin, *_ANGLES),
    "cos": _unary(np.cos, *_ANGLES),
    "tanh": _unary(np.tanh, *_ACTIVATIONS),
    "sigmoid": _unary(_sigmoid, *_ACTIVATIONS),
    "gelu": _unary(lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2, *_ACTIVATIONS),
    "gelu_tanh": _unary(
        lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)), *_ACTIVATIONS
    ),
}


@dataclass(frozen=True)
class Errors:
    """The worst errors among some samples."""

    relative: float  # Beyond the bound's absolute part.
    ulps: float  # Likewise, in units of the exact result's last place.
    operands: tuple[float, ...]  # Those with the worst relative error.


def errors_of(got: Array, exact: Array, operands: list[Array], bound: Accuracy) -> Errors:
    """Infinity counts as the number after the largest. A NaN is right only where one is due."""
    limit = 2.0**128
    with np.errstate(all="ignore"):
        got, exact = (np.clip(x.astype(np.float64), -limit, limit) for x in (got, exact))
        excess = np.maximum(np.abs(got - exact) - bound.absolute, 0)
        excess = np.where(np.isnan(got) & np.isnan(exact), 0, np.nan_to_num(excess, nan=np.inf))
        size = np.nan_to_num(np.abs(operands).max(0) if bound.of_operands else np.abs(exact))
        relative = np.where(excess > 0, excess / size, 0)
        ulps = np.where(excess > 0, excess / 2.0 ** (np.floor(np.log2(size)) - 23), 0)
    worst = int(np.argmax(relative))
    return Errors(relative[worst], ulps.max(), tuple(float(x[worst]) for x in operands))


def evaluate(target: str, fn: str, rough: bool, operands: list[Array]) -> tuple[Array, Array]:
    """The core's results for f32 operands, and the exact ones."""
    got = apply(target, elementwise_function(fn, "f32", rough), *operands).view(np.float32)
    with np.errstate(all="ignore"):
        return got, CASES[fn].reference(*(x.astype(np.float64) for x in operands))


def measure(target: str, fn: str, rough: bool, samples: int) -> Errors:
    random, groups = np.random.default_rng(0), CASES[fn].samplers
    drawn = [[sample(random, samples // len(groups)) for sample in group] for group in groups]
    operands = [np.concatenate(pieces).astype(np.float32) for pieces in zip(*drawn, strict=True)]
    return errors_of(*evaluate(target, fn, rough, operands), operands, accuracy_of(fn, rough))
