"""A ladder of checked kernels, simplest first, for the first contact with an NPU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import npuc as npu
from npuc.compiler.language.elementwise import UNARY
from npuc.dialect.dtypes import Array, DType

ROWS = npu.Dim("ROWS")
FUNCTIONS = (*UNARY, "round", "gelu")


@dataclass(frozen=True)
class Rung:
    """One test, and what its failure points at. It raises an NpuError if it fails."""

    name: str
    suspect: str
    run: Callable[[], None]
    essential: bool = False  # If it fails, the later ones can tell nothing more.


def _copy(x: Any, out: Any) -> None:
    out[:, :] = x


def _add(x: Any, y: Any) -> Any:
    return x + y


def _product(x: Any, y: Any) -> Any:
    return x @ y


def _multiply(x: Any, y: Any) -> Any:
    return x * y


def _divide(x: Any, y: Any) -> Any:
    return x / y


def _power(x: Any, y: Any) -> Any:
    return x**y


def _larger(x: Any, y: Any) -> Any:
    return npu.maximum(x, y)


def _row_sums(x: Any) -> Any:
    return npu.sum(x, axis=1)


def _linear(x: Any, weights: Any) -> Any:
    return x @ weights.T


def _softmax(x: Any) -> Any:
    return npu.softmax(x)


def _double(x: "npu.Tensor[[ROWS, 64], npu.bf16]") -> Any:  # type: ignore[valid-type, type-arg]
    return x + x


def _applying(name: str) -> Callable[[Any], Any]:
    function = getattr(npu, name)

    def apply(x: Any) -> Any:
        return function(x)

    return apply


def _data(dtype: DType, seed: int = 0, rows: int = 64) -> Array:
    values = np.random.default_rng(seed).uniform(0.1, 4.0, (rows, 64))
    return (values * 30 if dtype.kind == "int" else values).astype(dtype.numpy)


def _checked(function: Callable[..., Any], dtype: DType, operands: int = 2) -> None:
    npu.jit(function)(*(_data(dtype, seed) for seed in range(operands)))


def _signed(*shape: int, dtype: DType = npu.f32) -> Array:
    """Of both signs and many sizes, so that sums cancel and cross powers of two."""
    random = np.random.default_rng(shape)
    return (random.normal(size=shape) * 2.0 ** random.integers(-4, 3, shape)).astype(dtype.numpy)


def _signed_sums() -> None:
    x = _signed(64, 64)
    npu.jit(_add)(x, x.T.copy())
    npu.jit(_row_sums)(x)


def _special_values() -> None:
    values = np.resize(np.array([0, -0.0, np.inf, -np.inf, np.nan, -1, 3e38, 1e-30], "f4"), 64)
    x, y = np.meshgrid(values, values)
    for function in (_add, _multiply, _divide, _larger):
        npu.jit(function)(x, y)


def _weights(format: str) -> None:
    weights = npu.quantize(_signed(64, 128), format)
    for rows in (1, 32):
        npu.jit(_linear)(_signed(rows, 128, dtype=npu.bf16), weights)


def _fast_product() -> None:
    with npu.options(precision="fast"):
        npu.jit(_linear)(_signed(32, 128, dtype=npu.bf16), _signed(64, 128, dtype=npu.bf16))


def _attention() -> None:
    q, k, v = (_signed(1, *shape, 64, dtype=npu.bf16) / 4 for shape in ((4, 33), (2, 70), (2, 71)))
    npu.kernels.attention(*(x.astype(npu.bf16.numpy) for x in (q, k, v[:, :, 1:])), causal=True)


def _two_shapes() -> None:
    kernel = npu.jit(_double)
    kernel(_data(npu.bf16, rows=256))
    with npu.profile() as counts:
        for rows in (37, 256):
            kernel(_data(npu.bf16, rows=rows))
    if counts.compilations or counts.configurations:
        raise npu.NpuError("a second shape compiled again, or loaded the array again")


def ladder() -> Iterator[Rung]:
    """To be run with the option `check`, which compares each step with the interpreter."""
    yield Rung(
        "copy",
        "routes, descriptors, locks or the sequencer",
        partial(_checked, _copy, npu.i32),
        True,
    )
    for name, suspect, function, dtype in (
        ("add i32", "vector loads and stores", _add, npu.i32),
        ("add bf16", "conversions or the rounding mode", _add, npu.bf16),
        ("add f16", "the shifts that convert f16", _add, npu.f16),
        ("matmul bf16", "shuffles or the bf16 product", _product, npu.bf16),
        ("matmul i8", "shuffles or the i8 product", _product, npu.i8),
        ("matmul f32", "the split into bf16 parts", _product, npu.f32),
        ("multiply f32", "how the accumulator rounds", _multiply, npu.f32),
        ("divide f32", "how the accumulator rounds", _divide, npu.f32),
        ("power f32", "log or exp", _power, npu.f32),
    ):
        yield Rung(name, suspect, partial(_checked, function, dtype))
    yield Rung("sums f32", "how the adder aligns and rounds", _signed_sums)
    yield Rung("special values", "the adder's zeros, infinities and NaNs", _special_values)
    for name in FUNCTIONS:
        yield Rung(name, "its tile function", partial(_checked, _applying(name), npu.f32, 1))
    yield Rung("softmax", "reductions across lanes", partial(_checked, _softmax, npu.bf16, 1))
    for format in ("bfloat8_b", "q8_0", "q4_0"):
        yield Rung(f"weights {format}", "its unpacking", partial(_weights, format))
    yield Rung("fast product", "the conversion to BFP16, or its product", _fast_product)
    yield Rung("attention", "masks, or steps that pass tiles through the memtiles", _attention)
    yield Rung("two shapes", "state that a dispatch leaves behind", _two_shapes)
