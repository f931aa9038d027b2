"""The driver of AMD's tools: aiecc from mlir-aie, the Peano compiler, and xclbinutil from XRT."""

from npuc.runtime.installed.tools import Tool, Toolchain, find_toolchain
from npuc.runtime.toolchain.sizes import CoreSize, ProgramTooLarge, StackTooSmall
from npuc.runtime.toolchain.xclbin import Xclbin, build_xclbin

__all__ = [
    "CoreSize",
    "ProgramTooLarge",
    "StackTooSmall",
    "Tool",
    "Toolchain",
    "Xclbin",
    "build_xclbin",
    "find_toolchain",
]
