"""Designs as the text that mlir-aie and the simulator read: `aie.mlir`, in generic form."""

from npuc.dialect.aie import ops
from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir


def device_of(op: ir.Operation) -> ir.Operation:
    """The op if it is an `aie.device`, or else the one that it holds."""
    op = op.operation
    devices = [op] if op.name == "aie.device" else ops.children(op)
    devices = [device for device in devices if device.name == "aie.device"]
    if len(devices) != 1:
        raise NpuError(f"expected one aie.device in {op.name}, but found {len(devices)}")
    return devices[0]


def configuration_text(op: ir.Operation) -> str:
    """A standalone `aie.mlir` of an `aie.device`, or of the op that holds one.

    It has no locations and does not depend on what surrounds the op, so it can key a cache.
    """
    device = device_of(op)
    with device.context, ir.Location.unknown():
        module = ir.Module.create()
        ops.restore_symbols(device.clone(ir.InsertionPoint(module.body)))
        return str(module.operation.get_asm(print_generic_op_form=True, assume_verified=True))


def parse_design(text: str) -> ir.Module:
    """Reads a design in generic form into a context of its own."""
    # The parser verifies what it reads, so the names must be deferred before it sees them.
    for deferred, (own, _) in ops.DEFERRED.items():
        text = text.replace(f'"{own}"(', f'"{deferred}"(')
    context = ir.Context()
    context.allow_unregistered_dialects = True
    try:
        return ir.Module.parse(text, context)
    except ir.MLIRError as error:
        raise NpuError(f"this is not an AIE design in MLIR's generic form: {error}") from None
