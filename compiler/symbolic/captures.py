"""What a kernel read from Python's world as it was compiled, so that a change there is noticed.

Names, stored attributes and the contents of plain containers are compared at each call. Whatever
else Python computed from a captured object, such as an item of a `UserDict` or `os.environ.get`,
is computed again.
"""

import inspect
import types
from collections.abc import Callable, Iterator, MappingView
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np

from npuc.compiler import limits
from npuc.dialect.dtypes import DType
from npuc.dialect.errors import NpuError

MISSING: Any = object()

_PLAIN = (int, float, complex, str, bytes, range, slice, np.generic, np.dtype, DType, type(None))
_CONTAINERS = (list, tuple, dict, set, frozenset)
_CODE = (types.FunctionType, types.BuiltinFunctionType, classmethod, staticmethod, property)
# Their functions give the same for the same arguments, but for those in `_READERS`.
_PURE = {
    *("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools"),
    *("collections", "dataclasses", "numpy", "ml_dtypes", "re", "npuc"),
}
_READERS = {"eval", "exec", "globals", "input", "open", "load", "loadtxt", "fromfile"}
_WRITERS = {"print", "warn", "debug", "info", "warning", "error", "write", "flush"}


class Captures:
    def __init__(self) -> None:
        self._reads: dict[object, tuple[Callable[[], object], object]] = {}
        self._objects: dict[int, object] = {}
        self._containers: list[tuple[Any, list[object]]] = []
        self._calls: list[tuple[Callable[[], object], object]] = []

    def read(self, key: object, getter: Callable[[], object]) -> Any:
        if key not in self._reads:
            self._reads[key] = getter, getter()
            self.watch(self._reads[key][1])
        return self._reads[key][1]

    def attribute(self, owner: object, name: str) -> Any:
        """An attribute as it is stored, before any property or method is bound."""
        getter = partial(inspect.getattr_static, owner, name, MISSING)
        if isinstance(owner, types.ModuleType):
            getter = partial(vars(owner).get, name, MISSING)
        if id(owner) in self._objects:
            return self.read((id(owner), name), getter)
        if name in getattr(owner, "__dict__", ()):
            return getter()
        kind = type(owner)
        return self.read((id(kind), name), partial(inspect.getattr_static, kind, name, MISSING))

    def bound_attribute(self, owner: object, name: str, stored: object) -> Any:
        """The attribute as Python gives it, which code of the owner's class may have computed."""
        value = getattr(owner, name, MISSING)
        if isinstance(owner, super) and callable(value):
            for base in cast(Any, owner).__self_class__.__mro__:
                self.read((id(base), name), partial(inspect.getattr_static, base, name, MISSING))
            return value
        hooked = isinstance(type(owner).__getattribute__, types.FunctionType)
        is_method = isinstance(stored, _CODE) or (callable(stored) and callable(value))
        if (value is stored or is_method) and value is not MISSING and not hooked:
            return value
        return self.call(getattr, owner, name, MISSING)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs Python. A result that could be another one later is checked at each call."""
        name, given = getattr(function, "__name__", ""), (*args, *kwargs.values())
        owner = getattr(function, "__self__", None)
        owner = None if isinstance(owner, types.ModuleType) else owner
        if name in _WRITERS or (_is_pure(function, owner) and not self._reaches((owner, *given))):
            return function(*args, **kwargs)
        if any(isinstance(value, Iterator) for value in (owner, *given)):
            raise NpuError(
                "a kernel cannot take items from an iterator of Python's: they would be fixed when "
                "it is compiled; pass them as arguments"
            )
        again = partial(_outcome, partial(function, *map(_copied, args), **kwargs))
        result = function(*args, **kwargs)
        if isinstance(result, Iterator):
            result = iter(first := _settled(result))
        else:
            first = _settled(result)
        if not _same(first, again()):
            raise NpuError(
                f"{name or 'this'} gives something else each time, and a kernel would keep the "
                "first; pass the value as an argument"
            )
        self._calls.append((again, first))
        for item in _items(first) if type(first) in _CONTAINERS else [result]:
            self.watch(item)
        return result

    def _reaches(self, value: object) -> bool:
        """Whether it is or holds a captured object whose contents are not compared."""
        if isinstance(value, _CONTAINERS) and not _has_own_code(value):
            return any(map(self._reaches, _items(value)))
        return self.holds(value) and not isinstance(value, (*_PLAIN, *_CODE, type))

    def holds(self, value: object) -> bool:
        return id(value) in self._objects

    def unchanged(self) -> bool:
        for getter, value in self._reads.values():
            now = getter()
            if now is not value and not _same_constant(now, value):
                return False
        for container, items in self._containers:
            now = _items(container)
            if len(now) != len(items) or not all(map(_same_constant, now, items)):
                return False
        return not self._calls or all(_same(first, again()) for again, first in self._calls)

    def watch(self, value: Any) -> Any:
        """Note the value as Python's own: what the kernel reads from it is recorded too."""
        if id(value) in self._objects or isinstance(value, int | float | str | None):
            return value
        self._objects[id(value)] = value
        if isinstance(value, _CONTAINERS):
            if not isinstance(value, tuple | frozenset):
                self._containers.append((value, _items(value)))
            for item in _items(value):
                self.watch(item)
        return value


def _is_pure(function: Any, owner: object) -> bool:
    if isinstance(function, partial):
        return _is_pure(function.func, None)
    source = type(owner) if owner is not None and not isinstance(owner, type) else function
    module = str(getattr(source, "__module__", None) or type(source).__module__)
    is_listed = module.partition(".")[0] in _PURE and not module.startswith("numpy.random")
    cached = hasattr(function, "cache_clear")
    return is_listed and not cached and getattr(function, "__name__", "") not in _READERS


def _has_own_code(container: object) -> bool:
    return type(container) not in _CONTAINERS and not hasattr(container, "_fields")


def _copied(value: Any) -> Any:
    """The kernel may change its own list later."""
    return value.copy() if type(value) in (list, dict, set) else value


def _settled(result: Any) -> Any:
    """A result as it is now."""
    if isinstance(result, Iterator | MappingView | types.MappingProxyType):
        items: Any = result.items() if isinstance(result, types.MappingProxyType) else result
        return list(islice(items, limits.MAX_ITEMS + 1))
    return result.copy() if isinstance(result, np.ndarray) else _copied(result)


def _outcome(call: Callable[[], object]) -> object:
    try:
        return _settled(call())
    except Exception as error:  # Compiling again reports it, with its line.
        return error


def _items(container: Any) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _same_constant(first: object, second: object) -> bool:
    if first is second:
        return True
    plain = type(first) is type(second) and isinstance(first, int | float | str)
    return plain and repr(first) == repr(second)


def _same(first: Any, second: Any, depth: int = 8) -> bool:
    """Whether two results of one call are alike, though they may be two objects."""
    if _same_constant(first, second):
        return True
    if type(first) is not type(second) or isinstance(first, int | float | str) or not depth:
        return False
    if isinstance(first, list | tuple | dict):
        pairs = zip(_items(first), _items(second), strict=False)
        return len(first) == len(second) and all(_same(*pair, depth - 1) for pair in pairs)
    if hasattr(first, "shape") and hasattr(first, "tolist"):
        return _same(first.tolist(), second.tolist(), depth)
    if hasattr(first, "__dict__") and vars(first):
        return _same(vars(first), vars(second), depth - 1)
    return (first == second) is True
