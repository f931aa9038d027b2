"""What a kernel is specialised for: the structure, types and compile-time values of arguments.

A pattern is a tree of plain tuples, so that it serves as the key of a specialisation.
"""

import enum
import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from npuc.dialect.arguments import (
    MAX_RANK,
    Index,
    IndexPlaceholder,
    Tensor,
    TensorPlaceholder,
    TensorSpec,
    describe_tensor,
    find_dtype,
)
from npuc.dialect.dtypes import DTYPES, DType, i32
from npuc.dialect.errors import NpuError
from npuc.dialect.structures import Record, member_path, members
from npuc.runtime.arguments import host_arrays
from npuc.runtime.arguments.annotations import alternatives, member_annotation

AS_COMPILED = object()  # An argument that matches whichever constant was compiled for.

_MAX_DEPTH = 32
_SCALARS = {int: (int,), float: (int, float), bool: (bool,)}


class Constant(NamedTuple):
    """A compile-time value, by a text that differs whenever the value does."""

    name: str
    text: str


class Group(NamedTuple):
    """A container. `kind` is its class, or only the class's name once read back from JSON."""

    name: str
    kind: type | str
    keys: tuple[Any, ...]
    items: tuple[Any, ...]


Pattern: TypeAlias = TensorPlaceholder | IndexPlaceholder | Constant | Group


def constant(value: Any) -> Any:
    """A compile-time value in the form that a kernel sees."""
    if isinstance(value, np.generic):
        return value.item()
    return value if value is int or value is float else find_dtype(value) or value


def constant_text(value: Any) -> str:
    """Numbers, strings and dtypes count by value, and any other object by identity."""
    if type(value) not in (int, float, bool, str, types.NoneType):
        value = constant(value)
    if isinstance(value, int) and value.bit_length() > 256:
        return hex(value)
    if isinstance(value, int | float | str | None | DType | enum.Enum | range | slice):
        return repr(value)
    parts = (value.__self__, value.__func__) if isinstance(value, types.MethodType) else (value,)
    name = getattr(value, "__name__", type(value).__name__)
    return f"<{name} at {' '.join(hex(id(part)) for part in parts)}>"


def show(value: Any) -> str:
    """An argument as an error message names it."""
    if host_arrays.is_tensor(value):
        dtype = find_dtype(value.dtype) or str(value.dtype).removeprefix("torch.")
        return describe_tensor(dtype, tuple(value.shape))
    items = members(value)
    if items is not None:
        keys = f"{len(items)} items" if isinstance(value, list | tuple) else str(list(items))
        return f"a {type(value).__name__} of {keys}"
    return constant_text(value)


def mismatch(name: str, expected: object, value: object, hint: str = "") -> NpuError:
    return NpuError(f"argument {name}: expected {expected}, but got {show(value)}{hint}")


def describe(name: str, annotation: Any, value: Any, depth: int = 0) -> Pattern:
    """The pattern of one argument under its annotation."""
    wanted = alternatives(annotation)
    if host_arrays.is_tensor(value):
        return _tensor(name, wanted, value)
    if any(isinstance(each, TensorSpec) and each.dtype == i32 for each in wanted):
        table = host_arrays.integer_table(value)
        if table is not None:
            return _tensor(name, wanted, table)
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if is_integer and any(each is Index for each in wanted):
        return IndexPlaceholder(name)
    if wanted and not any(_may_be(each, value) for each in wanted):
        hint = "; make it a NumPy array" if any(map(_is_tensor_type, wanted)) else ""
        raise mismatch(name, _names(wanted), value, hint if isinstance(value, list) else "")
    items = contents(name, value)
    if items is None:
        if hasattr(value, "__array__") and not isinstance(value, np.generic | type):
            raise mismatch(name, "a NumPy array or a torch tensor", value, "; use numpy.asarray")
        return Constant(name, constant_text(value))
    if depth > _MAX_DEPTH:
        raise NpuError(f"argument {name[:60]} is nested more than {_MAX_DEPTH} deep")
    patterns = (
        describe(
            member_path(name, value, key), member_annotation(wanted, value, key), item, depth + 1
        )
        for key, item in items.items()
    )
    return Group(name, type(value), tuple(items), tuple(patterns))


def contents(name: str, value: Any) -> Mapping[Any, Any] | None:
    """A container's members. A method's `self` is one, as are the user's objects within it."""
    items = members(value)
    if items is not None or not (name == "self" or name.startswith("self.")):
        return items
    is_data = not isinstance(value, type | enum.Enum | DType | types.ModuleType)
    if is_data and hasattr(value, "__dict__") and (name == "self" or _holds_tensors(value)):
        return dict(vars(value))
    return None


def stand_in(pattern: Pattern, value: Any) -> Any:
    """The argument as the elaborator takes it, with a placeholder for each run-time value."""
    if isinstance(pattern, Constant):
        return constant(value)
    if not isinstance(pattern, Group):
        return pattern
    items = contents(pattern.name, value) or {}
    pairs = zip(pattern.keys, pattern.items, strict=True)
    return Record(type(value), {key: stand_in(item, items[key]) for key, item in pairs})


def _holds_tensors(value: object) -> bool:
    inner = [
        each for item in vars(value).values() for each in (members(item) or {0: item}).values()
    ]
    return any(map(host_arrays.is_tensor, inner))


def _tensor(name: str, wanted: list[Any], value: Any) -> TensorPlaceholder:
    if host_arrays.is_device_tensor(value):
        dtype = value.dtype
    else:
        dtype = host_arrays.dtype_of(host_arrays.as_array(name, value))
    shape = tuple(value.shape)
    if len(shape) > MAX_RANK:
        raise mismatch(name, f"at most {MAX_RANK} axes", value)
    if dtype is not None:
        for spec in wanted or [Any]:
            if not isinstance(spec, TensorSpec):
                if spec not in (Index, types.NoneType, *_SCALARS):
                    return TensorPlaceholder(name, dtype, shape)
            elif spec.dtype in (None, dtype) and (fitted := spec.fit(shape)) is not None:
                return TensorPlaceholder(name, dtype, fitted)
    specs = [spec for spec in wanted if isinstance(spec, TensorSpec)]
    scalar = bool(wanted) and all(each in (Index, types.NoneType, *_SCALARS) for each in wanted)
    expected = _names(wanted) if specs or scalar else f"a tensor of {', '.join(DTYPES)}"
    retyped = not scalar and (dtype is None or any(s.dtype not in (None, dtype) for s in specs))
    raise mismatch(name, expected, value, "; convert it with .astype" if retyped else "")


def _is_tensor_type(annotation: object) -> bool:
    return isinstance(annotation, TensorSpec) or annotation is Tensor


def _may_be(annotation: Any, value: object) -> bool:
    """Whether a value that is no tensor fits. Annotations that are not ours are not enforced."""
    if annotation is types.NoneType:
        return value is None
    if _is_tensor_type(annotation) or annotation is Index:
        return False
    if typing.get_origin(annotation) is None and any(annotation is kind for kind in _SCALARS):
        number = constant(value)
        return isinstance(number, _SCALARS[annotation]) or (annotation is bool and number in (0, 1))
    return True


def _names(wanted: list[Any]) -> str:
    shown = {Index: "an integer", Tensor: "a tensor", types.NoneType: "None"}
    names = (shown.get(each) or getattr(each, "__name__", str(each)) for each in wanted)
    return " or ".join(dict.fromkeys(names))
