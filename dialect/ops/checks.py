"""The rules on shapes, types and attributes that several verifiers share."""

from collections.abc import Sequence

from npuc.dialect.mlir import ir
from npuc.dialect.ops.base import NpuOp
from npuc.dialect.records import expect
from npuc.dialect.types import StaticShape, dtype_of, static_shape


def shape_of(value: ir.Value) -> StaticShape:
    return static_shape(value.type)


def with_size(shape: StaticShape, axis: int, size: int | None) -> StaticShape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def expect_shape(result: ir.Value, shape: Sequence[int | None]) -> None:
    text = ", ".join("?" if size is None else str(size) for size in shape)
    expect(shape_of(result) == tuple(shape), f"must give the shape [{text}], not {result.type}")


def axis_of(op: NpuOp, value: ir.Value) -> int:
    axis, rank = int(op.attributes["axis"].value), len(shape_of(value))
    expect(0 <= axis < rank, f"has axis {axis}, which is out of range for rank {rank}")
    return axis


def integers_of(op: NpuOp, name: str) -> list[int]:
    attribute = op.attributes[name]
    expect(isinstance(attribute, ir.DenseI64ArrayAttr), f"needs an array<i64> as {name}")
    return list(attribute)


def expect_same_dtype(first: ir.Value, second: ir.Value) -> None:
    expect(dtype_of(first.type) == dtype_of(second.type), "must keep the element type")


def expect_unpacked(result: ir.Value) -> None:
    expect(dtype_of(result.type).kind != "block", "cannot give a block format")


def expect_same_rank(first: ir.Value, second: ir.Value) -> None:
    expect(len(shape_of(first)) == len(shape_of(second)), "must keep the rank")
