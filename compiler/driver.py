"""Takes an elaborated kernel through the pipeline."""

from npuc.dialect.configurations import configurations_of
from npuc.dialect.mlir import ir
from npuc.passes.base import set_options
from npuc.passes.configure import Configure
from npuc.passes.pipeline import PIPELINE, run_passes
from npuc.passes.widen_functions import WidenFunctions


def compile_module(module: ir.Module, target: str, precision: str) -> ir.Module:
    """Lowers the module in place to a stream program and its configurations."""
    set_options(module, target, precision)
    run_passes(module, verify=False)
    return module


def reconfigure(module: ir.Module, room: int) -> ir.Module:
    """Groups a lowered module's steps again, in configurations of at most `room` bytes."""
    for configuration in configurations_of(module):
        configuration.erase()
    position = next(n for n, pass_ in enumerate(PIPELINE) if isinstance(pass_, Configure))
    passes = [Configure(room), WidenFunctions(room), *PIPELINE[position + 2 :]]
    run_passes(module, passes, verify=False)
    return module
