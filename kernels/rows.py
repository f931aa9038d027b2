# mypy: disable-error-code="misc"
"""Kernels that work along the last axis. Each compiles once for a rank, whatever the sizes."""

from typing import Annotated, Any, Union

import npuc as npu
from npuc.dialect.arguments import MAX_RANK

WIDTH = npu.Dim("width")
_SHAPES = tuple(npu.Tensor[[*[npu.DYNAMIC] * rank, WIDTH]] for rank in range(MAX_RANK))
Rows = Annotated[Any, Union[_SHAPES]]  # noqa: UP007  (`|` does not take a tuple.)


@npu.jit
def softmax(x: Rows) -> Any:
    """A row that is all -inf gives zeros."""
    return npu.softmax(x)


@npu.jit
def rms_norm(x: Rows, weight: Annotated[Any, npu.Tensor[[WIDTH]]], eps: float = 1e-5) -> Any:
    """`x / sqrt(mean(x²) + eps) * weight`, computed in f32 and rounded once to x's type."""
    wide = x.astype(npu.f32)
    scale = npu.rsqrt(npu.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * weight).astype(x.dtype)
