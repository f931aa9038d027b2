"""What a wave takes of each column's descriptors, locks, queues and memtile memory.

Waves take turns at the two ends of every resource, so two may be in flight as long as they do not
meet. A wave that needs more than the one before leaves it has to wait for that one to end.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from npuc.dialect.target import MEMTILE, QUEUE_DEPTH, SHIM, WORD
from npuc.runtime.plan.tiles.tiling import DoesNotFit

CAPACITY = {
    "shim descriptors": SHIM.descriptors,
    "even descriptors": MEMTILE.descriptors // 2,
    "odd descriptors": MEMTILE.descriptors // 2,
    "lock pairs": MEMTILE.locks // 2,
    "memory": MEMTILE.memory_bytes,
    "row tasks": QUEUE_DEPTH,
    "column tasks": QUEUE_DEPTH,
    "result tasks": QUEUE_DEPTH,
}


class Middle(NamedTuple):
    """Bytes between the two ends of a memtile, which the waves of a launch share.

    An operand stays there. If the results' buffers lie there too, a wave sets up its result stream
    only when the wave before has ended.
    """

    operand: int = 0
    results: int = 0

    @property
    def start(self) -> int:
        return (MEMTILE.memory_bytes - self.operand - self.results) // 2


@dataclass
class Usage:
    """Hands out resources from the bottom (`end` 0) or the top (`end` 1), and counts them."""

    end: int
    taken: Counter[str] = field(default_factory=Counter)
    middle: Middle = field(default_factory=Middle)
    fills_resident: bool = False
    _shared: int = 0

    def take(self, resource: str, amount: int = 1) -> int:
        first = self.taken[resource]
        self.taken[resource] += amount
        if self.taken[resource] > CAPACITY[resource]:
            raise DoesNotFit(f"a wave needs too much: {resource}")
        return CAPACITY[resource] - first - amount if self.end else first

    def memtile_descriptor(self, channel: int) -> int:
        """Even channels can use only the lower half of the descriptors, and odd ones the upper."""
        if channel % 2:
            return CAPACITY["even descriptors"] + self.take("odd descriptors")
        return self.take("even descriptors")

    def locks(self) -> tuple[int, int]:
        """A lock that counts room, and one that counts data."""
        pair = self.take("lock pairs")
        return 2 * pair, 2 * pair + 1

    def memory(self, size: int) -> int:
        """An address in words."""
        return self.take("memory", size) // WORD

    @property
    def within_half(self) -> bool:
        return all(2 * amount <= CAPACITY[name] for name, amount in self.taken.items())

    @property
    def resident_address(self) -> int:
        return self.middle.start // WORD

    def result_memory(self, size: int) -> int:
        if self._shared + size > self.middle.results:
            return self.memory(size)
        self._shared += size
        return self.resident_address + (self.middle.operand + self._shared - size) // WORD

    def spares(self, middle: Middle) -> bool:
        return not any(middle) or self.taken["memory"] <= middle.start

    def can_follow(self, earlier: "Usage") -> bool:
        """Whether this wave can be set up while `earlier` runs."""
        if any(
            amount + earlier.taken[name] > CAPACITY[name] for name, amount in self.taken.items()
        ):
            return False
        both = any(self.middle) and any(earlier.middle)
        if both and (self.fills_resident or self.middle != earlier.middle):
            return False
        return self.spares(earlier.middle) and earlier.spares(self.middle)
