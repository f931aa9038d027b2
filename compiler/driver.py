"""Takes an elaborated kernel through the pipeline."""

from npuc.dialect.configurations import configurations_of
from npuc.dialect.mlir import ir
from npuc.dialect.routine_ir import routine_ops
from npuc.dialect.skeleton import LEAST_STACK
from npuc.passes.base import Pass, set_options
from npuc.passes.configure import Configure
from npuc.passes.pipeline import PIPELINE, run_passes
from npuc.passes.size_cores import SizeCores
from npuc.passes.tile import TileSteps
from npuc.passes.widen_functions import WidenFunctions


def compile_module(module: ir.Module, target: str, precision: str) -> ir.Module:
    """Lowers the module in place to a stream program and its configurations."""
    set_options(module, target, precision)
    run_passes(module, verify=False)
    return module


def lower_again(module: ir.Module) -> ir.Module:
    """Replaces a lowered module's routines and configurations by new ones for its steps."""
    for op in (*routine_ops(module), *configurations_of(module)):
        op.erase()
    run_passes(module, PIPELINE[_position(TileSteps) :], verify=False)
    return module


def reconfigure(module: ir.Module, room: int, stack: int = LEAST_STACK) -> ir.Module:
    """Groups a lowered module's steps again, in configurations of at most `room` bytes.

    Their cores get at least `stack` bytes of stack.
    """
    for configuration in configurations_of(module):
        configuration.erase()
    passes = [Configure(room), WidenFunctions(room), SizeCores(stack)]
    run_passes(module, [*passes, *PIPELINE[_position(SizeCores) + 1 :]], verify=False)
    return module


def _position(kind: type[Pass]) -> int:
    return next(n for n, pass_ in enumerate(PIPELINE) if isinstance(pass_, kind))
