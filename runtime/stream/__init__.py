"""Instruction streams: their commands, checked, encoded as words, or printed for mlir-aie."""
