"""The one module that imports the MLIR wheel."""

import sys
from types import ModuleType

from torch_mlir import ir, rewrite
from torch_mlir.dialects import arith, cf, ext, func, llvm, math, memref, scf, vector
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager

# Each time that the bindings wrap an op, they try to import its dialect's module, and they do not
# remember a failure. With empty modules to find, a walk over our ops is several times quicker.
for _name in ("torch_mlir.dialects.npu", "torch_mlir.dialects.aie", "torch_mlir.dialects.aiex"):
    sys.modules.setdefault(_name, ModuleType(_name))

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
