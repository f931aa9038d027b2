"""torch's dtypes and symbolic sizes, as npuc sees them."""

from typing import Any

import torch

from npuc.dialect.arguments import find_dtype
from npuc.dialect.dtypes import DType, i32
from npuc.dialect.errors import NpuError

_UNKNOWN_SIZE = 2  # Stands for a size that depends on data, of which torch has no example.


def kernel_dtype(dtype: torch.dtype) -> DType:
    found = i32 if dtype is torch.int64 else find_dtype(dtype)
    if found is None:
        raise NpuError(f"the array has no {str(dtype).removeprefix('torch.')}")
    return found


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.numpy.name)


def expression_of(size: Any) -> Any:
    """A size as an int if it is static, and otherwise as an expression of SymPy's."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return expression if getattr(expression, "free_symbols", None) else int(expression)


def example_of(size: Any) -> int:
    """The value that a size had when torch traced it. Asking does not make the size static."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return _UNKNOWN_SIZE if hint is None else int(hint)
