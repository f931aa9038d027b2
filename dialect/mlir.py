"""The one module that imports the MLIR wheel."""

from torch_mlir import ir, rewrite
from torch_mlir.dialects import arith, cf, ext, func, llvm, math, memref, scf, vector
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager

__all__ = [
    "ExecutionEngine",
    "PassManager",
    "arith",
    "cf",
    "ext",
    "func",
    "ir",
    "llvm",
    "math",
    "memref",
    "rewrite",
    "scf",
    "vector",
]
