"""Routines as `npu.routine` ops, and back."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from npuc.dialect import records
from npuc.dialect.context import blamed, location_of, source_location
from npuc.dialect.mlir import ir
from npuc.dialect.ops.tiles import INDEXING, NODE_STRUCTURE, RoutineOp, TileType, indexing_attribute
from npuc.dialect.routine import Node, Routine
from npuc.dialect.types import element_type


def routine_name(step: str) -> str:
    return f"{step}_tiles"


def routine_ops(module: ir.Module) -> Iterator[RoutineOp]:
    return iter([op for op in module.body.operations if isinstance(op, RoutineOp)])


def rewrite_routines(module: ir.Module, rewrite: Callable[[Routine], list[Routine]]) -> None:
    """Replaces each routine of the module by those that `rewrite` gives."""
    for op in routine_ops(module):
        old = read_routine(op)
        with blamed(op):
            new = rewrite(old)
        if new != [old]:
            with ir.InsertionPoint(op), op.location:
                for routine in new:
                    build_routine(routine)
            op.erase()


def build_routine(routine: Routine) -> None:
    attributes = records.attributes_of(routine, ("name", "stores"))
    attributes["sym_name"] = ir.StringAttr.get(routine.name)
    op = ir.Operation.create(RoutineOp.OPERATION_NAME, attributes=attributes, regions=1)
    values: dict[Node, ir.Value] = {}
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        for node in routine.nodes:
            attributes = records.attributes_of(node, NODE_STRUCTURE)
            if node.op in ("load", "store"):
                attributes[INDEXING] = indexing_attribute(node.indexing, len(routine.loops))
            values[node] = ir.Operation.create(
                f"npu.tile_{node.op}",
                [TileType.get(element_type(node.dtype), ir.StringAttr.get(node.frame))],
                [values[operand] for operand in node.operands],
                attributes,
                loc=location_of(node.location) if node.location else op.location,
            ).result


def read_routine(op: RoutineOp) -> Routine:
    nodes: dict[ir.Value, Node] = {}
    with op.context:
        for tile in op.region.blocks[0].operations:
            node = tile.node(tuple(nodes[operand] for operand in tile.operands))
            nodes[tile.result] = replace(node, location=source_location(tile.location))
    stores = tuple(node for node in nodes.values() if node.op == "store")
    return replace(op.header(), stores=stores)
