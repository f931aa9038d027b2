"""PyPTO's names for what the language spells with an operator, or with another word."""

from typing import Any

from npuc.compiler.language import reductions, tiles
from npuc.compiler.language.registry import Builtin
from npuc.compiler.symbolic import arithmetic
from npuc.compiler.symbolic.builder import Builder


def _operator(name: str, symbol: str) -> Builtin:
    def build(b: Builder, x: Any, y: Any) -> Any:
        return arithmetic.apply(b, name, x, y)

    build.__doc__ = f"`x {symbol} y`, as a tensor."
    return Builtin(build, name)


add, sub, mul, div = map(_operator, ("add", "sub", "mul", "div"), "+-*/")


@Builtin
def amax(b: Builder, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The same as `max`."""
    return reductions.max_.build(b, x, axis, keepdims)


@Builtin
def amin(b: Builder, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The same as `min`."""
    return reductions.min_.build(b, x, axis, keepdims)


@Builtin
def set_vec_tile_shapes(b: Builder, *sizes: Any) -> None:
    """The same as `tile_hint(vector=sizes)`."""
    tiles.tile_hint.build(b, vector=sizes)
