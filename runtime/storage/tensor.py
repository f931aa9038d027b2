"""Tensors that stay on the device between calls."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from npuc.dialect.dtypes import Array, DType
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.views import View, allocate
from npuc.runtime.device import Device
from npuc.runtime.storage.memory import memory_of, packed, read_view


class DeviceTensor:
    """A tensor in device memory. Kernels take it wherever they take an array, and may write it.

    It moves to the device that a call runs on, and stays there.
    """

    def __init__(self, array: Array, dtype: DType, device: Device) -> None:
        self.shape: tuple[int, ...] = array.shape
        self.dtype = dtype
        self._move(packed(array, allocate(self.shape, dtype)), device)

    @classmethod
    def from_bytes(cls, data: Array, shape: Sequence[int], dtype: DType, device: Device) -> Self:
        """A tensor whose memory holds `data`, such as weights that were packed before."""
        tensor = cls.__new__(cls)
        tensor.shape, tensor.dtype = tuple(shape), dtype
        if data.size != allocate(shape, dtype).storage.size:
            raise NpuError(f"{data.size} bytes cannot be a {tensor!r}")
        tensor._move(data, device)
        return tensor

    def _move(self, data: Array, device: Device) -> None:
        view, memory = allocate(self.shape, self.dtype), memory_of(device)
        memory.place(view.storage)
        self._device, self._view = device, view
        self._release = weakref.finalize(self, memory.release, view.storage)
        self._key: tuple[object, ...] = (view.storage.buffer, view.storage.address, self.shape)
        self._write(data)

    def view_on(self, device: Device) -> View:
        if device is not self._device:
            data, release = self.stored_bytes(), self._release
            self._move(data, device)
            release()
        return self._view

    def key_on(self, device: Device) -> Hashable:
        """All that the plan of a call depends on."""
        if device is not self._device:
            self.view_on(device)
        return self._key

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that it takes on the device, without the gaps between its rows."""
        storage = self._view.storage
        return storage.size and storage.size // storage.pitch * storage.row_bytes

    def numpy(self) -> Array:
        """A copy on the host. A block format gives its exact values, as f32."""
        assert self._view.storage.buffer is not None
        with memory_of(self._device).lock:
            return read_view(self._view.storage.buffer, self._view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:  # NumPy's protocol asks for this class.
            raise ValueError("a device tensor comes to the host only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __copy__(self) -> Self:
        """As of a NumPy array, any copy has memory of its own."""
        return self.from_bytes(self.stored_bytes(), self.shape, self.dtype, self._device)

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise NpuError(f"a {self!r} cannot leave its process; pickle its .numpy()")

    def assign(self, array: Array) -> None:
        """Replaces the contents by those of an array with the same shape and type."""
        if not isinstance(array, np.ndarray):
            raise NpuError(f"assign takes a NumPy array, not {type(array).__name__}")
        if array.shape != self.shape or array.dtype != self.dtype.numpy:
            raise NpuError(f"cannot assign {array.dtype}{list(array.shape)} to {self!r}")
        self._write(packed(array, self._view))

    def stored_bytes(self) -> Array:
        """A copy of its memory."""
        storage = self._view.storage
        assert storage.buffer is not None
        with memory_of(self._device).lock:
            return np.asarray(storage.buffer.read(storage.address, storage.size))

    def _write(self, data: Array) -> None:
        storage = self._view.storage
        assert storage.buffer is not None
        with memory_of(self._device).lock:
            storage.buffer.write(storage.address, data)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype}{list(self.shape)})"
