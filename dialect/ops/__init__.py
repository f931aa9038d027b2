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
from npuc.dialect.ops.layout import (
    BroadcastOp,
    ConcatenateOp,
    RepeatOp,
    ReshapeOp,
    TakeOp,
    TransposeOp,
)
from npuc.dialect.ops.memory import AllocOp, AssembleOp, DimOp, ElementOp, ReadOp, ViewOp

__all__ = [
    "AllocOp",
    "AssembleOp",
    "BroadcastOp",
    "CastOp",
    "ConcatenateOp",
    "DimOp",
    "ElementOp",
    "ElementwiseOp",
    "FullOp",
    "IotaOp",
    "LoopOp",
    "MatmulOp",
    "ReadOp",
    "ReduceOp",
    "RepeatOp",
    "RequireOp",
    "ReshapeOp",
    "SizedOp",
    "SoftmaxOp",
    "SplatOp",
    "TakeOp",
    "TileHintOp",
    "TopkOp",
    "TransposeOp",
    "ViewOp",
    "YieldOp",
]
