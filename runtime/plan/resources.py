"""What a wave takes of each column's descriptors, locks, queues and memtile memory.

Waves take turns at the two ends of every resource, so two may be in flight as long as they do not
meet. A wave that needs more than the one before leaves it has to wait for that one to end.
"""

from collections import Counter
from dataclasses import dataclass, field

from npuc.dialect.target import MEMTILE, QUEUE_DEPTH, SHIM, WORD
from npuc.runtime.plan.tiling import DoesNotFit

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

# An operand that every round needs can stay in the middle of the memtile, between the two ends.
RESIDENT_BYTES = 136 * 1024
RESIDENT_ADDRESS = (MEMTILE.memory_bytes - RESIDENT_BYTES) // 2


@dataclass
class Usage:
    """Hands out resources from the bottom (`end` 0) or the top (`end` 1), and counts them."""

    end: int
    taken: Counter[str] = field(default_factory=Counter)
    reads_resident: bool = False
    fills_resident: bool = False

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
    def spares_resident(self) -> bool:
        return self.taken["memory"] <= RESIDENT_ADDRESS

    def can_follow(self, earlier: "Usage") -> bool:
        """Whether this wave can be set up while `earlier` runs."""
        if any(
            amount + earlier.taken[name] > CAPACITY[name] for name, amount in self.taken.items()
        ):
            return False
        if earlier.reads_resident and (self.fills_resident or not self.spares_resident):
            return False
        return earlier.spares_resident or not self.reads_resident
