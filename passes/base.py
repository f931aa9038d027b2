"""How a pass is declared, and the options that it reads from the module."""

import inspect
from abc import ABC, abstractmethod

from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import PassManager, ir
from npuc.dialect.target import DEFAULT_TARGET, PRECISIONS, Precision, Target, target_named
from npuc.dialect.vector_unit import PRODUCT_SHAPES

TARGET_ATTRIBUTE = "npu.target"
PRECISION_ATTRIBUTE = "npu.precision"


class Pass(ABC):
    """A rewrite of a module in place. A pass reads nothing but the module and its own arguments.

    A subclass sets `name`, its flag in `npu-opt`, and the first line of its docstring is its help.
    """

    name: str

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self) or "").partition("\n")[0]

    @abstractmethod
    def run(self, module: ir.Module) -> None:
        """Rewrite the module. Its context is current, and the default location is unknown."""


class Upstream(Pass):
    """One of MLIR's own passes, written as in a pass pipeline: `cse`, `canonicalize{...}`."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def summary(self) -> str:
        return "A pass of upstream MLIR."

    def run(self, module: ir.Module) -> None:
        try:
            manager = PassManager.parse(f"builtin.module({self.name})")
        except ValueError:
            raise NpuError(f"unknown pass {self.name!r}") from None
        manager.enable_verifier(False)  # That is for whoever runs the passes.
        manager.run(module.operation)


def target_of(module: ir.Module) -> Target:
    """The NPU that the module is compiled for."""
    return target_named(_string_attribute(module, TARGET_ATTRIBUTE, DEFAULT_TARGET.name))


def precision_of(module: ir.Module) -> Precision:
    """Whether the module may use lossy products."""
    name = _string_attribute(module, PRECISION_ATTRIBUTE, "exact")
    for precision in PRECISIONS:
        if name == precision:
            return precision
    raise NpuError(f"unknown precision {name!r}; it is one of {', '.join(PRECISIONS)}")


def is_fast(module: ir.Module) -> bool:
    """Whether it may use lossy products, on a target that has them."""
    return precision_of(module) == "fast" and "bfp16" in PRODUCT_SHAPES[target_of(module).name]


def set_options(module: ir.Module, target: str | None = None, precision: str | None = None) -> None:
    """Record the options that are given, for the passes to read."""
    for key, value in ((TARGET_ATTRIBUTE, target), (PRECISION_ATTRIBUTE, precision)):
        if value is not None:
            module.operation.attributes[key] = ir.StringAttr.get(value, module.context)


def _string_attribute(module: ir.Module, key: str, default: str) -> str:
    attributes = module.operation.attributes
    if key not in attributes:
        return default
    if not isinstance(attributes[key], ir.StringAttr):
        raise NpuError(f"the module's attribute {key} must be a string")
    return str(attributes[key].value)
