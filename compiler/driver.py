"""Takes an elaborated kernel through the pipeline."""

from npuc.dialect.configurations import configurations_of
from npuc.dialect.mlir import ir
from npuc.dialect.skeleton import LEAST_STACK
from npuc.passes.base import Pass, set_options
from npuc.passes.configure import Configure
from npuc.passes.outline import step_functions
from npuc.passes.pipeline import PIPELINE, run_passes
from npuc.passes.raise_loops import RaiseLoops
from npuc.passes.size_cores import SizeCores
from npuc.passes.widen_functions import WidenFunctions


def compile_module(module: ir.Module, target: str, precision: str) -> ir.Module:
    """Lowers the module in place to a stream program and its configurations.

    It is at the level of tensors, or of steps, as a saved executable of format 1 gives it.
    """
    set_options(module, target, precision)
    first = _position(RaiseLoops) if step_functions(module) else 0
    run_passes(module, PIPELINE[first:], verify=False)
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
