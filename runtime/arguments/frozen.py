"""Remembers arguments that cannot change, so that a model's weights are checked only once.

Those are frozen dataclasses that hold only device tensors, plain values, and tuples or frozen
dataclasses of these.
"""

import types
import weakref
from typing import Any

from npuc.dialect.arguments import TensorPlaceholder
from npuc.dialect.dtypes import DType
from npuc.runtime.arguments import host_arrays
from npuc.runtime.arguments.patterns import Group, Pattern, contents

_PLAIN = (int, float, bool, str, types.NoneType, DType)


class FrozenArguments:
    """For each group of a signature, the last such value that it took, in its flat form."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], list[Any]]] = {}

    def flat(self, group: Group, value: object) -> list[Any] | None:
        known = self._known.get(id(group))
        return known[1] if known is not None and known[0]() is value else None

    def remember(self, group: Group, value: object, flat: list[Any]) -> None:
        """`value` fits the group. Its tensors are kept no longer than it lives."""
        if hasattr(value, "__weakref__") and _is_frozen(group, value):
            key, known = id(group), self._known
            known[key] = weakref.ref(value, lambda _: known.pop(key, None)), flat


def _is_frozen(pattern: Pattern, value: Any) -> bool:
    if isinstance(
        pattern, TensorPlaceholder
    ):  # A Dim has to be compared with the other arguments'.
        return host_arrays.is_device_tensor(value) and value.shape == pattern.shape
    if not isinstance(pattern, Group):
        return type(value) in _PLAIN
    declared = vars(type(value)).get("__dataclass_params__")
    if not isinstance(value, tuple) and not getattr(declared, "frozen", False):
        return False
    return all(map(_is_frozen, pattern.items, (contents(pattern.name, value) or {}).values()))
