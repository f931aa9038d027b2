"""Symbolic values: tensors and run-time integers, and the IR that arithmetic on them builds."""
