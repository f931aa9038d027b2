"""A configuration: one load of the array. In IR it is a named module inside the program's.

Its attribute `npu.functions` names the tile functions in the order of their opcodes. It holds first
nothing, then those functions, and in the end an `aie.device`. `npu.skeleton` lays out a core's
memory, and `npu.costs` gives what the search counts for each function.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from npuc.dialect import records
from npuc.dialect.context import error_at, reported_at
from npuc.dialect.mlir import ir
from npuc.dialect.skeleton import STANDARD, Skeleton
from npuc.dialect.target import Target

FUNCTIONS_ATTRIBUTE = "npu.functions"
SKELETON_ATTRIBUTE = "npu.skeleton"
COSTS_ATTRIBUTE = "npu.costs"

# Cycles, by a function's plain name: for COST_VECTORS vectors of 16 elements, or for `mma` those of
# one piece of the accumulator at each depth up to DEPTHS blocks. `gemv` also has the rows that it
# takes at once. Under CALL, those of any call.
Costs = Mapping[str, tuple[int, ...]]
COST_VECTORS, DEPTHS, CALL = 16, 16, "call"


@dataclass(frozen=True)
class Configuration:
    """`text` is `aie.mlir` without a runtime sequence."""

    target: Target
    text: str
    functions: tuple[str, ...]  # The tile functions, in the order of their opcodes.
    skeleton: Skeleton = STANDARD
    costs: Costs = field(default_factory=dict, compare=False)

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def stack_bytes(self) -> int:
        return self.skeleton.stack_bytes


def build_configuration(name: str, functions: Sequence[str], skeleton: Skeleton) -> None:
    op = ir.Operation.create(
        "builtin.module", attributes={"sym_name": ir.StringAttr.get(name)}, regions=1
    )
    op.regions[0].blocks.append()
    set_functions(op, functions)
    set_skeleton(op, skeleton)


def configurations_of(module: ir.Module) -> list[ir.Operation]:
    inner = [op.operation for op in module.body.operations]
    return [
        op for op in inner if op.name == "builtin.module" and FUNCTIONS_ATTRIBUTE in op.attributes
    ]


def set_functions(configuration: ir.Operation, functions: Sequence[str]) -> None:
    names = [ir.StringAttr.get(name) for name in functions]
    configuration.attributes[FUNCTIONS_ATTRIBUTE] = ir.ArrayAttr.get(names)


def functions_of(configuration: ir.Operation) -> tuple[str, ...]:
    names = configuration.attributes[FUNCTIONS_ATTRIBUTE]
    if not isinstance(names, ir.ArrayAttr) or not all(isinstance(n, ir.StringAttr) for n in names):
        raise error_at(configuration, f"{FUNCTIONS_ATTRIBUTE} must be an array of names")
    return tuple(name.value for name in names)


def set_skeleton(configuration: ir.Operation, skeleton: Skeleton) -> None:
    configuration.attributes[SKELETON_ATTRIBUTE] = records.attribute_of(skeleton)


def skeleton_of(holder: ir.Operation) -> Skeleton:
    """Of a configuration. On a program's module, it is the one that its configurations get."""
    if SKELETON_ATTRIBUTE not in holder.attributes:
        return STANDARD
    with reported_at(holder, SKELETON_ATTRIBUTE):
        skeleton = records.record_of(Skeleton, holder.attributes[SKELETON_ATTRIBUTE])
        skeleton.check()
    return skeleton


def set_costs(configuration: ir.Operation, costs: Costs) -> None:
    cycles = {name: ir.DenseI32ArrayAttr.get(numbers) for name, numbers in costs.items()}
    configuration.attributes[COSTS_ATTRIBUTE] = ir.DictAttr.get(cycles)


def costs_of(configuration: ir.Operation) -> Costs:
    attributes = configuration.attributes
    costs = attributes[COSTS_ATTRIBUTE] if COSTS_ATTRIBUTE in attributes else None  # noqa: SIM401
    if not isinstance(costs, ir.DictAttr) or not all(
        isinstance(each.attr, ir.DenseI32ArrayAttr) for each in costs
    ):
        raise error_at(configuration, f"it has no valid {COSTS_ATTRIBUTE}; run npu-size-cores")
    return {each.name: tuple(each.attr) for each in costs}
