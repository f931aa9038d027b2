"""The memory that holds an array's state."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from npuc.dialect.dtypes import Array
from npuc.dialect.rounding import round_up
from npuc.simulator.errors import DesignError
from npuc.simulator.host import reserve
from npuc.simulator.native.records import FIELD_BYTES, I64, Chain, Record, Table, field_offset

R = TypeVar("R", bound=Record)
_ALIGNMENT = 64
_STATE_BYTES, _SCRATCH_BYTES = 8 * 2**20, 128 * 2**20


class Arena:
    """Two regions that are handed out in order. State is zeroed first, and can be saved and
    restored; scratch memory is neither. Every configuration is laid out from the same addresses.
    """

    def __init__(self) -> None:
        self.bytes = reserve(_STATE_BYTES + _SCRATCH_BYTES)
        self.base: int = self.bytes.ctypes.data
        self.clear()

    def clear(self) -> None:
        self._state, self._scratch = 0, _STATE_BYTES

    def state(self, size: int) -> int:
        start = self._state
        self._state += round_up(size, _ALIGNMENT)
        if self._state > _STATE_BYTES:
            raise DesignError("the design's state is too large for the simulator")
        self.bytes[start : self._state] = 0
        return self.base + start

    def scratch(self, size: int) -> int:
        start = self._scratch
        self._scratch += round_up(size, _ALIGNMENT)
        if self._scratch > self.bytes.size:
            raise DesignError("the design's state is too large for the simulator")
        return self.base + start

    def view(self, address: int, size: int) -> Array:
        return self.bytes[address - self.base :][:size]

    def new(self, record: type[R]) -> R:
        return record(self.state(record.SIZE))

    def table(self, record: type[R], count: int) -> Table[R]:
        return Table(self.state(record.SIZE * count), record)

    def numbers(self, values: Sequence[int], room: int = 0) -> I64:
        """Integers, in at least `room` bytes."""
        size = FIELD_BYTES * len(values)
        address = self.state(max(size, room))
        self.view(address, size).view(np.uint64)[:] = [value % 2**64 for value in values]
        return I64(address)

    def chain(self, record: type[R], items: Sequence[R]) -> Chain[R]:
        return Chain(self.numbers([*(item.address for item in items), 0]).address, record)

    def column(self, table: Table[R], count: int, name: str) -> Array:
        """One field of each record, to set them all at once."""
        rows = self.view(table.address, count * table.record.SIZE).view(np.int64).reshape(count, -1)
        return rows[:, field_offset(table.record, name) // FIELD_BYTES]

    def save(self) -> Array:
        return self.bytes[: self._state].copy()

    def restore(self, saved: Array) -> None:
        self.bytes[: saved.size] = saved
