"""Reading a kernel's values as the integers, axes, shapes and tensors that functions need."""

from typing import Any

from npuc.compiler.symbolic.builder import Builder
from npuc.compiler.symbolic.integers import Condition, Integer, Polynomial, Shape
from npuc.compiler.symbolic.tensor import Tensor, check_shape, load
from npuc.dialect import tensors
from npuc.dialect.arguments import Dim
from npuc.dialect.dtypes import DType
from npuc.dialect.errors import NpuError


def describe(value: object) -> str:
    """A value as an error message names it."""
    if isinstance(value, Tensor):
        return "a run-time float" if is_float(value) else f"a tensor {value}"
    if isinstance(value, Polynomial):
        return f"the run-time integer {value}"
    if isinstance(value, Condition):
        return f"the run-time condition {value}"
    if value is None:
        return "None"
    if isinstance(value, DType):
        return f"the dtype {value}"
    if isinstance(value, int | float | str | list | tuple) and len(repr(value)) <= 40:
        return f"the {type(value).__name__} {value!r}"
    return f"a value of type {type(value).__name__}"


def is_integer(value: object) -> bool:
    """Whether it is an integer of the host: static, run-time, or an element of a tensor."""
    return isinstance(value, int | Polynomial) or (
        isinstance(value, Tensor) and value.integer is not None
    )


def is_float(value: object) -> bool:
    """Whether it promotes as a Python float does, whether static or run-time."""
    is_weak = isinstance(value, Tensor) and value.weak and value.dtype.kind == "float"
    return is_weak or isinstance(value, float)


def integer(b: Builder, value: object, what: str) -> Integer:
    """An integer, which the host reads from the device if that is where it is."""
    if isinstance(value, int):
        return int(value)
    if isinstance(value, Polynomial):
        return value
    if isinstance(value, Condition):
        return b.select(value, 1, 0)
    if isinstance(value, Tensor) and value.rank == 0 and value.dtype.kind == "int":
        if value.integer is not None:
            return value.integer
        return element(b, load(b, value), ())
    refuse_dim(value)
    hint = "; `//` divides to an integer" if is_float(value) else ""
    raise NpuError(f"{what} must be an integer, not {describe(value)}{hint}")


def refuse_dim(value: object) -> None:
    if isinstance(value, Dim):
        raise NpuError(f"the Dim {value} only annotates; read the size from a tensor's .shape")


def element(b: Builder, source: Any, indices: Shape) -> Polynomial:
    """An element of an IR tensor. Reading it twice gives the same unknown."""
    key = ("element", source, indices)
    value: Polynomial | None = b.find(key)
    if value is None:
        value = b.adopt(tensors.element(source, b.indices(indices)), "element")
        b.current.values[key] = value
    return value


def static_integer(value: object, what: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise NpuError(f"{what} must be a compile-time integer, not {describe(value)}")
    return value


def integers(b: Builder, values: object, what: str) -> Shape:
    """A list of integers, or one by itself."""
    items = values if isinstance(values, list | tuple) else [values]
    return tuple(integer(b, item, f"each entry of {what}") for item in items)


def shape(b: Builder, values: object, what: str = "the shape") -> Shape:
    sizes = check_shape(integers(b, values, what))
    for size in sizes:
        b.require(b.le(0, size), "{} {} has a negative size", what, sizes)
    return sizes


def axis(value: object, rank: int) -> int:
    """An axis, counted from the front."""
    number = static_integer(value, "an axis")
    if not -rank <= number < rank:
        raise NpuError(f"axis {number} is out of range for a tensor with {rank} axes")
    return number % rank


def axes(values: object, rank: int) -> list[int]:
    items = values if isinstance(values, list | tuple) else [values]
    numbers = [axis(item, rank) for item in items]
    if len(set(numbers)) != len(numbers):
        raise NpuError(f"the axes {list(items)} name one axis twice")
    return numbers


def tensor(value: object, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise NpuError(f"{what} needs a tensor, not {describe(value)}")
    return value
