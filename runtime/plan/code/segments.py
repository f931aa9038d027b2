"""The code that a core runs for one tile, in pieces between which a wave may end."""

from dataclasses import dataclass, field

from npuc.runtime.plan.code.instructions import Code


@dataclass
class Segment:
    """Code, and the transfers that each run of it takes or gives, in order.

    A segment with a `size` runs for tiles of the sequential loop, from `first` on, that have so
    many valid elements, and its code spans `turns` of them. Each of its `counters` (register: step)
    holds the tile's number times its step. Cores keep their state from one segment to the next.
    """

    code: Code = field(default_factory=list)
    transfers: list[int] = field(default_factory=list)
    size: int = 0
    first: int = 0
    count: int = 1
    turns: int = 1
    counters: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class TileCode:
    """`indices` names the register that must hold each counted parallel loop's first index."""

    segments: tuple[Segment, ...]
    indices: dict[int, int]
