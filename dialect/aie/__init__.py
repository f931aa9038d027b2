"""mlir-aie's IR: builders, its text form, and what npuc checks and estimates on it."""

from npuc.dialect.aie.size import Estimate, estimate
from npuc.dialect.aie.text import configuration_text, device_of, parse_design
from npuc.dialect.aie.verify import DesignError, verify_design

__all__ = [
    "DesignError",
    "Estimate",
    "configuration_text",
    "device_of",
    "estimate",
    "parse_design",
    "verify_design",
]
