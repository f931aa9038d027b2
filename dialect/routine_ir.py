"""Routines as `npu.routine` ops, and back. A field at its default has no attribute."""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields
from typing import Any

from npuc.dialect.formats import ELEMENT_TYPES
from npuc.dialect.mlir import ir
from npuc.dialect.ops.steps import RoutineOp, TileType
from npuc.dialect.routine import Band, Loop, Node, Routine
from npuc.dialect.types import element_type

_PREFIX = "npu.tile_"
_STRUCTURE = ("op", "dtype", "frame", "operands", "name", "stores")
_BY_MLIR_NAME = {dtype.mlir: dtype for dtype in ELEMENT_TYPES.values()}


def routine_name(step: str) -> str:
    return f"{step}_tiles"


def routine_ops(module: ir.Module) -> Iterator[RoutineOp]:
    return iter([op for op in module.body.operations if isinstance(op, RoutineOp)])


def rewrite_routines(module: ir.Module, rewrite: Callable[[Routine], list[Routine]]) -> None:
    """Replaces each routine of the module by those that `rewrite` gives."""
    for op in routine_ops(module):
        old = read_routine(op)
        new = rewrite(old)
        if new != [old]:
            with ir.InsertionPoint(op), op.location:
                for routine in new:
                    build_routine(routine)
            op.erase()


def build_routine(routine: Routine) -> None:
    attributes = {"loops": ir.ArrayAttr.get([]), **_attributes(routine)}
    attributes["sym_name"] = ir.StringAttr.get(routine.name)
    op = ir.Operation.create(RoutineOp.OPERATION_NAME, attributes=attributes, regions=1)
    values: dict[Node, ir.Value] = {}
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        for node in routine.nodes:
            type_ = TileType.get(element_type(node.dtype), ir.StringAttr.get(node.frame))
            operands = [values[operand] for operand in node.operands]
            name = _PREFIX + node.op
            values[node] = ir.Operation.create(name, [type_], operands, _attributes(node)).result


def read_routine(op: RoutineOp) -> Routine:
    nodes: dict[ir.Value, Node] = {}
    for tile in op.region.blocks[0].operations:
        type_ = tile.result.type
        nodes[tile.result] = Node(
            tile.operation.name.removeprefix(_PREFIX),
            _BY_MLIR_NAME[str(type_.element)],
            ir.StringAttr(type_.frame).value,
            tuple(nodes[operand] for operand in tile.operands),
            **_fields(Node, tile.attributes),
        )
    found = _fields(Routine, op.attributes)
    found["loops"] = tuple(Loop(**loop) for loop in found["loops"])
    found["bands"] = tuple(Band(**band) for band in found.get("bands", ()))
    stores = tuple(node for node in nodes.values() if node.op == "store")
    return Routine(name=op.sym_name.value, stores=stores, **found)


def _attributes(record: Any) -> dict[str, ir.Attribute]:
    return {
        field.name: _attribute(getattr(record, field.name))
        for field in fields(record)
        if field.repr
        and field.name not in _STRUCTURE
        and (field.default is MISSING or repr(getattr(record, field.name)) != repr(field.default))
    }


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, bool):
        return ir.UnitAttr.get()
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, float):
        return ir.FloatAttr.get(ir.F64Type.get(), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if not isinstance(value, tuple):
        return ir.DictAttr.get(_attributes(value))
    if value and all(isinstance(item, int) for item in value):
        return ir.DenseI64ArrayAttr.get(list(value))
    return ir.ArrayAttr.get([_attribute(item) for item in value])


def _fields(kind: type[Any], attributes: Any) -> dict[str, Any]:
    names = [field.name for field in fields(kind) if field.name not in _STRUCTURE]
    return {name: _value(attributes[name]) for name in names if name in attributes}


def _value(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.UnitAttr):
        return True
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(_value(item) for item in attribute)
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: _value(entry.attr) for entry in attribute}
    return attribute.value
