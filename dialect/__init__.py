"""The `npu` dialect, the AIE builders and verifier, and the descriptions of the targets."""
