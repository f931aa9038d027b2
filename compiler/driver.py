"""Takes an elaborated kernel through the pipeline."""

from npuc.dialect.mlir import ir
from npuc.passes.base import set_options
from npuc.passes.pipeline import run_passes


def compile_module(module: ir.Module, target: str, precision: str) -> ir.Module:
    """Lowers the module in place to a stream program and its configurations."""
    set_options(module, target, precision)
    run_passes(module, verify=False)
    return module
