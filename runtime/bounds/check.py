"""Compares what the device gave for one step with all that a right device could give."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npuc.dialect.dtypes import Array, DType, bf16, f16
from npuc.dialect.elementwise import ROUGH_EXP_SLOPE, accuracy_of
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.isa import LANES
from npuc.dialect.mlir import func
from npuc.runtime.bounds import elementwise, reductions
from npuc.runtime.bounds.interval import Interval, roundoff
from npuc.runtime.bounds.products import product
from npuc.runtime.interpreter.evaluator import Evaluator
from npuc.runtime.interpreter.layout import LAYOUTS, Shape
from npuc.runtime.interpreter.program import Block, Node, Slot, read_function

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
    step: func.FuncOp | Block,
    inputs: Sequence[Array | int],
    device_outputs: Sequence[Array],
    precision: str = "exact",
) -> None:
    """Raise `CheckError` if no right device can give these outputs for these inputs.

    `step` is a function of pure tensor-level ops, or what `read_function` made of one.
    """
    block = step if isinstance(step, Block) else read_function(step)
    locations = {slot: node.location for node in block.nodes for slot in node.results}
    results = step_bounds(block, inputs, precision)
    for slot, allowed, output in zip(block.results, results, device_outputs, strict=True):
        with np.errstate(invalid="ignore"):  # Signalling NaNs are data.
            got = output.astype(np.float64).reshape(allowed.low.shape)
        wrong = ~allowed.holds(got)
        if wrong.any():
            raise CheckError(got, allowed, wrong, locations.get(slot))


def step_bounds(block: Block, inputs: Sequence[Array | int], precision: str) -> list[Interval]:
    """For each result of a step, the values that a right device may store."""
    results = _IntervalEvaluator(block, precision).run(block, inputs)
    with np.errstate(invalid="ignore"):
        return [Interval.of(result) for result in results]


class _IntervalEvaluator(Evaluator):
    """The interpreter over intervals. What is known exactly stays an array, as it is there."""

    def __init__(self, block: Block, precision: str) -> None:
        super().__init__()
        self.types: dict[Slot, Any] = dict(zip(block.arguments, block.argument_types, strict=True))
        self.types |= {node.results[0]: node.dtype for node in block.nodes if node.results}
        self.rough = any(self.types[slot] == bf16 for slot in block.results)
        self.lossy = precision == "fast"
        # For the weights of a softmax, the types that they have been rounded to.
        self.weights: dict[Slot, list[DType]] = {}

    def apply(self, node: Node, shape: Shape, inputs: list[Any]) -> Any:
        if node.inputs and node.inputs[0] in self.weights and node.name in (*LAYOUTS, "npu.cast"):
            self.weights[node.results[0]] = [*self.weights[node.inputs[0]], node.type]
        if node.name in LAYOUTS and isinstance(inputs[0], Interval):
            return inputs[0].map(lambda x: LAYOUTS[node.name](node, shape, x, *inputs[1:]))
        match node.name:
            case "npu.matmul":
                return self._matmul(node, inputs)
            case "npu.elementwise":
                operands = list(map(Interval.of, inputs))
                return elementwise.elementwise(
                    node.attributes["fn"], operands, node.type, self.rough
                )
            case "npu.cast":
                return elementwise.cast(
                    Interval.of(inputs[0]), self.types[node.inputs[0]], node.type
                )
            case "npu.reduce" if node.attributes["kind"] != "argmax":
                return self._reduce(node, Interval.of(inputs[0]))
            case "npu.softmax":
                return self._softmax(node, Interval.of(inputs[0]))
        if any(isinstance(value, Interval) for value in inputs):
            raise node.error(f"{node.name} of a computed value cannot be checked as part of a step")
        return super().apply(node, shape, inputs)

    def _matmul(self, node: Node, inputs: list[Any]) -> Interval:
        types = self.types[node.inputs[0]], self.types[node.inputs[1]]
        integers = all(dtype.kind == "int" for dtype in types)
        a, b = map(self._unnormalised, node.inputs, inputs)
        result = product(a, b, types, self.lossy and not integers, node.type == bf16)
        if node.type.kind == "float":
            return result.perhaps_rounded(node.type)
        return elementwise.cast(result, types[0] if integers else bf16, node.type)

    def _unnormalised(self, slot: Slot, operand: Any) -> Any:
        """An online softmax rounds its weights, and perhaps their sum, before it divides."""
        if slot not in self.weights:
            return operand
        types = {dtype for dtype in self.weights[slot] if dtype.kind == "float"}
        was_cast = len(types) > 1
        relative = (3 if was_cast else 2) * sum(map(roundoff, types))
        underflow = np.where(operand.high > 0, _F16_UNDERFLOW, 0) if f16 in types else 0.0
        return operand.widened(relative, underflow)

    def _reduce(self, node: Node, x: Interval) -> Interval:
        kind, axis, is_float = (
            node.attributes["kind"],
            node.attributes["axis"],
            node.type.kind == "float",
        )
        if kind == "sum":
            result = reductions.total(x, axis, exact=not is_float)
        else:
            result = reductions.extreme(kind, x, axis)
        return (
            result.perhaps_rounded(node.type)
            if is_float
            else elementwise.wrapped(result, node.type)
        )

    def _softmax(self, node: Node, x: Interval) -> Interval:
        axis = node.attributes["axis"]
        rescalings = x.low.shape[axis] // LANES + 1  # Of a running sum, as its maximum grows.
        steps = [("exp", self.rough, 2), ("reciprocal", self.rough, 1), ("mul", self.rough, 1)]
        steps += [("exp", False, 2 * rescalings), ("mul", False, 2 * rescalings)]
        relative = math.expm1(sum(n * accuracy_of(fn, rough).relative for fn, rough, n in steps))
        self.weights[node.results[0]] = [node.type]
        slope = ROUGH_EXP_SLOPE if bf16 in self.types.values() else 0.0
        return reductions.softmax(x, axis, relative, slope).perhaps_rounded(node.type)
