"""Records as MLIR attributes, and back. A record's type hints declare what its attributes may be.

A record is a NamedTuple or a dataclass, and becomes a dictionary without the fields that are at
their defaults. A NamedTuple of two integers, such as a size and a stride, is written `[32, 1]`.
"""

import dataclasses
import difflib
import enum
import types
import typing
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

from npuc.dialect.dtypes import DType
from npuc.dialect.formats import ELEMENT_TYPES
from npuc.dialect.mlir import ir

_Record = TypeVar("_Record")
_REQUIRED = dataclasses.MISSING


class Invalid(Exception):
    """IR breaks a rule. Raised in an op's `check`, it becomes a diagnostic at the op."""


def expect(condition: bool, message: str) -> None:
    if not condition:
        raise Invalid(message)


class Codec(NamedTuple):
    write: Callable[[Any], ir.Attribute]
    read: Callable[[ir.Attribute], Any]


class _Field(NamedTuple):
    codec: Codec
    default: object


_WRAPPERS: dict[type, Any] = {}


def stands_for(record: type) -> Callable[[type], type]:
    """Marks an attribute class, whose one parameter is a dictionary, as the form of a record."""

    def register(attribute: type) -> type:
        _WRAPPERS[record] = attribute
        return attribute

    return register


def attribute_of(record: object) -> ir.Attribute:
    return codec_of(typing.cast(Any, type(record))).write(record)


def record_of(kind: type[_Record], attribute: ir.Attribute) -> _Record:
    return typing.cast(_Record, codec_of(typing.cast(Any, kind)).read(attribute))


def attributes_of(record: object, omit: Collection[str] = ()) -> dict[str, ir.Attribute]:
    """The fields to `omit` are an op's operands or regions, or have no place in IR."""
    return {
        name: field.codec.write(value)
        for name, field in _fields(typing.cast(Any, type(record)), tuple(omit)).items()
        if _differs(value := getattr(record, name), field.default)
    }


def read(kind: type[_Record], attributes: Mapping[str, ir.Attribute], **rest: Any) -> _Record:
    """The record with these attributes, and the `rest` of its fields. Raises Invalid."""
    return kind(**read_fields(kind, attributes, tuple(rest)), **rest)


def read_fields(
    kind: type, attributes: Mapping[str, ir.Attribute], omit: tuple[str, ...] = ()
) -> dict[str, Any]:
    fields, values = _fields(kind, omit), {}
    for name, attribute in attributes.items():
        if name not in fields:
            near = difflib.get_close_matches(name, fields, 1)
            known = (
                f"did you mean {near[0]}?" if near else f"it takes {', '.join(fields) or 'none'}"
            )
            raise Invalid(f"has the unknown attribute {name}; {known}")
        try:
            values[name] = fields[name].codec.read(attribute)
        except Invalid as error:
            raise Invalid(f"has a wrong {name}: it {error}") from None
    for name, field in fields.items():
        if field.default is _REQUIRED and name not in values:
            raise Invalid(f"needs the attribute {name}")
    return values


def named(op: ir.OpView | ir.Operation) -> dict[str, ir.Attribute]:
    """An op's own attributes. As everywhere in MLIR, one with a dot in its name is not."""
    attributes = op.attributes
    return {name: attributes[name] for name in attributes if "." not in name}


def _differs(value: object, default: object) -> bool:
    return repr(value) != repr(default) if isinstance(value, float) else value != default


@cache
def _fields(kind: type, omit: tuple[str, ...]) -> dict[str, _Field]:
    hints = typing.get_type_hints(kind)
    if dataclasses.is_dataclass(kind):
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    else:
        given = vars(kind)["_field_defaults"]
        defaults = {name: given.get(name, _REQUIRED) for name in hints}
    return {n: _Field(codec_of(hints[n]), d) for n, d in defaults.items() if n not in omit}


@cache
def codec_of(hint: Any) -> Codec:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # None is a default, and so is never written.
        return codec_of(next(each for each in arguments if each is not types.NoneType))
    if origin is Literal:
        return _choice({name: name for name in arguments})
    if origin is tuple and arguments == (int, ...):
        return Codec(
            lambda numbers: ir.DenseI64ArrayAttr.get(list(numbers)),
            lambda attribute: tuple(_as(ir.DenseI64ArrayAttr, "an array<i64>", attribute)),
        )
    if origin is tuple:
        return _list(codec_of(arguments[0]), None if ... in arguments else len(arguments), tuple)
    if hint in _SCALARS:
        return _SCALARS[hint]
    if hint is DType:
        return _choice(ELEMENT_TYPES)
    if issubclass(hint, enum.Enum):
        return _choice({member.name.lower(): member for member in hint})
    if issubclass(hint, tuple) and list(typing.get_type_hints(hint).values()) == [int, int]:
        return _list(_SCALARS[int], 2, hint._make)
    return _dictionary(hint)


def _as(kind: Any, description: str, attribute: ir.Attribute) -> Any:
    if not isinstance(attribute, kind):
        raise Invalid(f"must be {description}, not {attribute!s:.60}")
    return attribute


def _choice(values: Mapping[str, Any]) -> Codec:
    names = {value: name for name, value in values.items()}

    def read_choice(attribute: ir.Attribute) -> Any:
        name = _SCALARS[str].read(attribute)
        expect(name in values, f"must be one of {', '.join(values)}, not {name:.60}")
        return values[name]

    return Codec(lambda value: ir.StringAttr.get(names[value]), read_choice)


def _list(item: Codec, length: int | None, make: Callable[[Any], Any]) -> Codec:
    def read_list(attribute: ir.Attribute) -> Any:
        items = list(_as(ir.ArrayAttr, "a list", attribute))
        expect(length in (None, len(items)), f"must have {length} items")
        return make(map(item.read, items))

    return Codec(lambda items: ir.ArrayAttr.get([item.write(each) for each in items]), read_list)


def _dictionary(kind: type) -> Codec:
    def write_record(record: object) -> ir.Attribute:
        fields = ir.DictAttr.get(attributes_of(record))
        return _WRAPPERS[kind].get(fields) if kind in _WRAPPERS else fields

    def read_record(attribute: ir.Attribute) -> Any:
        if kind in _WRAPPERS:
            wrapper = _WRAPPERS[kind]
            (attribute,) = _as(wrapper, f"a #{wrapper.attr_name}", attribute).params
            attribute = attribute.maybe_downcast()
        entries = _as(ir.DictAttr, "a dictionary", attribute)
        return read(kind, {entry.name: entry.attr for entry in entries})

    return Codec(write_record, read_record)


def _read_text(attribute: ir.Attribute) -> str:
    return str(_as(ir.StringAttr, "a string", attribute).value_bytes.decode(errors="replace"))


def _read_bytes(attribute: ir.Attribute) -> bytes:
    try:
        return bytes.fromhex(_read_text(attribute))
    except ValueError:
        raise Invalid("must be hexadecimal") from None


def _read_integer(attribute: ir.Attribute) -> int:
    return int(_as(ir.IntegerAttr, "an integer", attribute).value)


_SCALARS: dict[type, Codec] = {
    int: Codec(lambda n: ir.IntegerAttr.get(ir.IntegerType.get_signless(64), n), _read_integer),
    float: Codec(
        lambda x: ir.FloatAttr.get(ir.F64Type.get(), x),
        lambda attribute: _as(ir.FloatAttr, "a number with a point", attribute).value,
    ),
    bool: Codec(
        ir.BoolAttr.get, lambda attribute: _as(ir.BoolAttr, "true or false", attribute).value
    ),
    str: Codec(ir.StringAttr.get, _read_text),
    bytes: Codec(lambda data: ir.StringAttr.get(data.hex()), _read_bytes),
}
