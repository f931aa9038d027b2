"""Seeded random kernels, each with what NumPy says that it gives."""

from random_programs.graph import KINDS
from random_programs.judge import judge
from random_programs.programs import Program, generate

__all__ = ["KINDS", "Program", "generate", "judge"]
