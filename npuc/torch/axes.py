"""What the meanings of torch's operators share. Kernels inline these."""

from typing import Any


def at(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    """The subscript that has `index` along one axis."""
    return (*[slice(None)] * (dim % x.ndim), index)
