"""The matrix product."""

from typing import Annotated, Any

import npuc as npu

M, K, N = npu.Dim("M"), npu.Dim("K"), npu.Dim("N")


@npu.jit
def matmul(
    a: Annotated[Any, npu.Tensor[[M, K]]],
    b: Annotated[Any, npu.Tensor[[K, N]]],
    out_dtype: Any = None,
) -> Any:
    """`a @ b`, compiled once for all sizes. i8 by i8 gives i32."""
    return npu.matmul(a, b, out_dtype=out_dtype)
