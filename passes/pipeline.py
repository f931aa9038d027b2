"""The whole lowering, top to bottom."""

from collections.abc import Callable, Iterable

from npuc.dialect.mlir import ir
from npuc.passes.base import Pass
from npuc.passes.configure import Configure
from npuc.passes.decompose import Decompose
from npuc.passes.expand_softmax import ExpandSoftmax
from npuc.passes.fuse import Fuse
from npuc.passes.group_heads import GroupHeads
from npuc.passes.legalize_types import LegalizeTypes
from npuc.passes.lower_to_aie import LowerToAie
from npuc.passes.map_array import MapArray
from npuc.passes.plan_buffers import PlanBuffers
from npuc.passes.settle_values import SettleValues
from npuc.passes.simplify import Simplify
from npuc.passes.size_cores import SizeCores
from npuc.passes.skip_masked import SkipMasked
from npuc.passes.snapshot_reads import SnapshotReads
from npuc.passes.split_reductions import SplitReductions
from npuc.passes.spread_loops import SpreadLoops
from npuc.passes.tile import Tile
from npuc.passes.unpack_formats import UnpackFormats
from npuc.passes.vectorize import Vectorize
from npuc.passes.verify_aie import VerifyAie
from npuc.passes.widen_functions import WidenFunctions

PIPELINE: list[Pass] = [
    # Whole tensors.
    Simplify(),
    GroupHeads(),
    Decompose(),
    Simplify(),
    SettleValues(),
    UnpackFormats(),
    SpreadLoops(),
    # Steps, and the stream program that launches them.
    Fuse(),
    SnapshotReads(),
    PlanBuffers(),
    # Tiles.
    Tile(),
    SkipMasked(),
    ExpandSoftmax(),
    SplitReductions(),
    LegalizeTypes(),
    # The array.
    MapArray(),
    Configure(),
    WidenFunctions(),
    SizeCores(),
    Vectorize(),
    LowerToAie(),
    VerifyAie(),
]


def run_passes(
    module: ir.Module,
    passes: Iterable[Pass] = PIPELINE,
    after_each: Callable[[Pass, ir.Module], None] | None = None,
    verify: bool = True,
) -> None:
    """Run `passes` on the module in place, verifying the result of each."""
    with module.context, ir.Location.unknown():
        for pass_ in passes:
            pass_.run(module)
            if verify:
                _verify(module, pass_)
            if after_each is not None:
                after_each(pass_, module)


class PassError(RuntimeError):
    """A pass made invalid IR: a fault of the compiler, not of the user."""


def _verify(module: ir.Module, pass_: Pass) -> None:
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise PassError(f"{pass_.name} made invalid IR: {error}") from None
