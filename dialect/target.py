"""The two NPUs as data.

The limits are those of mlir-aie's target model and of aie-rt's register tables. The rest of the
hardware's description is in `machines` (speeds), `vector_unit`, `core.instructions` and
`aie.registers`. The simulator has register tables of its own, so that it can judge these.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple, get_args

from npuc.dialect.errors import NpuError

MLIR_AIE_VERSION = "1.4.2.dev14+gc84915b"
MLIR_AIE_COMMIT = "c84915b06"
# Its parent, which has no wheel and differs only in the placer. npuc places every tile itself.
MLIR_AIE_PARENT = "3ca0193cea9e2c39ec670a65f93e1dd43c969f22"
PEANO_VERSION = "21.0.0.2026080301+c9c5ecb7"
# These builds drop an accumulator's update in loops (llvm-aie#1262, #1269), as may those between.
BROKEN_PEANO_DAYS = range(20260821, 20260827)

WORD = 4  # Bytes. DMA offsets, lengths and strides are whole words.
SHIM_ROW, MEMTILE_ROW, FIRST_CORE_ROW = 0, 1, 2
CORE_ROWS = 4
ROWS = FIRST_CORE_ROW + CORE_ROWS
VECTOR_BYTES = 64
NARROW_ALIGNMENT = 32  # Bytes, for accesses of less than a whole vector.
OWN_LOCKS = 48  # The number by which a core names its tile's first lock.
NEIGHBOURLY_CHANNELS = 4  # A memtile's first channels also reach the memtiles beside it.
STREAM_DIMENSIONS = 3  # mlir-aie never fills a memtile's fourth from a runtime sequence.
MAX_HOST_OFFSET = 2**32 - WORD  # In an instruction stream.
PROGRAM_BYTES = 16 * 1024
MAX_LOCK_VALUE = 63
MAX_ITERATIONS = 64  # Of one descriptor.
MAX_RUNS = 256  # Of one task.
QUEUE_DEPTH = 4  # Tasks on one channel.
MAX_STATIC_SIZE = 512  # Elements in one dimension of a static descriptor: mlir-aie's own limit.
MAX_PADDING = (63, 31, 15)  # Words or steps on each side, innermost dimension first.
MAX_PACKET_ID = 31
STREAMS_UP, STREAMS_DOWN = 6, 4  # Circuits from one row to the next, in one column.
DEFAULT_STACK_BYTES = 1024
MAX_STREAM_BYTES = 64 * 2**20  # A process's heap in the driver, which opening the device locks.
USABLE_STREAM_BYTES = 48 * 2**20  # For one stream. The heap holds each context's configuration too.
WATCHDOG_SECONDS = 2.0  # The driver resets a context on which no job starts or ends for this long.
MAX_HOST_BUFFERS = 5  # Firmware translates only these addresses, and Windows takes no more.


class Direction(IntEnum):
    """Which way a DMA channel moves data, numbered as in mlir-aie."""

    S2MM = 0  # Stream to memory.
    MM2S = 1  # Memory to stream.


@dataclass(frozen=True)
class TileKind:
    """The limits of one kind of tile. Wraps, strides and lengths are in words."""

    name: str
    memory_bytes: int
    channels: int  # In each direction.
    descriptors: int
    locks: int
    dimensions: int  # Of a static descriptor.
    max_wrap: int
    max_stride: int
    max_length: int
    banks: int = 0  # As mlir-aie places buffers.


SHIM = TileKind("shim", 0, 2, 16, 16, 3, 1023, 2**20, 2**32 - 1)
MEMTILE = TileKind("memtile", 512 * 1024, 6, 48, 64, 4, 1023, 2**17, 2**17 - 1, 8)
CORE = TileKind("core", 64 * 1024, 2, 16, 16, 3, 255, 2**13, 2**14 - 1, 4)


def tile_kind(row: int) -> TileKind:
    return SHIM if row == SHIM_ROW else MEMTILE if row == MEMTILE_ROW else CORE


class Tile(NamedTuple):
    column: int
    row: int

    @property
    def kind(self) -> TileKind:
        return tile_kind(self.row)

    def __str__(self) -> str:
        return f"{self.kind.name} ({self.column}, {self.row})"


AIE2, AIE2P = "aie2", "aie2p"  # The kinds of core, as in the names of intrinsics.


@dataclass(frozen=True)
class Target:
    """One kind of NPU. What its cores can do follows from their `architecture`."""

    name: str
    architecture: str
    columns: int
    device_code: int  # Of `aie.device`; a device of n columns has this plus n.
    generation: int  # In the header of an instruction stream.
    vector_alignment: int  # Bytes, for accesses of 512 bits or more.
    hardware_contexts: int
    xrt_names: tuple[str, ...] = ()  # Parts of the name that XRT reports for it.

    @property
    def cores(self) -> int:
        return self.columns * CORE_ROWS


NPU1 = Target("npu1", AIE2, 4, 4, 3, 32, 6, ("npu1", "Phoenix"))
NPU2 = Target(
    "npu2", AIE2P, 8, 8, 4, 64, 16, ("npu4", "npu5", "npu6", "Strix", "Krackan", "Gorgon")
)
TARGETS = {target.name: target for target in (NPU1, NPU2)}
DEFAULT_TARGET = NPU2  # Where no NPU is present and none is named.

Precision = Literal["exact", "fast"]  # "fast" allows lossy products, on a target that has them.
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise NpuError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
