# mypy: disable-error-code="call-arg, misc, name-defined"
"""The ops that only a stream program has: launches, and loops whose trips all run at once."""

from collections.abc import Sequence
from typing import Any

from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import Index, NpuOp, body_of, is_index
from npuc.dialect.records import expect
from npuc.dialect.types import BufferType, static_shape

APART_ATTRIBUTE = "npu.apart"  # Of a step's call or launch: why its user is another step.
# Of a forall whose writes go where a table says. The call checks that they lie apart.
SCATTERS_ATTRIBUTE = "scatters"


class LaunchOp(NpuOp, name="launch"):
    """Runs `step` on its arguments, and writes the result to `buffer[offsets + i * steps]`.

    Each further result of the step fills a buffer, and those follow the arguments.
    """

    buffer: ext.Operand[BufferType]
    offsets_and_arguments: Sequence[ext.Operand[Any]]
    step: Any
    steps: Any

    @property
    def offsets(self) -> list[ir.Value]:
        return list(self.operands)[1 : 1 + len(self.steps)]

    @property
    def arguments(self) -> list[ir.Value]:
        return list(self.operands)[1 + len(self.steps) :]

    def check(self) -> None:
        expect(isinstance(self.step, ir.FlatSymbolRefAttr), "needs a symbol as its step")
        expect(isinstance(self.steps, ir.DenseI64ArrayAttr), "needs an array of steps")
        rank = len(static_shape(self.buffer.type))
        fits = len(self.steps) == len(self.offsets) == rank and all(map(is_index, self.offsets))
        expect(fits, "needs an offset and a step for each axis of its buffer")


class ForallOp(NpuOp, name="forall"):
    """`count` trips that write apart, as one more parallel loop of each launch inside.

    Only `npu.moving` may use the trip, which is the block's argument.
    """

    count: Index
    region: ext.Region

    @property
    def body(self) -> ir.Block:
        return self.region.blocks[0]

    def check(self) -> None:
        operations = body_of(self)
        ends = operations and operations[-1].name == "npu.yield" and not operations[-1].operands
        expect(bool(ends), "must end in an npu.yield of nothing")
        arguments = list(self.body.arguments)
        expect(len(arguments) == 1 and is_index(arguments[0]), "needs the trip as its argument")
        uses = [(use.owner.name, use.operand_number) for use in arguments[0].uses]
        expect(set(uses) <= {("npu.moving", 1)}, "may give its trip only to npu.moving")


class MovingOp(NpuOp, name="moving", traits=[ext.Pure]):
    """`base + trip * stride`, for the trip of an `npu.forall` around it."""

    base: Index
    trip: Index
    stride: Index
    value: ext.Result[ir.IndexType]

    def check(self) -> None:
        block = self.trip.owner
        is_trip = isinstance(block, ir.Block) and block.owner.name == "npu.forall"
        expect(is_trip, "needs the trip of an npu.forall")


class SteadyOp(NpuOp, name="steady", traits=[ext.Pure]):
    """For how many trips, up to `most`, `first + trip * stride` is negative just if `first` is."""

    most: Index
    first: Index
    stride: Index
    count: ext.Result[ir.IndexType]
