"""Binds a call's Python arguments to the flat list that a compiled kernel takes, and back."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from npuc.dialect.arguments import UNNAMED, IndexPlaceholder, ResultPlaceholder, TensorPlaceholder
from npuc.dialect.dtypes import Array, i32
from npuc.dialect.errors import NpuError
from npuc.dialect.structures import map_leaves
from npuc.runtime.arguments import host_arrays
from npuc.runtime.arguments.frozen import FrozenArguments
from npuc.runtime.arguments.patterns import (
    AS_COMPILED,
    Group,
    Pattern,
    constant_text,
    contents,
    mismatch,
    show,
)
from npuc.runtime.options import OPTION_NAMES


@dataclass(frozen=True)
class Signature:
    """What one specialisation of a kernel takes and gives. Arguments count as in the flat list."""

    kernel: str
    parameters: inspect.Signature
    patterns: tuple[Pattern, ...]  # One for each parameter.
    results: Any  # What the kernel returns, with a ResultPlaceholder for each tensor.
    written: frozenset[int]
    in_place: frozenset[tuple[int, int]]  # The (read, written) that may be one array.

    @cached_property
    def placeholders(self) -> tuple[TensorPlaceholder | IndexPlaceholder, ...]:
        """The entries of the flat list."""
        return tuple(
            placeholder for pattern in self.patterns for placeholder in _placeholders(pattern)
        )

    @property
    def slots(self) -> tuple[TensorPlaceholder | IndexPlaceholder, ...]:
        """Another name for `placeholders`."""
        return self.placeholders

    @cached_property
    def frozen(self) -> FrozenArguments:
        return FrozenArguments()

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> "Binding":
        """Check a call's arguments, and flatten them."""
        return Binding(self, by_parameter(self.kernel, self.parameters, args, kwargs or {}))


def by_parameter(
    kernel: str, parameters: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The value of each parameter."""
    declared = parameters.parameters
    if not kwargs and len(args) == len(declared):
        later = list(declared.values())[-1:]  # Parameters are in the order of their kinds.
        if not later or later[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD:
            return list(args)  # The usual call, for which `bind` is slow.
    try:
        bound = parameters.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(parameters.parameters)
        is_option = OPTION_NAMES.intersection(kwargs).difference(parameters.parameters)
        hint = "; options go in `with npu.options(...)` or `@npu.jit(...)`" * bool(is_option)
        raise NpuError(f"bad call of {kernel}({names}): {error}{hint}") from None
    bound.apply_defaults()
    return list(bound.arguments.values())


class Binding:
    """One call's arguments: run the kernel on `arguments`, and then give its results to `finish`.

    Each of `arguments` is an int, a device tensor, or an array of exactly its placeholder's dtype.
    An array that the kernel writes overlaps no other.
    """

    def __init__(self, signature: Signature, values: Sequence[Any]) -> None:
        self.signature = signature
        self.arguments: list[Any] = []
        self.sizes: dict[str, int] = {}  # Of each Dim.
        self._first_with: dict[str, str] = {}
        self._arrays: dict[int, Array] = {}  # The caller's own memory, by position.
        self._torch: dict[int, Any] = {}  # The torch tensors, by position.
        for pattern, value in zip(signature.patterns, values, strict=True):
            self._bind(pattern, value)
        for position in signature.written:
            self._check_written(position)

    def finish(self, results: Sequence[Array]) -> Any:
        """Hand back what was written into converted arguments, and shape the results."""
        for position in self.signature.written:
            original = self._arrays.get(position)
            if original is not None and original is not self.arguments[position]:
                original[...] = self.arguments[position]
            if position in self._torch:
                host_arrays.note_change(self._torch[position])
        tensors = [host_arrays.to_torch(each) for each in results] if self._torch else results
        if isinstance(self.signature.results, ResultPlaceholder):
            return tensors[self.signature.results.position]
        return map_leaves(
            lambda leaf: tensors[leaf.position] if isinstance(leaf, ResultPlaceholder) else leaf,
            self.signature.results,
        )

    def _bind(self, pattern: Pattern, value: Any) -> None:
        if value is AS_COMPILED:
            return
        if isinstance(pattern, TensorPlaceholder):
            self._bind_tensor(pattern, value)
        elif isinstance(pattern, Group):
            self._bind_group(pattern, value)
        elif isinstance(pattern, IndexPlaceholder):
            if not isinstance(value, int | np.integer) or isinstance(value, bool):
                raise mismatch(pattern.name, "an integer", value)
            if not -(2**31) <= value < 2**31:
                raise mismatch(pattern.name, "an integer that fits in i32", value)
            self.arguments.append(int(value))
        elif constant_text(value) != pattern.text:
            hint = "; another process can take such an object only as the parameter's default"
            expected = f"{pattern.text}, for which this was compiled"
            raise mismatch(pattern.name, expected, value, hint * (" at 0x" in pattern.text))

    def _bind_group(self, group: Group, value: Any) -> None:
        if (flat := self.signature.frozen.flat(group, value)) is not None:
            self.arguments += flat
            return
        items, first = contents(group.name, value), len(self.arguments)
        same_kind = type(value) is group.kind or type(value).__name__ == group.kind
        if items is None or not same_kind or tuple(items) != group.keys:
            raise _other_group(group, value)
        for inner, item in zip(group.items, items.values(), strict=True):
            self._bind(inner, item)
        self.signature.frozen.remember(group, value, self.arguments[first:])

    def _bind_tensor(self, placeholder: TensorPlaceholder, value: Any) -> None:
        if (
            type(value) is np.ndarray
            and value.dtype is placeholder.dtype.numpy
            and placeholder.dtype.kind != "block"
        ):
            # The usual argument, which needs no conversion.
            if value.shape != placeholder.shape:
                self._bind_sizes(placeholder, value)
            self._arrays[len(self.arguments)] = value
            self.arguments.append(value)
            return
        if placeholder.dtype is i32 and (table := host_arrays.integer_table(value)) is not None:
            value = table
        if host_arrays.is_device_tensor(value):
            argument, dtype = value, value.dtype
        elif host_arrays.is_tensor(value):
            if not isinstance(value, np.ndarray):
                self._torch[len(self.arguments)] = value
            argument = self._arrays[len(self.arguments)] = host_arrays.as_array(
                placeholder.name, value
            )
            dtype = host_arrays.dtype_of(argument)
        else:
            raise mismatch(placeholder.name, placeholder, value)
        if dtype is not placeholder.dtype and dtype != placeholder.dtype:
            raise mismatch(placeholder.name, placeholder, value, "; convert it with .astype")
        if argument.shape != placeholder.shape:
            self._bind_sizes(placeholder, value)
        if isinstance(argument, np.ndarray):
            argument = host_arrays.narrowed(placeholder.name, argument, placeholder.dtype)
        self.arguments.append(argument)

    def _bind_sizes(self, placeholder: TensorPlaceholder, value: Any) -> None:
        if len(value.shape) != len(placeholder.shape):
            raise mismatch(placeholder.name, placeholder, value)
        for wanted, size in zip(placeholder.shape, value.shape, strict=True):
            if isinstance(wanted, int):
                if wanted != size:
                    raise mismatch(placeholder.name, placeholder, value)
            elif wanted != UNNAMED:
                first = self._first_with.setdefault(wanted, placeholder.name)
                if self.sizes.setdefault(wanted, size) != size:
                    expected = f"{placeholder} with {wanted} = {self.sizes[wanted]}, as in {first}"
                    raise mismatch(placeholder.name, expected, value)

    def _check_written(self, position: int) -> None:
        placeholders, array = self.signature.placeholders, self._arrays.get(position)
        if array is None:
            tensor = self.arguments[position]
            shared = self._device_uses[id(tensor)] > 1
            for other, candidate in enumerate(self.arguments) if shared else ():
                if other != position and candidate is tensor:
                    if (other, position) not in self.signature.in_place:
                        raise _race(placeholders[position].name, placeholders[other].name)
                    self.arguments[other] = tensor.numpy()
            return
        host_arrays.check_writable(placeholders[position].name, array)
        for other, candidate in self._arrays.items():
            if other != position and host_arrays.overlap(array, candidate):
                safe = (other, position) in self.signature.in_place
                if not (safe and host_arrays.same_elements(array, candidate)):
                    raise _race(placeholders[position].name, placeholders[other].name)
                self.arguments[other] = self.arguments[other].copy()

    @cached_property
    def _device_uses(self) -> Mapping[int, int]:
        return Counter(map(id, self.arguments))


def _placeholders(pattern: Pattern) -> Iterator[TensorPlaceholder | IndexPlaceholder]:
    if isinstance(pattern, Group):
        for item in pattern.items:
            yield from _placeholders(item)
    elif isinstance(pattern, TensorPlaceholder | IndexPlaceholder):
        yield pattern


def _other_group(pattern: Group, value: object) -> NpuError:
    kind = getattr(pattern.kind, "__name__", pattern.kind)
    keys = f"{len(pattern.keys)} items" if kind in ("list", "tuple") else str(list(pattern.keys))
    return NpuError(f"argument {pattern.name}: expected a {kind} of {keys}, but got {show(value)}")


def _race(written: str, other: str) -> NpuError:
    return NpuError(
        f"the kernel writes into argument {written}, which overlaps argument {other}: they would "
        "race; pass a copy"
    )
