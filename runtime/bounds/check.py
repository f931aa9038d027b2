"""Compares what the device gave for one step with all that a right device could give."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from npuc.dialect.dtypes import Array, DType, bf16, f16, f32
from npuc.dialect.elementwise import ROUGH_EXP_SLOPE, WEIGHT, WEIGHT_SLOPE, WEIGHT_STEP, accuracy_of
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.evaluation.control import Shape
from npuc.dialect.evaluation.functions import Block, Op, Value
from npuc.dialect.isa import LANES
from npuc.dialect.ops.compute import PLAIN
from npuc.runtime.bounds import elementwise, reductions, scans
from npuc.runtime.bounds.interval import Interval, roundoff
from npuc.runtime.bounds.products import product
from npuc.runtime.interpreter import windows
from npuc.runtime.interpreter.evaluator import Evaluator
from npuc.runtime.interpreter.layout import LAYOUTS

_F16_UNDERFLOW = float(np.finfo(np.float16).smallest_subnormal)


class CheckError(NpuError):
    """The device's result for a step is not within `bound` of `expected`, at worst at `index`."""

    def __init__(
        self, got: Array, allowed: Interval, wrong: Array, location: SourceLocation | None
    ) -> None:
        with np.errstate(all="ignore"):
            distance = np.fmax(allowed.low - got, got - allowed.high)
            scale = allowed.high - allowed.low + 2.0**-24 * allowed.magnitude + 1e-45
            excess = np.where(wrong, np.nan_to_num(distance / scale, nan=np.inf), -1)
        self.index = tuple(map(int, np.unravel_index(excess.argmax(), got.shape)))
        low, high = float(allowed.low[self.index]), float(allowed.high[self.index])
        self.got = float(got[self.index])
        self.expected = low if low == high else (low + high) / 2
        self.bound = 0.0 if low == high else (high - low) / 2
        super().__init__(
            f"check failed: {np.count_nonzero(wrong)} of {wrong.size} elements of this step's "
            f"result are wrong; at worst, at {list(self.index)}, the device gave {self.got:.9g} "
            f"but {self.expected:.9g} was expected, within {self.bound:.3g}",
            location,
        )


def check_step(
    block: Block,
    inputs: Sequence[Array | int],
    device_outputs: Sequence[Array],
    precision: str = "exact",
) -> None:
    """Raise `CheckError` if no right device can give these outputs for these inputs.

    `block` is what `read_function` made of a function of pure tensor-level ops.
    """
    locations = {number: op.location for op in block.ops for number in op.results}
    results = step_bounds(block, inputs, precision)
    for number, allowed, output in zip(block.results, results, device_outputs, strict=True):
        with np.errstate(invalid="ignore"):  # Signalling NaNs are data.
            got = output.astype(np.float64).reshape(allowed.low.shape)
        wrong = ~allowed.holds(got)
        if wrong.any():
            raise CheckError(got, allowed, wrong, locations.get(number))


def step_bounds(block: Block, inputs: Sequence[Array | int], precision: str) -> list[Interval]:
    """For each result of a step, the values that a right device may store."""
    results = _IntervalEvaluator(block, precision).run(block, inputs)
    with np.errstate(invalid="ignore"):
        return [Interval.of(result) for result in results]


class _IntervalEvaluator(Evaluator):
    """The interpreter over intervals. What is known exactly stays an array, as it is there."""

    def __init__(self, block: Block, precision: str) -> None:
        super().__init__()
        self.types: dict[Value, Any] = {}
        blocks = [block, *(op.body for op in block.ops if op.body)]
        for each in blocks:
            self.types |= zip(each.arguments, each.argument_types, strict=True)
            self.types |= {op.results[0]: op.dtype for op in each.ops if op.results}
        self.rough = any(self.types.get(n) == bf16 for each in blocks for n in each.results)
        self.lossy = precision == "fast"
        self.weighs = any(op.name == "npu.matmul" for each in blocks for op in each.ops)
        # For the weights of a softmax, the types that they have been rounded to.
        self.weights: dict[Value, list[DType]] = {}

    def apply(self, op: Op, shape: Shape, inputs: list[Any]) -> Any:
        if op.inputs and op.inputs[0] in self.weights and op.name in (*LAYOUTS, "npu.cast"):
            self.weights[op.results[0]] = [*self.weights[op.inputs[0]], op.type]
        if op.name in LAYOUTS and isinstance(inputs[0], Interval):
            return inputs[0].map(lambda x: LAYOUTS[op.name](op, shape, x, *inputs[1:]))
        match op.name:
            case "npu.matmul":
                return self._matmul(op, inputs)
            case "npu.elementwise":
                operands = list(map(Interval.of, inputs))
                fn, cheaper = op.attributes["fn"], (self.rough, self.lossy)
                return elementwise.elementwise(fn, operands, op.type, *cheaper)
            case "npu.cast":
                return elementwise.cast(Interval.of(inputs[0]), self.types[op.inputs[0]], op.type)
            case "npu.reduce" if op.attributes["kind"] != "argmax":
                return self._reduce(op, Interval.of(inputs[0]), op.attributes["axis"])
            case "npu.softmax":
                return self._softmax(op, Interval.of(inputs[0]))
            case "npu.correlate":
                return self._correlate(op, shape, *map(Interval.of, inputs))
            case "npu.cumulate":
                return scans.cumulate(op, Interval.of(inputs[0]))
            case "npu.scatter" if op.type.kind == "float":
                return scans.scatter(op, shape, *inputs)
        if any(isinstance(value, Interval) for value in inputs):
            raise op.error(f"{op.name} of a computed value cannot be checked as part of a step")
        return super().apply(op, shape, inputs)

    def stacked(self, parts: list[Any], axis: int) -> Any:
        if not parts:
            return super().stacked(parts, axis)
        fields = zip(*((x.low, x.high, x.nan) for x in map(Interval.of, parts)), strict=True)
        return Interval(*(np.stack(field, axis) for field in fields))

    def _correlate(self, op: Op, shape: Shape, x: Interval, *weights: Interval) -> Interval:
        terms = x.map(partial(windows.taps_of, op, shape))
        if weights:
            every = terms.low.shape
            factors = weights[0].map(lambda w: np.broadcast_to(windows.weights_of(op, w), every))
            terms = elementwise.elementwise("mul", [terms, factors], f32, rough=True)
        return self._reduce(op, terms, -1).map(lambda folded: folded[..., 0])

    def _matmul(self, op: Op, inputs: list[Any]) -> Interval:
        types = self.types[op.inputs[0]], self.types[op.inputs[1]]
        integers = all(dtype.kind == "int" for dtype in types)
        a, b = map(self._unnormalised, op.inputs, inputs)
        result = product(a, b, types, self.lossy and not integers, op.type == bf16)
        if op.type.kind == "float":
            return result.perhaps_rounded(op.type)
        return elementwise.cast(result, types[0] if integers else bf16, op.type)

    def _unnormalised(self, number: Value, operand: Any) -> Any:
        """An online softmax rounds its weights, and perhaps their sum, before it divides."""
        if number not in self.weights:
            return operand
        types = {dtype for dtype in self.weights[number] if dtype.kind == "float"}
        was_cast = len(types) > 1
        relative = (3 if was_cast else 2) * sum(map(roundoff, types))
        underflow = np.where(operand.high > 0, _F16_UNDERFLOW, 0) if f16 in types else 0.0
        return operand.widened(relative, underflow)

    def _reduce(self, op: Op, x: Interval, axis: int) -> Interval:
        kind, is_float = op.attributes["kind"], op.type.kind == "float"
        if kind == "sum":
            result = reductions.total(x, axis, exact=not is_float)
        else:
            result = reductions.extreme(kind, x, axis)
        return result.perhaps_rounded(op.type) if is_float else elementwise.wrapped(result, op.type)

    def _softmax(self, op: Op, x: Interval) -> Interval:
        axis = op.attributes["axis"]
        rescalings = x.low.shape[axis] // LANES + 1  # Of a running sum, as its maximum grows.
        steps = [("exp", self.rough, 2), ("reciprocal", self.rough, 1), ("mul", self.rough, 1)]
        steps += [("exp", False, 2 * rescalings), ("mul", False, 2 * rescalings)]
        errors = [n * accuracy_of(fn, rough, self.lossy).relative for fn, rough, n in steps]
        slope = ROUGH_EXP_SLOPE if bf16 in self.types.values() else 0.0
        if slope and (self.weighs or self.lossy):
            errors += [2 * WEIGHT.relative, 4 * rescalings * WEIGHT_STEP * self.lossy]
            slope = WEIGHT_SLOPE if self.lossy else slope
        relative = math.expm1(sum(errors))
        self.weights[op.results[0]] = [op.type]
        weights = reductions.softmax(x, axis, relative, slope).perhaps_rounded(op.type)
        if PLAIN in op.attributes:
            return weights.or_nan((x.low == -np.inf).all(axis, keepdims=True))
        return weights
