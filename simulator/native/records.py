"""Typed views of raw memory, which Python and native code share.

Every instance is only an address. A `Record` subclass declares its fields by annotation, each
8 bytes wide: an `int`, or a pointer of one of the classes here. Calling a class on an integer
casts it, in Python as in native code, and address 0 is false.
"""

import ctypes
import inspect
import typing
from functools import cache
from typing import Any, ClassVar, Generic, Self, TypeVar

FIELD_BYTES = 8


class Pointer:
    __slots__ = ("address",)

    def __init__(self, address: int) -> None:
        self.address = address

    def __bool__(self) -> bool:
        return self.address != 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pointer) and self.address == other.address

    def __hash__(self) -> int:
        return self.address


class _Field:
    def __init__(self, record: Any, name: str, offset: int) -> None:
        self.record, self.name, self.offset = record, name, offset

    def __get__(self, instance: Pointer | None, owner: type) -> Any:
        if instance is None:
            return self
        value = ctypes.c_int64.from_address(instance.address + self.offset).value
        return wrap(field_types(self.record)[self.name], value)

    def __set__(self, instance: Pointer, value: int | Pointer) -> None:
        number = value.address if isinstance(value, Pointer) else value
        ctypes.c_int64.from_address(instance.address + self.offset).value = number


class Record(Pointer):
    """A structure. A subclass's fields follow those of its base."""

    SIZE: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls):
            setattr(cls, name, _Field(cls, name, cls.SIZE))
            cls.SIZE += FIELD_BYTES


@cache
def field_types(record: type[Record]) -> dict[str, Any]:
    return typing.get_type_hints(record)


def field_offset(record: type[Record], name: str) -> int:
    field: _Field = getattr(record, name)
    return field.offset


class Numbers(Pointer):
    """An array of integers. Those narrower than 64 bits are unsigned."""

    ITEM: ClassVar[Any]

    def __getitem__(self, index: int) -> int:
        return int(self.ITEM.from_address(self.at(index).address).value)

    def __setitem__(self, index: int, value: int) -> None:
        self.ITEM.from_address(self.at(index).address).value = value

    def at(self, index: int) -> Self:
        """The array that starts at this element."""
        return type(self)(self.address + index * ctypes.sizeof(self.ITEM))


class U8(Numbers):
    ITEM = ctypes.c_uint8


class U32(Numbers):
    ITEM = ctypes.c_uint32


class I64(Numbers):
    ITEM = ctypes.c_int64


R = TypeVar("R", bound=Record)


class Table(Pointer, Generic[R]):
    """Records that lie one after the other."""

    def __init__(self, address: int, record: type[R]) -> None:
        super().__init__(address)
        self.record = record

    def __getitem__(self, index: int) -> R:
        return self.record(self.address + index * self.record.SIZE)


class Chain(Pointer, Generic[R]):
    """Pointers to records, ended by a null. Native code can loop over one with `for`."""

    def __init__(self, address: int, record: type[R]) -> None:
        super().__init__(address)
        self.record = record

    def __iter__(self) -> typing.Iterator[R]:
        index = 0
        while address := I64(self.address)[index]:
            yield self.record(address)
            index += 1


def wrap(type_: Any, value: int) -> Any:
    """The Python view of a field of the annotated type."""
    origin = typing.get_origin(type_)
    return origin(value, *typing.get_args(type_)) if origin else type_(value)
