"""The tensor-level ops of the `npu` dialect, each with its verifier. `steps` has those below.

Tensors are immutable and buffers mutable. Every op that gives a tensor ends in the dynamic sizes of
its result. Build ops with `npuc.dialect.tensors`, which works out types and sizes.
"""

from npuc.dialect.ops.compute import (
    CastOp,
    ElementwiseOp,
    FullOp,
    IotaOp,
    MatmulOp,
    ReduceOp,
    SoftmaxOp,
    SplatOp,
    TopkOp,
)
from npuc.dialect.ops.control import LoopOp, RequireOp, SizedOp, TileHintOp, YieldOp
from npuc.dialect.ops.indexed import GatherOp, PagesOp, RequireIndicesOp, ScatterOp
from npuc.dialect.ops.layout import (
    BroadcastOp,
    ConcatenateOp,
    RepeatOp,
    ReshapeOp,
    TakeOp,
    TransposeOp,
)
from npuc.dialect.ops.memory import AllocOp, AssembleOp, DimOp, ElementOp, ReadOp, ViewOp
from npuc.dialect.ops.scans import CumulateOp, ScanOp
from npuc.dialect.ops.windows import (
    ConvolutionOp,
    CorrelateOp,
    FlipOp,
    FoldOp,
    PadOp,
    PoolOp,
    WindowsOp,
)

__all__ = [
    "AllocOp",
    "AssembleOp",
    "BroadcastOp",
    "CastOp",
    "ConcatenateOp",
    "ConvolutionOp",
    "CorrelateOp",
    "CumulateOp",
    "DimOp",
    "ElementOp",
    "ElementwiseOp",
    "FlipOp",
    "FoldOp",
    "FullOp",
    "GatherOp",
    "IotaOp",
    "LoopOp",
    "MatmulOp",
    "PadOp",
    "PagesOp",
    "PoolOp",
    "ReadOp",
    "ReduceOp",
    "RepeatOp",
    "RequireIndicesOp",
    "RequireOp",
    "ReshapeOp",
    "ScanOp",
    "ScatterOp",
    "SizedOp",
    "SoftmaxOp",
    "SplatOp",
    "TakeOp",
    "TileHintOp",
    "TopkOp",
    "TransposeOp",
    "ViewOp",
    "WindowsOp",
    "YieldOp",
]
