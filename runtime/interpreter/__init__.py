"""The reference executor: the tensor level in NumPy. It shares no arithmetic with the lowering."""

from npuc.runtime.interpreter.evaluator import Argument, interpret

__all__ = ["Argument", "interpret"]
