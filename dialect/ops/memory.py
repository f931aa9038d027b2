# mypy: disable-error-code="call-arg, misc, name-defined"
"""The ops on buffers, and the windows through which tensors are read and written."""

from collections.abc import Sequence
from typing import Any

from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import (
    Buffer,
    Index,
    NpuOp,
    ShapedOp,
    Tensor,
    TensorResult,
)
from npuc.dialect.ops.checks import (
    axis_of,
    expect_same_dtype,
    expect_same_rank,
    integers_of,
    shape_of,
)
from npuc.dialect.records import expect
from npuc.dialect.types import BufferType, dtype_of


class DimOp(NpuOp, name="dim", traits=[ext.Pure]):
    """The size of a buffer along an axis."""

    buffer: Buffer
    axis: ir.IntegerAttr
    size: ext.Result[ir.IndexType]

    def check(self) -> None:
        axis_of(self, self.buffer)


class ElementOp(NpuOp, name="element", traits=[ext.Pure]):
    """One element of an integer tensor, read by the host, which checks the indices' range."""

    source: Tensor
    indices: Sequence[Index]
    value: ext.Result[ir.IndexType]

    def check(self) -> None:
        expect(dtype_of(self.source.type).kind == "int", "needs an integer tensor")
        expect(len(self.indices) == len(shape_of(self.source)), "needs an index for each axis")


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
        expect_same_dtype(self.source, self.buffer)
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
        return 1 + len(shape_of(self.source))

    def check(self) -> None:
        expect_same_dtype(self.source, self.output)
        _check_window(self, self.output, self.source)


def _check_window(op: ViewOp | AssembleOp, window: ir.Value, whole: ir.Value) -> None:
    expect_same_rank(window, whole)
    rank, steps = len(shape_of(whole)), integers_of(op, "steps")
    expect(len(op.offsets) == len(steps) == rank, "needs an offset and a step for each axis")
    expect(all(step > 0 for step in steps), "needs positive steps")
