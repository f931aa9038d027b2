"""An operand's tile as it lies in a slot."""

from dataclasses import dataclass
from typing import Literal

from npuc.dialect.skeleton import Ring
from npuc.dialect.target import CORE_ROWS

Share = Literal["whole", "rows", "run", "batch"]


@dataclass(frozen=True)
class Image:
    """One operand's tile as it lies in a slot: for each core, `rows` rows of `pitch` bytes.

    A slot of the column stream is the same for four cores. Unless they want the `whole` of it,
    their tiles lie one below the other (`rows`, `batch`) or side by side (`run`). With a `panel`,
    the memtile sends the slot as strips of that many bytes. A product's result or an operand
    may take several slots, or `strips`, of `rows` rows each.

    A matrix that follows a product is `streamed`: its whole tile lies in the memtile, which sends
    it in strips of that many rows. Tiles that share a slot also share a `halo` of rows and bytes.
    """

    ring: Ring
    slot_bytes: int
    share: Share
    rows: int
    pitch: int
    element: int  # Bytes from one element of a run to the next.
    direct: bool  # Whether vectors can load or store it as it lies.
    panel: int = 0
    strips: int = 1
    streamed: int = 0
    halo: tuple[int, int] = (0, 0)
    turned: bool = False  # Whether vectors can load or store its transpose.

    @property
    def slot_rows(self) -> int:
        return self.rows * (CORE_ROWS if self.stacked else 1) + self.halo[0]

    @property
    def slot_pitch(self) -> int:
        shared = self.share == "run" and self.ring is Ring.COLUMN
        return self.pitch * (CORE_ROWS if shared else 1) + self.halo[1]

    @property
    def stacked(self) -> bool:
        """Whether the four cores' tiles lie one below the other."""
        return self.share in ("rows", "batch") and self.ring is Ring.COLUMN

    @property
    def size(self) -> int:
        return self.slot_rows * self.slot_pitch

    @property
    def core_offset(self) -> int:
        """Bytes from one core's part of a column slot to the next."""
        if self.share == "whole" or self.ring is not Ring.COLUMN:
            return 0
        if self.share == "run":
            return self.pitch * (self.rows if self.panel else 1)
        if self.streamed:
            return self.slot_bytes // CORE_ROWS
        return self.rows * (self.panel or self.pitch)
