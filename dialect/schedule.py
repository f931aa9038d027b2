"""A schedule: how one part is cut into tiles and spread over the array. It is plain data.

The search makes one, a user may write one, and the passes after `npu-choose-schedule` apply it.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from npuc.dialect.records import expect

NOWHERE = "none"
DEPTHS = (4, 8, 16)  # Of a ring in a memtile.
LARGEST = 2**24


class Tiles(NamedTuple):
    """A core's tile, by the roles of `routine`. A size above a loop's extent covers the loop."""

    m: int = 0
    n: int = 0
    k: int = 0


@dataclass(frozen=True)
class Schedule:
    """`across` goes over the array's columns, and `down` over a column's four cores.

    Each is the role `m` or `n`, another parallel loop by its number, as in `d2`, or `none`.
    """

    tiles: Tiles
    across: str
    down: str
    # How many slots of a stream the memtile may read ahead.
    row_depth: int = DEPTHS[0]
    column_depth: int = DEPTHS[0]
    resident: bool = False  # An operand that several rounds read stays in the memtiles, if it can.
    keep: bool = False  # A value that several passes need stays in the core, if it can.
    piece: int = 0  # The sequential loop runs in pieces of this length, side by side.
    # A copy goes through the memtiles alone, and each column takes so many tiles at a time.
    direct: int = 0
    columns: int = 0  # So many of the array's are used, or all. Each costs the firmware time.

    def check(self) -> None:
        sizes = (*self.tiles, self.piece, self.direct, self.columns)
        expect(all(0 <= n <= LARGEST for n in sizes), f"needs sizes from 0 to {LARGEST}")
        for name in ("across", "down"):
            known = re.fullmatch(rf"m|n|d\d{{1,3}}|{NOWHERE}", getattr(self, name))
            expect(bool(known), f'needs "m", "n", "{NOWHERE}" or a loop such as "d2" as {name}')
        for name in ("row_depth", "column_depth"):
            expect(getattr(self, name) in DEPTHS, f"needs one of {list(DEPTHS)} as {name}")

    def __str__(self) -> str:
        """As MLIR reads it, with every field that applies."""
        tiles = ", ".join(f"{role} = {n}" for role, n in self.tiles._asdict().items() if n)
        fields = [
            f'tiles = {{{tiles}}}, across = "{self.across}", down = "{self.down}"',
            f"row_depth = {self.row_depth}, column_depth = {self.column_depth}",
            *(f"{name} = true" for name in ("resident", "keep") if getattr(self, name)),
            *(
                f"{name} = {n}"
                for name in ("piece", "direct", "columns")
                if (n := getattr(self, name))
            ),
        ]
        return f"#npu.schedule<{{{', '.join(fields)}}}>"
