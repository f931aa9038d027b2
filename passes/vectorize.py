"""Generates the vector code of each configuration's tile functions."""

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
        for op in module.body:
            if op.operation.name != "npu.configuration":
                continue
            blocks = op.regions[0].blocks
            block = blocks[0] if len(blocks) else blocks.append()
            if len(block.operations):
                continue  # The pass has run before.
            try:
                with ir.InsertionPoint(block), op.location:
                    emit_functions([name.value for name in op.attributes["functions"]], target)
            except NpuError as error:
                raise error_at(op, error.message) from None
