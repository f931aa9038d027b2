"""First-fit allocation of address ranges."""

import bisect

from npuc.dialect.machines import DDR_BURST_BYTES
from npuc.dialect.rounding import ceil_div

ALIGNMENT = DDR_BURST_BYTES  # DDR is fastest for runs that start on such a boundary.


class Arena:
    """Addresses from 0 up to `limit`. `extent` is the most that has been in use."""

    def __init__(self, limit: int) -> None:
        self._free = [(0, limit)]
        self.extent = self.used = 0

    def has_room(self, size: int) -> bool:
        return any(end - start >= _padded(size) for start, end in self._free)

    def take(self, size: int) -> int | None:
        size = _padded(size)
        for position, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[position : position + 1] = [(start + size, end)] * (end - start > size)
                self.extent = max(self.extent, start + size)
                self.used += size
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        end = start + _padded(size)
        self.used -= end - start
        first = last = bisect.bisect(self._free, (start, end))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, end)]


def _padded(size: int) -> int:
    return max(1, ceil_div(size, ALIGNMENT)) * ALIGNMENT
