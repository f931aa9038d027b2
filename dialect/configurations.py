"""A configuration in IR: a named module inside the program's, for one load of the array.

Its attribute `npu.functions` names the tile functions in the order of their opcodes. It holds first
nothing, then those functions, and in the end an `aie.device`.
"""

from collections.abc import Sequence

from npuc.dialect.context import error_at
from npuc.dialect.mlir import ir

FUNCTIONS_ATTRIBUTE = "npu.functions"


def build_configuration(name: str, functions: Sequence[str]) -> None:
    attributes = {"sym_name": ir.StringAttr.get(name), FUNCTIONS_ATTRIBUTE: _names(functions)}
    ir.Operation.create("builtin.module", attributes=attributes, regions=1).regions[
        0
    ].blocks.append()


def set_functions(configuration: ir.Operation, functions: Sequence[str]) -> None:
    configuration.attributes[FUNCTIONS_ATTRIBUTE] = _names(functions)


def _names(functions: Sequence[str]) -> ir.ArrayAttr:
    return ir.ArrayAttr.get([ir.StringAttr.get(name) for name in functions])


def configurations_of(module: ir.Module) -> list[ir.Operation]:
    inner = [op.operation for op in module.body.operations]
    return [
        op for op in inner if op.name == "builtin.module" and FUNCTIONS_ATTRIBUTE in op.attributes
    ]


def functions_of(configuration: ir.Operation) -> tuple[str, ...]:
    names = configuration.attributes[FUNCTIONS_ATTRIBUTE]
    if not isinstance(names, ir.ArrayAttr) or not all(isinstance(n, ir.StringAttr) for n in names):
        raise error_at(configuration, f"{FUNCTIONS_ATTRIBUTE} must be an array of names")
    return tuple(name.value for name in names)
