"""A lowered module as plain data: the stream program, its steps and its configurations."""

from dataclasses import dataclass
from functools import cached_property

from npuc.dialect.aie import configuration_text
from npuc.dialect.configurations import configurations_of, costs_of, functions_of, stack_of
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import func, ir
from npuc.dialect.routine import Routine
from npuc.dialect.routine_ir import read_routine, routine_ops
from npuc.dialect.target import Target, target_named
from npuc.runtime.device import Configuration
from npuc.runtime.interpreter.program import Block, Node, Slot, entry_function, read_function


@dataclass(frozen=True)
class Program:
    """`steps` holds each step at the tensor level, which is what `check` compares with."""

    target: Target
    precision: str
    kernel: Block
    steps: dict[str, Block]
    routines: dict[str, Routine]
    configurations: dict[str, Configuration]

    @cached_property
    def variables(self) -> frozenset[Slot]:
        """The integers outside loops that follow the call's integer arguments."""
        kernel = self.kernel
        found = {
            s for s, t in zip(kernel.arguments, kernel.argument_types, strict=True) if t is None
        }
        for node in kernel.nodes:
            if node.name.startswith("arith.") and not found.isdisjoint(node.inputs):
                found.update(node.results)
        return frozenset(found)

    @cached_property
    def variable_nodes(self) -> tuple[Node, ...]:
        """The ops that compute the variables and check them."""
        return tuple(
            node
            for node in self.kernel.nodes
            if node.name.startswith(("arith.", "npu.require"))
            and not self.variables.isdisjoint(node.inputs)
        )


def read_program(module: ir.Module) -> Program:
    attributes, body = module.operation.attributes, list(module.body.operations)
    configurations = configurations_of(module)
    if not configurations or "npu.target" not in attributes:
        raise NpuError("this module has not been lowered")
    target = target_named(attributes["npu.target"].value)
    functions = [op for op in body if isinstance(op, func.FuncOp)]
    named = {op.attributes["sym_name"].value: op for op in configurations}
    return Program(
        target,
        attributes["npu.precision"].value if "npu.precision" in attributes else "exact",
        read_function(entry_function(module)),
        {function.name.value: read_function(function) for function in functions[1:]},
        {op.sym_name.value: read_routine(op) for op in routine_ops(module)},
        {
            name: Configuration(
                target, configuration_text(op), functions_of(op), stack_of(op), costs_of(op)
            )
            for name, op in named.items()
        },
    )
