"""A device's memory: a scratch buffer for the call in progress, and heaps for device tensors.

A dispatch can address only a few host buffers, so tensors share them.
"""

import weakref
from collections import deque
from typing import Protocol

import numpy as np

from npuc.dialect.blocks import BlockFormat
from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.evaluation.views import Storage, View
from npuc.dialect.locks import Lock
from npuc.dialect.rounding import round_up
from npuc.dialect.target import MAX_HOST_BUFFERS, MAX_HOST_OFFSET
from npuc.runtime.device import Buffer, Device
from npuc.runtime.storage.arena import ALIGNMENT, Arena

MAX_BUFFER_BYTES = MAX_HOST_OFFSET // 2**20 * 2**20
SMALLEST_HEAP, SMALLEST_SCRATCH = 2**25, 2**20
HEAP_GROWTH = 4  # A new heap has at least this part of what is stored. An NPU locks all of it.
MAX_HEAPS = MAX_HOST_BUFFERS - 1  # Of one dispatch.


class HeapUser(Protocol):
    def forget_heap(self, device: Device, heap: Buffer) -> None:
        """Drops whatever keeps the buffer alive."""


def check_fits(storage: Storage) -> None:
    """Refuses a tensor that no buffer can hold, before any time or memory is spent on it."""
    if storage.size > MAX_BUFFER_BYTES:
        raise NpuError(
            f"a tensor of {storage.size} bytes needs more than the {MAX_BUFFER_BYTES} bytes that a "
            "device buffer can have"
        )


class DeviceMemory:
    """Hold `lock` from a call's first copy to its last."""

    def __init__(self, device: Device) -> None:
        self._device = weakref.ref(device)
        self.lock = Lock()
        self._heaps: dict[Buffer, Arena] = {}
        self._scratch: Buffer | None = None
        self.users: weakref.WeakSet[HeapUser] = weakref.WeakSet()
        # The collector may drop a tensor at any moment, so its memory waits here.
        self._released: deque[tuple[Buffer, int, int]] = deque()

    @property
    def device(self) -> Device:
        device = self._device()
        assert device is not None
        return device

    def scratch(self, size: int, kept: int = 0) -> Buffer:
        """A buffer of at least `size` bytes, whose first `kept` are as they were."""
        if self._released:
            self._reclaim()
        old = self._scratch
        if old is not None and old.size >= size:
            return old
        capacity = min(max(SMALLEST_SCRATCH, size + size // 4), MAX_BUFFER_BYTES)
        self._scratch = self.device.allocate(round_up(capacity, ALIGNMENT))
        if old is not None and kept:
            self._scratch.write(0, old.read(0, kept))
        return self._scratch

    def reserve(self, size: int) -> None:
        """Says that tensors of this size in all are about to come, so one heap can hold them."""
        with self.lock:
            self._reclaim()
            if size and not any(arena.has_room(size) for arena in self._heaps.values()):
                self._open_heap(min(size, MAX_BUFFER_BYTES))

    def place(self, storage: Storage) -> None:
        """Gives a storage a home until `release`."""
        check_fits(storage)
        with self.lock:
            self._reclaim()
            for buffer, arena in reversed(self._heaps.items()):
                if (found := arena.take(storage.size)) is not None:
                    storage.buffer, storage.address = buffer, found
                    return
            stored = sum(arena.used for arena in self._heaps.values())
            self._open_heap(min(max(storage.size, stored // HEAP_GROWTH), MAX_BUFFER_BYTES))
            self.place(storage)

    def release(self, storage: Storage) -> None:
        """Memory goes back at once, unless a call is in progress."""
        assert storage.buffer is not None
        self._released.append((storage.buffer, storage.address, storage.size))
        if storage.size >= SMALLEST_HEAP // 2 and self._device() is not None:
            with self.lock.if_free() as is_free:
                if is_free:
                    self._reclaim()

    def _reclaim(self) -> None:
        while self._released:
            buffer, address, size = self._released.popleft()
            self._heaps[buffer].give_back(address, size)
            buffer.forget(address, size)
            if not self._heaps[buffer].used and (
                len(self._heaps) > 1 or buffer.size > SMALLEST_HEAP
            ):
                del self._heaps[buffer]
                for user in list(self.users):
                    user.forget_heap(self.device, buffer)

    def _open_heap(self, size: int) -> None:
        size = max(round_up(size, ALIGNMENT), SMALLEST_HEAP)
        self._heaps[self.device.allocate(size)] = Arena(size)


_MEMORIES: "weakref.WeakKeyDictionary[Device, DeviceMemory]" = weakref.WeakKeyDictionary()
_CREATING = Lock()


def memory_of(device: Device) -> DeviceMemory:
    try:
        return _MEMORIES[device]
    except KeyError:
        with _CREATING:
            return _MEMORIES.setdefault(device, DeviceMemory(device))


def packed(array: Array, view: View) -> Array:
    """The bytes of a storage that holds just `view`, with this array in it."""
    storage = view.storage
    check_fits(storage)
    if isinstance(view.dtype, BlockFormat):
        return packed(view.dtype.pack(array).view(np.int8), view.stored_bytes())
    if (
        array.flags.c_contiguous
        and array.dtype == view.dtype.numpy
        and array.nbytes == storage.size
    ):
        return array.ravel().view(np.uint8)
    data = np.zeros(storage.size, np.uint8)
    elements(data, view, view.offset)[...] = array
    return data


def elements(data: Array, view: View, offset: int = 0) -> Array:
    """A view's elements as they lie in `data`, the first at `offset`."""
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype.numpy)
    return np.ndarray(view.shape, view.dtype.numpy, data.data, offset, view.strides)


def read_view(buffer: Buffer, view: View) -> Array:
    """A row-major copy of a view."""
    if not view.span:
        return np.empty(view.shape, view.dtype.numpy)
    if isinstance(view.dtype, BlockFormat):
        return view.dtype.unpack(read_view(buffer, view.stored_bytes()).view(np.uint8), view.shape)
    data = buffer.read(view.storage.start + view.offset, view.span)
    result = elements(data, view)
    flags = result.flags
    return result if flags.c_contiguous and flags.writeable else result.copy()


def first_unwritten(buffer: Buffer, view: View) -> list[int] | None:
    """The index of an element that came from unwritten memory, where the device can tell."""
    flags = buffer.unwritten(view.storage.start + view.offset, view.span) if view.span else None
    if flags is None:
        return None
    first_bytes = np.ndarray(
        view.shape, np.bool_, np.asarray(flags, np.bool_).data, 0, view.strides
    )
    return [int(index) for index in np.argwhere(first_bytes)[0]] if first_bytes.any() else None
