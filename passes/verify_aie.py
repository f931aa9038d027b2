"""The last pass: refuses a design that the hardware would not run as written."""

from npuc.dialect.aie import ops, verify_design
from npuc.dialect.mlir import ir
from npuc.passes.base import Pass, target_of


class VerifyAie(Pass):
    """Checks each `aie.device` against the array's limits and the operations known to lower."""

    name = "npu-verify-aie"

    def run(self, module: ir.Module) -> None:
        for op in ops.children(module.operation):
            holds = ops.children(op) if op.name == "builtin.module" else [op]
            for device in (inner for inner in holds if inner.name == "aie.device"):
                verify_design(device, target_of(module))
