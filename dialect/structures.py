"""Lists, tuples, dicts and dataclasses, in which arguments, results and carried values nest."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from npuc.dialect.arguments import (
    Dim,
    IndexPlaceholder,
    ResultPlaceholder,
    TensorPlaceholder,
    TensorSpec,
)
from npuc.dialect.dtypes import DType


class Opaque:
    """A dataclass of the compiler's own, which is a leaf and not a container."""

    __slots__ = ()


_LEAVES = (
    Opaque,
    DType,
    Dim,
    TensorSpec,
    TensorPlaceholder,
    IndexPlaceholder,
    ResultPlaceholder,
    type,
)


class Record:
    """Stands for a container of class `kind`, which may be any class, with these members."""

    def __init__(self, kind: type, attributes: dict[str, Any]) -> None:
        self.kind, self.attributes = kind, attributes


def members(value: object) -> Mapping[Any, Any] | None:
    """A container's members by position, key or field name, or None for anything else."""
    if isinstance(value, _LEAVES):
        return None
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Record):
        return value.attributes
    if dataclasses.is_dataclass(value):
        if hasattr(value, "__dict__"):
            return vars(value)
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def member_path(path: str, container: object, key: object) -> str:
    """How a user would write this member of the container at `path`."""
    by_name = isinstance(key, str) and not isinstance(container, Mapping)
    return f"{path}.{key}" if by_name else f"{path}[{key!r}]"


def rebuild(kind: type, items: Mapping[Any, Any]) -> Any:
    """A container of this class with these members. No `__init__` runs."""
    if issubclass(kind, Mapping):
        return dict(items)
    if issubclass(kind, list):
        return list(items.values())
    if issubclass(kind, tuple):
        return tuple.__new__(kind if hasattr(kind, "_fields") else tuple, items.values())
    instance: object = object.__new__(kind)
    for name, item in items.items():
        object.__setattr__(instance, name, item)
    return instance


def refill(container: list[Any] | dict[Any, Any], contents: Any) -> None:
    """Gives a list or dict the contents of another, in place."""
    if isinstance(container, list):
        container[:] = contents
    else:
        container.clear()
        for key, item in contents.items():
            container[key] = item


def map_leaves(function: Callable[[Any], Any], value: object) -> Any:
    """A copy of the structure with each leaf replaced."""
    items = members(value)
    if items is None:
        return function(value)
    kind = value.kind if isinstance(value, Record) else type(value)
    return rebuild(kind, {key: map_leaves(function, item) for key, item in items.items()})


def leaves(value: object) -> Iterator[Any]:
    items = members(value)
    if items is None:
        yield value
    else:
        for item in items.values():
            yield from leaves(item)
