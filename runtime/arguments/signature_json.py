"""A `Signature` as plain data, for tools that bind arguments without the kernel's source.

Classes are stored by name. A signature that is read back gives a dict for a dataclass result.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from npuc.dialect.arguments import IndexPlaceholder, ResultPlaceholder, TensorPlaceholder
from npuc.dialect.dtypes import DType
from npuc.dialect.errors import NpuError
from npuc.dialect.formats import ELEMENT_TYPES
from npuc.dialect.structures import members
from npuc.runtime.arguments.patterns import (
    AS_COMPILED,
    Constant,
    Group,
    Pattern,
    constant,
    constant_text,
)
from npuc.runtime.arguments.signature import Signature

VERSION = 1
_NOT_COMPILED_FOR = "(its default)"


def to_json(signature: Signature) -> dict[str, Any]:
    pairs = zip(signature.parameters.parameters.values(), signature.patterns, strict=True)
    return {
        "version": VERSION,
        "kernel": signature.kernel,
        "parameters": [_parameter(*pair) for pair in pairs],
        "results": _result(signature.results),
        "written": sorted(signature.written),
        "in_place": sorted(map(list, signature.in_place)),
    }


def from_json(data: Mapping[str, Any]) -> Signature:
    if data.get("version") != VERSION:
        raise NpuError(f"this signature has version {data.get('version')}, and not {VERSION}")
    try:
        return Signature(
            data["kernel"],
            inspect.Signature([_read_parameter(each) for each in data["parameters"]]),
            tuple(_read_pattern(each["takes"]) for each in data["parameters"]),
            _read_result(data["results"]),
            frozenset(data["written"]),
            frozenset((read, written) for read, written in data["in_place"]),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise NpuError(f"this signature is damaged: {error!r}") from None


def _parameter(parameter: inspect.Parameter, pattern: Pattern) -> dict[str, Any]:
    """A default is kept if it fits this specialisation: an integer's value, or else just that."""
    entry: dict[str, Any] = {"kind": parameter.kind.name, "takes": _pattern(pattern)}
    if parameter.default is AS_COMPILED:  # It has been read back before.
        entry["default"] = True
    elif isinstance(pattern, IndexPlaceholder) and isinstance(constant(parameter.default), int):
        entry["default"] = constant(parameter.default)
    elif parameter.default is not parameter.empty:
        entry["default"] = _is_compiled_for(pattern, parameter.default)
    return entry


def _is_compiled_for(pattern: Pattern, value: Any) -> bool:
    if not isinstance(pattern, Group):
        return isinstance(pattern, Constant) and constant_text(value) == pattern.text
    items = members(value)
    if items is None or tuple(items) != pattern.keys:
        return False
    return all(map(_is_compiled_for, pattern.items, items.values()))


def _read_parameter(entry: Mapping[str, Any]) -> inspect.Parameter:
    default = entry.get("default", inspect.Parameter.empty)
    if isinstance(default, bool):
        default = AS_COMPILED if default else _NOT_COMPILED_FOR
    kind = getattr(inspect.Parameter, entry["kind"])
    return inspect.Parameter(entry["takes"]["name"], kind, default=default)


def _pattern(pattern: Pattern) -> dict[str, Any]:
    if isinstance(pattern, TensorPlaceholder):
        return {"name": pattern.name, "dtype": pattern.dtype.name, "shape": list(pattern.shape)}
    if isinstance(pattern, Group):
        return {
            "name": pattern.name,
            "class": getattr(pattern.kind, "__name__", pattern.kind),
            "keys": list(pattern.keys),
            "items": [_pattern(item) for item in pattern.items],
        }
    return pattern._asdict()


def _read_pattern(entry: Mapping[str, Any]) -> Pattern:
    name = entry["name"]
    if "dtype" in entry:
        return TensorPlaceholder(name, ELEMENT_TYPES[entry["dtype"]], tuple(entry["shape"]))
    if "class" in entry:
        items = tuple(map(_read_pattern, entry["items"]))
        return Group(name, entry["class"], _read_key(entry["keys"]), items)
    return Constant(name, entry["text"]) if "text" in entry else IndexPlaceholder(name)


def _read_key(key: Any) -> Any:
    """JSON has made lists of the tuples."""
    return tuple(map(_read_key, key)) if isinstance(key, list) else key


def _result(value: Any) -> Any:
    if isinstance(value, ResultPlaceholder):
        return {"tensor": value.position}
    if isinstance(value, DType):
        return {"dtype": value.name}
    items = members(value)
    if items is None:
        return value
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_result(each) for each in value]}
    return {"dict": [[key, _result(item)] for key, item in items.items()]}


def _read_result(entry: Any) -> Any:
    match entry:
        case {"tensor": position}:
            return ResultPlaceholder(position)
        case {"dtype": name}:
            return ELEMENT_TYPES[name]
        case {"list": items}:
            return [_read_result(item) for item in items]
        case {"tuple": items}:
            return tuple(_read_result(item) for item in items)
        case {"dict": pairs}:
            return {_read_key(key): _read_result(item) for key, item in pairs}
    return entry
