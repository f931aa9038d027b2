"""The integers of a call that a later call may change without another plan, and their making.

A variable is an integer argument, an element that the host read from an argument, or what is
computed from those. It may be a table, with a value for each trip of a loop. One that only moves a
view or feeds a tile is patched in the finished stream. One that has any other effect is pinned.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npuc.dialect.dtypes import Array


class Tracked(NamedTuple):
    """A variable with its value in this call. A table follows the `npu.forall` at `depth`."""

    variable: int
    value: Any
    depth: int | None = None


class _Entry(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[Any, ...]


class Mismatch(Exception):
    """A call cannot run from this tape. Planning it will show any error."""


class Tape:
    def __init__(self) -> None:
        self.values: list[Any] = []
        self.pinned: set[int] = set()
        self._entries: list[_Entry] = []
        self._shared: dict[_Entry, Tracked] = {}

    def argument(self, number: int, value: Any, convert: Callable[[Any], Any] = int) -> Tracked:
        return self._append(_Entry(convert, (_Argument(number),)), convert(value), None)

    def record(
        self, function: Callable[..., Any], inputs: Sequence[Any], depth: int | None = None
    ) -> Tracked:
        """Applies a function, which may raise Mismatch, to constants and to variables."""
        value = function(*[each.value if type(each) is Tracked else each for each in inputs])
        return self._append(_Entry(function, tuple(inputs)), value, depth)

    def shared(self, function: Callable[..., Any], *inputs: Any) -> Tracked:
        """As `record`, but only once, however many layers ask. Constants must be hashable."""
        names = tuple(
            each._replace(value=None) if type(each) is Tracked else each for each in inputs
        )
        if (key := _Entry(function, names)) not in self._shared:
            self._shared[key] = self.record(function, inputs)
        return self._shared[key]

    def _append(self, entry: _Entry, value: Any, depth: int | None) -> Tracked:
        self._entries.append(entry)
        self.values.append(value)
        return Tracked(len(self.values) - 1, value, depth)

    def replayed(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The variables for these arguments. None if one that is pinned would change."""
        values: list[Any] = []
        try:
            for function, inputs in self._entries:
                given = [
                    values[each.variable]
                    if type(each) is Tracked
                    else arguments[each.number]
                    if type(each) is _Argument
                    else each
                    for each in inputs
                ]
                value = function(*given)
                if len(values) in self.pinned and differ(value, self.values[len(values)]):
                    return None
                values.append(value)
        except (Mismatch, ZeroDivisionError):
            return None
        return values


class _Argument(NamedTuple):
    number: int


def differ(a: int | Array, b: int | Array) -> bool:
    return not np.array_equal(a, b) if isinstance(a, np.ndarray) else bool(a != b)
