# mypy: disable-error-code="call-arg, misc, name-defined"
"""The ops below the tensor level: routines of tile operations, and launches.

`routine` says what the tile operations mean, and `routine_ir` reads and builds them.
"""

from collections.abc import Sequence
from typing import Any

from npuc.dialect.mlir import ext, ir
from npuc.dialect.ops.base import NpuOp, expect, is_index
from npuc.dialect.types import BufferType, Npu, static_shape

FRAMES = ("mn", "mk", "km", "kn", "nk", "md", "dm", "kd", "dk")


class TileType(Npu.Type, name="tile"):
    """`!npu.tile<bf16, "mk">`: a tile's type in the program, and the roles of its two axes."""

    element: Any
    frame: ir.StringAttr


class TileOp(NpuOp):
    """An operation on tiles, with `ARITY` operands unless that is None."""

    tiles: Sequence[ext.Operand[Any]]
    tile: ext.Result[TileType]

    def arity(self) -> int | None:
        return 0

    def check(self) -> None:
        parent = self.operation.parent
        expect(parent is not None and parent.name == "npu.routine", "must be in an npu.routine")
        frame = ir.StringAttr(self.tile.type.frame).value
        expect(frame in FRAMES, f"has the unknown frame {frame!r}")
        expect(all(isinstance(value.type, TileType) for value in self.tiles), "takes only tiles")
        arity = self.arity()
        expect(arity in (None, len(self.tiles)), f"needs {arity} operands")


class UnaryTileOp(TileOp):
    def arity(self) -> int | None:
        return 1


class TileLoadOp(TileOp, name="tile_load"):
    """A tile of an argument."""


class TileConstantOp(TileOp, name="tile_constant"):
    """A constant."""


class TileScalarOp(TileOp, name="tile_scalar"):
    """An integer argument."""


class TileIotaOp(TileOp, name="tile_iota"):
    """The indices of a loop."""


class TileCarryOp(TileOp, name="tile_carry"):
    """State at the start of an iteration."""


class TileStoreOp(UnaryTileOp, name="tile_store"):
    """Writes a tile of an argument."""


class TileCastOp(UnaryTileOp, name="tile_cast"):
    """A conversion."""


class TileReduceOp(UnaryTileOp, name="tile_reduce"):
    """A reduction over the sequential loop."""


class TileSoftmaxOp(UnaryTileOp, name="tile_softmax"):
    """A softmax over the sequential loop."""


class TileFinalOp(UnaryTileOp, name="tile_final"):
    """State after the last iteration."""


class TileMapOp(TileOp, name="tile_map"):
    """An elementwise function."""

    def arity(self) -> int | None:
        return None


class TileUpdateOp(TileOp, name="tile_update"):
    """Gives each carry its next value."""

    def arity(self) -> int | None:
        return max(2, len(self.tiles) // 2 * 2)


class TileContractOp(TileOp, name="tile_contract"):
    """A product."""

    def arity(self) -> int | None:
        return 2


class RoutineOp(NpuOp, name="routine", traits=[ir.NoTerminatorTrait]):
    """A step as loops around tile operations."""

    sym_name: ir.StringAttr
    loops: Any
    region: ext.Region

    def check(self) -> None:
        expect(len(self.region.blocks) == 1, "needs one block")
        operations = list(self.region.blocks[0].operations)
        expect(all(isinstance(op, TileOp) for op in operations), "holds only tile operations")
        expect(any(isinstance(op, TileStoreOp) for op in operations), "needs a store")
        expect(isinstance(self.loops, ir.ArrayAttr), "needs an array of loops")
        for op in operations:
            axes = list(op.attributes["axes"]) if "axes" in op.attributes else []
            expect(all(-1 <= axis < len(self.loops) for axis in axes), "has no such loop")


class LaunchOp(NpuOp, name="launch"):
    """Runs `step` on its arguments, and writes the result to `buffer[offsets + i * steps]`."""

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
