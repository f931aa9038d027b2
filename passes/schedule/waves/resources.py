"""Hands out a wave's descriptors, locks, places in queues and memtile memory, from the low end."""

from npuc.dialect.waves import CAPACITY, Counts, Middle, Reserved, Usage
from npuc.passes.schedule.tiling.tiling import DoesNotFit


class Resources:
    def __init__(self, middle: Middle) -> None:
        self._middle, self._shared = middle, 0
        self._taken = dict.fromkeys(Counts._fields, 0)
        self.buffers: list[Reserved] = []
        self.refills = False

    def take(self, resource: str, amount: int = 1) -> int:
        """`resource` is a field of `Counts`."""
        first = self._taken[resource]
        self._taken[resource] += amount
        if self._taken[resource] > getattr(CAPACITY, resource):
            raise DoesNotFit(f"a wave needs more {resource.replace('_', ' ')} than a column has")
        return first

    def memtile_descriptor(self, channel: int) -> int:
        """Even channels can use only the lower half of the descriptors, and odd ones the upper."""
        if channel % 2:
            return CAPACITY.even_descriptors + self.take("odd_descriptors")
        return self.take("even_descriptors")

    def locks(self) -> tuple[int, int]:
        """A lock that counts room, and one that counts data."""
        pair = self.take("lock_pairs")
        return 2 * pair, 2 * pair + 1

    def memory(self, size: int) -> int:
        """The number of a new buffer."""
        return self._numbered(Reserved(size, self.take("memory", size)))

    def resident_memory(self) -> int:
        return self._numbered(Reserved(self._middle.operand, self._middle.start, shared=True))

    def result_memory(self, size: int) -> int:
        if self._shared + size > self._middle.results:
            return self.memory(size)
        address = self._middle.start + self._middle.operand + self._shared
        self._shared += size
        return self._numbered(Reserved(size, address, shared=True))

    def usage(self, columns: int) -> Usage:
        usage = Usage(columns, Counts(**self._taken), self._middle, self.refills)
        if not usage.spares(self._middle):
            raise DoesNotFit("the memtiles have no room for a resident operand")
        return usage

    def _numbered(self, buffer: Reserved) -> int:
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return self.buffers.index(buffer)
