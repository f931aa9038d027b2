"""A function as plain data, which is quick to walk and outlives its module."""

from dataclasses import dataclass, field
from typing import Any

from npuc.dialect.context import source_location
from npuc.dialect.dtypes import DType
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.mlir import func, ir
from npuc.dialect.ops.base import ShapedOp
from npuc.dialect.types import BufferType, StaticShape, dtype_of, static_shape

Value = int
"""The number of an SSA value."""


@dataclass(frozen=True, eq=False)
class Op:
    """One op. `shape` and `dtype` are those of its first result, if that has them."""

    name: str
    inputs: tuple[Value, ...]
    sizes: tuple[Value, ...]
    results: tuple[Value, ...]
    attributes: dict[str, Any]
    shape: StaticShape
    dtype: DType | None
    location: SourceLocation | None
    body: "Block | None"
    last_uses: list[Value] = field(default_factory=list)  # Values to forget after this op.

    @property
    def type(self) -> DType:
        assert self.dtype is not None
        return self.dtype

    def error(self, message: str) -> NpuError:
        return NpuError(message, self.location)


@dataclass(frozen=True)
class Block:
    arguments: tuple[Value, ...]
    argument_types: tuple[DType | None, ...]
    ops: list[Op]
    results: tuple[Value, ...]


def entry_function(module: ir.Module) -> func.FuncOp:
    """The kernel of a module: its first function."""
    for op in module.body.operations:
        if isinstance(op, func.FuncOp):
            return op
    raise NpuError("the module has no function")


def read_function(function: func.FuncOp) -> Block:
    return _read_block(function.regions[0].blocks[0], {})


def _read_block(block: ir.Block, numbers: dict[ir.Value, Value]) -> Block:
    arguments = tuple(numbers.setdefault(value, len(numbers)) for value in block.arguments)
    *ops, terminator = [_read_op(each, numbers) for each in block.operations]
    last = {number: op for op in ops for number in (*uses_of(op), *op.results)}
    for number in {number for op in ops for number in op.results} - set(terminator.inputs):
        last[number].last_uses.append(number)
    types = tuple(dtype_of(x.type) if _is_shaped(x.type) else None for x in block.arguments)
    return Block(arguments, types, ops, terminator.inputs)


def _is_shaped(type_: ir.Type | None) -> bool:
    return isinstance(type_, ir.RankedTensorType | BufferType)


def uses_of(op: Op) -> list[Value]:
    used = [*op.inputs, *op.sizes]
    if op.body is not None:
        used += [
            *op.body.results,
            *(number for inner in op.body.ops for number in uses_of(inner)),
        ]
    return used


def _read_op(op: ir.OpView, numbers: dict[ir.Value, Value]) -> Op:
    operands = tuple(numbers[value] for value in op.operands)
    type_ = op.results[0].type if len(op.results) else None
    shaped = _is_shaped(type_)
    shape = static_shape(type_) if shaped else ()
    inputs = len(operands) - (shape.count(None) if isinstance(op, ShapedOp) else 0)
    return Op(
        name=op.operation.name,
        inputs=operands[:inputs],
        sizes=operands[inputs:],
        attributes={name: _plain(op.attributes[name]) for name in op.attributes},
        shape=shape,
        dtype=dtype_of(type_) if shaped else None,
        location=source_location(op.location),
        body=_read_block(op.regions[0].blocks[0], numbers) if len(op.regions) else None,
        results=tuple(numbers.setdefault(value, len(numbers)) for value in op.results),
    )


def _plain(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.FlatSymbolRefAttr):
        return attribute.value
    return None
