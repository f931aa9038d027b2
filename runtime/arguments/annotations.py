"""Reading Python's annotations: strings, unions, and those of containers' members."""

import inspect
import re
import sys
import types
import typing
import weakref
from collections.abc import Mapping
from typing import Any

from npuc.dialect.errors import NpuError

_OURS = re.compile(r"\b(Tensor\s*\[|Index\b)")
_field_annotations: weakref.WeakKeyDictionary[type, dict[str, Any]] = weakref.WeakKeyDictionary()


def evaluate(annotation: Any, names: Mapping[str, Any], where: str) -> Any:
    """An annotation's value. A string of another library's that cannot be read is ignored."""
    for _ in range(2):  # `from __future__ import annotations` quotes a string again.
        if not isinstance(annotation, str):
            break
        try:
            annotation = eval(annotation, dict(names))
        except Exception as error:
            if _OURS.search(annotation):
                raise NpuError(f"cannot read the annotation of {where}: {error}") from None
            return inspect.Parameter.empty
    return annotation


def alternatives(annotation: Any) -> list[Any]:
    """The types that an annotation allows, or none if it says nothing."""
    if annotation is inspect.Parameter.empty or annotation is Any:
        return []
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:  # `Annotated[Any, Tensor[...]]` satisfies a type checker too.
        return alternatives(parts[1]) + alternatives(parts[0])
    if origin in (typing.Union, types.UnionType):
        return [each for part in parts for each in alternatives(part) or [object]]
    return [types.NoneType if annotation is None else annotation]


def member_annotation(wanted: list[Any], container: object, key: Any) -> Any:
    """A member's annotation: its field's, or the `X` of `list[X]` or `dict[K, X]`."""
    if hasattr(container, "_fields") or not isinstance(container, list | tuple | Mapping):
        return _fields(type(container)).get(key, Any)
    for annotation in wanted:
        parts = [part for part in typing.get_args(annotation) if part is not ...]
        if typing.get_origin(annotation) is tuple and len(parts) > 1:
            return parts[key] if isinstance(key, int) and key < len(parts) else Any
        if parts and typing.get_origin(annotation) is not typing.Literal:
            return parts[-1]
    return Any


def _fields(kind: type) -> dict[str, Any]:
    """Only our own annotations count on a field: a config's `size: int = None` is no mistake."""
    if kind not in _field_annotations:
        found = {}
        for base in reversed(kind.__mro__):
            names = getattr(sys.modules.get(base.__module__), "__dict__", {})
            for name, annotation in inspect.get_annotations(base).items():
                text = getattr(annotation, "__forward_arg__", annotation)
                value = evaluate(text, names, f"{kind.__name__}.{name}")
                plain = all(
                    each in (int, float, bool, types.NoneType) for each in alternatives(value)
                )
                found[name] = Any if plain else value
        _field_annotations[kind] = found
    return _field_annotations[kind]
