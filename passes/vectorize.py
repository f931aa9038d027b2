"""Generates the vector code of each configuration's tile functions."""

from npuc.dialect.configurations import configurations_of, functions_of, skeleton_of
from npuc.dialect.context import error_at
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.passes.base import Pass, target_of
from npuc.passes.core.library import emit_functions


class Vectorize(Pass):
    """Fill each configuration with vector code for the tile functions that it names."""

    name = "npu-vectorize"

    def run(self, module: ir.Module) -> None:
        target = target_of(module)
        for op in configurations_of(module):
            block = op.regions[0].blocks[0]
            if len(block.operations):
                continue  # The pass has run before.
            try:
                with ir.InsertionPoint(block), op.location:
                    emit_functions(functions_of(op), target, skeleton_of(op).memory_bytes)
            except NpuError as error:
                raise error_at(op, error.message) from None
