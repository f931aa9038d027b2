"""The reference executor: the tensor level in NumPy.

The lowering shares none of its arithmetic, but for the conversion of a run-time integer to a float.
"""

from npuc.runtime.interpreter.evaluator import Argument, interpret

__all__ = ["Argument", "interpret"]
