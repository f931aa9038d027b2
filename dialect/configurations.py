"""A configuration in IR: a named module inside the program's, for one load of the array.

Its attribute `npu.functions` names the tile functions in the order of their opcodes. It holds first
nothing, then those functions, and in the end an `aie.device`. `npu.stack` gives a core's stack in
bytes, and `npu.costs` what the planner counts for each function.
"""

from collections.abc import Mapping, Sequence

from npuc.dialect.context import error_at
from npuc.dialect.mlir import ir
from npuc.dialect.skeleton import STACK_BYTES

FUNCTIONS_ATTRIBUTE, STACK_ATTRIBUTE, COSTS_ATTRIBUTE = "npu.functions", "npu.stack", "npu.costs"

# Cycles, by a function's plain name: for COST_VECTORS vectors of 16 elements, or for `mma` those of
# one piece of the accumulator at each depth up to DEPTHS blocks. Under CALL, those of any call.
Costs = Mapping[str, tuple[int, ...]]
COST_VECTORS, DEPTHS, CALL = 16, 16, "call"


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


def set_resources(configuration: ir.Operation, stack_bytes: int, costs: Costs) -> None:
    cycles = {name: ir.DenseI32ArrayAttr.get(numbers) for name, numbers in costs.items()}
    stack = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), stack_bytes)
    configuration.attributes[STACK_ATTRIBUTE] = stack
    configuration.attributes[COSTS_ATTRIBUTE] = ir.DictAttr.get(cycles)


def stack_of(configuration: ir.Operation) -> int:
    attributes = configuration.attributes
    return int(attributes[STACK_ATTRIBUTE].value) if STACK_ATTRIBUTE in attributes else STACK_BYTES


def costs_of(configuration: ir.Operation) -> Costs:
    return {each.name: tuple(each.attr) for each in configuration.attributes[COSTS_ATTRIBUTE]}
