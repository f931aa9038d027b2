"""The error bounds of `check=True`, derived from a step's ops, types and reduction lengths."""

from npuc.runtime.bounds.check import CheckError, check_step

__all__ = ["CheckError", "check_step"]
