"""A tensor-level function as plain data, which is quick to walk and outlives its module."""

from dataclasses import dataclass, field
from typing import Any

from npuc.dialect.context import source_location
from npuc.dialect.dtypes import DType
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.mlir import func, ir
from npuc.dialect.ops.base import ShapedOp
from npuc.dialect.types import BufferType, StaticShape, dtype_of, static_shape

Slot = int
"""The number of an SSA value."""


@dataclass(frozen=True)
class Node:
    """One op. `shape` and `dtype` are those of its first result, if that has them."""

    name: str
    inputs: tuple[Slot, ...]
    sizes: tuple[Slot, ...]
    results: tuple[Slot, ...]
    attributes: dict[str, Any]
    shape: StaticShape
    dtype: DType | None
    location: SourceLocation | None
    body: "Block | None"
    last_uses: list[Slot] = field(default_factory=list)  # Values to forget after this op.

    @property
    def type(self) -> DType:
        assert self.dtype is not None
        return self.dtype

    def error(self, message: str) -> NpuError:
        return NpuError(message, self.location)


@dataclass(frozen=True)
class Block:
    arguments: tuple[Slot, ...]
    argument_types: tuple[DType | None, ...]
    nodes: list[Node]
    results: tuple[Slot, ...]


def entry_function(module: ir.Module) -> func.FuncOp:
    """The kernel of a module: its first function."""
    for op in module.body.operations:
        if isinstance(op, func.FuncOp):
            return op
    raise NpuError("the module has no function")


def read_function(function: func.FuncOp) -> Block:
    return _read_block(function.regions[0].blocks[0], {})


def _read_block(block: ir.Block, slots: dict[ir.Value, Slot]) -> Block:
    arguments = tuple(slots.setdefault(value, len(slots)) for value in block.arguments)
    *nodes, terminator = [_read_op(op, slots) for op in block.operations]
    last = {slot: node for node in nodes for slot in (*uses_of(node), *node.results)}
    for slot in {slot for node in nodes for slot in node.results} - set(terminator.inputs):
        last[slot].last_uses.append(slot)
    types = tuple(dtype_of(x.type) if _is_shaped(x.type) else None for x in block.arguments)
    return Block(arguments, types, nodes, terminator.inputs)


def _is_shaped(type_: ir.Type | None) -> bool:
    return isinstance(type_, ir.RankedTensorType | BufferType)


def uses_of(node: Node) -> list[Slot]:
    used = [*node.inputs, *node.sizes]
    if node.body is not None:
        used += [
            *node.body.results,
            *(slot for inner in node.body.nodes for slot in uses_of(inner)),
        ]
    return used


def _read_op(op: ir.OpView, slots: dict[ir.Value, Slot]) -> Node:
    operands = tuple(slots[value] for value in op.operands)
    type_ = op.results[0].type if len(op.results) else None
    shaped = _is_shaped(type_)
    shape = static_shape(type_) if shaped else ()
    inputs = len(operands) - (shape.count(None) if isinstance(op, ShapedOp) else 0)
    return Node(
        name=op.operation.name,
        inputs=operands[:inputs],
        sizes=operands[inputs:],
        attributes={name: _plain(op.attributes[name]) for name in op.attributes},
        shape=shape,
        dtype=dtype_of(type_) if shaped else None,
        location=source_location(op.location),
        body=_read_block(op.regions[0].blocks[0], slots) if len(op.regions) else None,
        results=tuple(slots.setdefault(value, len(slots)) for value in op.results),
    )


def _plain(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.FlatSymbolRefAttr):
        return attribute.value
    return None
