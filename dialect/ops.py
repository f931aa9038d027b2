# mypy: disable-error-code="call-arg, misc, name-defined"
"""The tensor-level ops of the `npu` dialect, each with its verifier.

Tensors are immutable and buffers mutable. Every op that gives a tensor ends in the dynamic sizes of
its result. Build ops with `npuc.dialect.tensors`, which works out types and sizes.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from npuc.dialect.dtypes import bool_, i32
from npuc.dialect.elementwise import FUNCTIONS
from npuc.dialect.mlir import ext, ir
from npuc.dialect.op_base import NpuOp, ShapedOp, expect, is_index, is_tensor
from npuc.dialect.types import BufferType, StaticShape, dtype_of, static_shape

Tensor: TypeAlias = ext.Operand[ir.RankedTensorType]
Buffer: TypeAlias = ext.Operand[BufferType]
Index: TypeAlias = ext.Operand[ir.IndexType]
TensorResult: TypeAlias = ext.Result[ir.RankedTensorType]

REDUCTIONS = ("sum", "max", "min", "argmax")


class DimOp(NpuOp, name="dim", traits=[ext.Pure]):
    """The size of a buffer along an axis."""

    buffer: Buffer
    axis: ir.IntegerAttr
    size: ext.Result[ir.IndexType]

    def check(self) -> None:
        _axis(self, self.buffer)


class ElementOp(NpuOp, name="element", traits=[ext.Pure]):
    """One element of an integer tensor, read by the host, which checks the indices' range."""

    source: Tensor
    indices: Sequence[Index]
    value: ext.Result[ir.IndexType]

    def check(self) -> None:
        expect(dtype_of(self.source.type).kind == "int", "needs an integer tensor")
        expect(len(self.indices) == len(_shape(self.source)), "needs an index for each axis")


class RequireOp(NpuOp, name="require"):
    """A check made before the dispatch. Each `{}` in the message takes the next value."""

    condition: ext.Operand[ir.IntegerType[1]]
    values: Sequence[Index]
    message: ir.StringAttr

    def check(self) -> None:
        fits = self.message.value.count("{}") == len(self.values)
        expect(fits, "needs a value for each {} in its message")

    def explain(self, values: Sequence[int]) -> str:
        """The message for a failure at these values."""
        first, *pieces = str(self.message.value).split("{}")
        return first + "".join(f"{v}{piece}" for v, piece in zip(values, pieces, strict=True))


class AllocOp(ShapedOp, name="alloc"):
    """A new buffer, whose contents are undefined."""

    sizes: Sequence[Index]
    buffer: ext.Result[BufferType]

    def input_count(self) -> int:
        return 0


class ReadOp(ShapedOp, name="read"):
    """A snapshot of a buffer at this point of the program."""

    buffer: Buffer
    sizes: Sequence[Index]
    output: TensorResult

    def check(self) -> None:
        expect(self.buffer.type.tensor == self.output.type, "must give the buffer's tensor type")


class AssembleOp(NpuOp, name="assemble"):
    """Writes `source[i]` to `buffer[offsets + i * steps]`. An `npu.require` guards the bounds."""

    source: Tensor
    buffer: Buffer
    offsets: Sequence[Index]
    steps: Any

    def check(self) -> None:
        _same_dtype(self.source, self.buffer)
        _check_window(self, self.source, self.buffer)


class ViewOp(ShapedOp, name="view", traits=[ext.Pure]):
    """Gives `source[offsets + i * steps]`. An `npu.require` guards the bounds."""

    source: Tensor
    offsets_and_sizes: Sequence[Index]
    steps: Any
    output: TensorResult

    @property
    def offsets(self) -> list[ir.Value]:
        return self.inputs[1:]

    def input_count(self) -> int:
        return 1 + len(_shape(self.source))

    def check(self) -> None:
        _same_dtype(self.source, self.output)
        _check_window(self, self.output, self.source)


class UnaryOp(ShapedOp):
    """An op from one tensor to another."""

    source: Tensor
    sizes: Sequence[Index]
    output: TensorResult


class SizedOp(UnaryOp, name="sized", traits=[ext.Pure]):
    """Attaches its dynamic sizes to a tensor that a loop carries or gives."""

    def check(self) -> None:
        expect(self.source.type == self.output.type, "must keep its operand's type")


class ReshapeOp(UnaryOp, name="reshape", traits=[ext.Pure]):
    """The same elements, in row-major order, under another shape."""

    def check(self) -> None:
        _same_dtype(self.source, self.output)
        before, after = _shape(self.source), _shape(self.output)
        if None not in before + after:
            counts = {math.prod(size or 0 for size in shape) for shape in (before, after)}
            expect(len(counts) == 1, "must keep the number of elements")


class TransposeOp(UnaryOp, name="transpose", traits=[ext.Pure]):
    """Axis `i` of the result is axis `permutation[i]` of the source."""

    permutation: Any

    def check(self) -> None:
        _same_dtype(self.source, self.output)
        shape, order = _shape(self.source), _integers(self, "permutation")
        expect(sorted(order) == list(range(len(shape))), "needs a permutation of its axes")
        _gives(self.output, [shape[axis] for axis in order])


class BroadcastOp(UnaryOp, name="broadcast", traits=[ext.Pure]):
    """Expands axes whose static size is 1."""

    def check(self) -> None:
        _same_dtype(self.source, self.output)
        _same_rank(self.source, self.output)
        pairs = zip(_shape(self.source), _shape(self.output), strict=True)
        expect(all(old in (1, new) for old, new in pairs), "can only expand axes of size 1")


class RepeatOp(UnaryOp, name="repeat", traits=[ext.Pure]):
    """Repeats each element `count` times along an axis, as `numpy.repeat` does."""

    axis: ir.IntegerAttr
    count: ir.IntegerAttr

    def check(self) -> None:
        _same_dtype(self.source, self.output)
        expect(self.count.value > 0, "needs a positive count")
        axis, shape = _axis(self, self.source), _shape(self.source)
        size = shape[axis]
        _gives(self.output, _with(shape, axis, size and size * self.count.value))


class ConcatenateOp(ShapedOp, name="concatenate", traits=[ext.Pure]):
    """Joins its inputs along an axis."""

    inputs_and_sizes: Sequence[ext.Operand[Any]]
    axis: ir.IntegerAttr
    output: TensorResult

    def input_count(self) -> None:
        return None

    def check(self) -> None:
        parts = self.inputs
        expect(bool(parts) and all(map(is_tensor, parts)), "needs tensors to join")
        axis, shape = _axis(self, self.output), _shape(self.output)
        for part in parts:
            _same_dtype(part, self.output)
            fits = _with(_shape(part), axis, 0) == _with(shape, axis, 0)
            expect(fits and len(_shape(part)) == len(shape), "needs equal sizes off its axis")
        lengths = [_shape(part)[axis] for part in parts]
        if None not in lengths:
            _gives(self.output, _with(shape, axis, sum(length or 0 for length in lengths)))


class TakeOp(ShapedOp, name="take", traits=[ext.Pure]):
    """Gathers along an axis. Indices are range-checked, and negative ones count from the end."""

    source: Tensor
    indices: Tensor
    sizes: Sequence[Index]
    axis: ir.IntegerAttr
    output: TensorResult

    def input_count(self) -> int:
        return 2

    def check(self) -> None:
        _same_dtype(self.source, self.output)
        count = _shape(self.indices)
        expect(len(count) == 1 and dtype_of(self.indices.type) == i32, "needs 1-D i32 indices")
        _gives(self.output, _with(_shape(self.source), _axis(self, self.source), count[0]))


class FullOp(ShapedOp, name="full", traits=[ext.Pure]):
    """A tensor whose every element is `value`, an attribute of the element type."""

    sizes: Sequence[Index]
    value: Any
    output: TensorResult

    @property
    def scalar(self) -> float | int | bool:
        """The value as a Python number."""
        value: float | int = self.value.value
        return bool(value) if dtype_of(self.output.type) == bool_ else value

    def input_count(self) -> int:
        return 0

    def check(self) -> None:
        is_number = isinstance(self.value, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr)
        fits = is_number and self.value.type == self.output.type.element_type
        expect(fits, "needs a value of its element type")


class SplatOp(ShapedOp, name="splat", traits=[ext.Pure]):
    """An i32 tensor whose every element is a run-time integer."""

    value: Index
    sizes: Sequence[Index]
    output: TensorResult

    def check(self) -> None:
        expect(dtype_of(self.output.type) == i32, "must give i32")


class IotaOp(ShapedOp, name="iota", traits=[ext.Pure]):
    """An i32 tensor whose every element is its own index along an axis."""

    sizes: Sequence[Index]
    axis: ir.IntegerAttr
    output: TensorResult

    def input_count(self) -> int:
        return 0

    def check(self) -> None:
        expect(dtype_of(self.output.type) == i32, "must give i32")
        _axis(self, self.output)


class ElementwiseOp(ShapedOp, name="elementwise", traits=[ext.Pure]):
    """Applies `fn` to its inputs in f32 or i32, then rounds or wraps to the result's type."""

    inputs_and_sizes: Sequence[ext.Operand[Any]]
    fn: ir.StringAttr
    output: TensorResult

    def input_count(self) -> int:
        expect(self.fn.value in FUNCTIONS, f"has the unknown function {self.fn}")
        return FUNCTIONS[self.fn.value].arity

    def check(self) -> None:
        function, inputs = FUNCTIONS[self.fn.value], self.inputs
        shape = _shape(self.output)
        fits = all(is_tensor(value) and _shape(value) == shape for value in inputs)
        expect(fits, "needs operands of its result's shape")
        kinds = [dtype_of(value.type).kind for value in inputs]
        conditions, values = kinds[: function.conditions], set(kinds[function.conditions :])
        expect(set(conditions) <= {"bool"}, "needs a bool condition")
        expect(
            len(values) == 1 and values <= set(function.kinds),
            f"needs operands that are all {' or all '.join(function.kinds)} for {self.fn}",
        )
        kind = "bool" if function.form == "compare" else kinds[-1]
        expect(dtype_of(self.output.type).kind == kind, f"must give a {kind} type for {self.fn}")


class CastOp(UnaryOp, name="cast", traits=[ext.Pure]):
    """Converts, and always rounds. Floats truncate and saturate to integers; integers wrap."""

    def check(self) -> None:
        _gives(self.output, _shape(self.source))
        _unpacked(self.output)


class MatmulOp(ShapedOp, name="matmul", traits=[ext.Pure]):
    """A batched product, accumulated in f32 or i32. A batch axis of static size 1 broadcasts."""

    lhs: Tensor
    rhs: Tensor
    sizes: Sequence[Index]
    output: TensorResult

    def input_count(self) -> int:
        return 2

    def check(self) -> None:
        lhs, rhs = _shape(self.lhs), _shape(self.rhs)
        expect(len(lhs) == len(rhs) >= 2, "needs operands of one rank, at least 2")
        expect(lhs[-1] == rhs[-2], "needs operands that agree on the contracted size")
        batch = list(zip(lhs[:-2], rhs[:-2], strict=True))
        expect(all(a == b or 1 in (a, b) for a, b in batch), "needs batch axes that broadcast")
        _gives(self.output, [*(b if a == 1 else a for a, b in batch), lhs[-2], rhs[-1]])
        _unpacked(self.output)


class ReduceOp(UnaryOp, name="reduce", traits=[ext.Pure]):
    """Reduces an axis to size 1, accumulating in f32 or i32. `argmax` gives the first maximum."""

    kind: ir.StringAttr
    axis: ir.IntegerAttr

    def check(self) -> None:
        expect(self.kind.value in REDUCTIONS, f"has the unknown kind {self.kind}")
        _gives(self.output, _with(_shape(self.source), _axis(self, self.source), 1))
        source, output = dtype_of(self.source.type), dtype_of(self.output.type)
        expect(source.kind in ("float", "int"), "needs a float or integer tensor")
        if self.kind.value == "argmax":
            expect(output == i32, "must give i32 for argmax")
        else:
            expect(output.kind == source.kind, f"must give a {source.kind} type")


class SoftmaxOp(UnaryOp, name="softmax", traits=[ext.Pure]):
    """Softmax along an axis. A row that is all -inf gives zeros."""

    axis: ir.IntegerAttr

    def check(self) -> None:
        _axis(self, self.source)
        _gives(self.output, _shape(self.source))
        kinds = {dtype_of(value.type).kind for value in (self.source, self.output)}
        expect(kinds == {"float"}, "needs float tensors")


class TopkOp(ShapedOp, name="topk", traits=[ext.Pure]):
    """The `k` largest along an axis, largest first, and their indices. Ties go to the lowest."""

    source: Tensor
    sizes: Sequence[Index]
    k: ir.IntegerAttr
    axis: ir.IntegerAttr
    values: TensorResult
    indices: TensorResult

    def check(self) -> None:
        axis, shape = _axis(self, self.source), _shape(self.source)
        size, k = shape[axis], self.k.value
        expect(k > 0 and (size is None or k <= size), "needs a k from 1 to the axis's size")
        _same_dtype(self.source, self.values)
        expect(dtype_of(self.indices.type) == i32, "must give i32 indices")
        for result in self.results:
            _gives(result, _with(shape, axis, k))


class YieldOp(NpuOp, name="yield", traits=[ir.IsTerminatorTrait]):
    """Ends an iteration of `npu.loop` with the values for the next."""

    values: Sequence[ext.Operand[Any]]

    def check(self) -> None:
        parent = self.operation.parent
        expect(parent is not None and parent.name == "npu.loop", "must end an npu.loop")


class LoopOp(NpuOp, name="loop"):
    """A run-time loop with a positive step, which may carry indices and tensors.

    The block's arguments are the induction variable and the carried values. A carried tensor keeps
    its shape. `label` is the user's name for the loop, or "".
    """

    start: Index
    stop: Index
    step: Index
    inits: Sequence[ext.Operand[Any]]
    finals: Sequence[ext.Result[Any]]
    region: ext.Region

    @property
    def label(self) -> str:
        return str(self.attributes["name"].value) if "name" in self.attributes else ""

    @property
    def body(self) -> ir.Block:
        return self.region.blocks[0]

    @property
    def induction(self) -> ir.Value:
        return self.body.arguments[0]

    @property
    def carried(self) -> list[ir.Value]:
        return list(self.body.arguments)[1:]

    @property
    def yielded(self) -> list[ir.Value]:
        operations = self.body.operations
        return list(operations[len(operations) - 1].operands)

    def check(self) -> None:
        expect(len(self.region.blocks) == 1, "needs one block")
        if "name" in self.attributes:
            expect(isinstance(self.attributes["name"], ir.StringAttr), "needs a string as name")
        operations = self.body.operations
        ends = len(operations) > 0 and isinstance(operations[len(operations) - 1], YieldOp)
        expect(ends, "must end in npu.yield")
        has_induction = len(self.body.arguments) > 0 and is_index(self.induction)
        expect(has_induction, "needs an index as its first block argument")
        expect(all(is_index(v) or is_tensor(v) for v in self.inits), "carries indices and tensors")
        types = [value.type for value in self.inits]
        for values in (self.carried, self.yielded, self.results):
            expect([v.type for v in values] == types, "must keep the types of its carried values")


class TileHintOp(NpuOp, name="tile_hint"):
    """Suggests core tile sizes for the ops after it, in its block and below. Empty means none."""

    vector: Any
    matrix: Any

    def check(self) -> None:
        sizes = _integers(self, "vector") + _integers(self, "matrix")
        expect(all(size > 0 for size in sizes), "needs positive sizes")


def _shape(value: ir.Value) -> StaticShape:
    return static_shape(value.type)


def _with(shape: StaticShape, axis: int, size: int | None) -> StaticShape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _gives(result: ir.Value, shape: Sequence[int | None]) -> None:
    text = ", ".join("?" if size is None else str(size) for size in shape)
    expect(_shape(result) == tuple(shape), f"must give the shape [{text}], not {result.type}")


def _axis(op: NpuOp, value: ir.Value) -> int:
    axis, rank = int(op.attributes["axis"].value), len(_shape(value))
    expect(0 <= axis < rank, f"has axis {axis}, which is out of range for rank {rank}")
    return axis


def _integers(op: NpuOp, name: str) -> list[int]:
    attribute = op.attributes[name]
    expect(isinstance(attribute, ir.DenseI64ArrayAttr), f"needs an array<i64> as {name}")
    return list(attribute)


def _same_dtype(first: ir.Value, second: ir.Value) -> None:
    expect(dtype_of(first.type) == dtype_of(second.type), "must keep the element type")


def _unpacked(result: ir.Value) -> None:
    expect(dtype_of(result.type).kind != "block", "cannot give a block format")


def _same_rank(first: ir.Value, second: ir.Value) -> None:
    expect(len(_shape(first)) == len(_shape(second)), "must keep the rank")


def _check_window(op: ViewOp | AssembleOp, window: ir.Value, whole: ir.Value) -> None:
    _same_rank(window, whole)
    rank, steps = len(_shape(whole)), _integers(op, "steps")
    expect(len(op.offsets) == len(steps) == rank, "needs an offset and a step for each axis")
    expect(all(step > 0 for step in steps), "needs positive steps")
