"""Finds the NPU and AMD's tools. Nothing here loads MLIR or LLVM, so `npuc doctor` starts fast."""
