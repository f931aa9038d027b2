"""mlir-aie's IR: builders, its text form, and what npuc checks and estimates on it."""

from npuc.dialect.aie.size import Estimate, estimate
from npuc.dialect.aie.text import configuration_text, device_of, parse_design

__all__ = ["Estimate", "configuration_text", "device_of", "estimate", "parse_design"]
