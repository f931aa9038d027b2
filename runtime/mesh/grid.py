"""A grid of devices, and tensors that are spread over it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from npuc.dialect.dtypes import Array, f32
from npuc.dialect.errors import NpuError
from npuc.dialect.rounding import ceil_div
from npuc.runtime.arguments import host_arrays
from npuc.runtime.device import Device
from npuc.runtime.devices import SimDevice, use_device
from npuc.runtime.mesh import ranks

MAX_DEVICES = 4096


class Position(NamedTuple):
    row: int
    column: int


@dataclass(frozen=True, eq=False)
class Sharded:
    """A value for each device of a mesh. `parts` has those of the devices in this process."""

    mesh: "Mesh"
    parts: Mapping[Position, Any]


class Mesh:
    """`rows` by `columns` devices: simulators in this process, or under `mpiexec` one to a rank.

    Ranks count along each row in turn, and all must make the same calls. `mpi` says which kind of
    mesh this is, where the way that the process was started should not.
    """

    def __init__(self, rows: int, columns: int, *, mpi: bool | None = None) -> None:
        sizes = (rows, columns)
        whole = all(isinstance(n, int | np.integer) and not isinstance(n, bool) for n in sizes)
        if not whole or min(sizes) < 1 or int(rows) * int(columns) > MAX_DEVICES:
            raise NpuError(
                f"a mesh has a positive number of rows and of columns, and at most {MAX_DEVICES} "
                f"devices, not {rows!r} by {columns!r}"
            )
        self.rows, self.columns = int(rows), int(columns)
        self._positions = [Position(*at) for at in product(range(rows), range(columns))]
        self._world = ranks.world() if (ranks.launched() if mpi is None else mpi) else None
        self._devices: dict[Position, Device | None]  # None is the process's usual device.
        if self._world is None:
            self._devices = {position: SimDevice() for position in self._positions}
        elif self._world.size == self.size:
            self._devices = {self._positions[self._world.rank]: None}
        else:
            raise NpuError(
                f"a {rows}x{columns} mesh needs {self.size} MPI ranks, one for each device, but "
                f"this job has {self._world.size}; mpi=False would simulate them all here"
            )

    @classmethod
    def single(cls) -> Self:
        """A 1 by 1 mesh of the device that calls use anyway."""
        mesh = cls(1, 1, mpi=False)
        mesh._devices = dict.fromkeys(mesh._devices)
        return mesh

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def rank(self) -> int:
        """This process's MPI rank, or 0."""
        return 0 if self._world is None else self._world.rank

    @property
    def positions(self) -> Sharded:
        """Each device's own row and column."""
        return Sharded(self, {position: position for position in self._devices})

    def replicate(self, value: Any) -> Sharded:
        """Gives every device the same value."""
        return Sharded(self, dict.fromkeys(self._devices, value))

    def shard(
        self,
        tensor: Any,
        rows: int | None = None,
        columns: int | None = None,
        multiples: Mapping[int, int] | None = None,
    ) -> Sharded:
        """Cuts the axis `rows` over the mesh's rows, and the axis `columns` over its columns.

        Along None, devices get the same part. One axis for both is cut over all devices. Zeros are
        added at the end until the parts are equal, and their sizes the `multiples` given by axis.
        """
        array = _array(tensor)
        rows, columns = (_axis(axis, array) for axis in (rows, columns))
        units = {_axis(axis, array): unit for axis, unit in (multiples or {}).items()}
        if not all(isinstance(unit, int | np.integer) and unit > 0 for unit in units.values()):
            raise NpuError(f"the multiples must be positive integers, not {multiples}")
        parts = {}
        for position in self._devices:
            window, shape = [], []
            for axis, size in enumerate(array.shape):
                number, count = (position.row, self.rows) if axis == rows else (0, 1)
                if axis == columns:
                    number, count = number * self.columns + position.column, count * self.columns
                unit = units.get(axis, 1)
                shape.append(ceil_div(size, count * unit) * unit)
                window.append(slice(number * shape[-1], (number + 1) * shape[-1]))
            parts[position] = _like(tensor, _padded(np.asarray(array[tuple(window)]), tuple(shape)))
        return Sharded(self, parts)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a kernel or any function on each device, with its parts of the `Sharded` arguments.

        Gives a `Sharded`, or a tuple of them if the function gives a tuple. To keep parts on their
        devices, run `npu.to_device` or `npu.quantize`.
        """
        results = {}
        for position, device in self._devices.items():
            given = [self._part(value, position) for value in args]
            named = {name: self._part(value, position) for name, value in kwargs.items()}
            with nullcontext() if device is None else use_device(device):
                results[position] = function(*given, **named)
        if not all(type(result) is tuple for result in results.values()):
            return Sharded(self, results)
        if len(counts := {len(result) for result in results.values()}) > 1:
            raise NpuError(f"the devices give tuples of different lengths: {sorted(counts)}")
        members = zip(*results.values(), strict=True)
        return tuple(Sharded(self, dict(zip(results, each, strict=True))) for each in members)

    def sum(self, value: Sharded, over: Literal["rows", "columns", "both"] = "both") -> Sharded:
        """Gives each device the sum of the parts in all the mesh's "rows", "columns" or "both".

        Floats are added in f32 and in the order of the ranks, so MPI changes no bit.
        """
        if over not in ("rows", "columns", "both"):
            raise NpuError(f"a mesh sums over 'rows', 'columns' or 'both', not {over!r}")

        def group(at: Position) -> list[Position]:
            return self._line(at, all_rows=over != "columns", all_columns=over != "rows")

        arrays, parts = self._exchange(value, group), {}
        for position, own in value.parts.items():
            first, *others = (arrays[member] for member in group(position))
            if any((each.shape, each.dtype) != (first.shape, first.dtype) for each in others):
                raise NpuError("cannot sum parts that differ in shape or type")
            total = first.astype(np.promote_types(first.dtype, _accumulator(first)))
            for other in others:
                total += other.astype(total.dtype, copy=False)
            parts[position] = _like(own, total.astype(first.dtype) if _is_float(first) else total)
        return Sharded(self, parts)

    def join(self, value: Sharded, rows: int | None = None, columns: int | None = None) -> Any:
        """The reverse of `shard`, in every process. The padding stays."""
        members = self._line(Position(0, 0), rows is not None, columns is not None)
        arrays = self._exchange(value, lambda _: members)
        rows, columns = (_axis(axis, arrays[members[0]]) for axis in (rows, columns))
        grid = [[arrays[at] for at in members if at.row == row] for row in range(self.rows)]
        joined = _joined([_joined(line, columns) for line in grid if line], rows)
        return _like(next(iter(value.parts.values())), joined)

    def __repr__(self) -> str:
        return f"Mesh({self.rows}, {self.columns})"

    def _part(self, value: Any, position: Position) -> Any:
        return self._own(value).parts[position] if isinstance(value, Sharded) else value

    def _own(self, value: object) -> Sharded:
        if not isinstance(value, Sharded) or value.mesh is not self:
            raise NpuError(f"this value is not spread over this {self!r}; use shard or replicate")
        return value

    def _line(self, at: Position, all_rows: bool, all_columns: bool) -> list[Position]:
        return [
            other
            for other in self._positions
            if (all_rows or other.row == at.row) and (all_columns or other.column == at.column)
        ]

    def _exchange(
        self, value: Sharded, needs: Callable[[Position], list[Position]]
    ) -> dict[Position, Array]:
        """The parts that the devices in this process need, as arrays."""
        arrays = {position: _array(part) for position, part in self._own(value).parts.items()}
        if self._world is None:
            return arrays
        ((own, array),) = arrays.items()
        got = self._world.exchange([array if own in needs(to) else None for to in self._positions])
        return {at: part for at, part in zip(self._positions, got, strict=True) if part is not None}


def _array(tensor: Any) -> Array:
    if isinstance(tensor, np.generic):
        return np.asarray(tensor)
    if not host_arrays.is_tensor(tensor):
        raise NpuError(f"a mesh shards, sums and joins tensors, not {type(tensor).__name__}")
    if host_arrays.is_device_tensor(tensor):
        return np.asarray(tensor.numpy())
    return host_arrays.as_array("tensor", tensor)


def _like(original: object, array: Array) -> Any:
    return host_arrays.to_torch(array) if host_arrays.is_torch(original) else array


def _is_float(array: Array) -> bool:
    return array.dtype.kind not in "iub"


def _accumulator(array: Array) -> np.dtype[Any]:
    return f32.numpy if _is_float(array) else np.dtype(np.int32)


def _axis(axis: int | None, array: Array) -> int | None:
    if axis is None:
        return None
    if not isinstance(axis, int | np.integer) or not -array.ndim <= axis < array.ndim:
        raise NpuError(f"axis {axis!r} is out of range for a tensor with {array.ndim} axes")
    return int(axis) % array.ndim


def _padded(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _joined(arrays: list[Array], axis: int | None) -> Array:
    if axis is None or len(arrays) == 1:
        return arrays[0]
    try:
        return np.concatenate(arrays, axis)
    except ValueError:
        shapes = ", ".join(dict.fromkeys(str(list(array.shape)) for array in arrays))
        raise NpuError(f"cannot join parts of the shapes {shapes} along axis {axis}") from None
