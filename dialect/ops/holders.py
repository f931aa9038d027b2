# mypy: disable-error-code="call-arg, misc, name-defined"
"""What the schedule, core and dma levels share: memory, and building an op that holds others."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from npuc.dialect import records
from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import NpuOp, expect_inside
from npuc.dialect.records import expect
from npuc.dialect.target import MEMTILE, WORD
from npuc.dialect.types import Npu
from npuc.dialect.waves import Reserved

Space = Literal["ddr", "memtile"]


class MemoryType(Npu.Type, name="memory"):
    """`!npu.memory<"ddr">`: bytes in a memory space. A core's are named by address, in its code."""

    space: ir.StringAttr


def memory_type(space: Space) -> ir.Type:
    return MemoryType.get(ir.StringAttr.get(space))


def is_in(value: ir.Value, space: Space) -> bool:
    return isinstance(value.type, MemoryType) and ir.StringAttr(value.type.space).value == space


class ReserveOp(NpuOp, name="reserve"):
    """Memory for a plan's intermediate, or for a wave's ring."""

    memory: ext.Result[MemoryType]

    def reserved(self) -> Reserved:
        return records.read(Reserved, records.named(self))

    def check(self) -> None:
        size, address, _ = self.reserved()
        expect(min(size, address) >= 0 and not (size | address) % WORD, "needs whole words")
        if is_in(self.memory, "ddr"):
            expect_inside(self, "npu.plan")
        else:
            expect(is_in(self.memory, "memtile"), 'gives memory in "ddr" or in a "memtile"')
            expect_inside(self, "npu.wave")
            expect(address + size <= MEMTILE.memory_bytes, "reaches past the end of a memtile")


def reserve(space: Space, reserved: Reserved) -> ir.Value:
    attributes = records.attributes_of(reserved)
    return ir.Operation.create(
        ReserveOp.OPERATION_NAME, [memory_type(space)], [], attributes
    ).result


def create(
    kind: Any,
    record: object,
    omit: Collection[str] = (),
    operands: Sequence[ir.Value] = (),
    arguments: Sequence[ir.Type] = (),
) -> ir.InsertionPoint:
    """Builds an op with a record's fields as its attributes, and gives the way into its block."""
    attributes = records.attributes_of(record, omit)
    op = ir.Operation.create(kind.OPERATION_NAME, [], list(operands), attributes, regions=1)
    return ir.InsertionPoint(op.regions[0].blocks.append(*arguments))
