"""The dma level as plain data: a wave, which is as much of a part as one set of descriptors says.

Waves take turns at the two ends of each column's descriptors, locks and memtile memory, so two may
be in flight as long as they do not meet. A wave is written for the low end, and `mirrored` gives
the numbers of the other. Its DDR offsets count from the start of its first round.
"""

from typing import Literal, NamedTuple

from npuc.dialect.core_code import Immediate
from npuc.dialect.target import CORE_ROWS, MEMTILE, QUEUE_DEPTH, SHIM, WORD, Direction

MAX_DIMENSIONS = 3  # Of a descriptor that the stream writes.
DUMP = -1  # In place of an operand's number: where results go that nothing needs.
DUMP_BYTES = CORE_ROWS * WORD  # For each column: a word for each core.


class Dimension(NamedTuple):
    """`size` steps of `stride` words."""

    size: int
    stride: int


class LockUse(NamedTuple):
    """One of the tile's own locks, and the positive amount to take from it or add to it."""

    lock: int
    amount: int


class Reserved(NamedTuple):
    """`size` bytes. The runtime places those in DDR.

    In a memtile they lie at `address`, counted from the end at which the wave runs unless they are
    `shared` by the waves of both ends.
    """

    size: int
    address: int = 0
    shared: bool = False

    def start(self, end: int) -> int:
        moves = end and not self.shared
        return MEMTILE.memory_bytes - self.address - self.size if moves else self.address


class Descriptor(NamedTuple):
    """`length` words from `offset` bytes into `memory`: an operand's number, or a buffer's.

    In each further column of its group, the offset is `advance` more. `dimensions` go innermost
    first, and each run starts one step of `iteration` further.
    """

    id: int
    memory: int
    length: int
    offset: int = 0
    advance: int = 0
    dimensions: tuple[Dimension, ...] = ()
    iteration: Dimension | None = None
    acquire: LockUse | None = None
    release: LockUse | None = None


class Task(NamedTuple):
    """A chain of descriptors that one channel goes through `runs` times."""

    tile: Literal["shim", "memtile"]
    direction: Direction
    channel: int
    runs: int
    chain: tuple[Descriptor, ...]
    token: bool = False

    def mirrored(self) -> "Task":
        return self._replace(chain=tuple(map(self._mirrored, self.chain)))

    def _mirrored(self, descriptor: Descriptor) -> Descriptor:
        """Even channels of a memtile have the lower half of its descriptors, and odd the upper."""
        count = SHIM.descriptors if self.tile == "shim" else MEMTILE.descriptors // 2
        half, id = divmod(descriptor.id, count)
        acquire, release = (
            use and LockUse(MEMTILE.locks - 1 - (use.lock ^ 1), use.amount)
            for use in (descriptor.acquire, descriptor.release)
        )
        return descriptor._replace(id=(half + 1) * count - 1 - id, acquire=acquire, release=release)


class Group(NamedTuple):
    """Tasks that are started alike in each of these columns."""

    columns: tuple[int, ...]
    tasks: tuple[Task, ...]
    results: bool = False  # Whether they are of the result stream.


class Origin(NamedTuple):
    """The 32 bits `at` this byte of the code are `scale` times the wave's index along `loop`."""

    at: int
    loop: int
    scale: int
    base: int = 0  # It is added to that index.


class Scalar(NamedTuple):
    at: int
    value: Immediate


class Load(NamedTuple):
    """Puts the cores' assembled code into a buffer of the memtiles that feed the row streams.

    A wave that needs no core has it for no column.
    """

    memory: int
    columns: tuple[int, ...]
    code: bytes
    origins: tuple[Origin, ...] = ()
    scalars: tuple[Scalar, ...] = ()


class Counts(NamedTuple):
    """Of what each column has."""

    shim_descriptors: int = 0
    even_descriptors: int = 0
    odd_descriptors: int = 0
    lock_pairs: int = 0
    memory: int = 0
    row_tasks: int = 0
    column_tasks: int = 0
    result_tasks: int = 0


CAPACITY = Counts(
    SHIM.descriptors,
    MEMTILE.descriptors // 2,
    MEMTILE.descriptors // 2,
    MEMTILE.locks // 2,
    MEMTILE.memory_bytes,
    *[QUEUE_DEPTH] * 3,
)


class Middle(NamedTuple):
    """Bytes between the two ends of a memtile, which the waves of a part share.

    An operand stays there. If the results' buffers lie there too, a wave sets up its result stream
    only when the wave before has ended.
    """

    operand: int = 0
    results: int = 0

    @property
    def start(self) -> int:
        return (MEMTILE.memory_bytes - self.operand - self.results) // 2 // WORD * WORD


class Usage(NamedTuple):
    """What a wave takes, in each of its `columns`."""

    columns: int
    counts: Counts
    middle: Middle = Middle()
    refills: bool = False  # Whether it reads all of the middle's operand anew.

    @property
    def within_half(self) -> bool:
        return all(2 * taken <= most for taken, most in zip(self.counts, CAPACITY, strict=True))

    def spares(self, middle: Middle) -> bool:
        return not any(middle) or self.counts.memory <= middle.start

    def can_follow(self, earlier: "Usage") -> bool:
        """Whether this wave can be set up while `earlier` runs."""
        if any(a + b > n for a, b, n in zip(self.counts, earlier.counts, CAPACITY, strict=True)):
            return False
        both = any(self.middle) and any(earlier.middle)
        if both and (self.refills or self.middle != earlier.middle):
            return False
        return self.spares(earlier.middle) and earlier.spares(self.middle)


class Slice(NamedTuple):
    """`count` runs of a segment, from slab `first` on."""

    segment: int
    first: int
    count: int  # type: ignore[assignment]


class Transfers(NamedTuple):
    usage: Usage
    buffers: tuple[Reserved, ...]
    load: Load
    groups: tuple[Group, ...]


class Wave(NamedTuple):
    """`rounds` rounds along `loop`, in each of which every core has a tile, and runs the `slices`.

    A round covers `valid` elements of each loop. A wave that `fills` reads the resident operand.
    """

    valid: tuple[int, ...]
    loop: int
    rounds: int
    slices: tuple[Slice, ...]
    fills: bool = False
    transfers: Transfers | None = None

    @property
    def work(self) -> int:
        return self.rounds * sum(piece.count for piece in self.slices)
