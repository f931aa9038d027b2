"""The whole lowering, top to bottom: once for a kernel, and then once for each step and shape."""

from collections.abc import Callable, Iterable, Mapping

from npuc.dialect.mlir import ir
from npuc.passes.base import Pass
from npuc.passes.configure import Configure
from npuc.passes.decompose import Decompose
from npuc.passes.expand_softmax import ExpandSoftmax
from npuc.passes.fuse import Fuse
from npuc.passes.group_heads import GroupHeads
from npuc.passes.legalize_types import LegalizeTypes
from npuc.passes.lower_to_aie import LowerToAie
from npuc.passes.lower_windows import LowerWindows
from npuc.passes.map_array import MapArray
from npuc.passes.plan_buffers import PlanBuffers
from npuc.passes.raise_loops import RaiseLoops
from npuc.passes.raise_scans import RaiseScans
from npuc.passes.raise_softmax import RaiseSoftmax
from npuc.passes.raise_stencils import RaiseStencils
from npuc.passes.schedule.assign_dma import AssignDma
from npuc.passes.schedule.base import Cost
from npuc.passes.schedule.bind_sizes import BindSizes
from npuc.passes.schedule.choose_schedule import ChooseSchedule
from npuc.passes.schedule.emit_core_code import EmitCoreCode
from npuc.passes.schedule.form_waves import FormWaves
from npuc.passes.schedule.split_launches import SplitLaunches
from npuc.passes.schedule.stage_operands import StageOperands
from npuc.passes.settle_values import SettleValues
from npuc.passes.simplify import Simplify
from npuc.passes.size_cores import SizeCores
from npuc.passes.skip_masked import SkipMasked
from npuc.passes.snapshot_reads import SnapshotReads
from npuc.passes.split_operands import SplitOperands
from npuc.passes.split_reductions import SplitReductions
from npuc.passes.spread_loops import SpreadLoops
from npuc.passes.tile import TileSteps
from npuc.passes.unpack_formats import UnpackFormats
from npuc.passes.vectorize import Vectorize
from npuc.passes.verify_aie import VerifyAie
from npuc.passes.widen_functions import WidenFunctions

PIPELINE: list[Pass] = [
    # Whole tensors.
    Simplify(),
    RaiseSoftmax(),
    RaiseStencils(),
    GroupHeads(),
    SplitOperands(),
    LowerWindows(),
    Decompose(),
    Simplify(),
    SettleValues(),
    UnpackFormats(),
    RaiseScans(),
    SpreadLoops(),
    # Steps, and the stream program that launches them.
    Fuse(),
    SnapshotReads(),
    PlanBuffers(),
    RaiseLoops(),
    # Tiles.
    TileSteps(),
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


def schedule_passes(sizes: Mapping[str, int], cost: Cost | None) -> list[Pass]:
    """The second list. The runtime binds a call's sizes, and runs the rest on each new plan."""
    return [
        BindSizes(sizes),
        # Parts, and their schedules.
        SplitLaunches(cost),
        StageOperands(),
        ChooseSchedule(cost),
        # The cores' code.
        EmitCoreCode(),
        # The transfers.
        FormWaves(),
        AssignDma(),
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
