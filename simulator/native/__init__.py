"""Native code without a C compiler: a small subset of Python, compiled through LLVM."""
