"""The elements of tensors that a stream program reads.

Those of an array that the host was given go on the tape, so a later call may have others. For any
other, the device has to run first.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.evaluation.control import Shape, check_indices
from npuc.dialect.evaluation.functions import Op
from npuc.dialect.evaluation.integers import Integers, Irregular
from npuc.dialect.evaluation.tape import Mismatch, Tracked
from npuc.dialect.evaluation.views import Storage, View


class Host(Protocol):
    """Where the elements come from."""

    def given(self, storage: Storage) -> tuple[int, Any, Callable[[Any], Array]] | None:
        """If the storage still holds an array of the host's: the argument's number, the array, and
        the function that gives the storage's bytes from any such array.
        """

    def elements(self, view: View) -> Array | None:
        """Those of a view, once as many jobs have run as that needs, if all are written."""


class Elements:
    """No job can run in the middle of an `npu.forall`, so its trips may turn out `Irregular`."""

    def __init__(
        self,
        host: Host,
        integers: Integers,
        written: Container[Storage],
        pending: Callable[[Storage], bool],
    ) -> None:
        self._host, self._integers, self._tape = host, integers, integers.tape
        self._written, self._pending = written, pending
        self._contents: dict[Storage, Tracked] = {}
        self.table_depths: dict[int, int] = {}  # Of the variables that move views, by variable.

    def element(self, op: Op, view: View, position: Sequence[Any], in_forall: bool) -> Any:
        data = self._given(view, in_forall)
        indices, depth = self._integers.tables(position)
        if depth is None:
            at = [each.value if type(each) is Tracked else each for each in indices]
            if not all(0 <= index < size for index, size in zip(at, view.shape, strict=True)):
                raise op.error(f"index {at} is out of range for the shape {list(view.shape)}")
        if data is not None:
            inputs, read = [data, *indices], partial(_read, *view[1:5])
            return (
                self._tape.record(read, inputs)
                if depth is None
                else self._integers.on_trips(read, inputs, depth)
            )
        if depth is None:
            ones = [1] * len(position)
            if (found := self._host.elements(view.sliced(at, ones, ones))) is None:
                raise op.error(f"element {at} of this tensor is used before it is written")
            return int(found.item())
        if (whole := self._host.elements(view)) is None:
            raise Irregular(depth)
        return self._integers.on_trips(partial(_picked, whole.copy()), indices, depth)

    def check(self, op: Op, view: View, length: int, in_forall: bool) -> Tracked | None:
        """That all of them are in range. Gives them, counted from the front."""
        if 0 in view.shape:
            return None
        if (data := self._given(view, in_forall)) is not None:
            whole = self._tape.shared(_whole, *view[1:5], data)
        elif (found := self._host.elements(view)) is not None:
            whole = self._tape.record(np.copy, [found.copy()])
        else:
            raise op.error("these indices are used before they are written")
        check_indices(op, whole.value, length)
        return self._tape.shared(_from_front, length, whole)

    def table(self, op: Op, view: View, length: int) -> Tracked:
        return self.check(op, view, length, False) or self._tape.record(
            partial(np.zeros, 0, np.int64), []
        )

    def _given(self, view: View, in_forall: bool) -> Tracked | None:
        """The bytes of the view's storage, if the host has them."""
        given = None if view.storage in self._written else self._host.given(view.storage)
        self._tape.pinned.update(variable for variable, _ in view.terms)
        depths = [d for d, stride in view.moves if stride]
        depths += [self.table_depths[v] for v, _ in view.terms if v in self.table_depths]
        if depths or (given is None and in_forall and self._pending(view.storage)):
            raise Irregular(min(depths, default=0))
        if given is not None and view.storage not in self._contents:
            self._contents[view.storage] = self._tape.argument(*given)
        return given and self._contents[view.storage]


def _whole(offset: int, shape: Shape, strides: Shape, dtype: Any, data: Array) -> Array:
    """A view, from the bytes of its storage."""
    return np.ndarray(shape, dtype.numpy, data.data, offset, strides)


def _read(offset: int, shape: Shape, strides: Shape, dtype: Any, data: Array, *indices: Any) -> Any:
    return _picked(_whole(offset, shape, strides, dtype, data), *indices)


def _picked(whole: Array, *indices: Any) -> Any:
    if not all(np.all((at >= 0) & (at < n)) for at, n in zip(indices, whole.shape, strict=True)):
        raise Mismatch
    found = whole[indices]
    return found.astype(np.int64) if found.ndim else int(found)


def _from_front(length: int, indices: Array) -> Array:
    if indices.min() < -length or indices.max() >= length:
        raise Mismatch
    return indices.astype(np.int64) % length
