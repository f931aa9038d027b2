"""The attributes and methods of a tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

from npuc.compiler.language import elementwise, layout, reductions
from npuc.compiler.language.foreign_names import FOR_FUNCTIONS, FOR_METHODS, misspelt
from npuc.compiler.language.registry import Builtin
from npuc.compiler.symbolic.arithmetic import as_tensor
from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.integers import product
from npuc.compiler.symbolic.tensor import Tensor, copy
from npuc.dialect.errors import NpuError


def _spread(function: Builtin) -> Builtin:
    """The method that takes its list as one argument or as several: `x.reshape(2, 3)`."""

    def build(b: Builder, x: Tensor, *items: Any, **keywords: Any) -> Any:
        listed = [items] if len(items) > 1 else items
        return function.build(b, x, *listed, **keywords)

    return Builtin(build, function.__name__)


_ATTRIBUTES: dict[str, Callable[[Builder, Tensor], object]] = {
    "shape": lambda b, x: x.shape,
    "valid_shape": lambda b, x: x.valid,
    "dtype": lambda b, x: x.dtype,
    "ndim": lambda b, x: x.rank,
    "size": lambda b, x: product(x.shape),
    "T": layout.transpose.build,
    "mT": lambda b, x: layout.swapaxes.build(b, x, -1, -2),
}

_METHODS = {
    method.__name__: method
    for method in (
        *(elementwise.astype, elementwise.clip, elementwise.round_, Builtin(copy)),
        *(_spread(layout.reshape), _spread(layout.transpose)),
        *(layout.swapaxes, layout.repeat, layout.take),
        *(reductions.sum_, reductions.mean, reductions.max_, reductions.min_, reductions.argmax),
        *(reductions.any_, reductions.all_, reductions.cumsum, reductions.cumprod),
    )
}
NAMES = (*_ATTRIBUTES, *_METHODS)


def tensor_attribute(b: Builder, owner: object, name: str) -> object:
    """A scalar has those of a tensor without axes."""
    tensor = as_tensor(b, owner)
    if name in _ATTRIBUTES:
        return _ATTRIBUTES[name](b, tensor)
    if name in _METHODS:
        return partial(_METHODS[name], tensor)
    close = None if name in FOR_FUNCTIONS else misspelt(name, NAMES)
    instead = FOR_METHODS.get(name) or (close and f".{close}")
    hint = f"use {instead}" if instead else f"it has {', '.join(NAMES)}; the rest are functions"
    raise NpuError(f"a tensor has no attribute {name!r}; {hint}")
