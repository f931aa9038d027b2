"""The registers that a stream can write, and the records of the stream itself.

This is the simulator's own reading of aie-rt's register tables and of mlir-aie's TxnEncoding.h.
The encoder has another, on purpose: a mistake in one then shows as a disagreement.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from npuc.dialect.target import CORE, MEMTILE, SHIM, WORD, TileKind
from npuc.simulator.design import Descriptor

HEADER_BYTES = 16
COLUMN_SHIFT, ROW_SHIFT = 25, 20
DESCRIPTOR_PITCH, CHANNEL_PITCH, LOCK_PITCH = 0x20, 8, 0x10
CORE_CONTROL = 0x32000
ENABLE, RESET = 1, 2  # Bits of a core's control register. A channel's has the second too.
TRANSLATED_OFFSET = 0x80000000  # Added to offsets into buffers that firmware does not translate.


class Opcode(IntEnum):
    WRITE = 0
    BLOCK_WRITE = 1
    MASKED_WRITE = 3
    PREEMPT = 6
    LOAD_PDI = 8
    CREATE_SCRATCHPAD = 10
    UPDATE_FROM_SCRATCHPAD = 12
    SYNC = 0x80
    ADDRESS_PATCH = 0x81


class Field(IntEnum):
    """The fields of a buffer descriptor. Those of successive dimensions are adjacent."""

    LENGTH = 0
    ADDRESS = auto()
    STRIDE0 = auto()
    STRIDE1 = auto()
    STRIDE2 = auto()
    STRIDE3 = auto()
    WRAP0 = auto()
    WRAP1 = auto()
    WRAP2 = auto()
    WRAP3 = auto()  # No tile has it: the length ends the outermost dimension.
    ITERATION_STRIDE = auto()
    ITERATION_WRAP = auto()
    ITERATION_CURRENT = auto()
    NEXT = auto()
    USE_NEXT = auto()
    VALID = auto()
    ACQUIRE_ID = auto()
    ACQUIRE_VALUE = auto()
    ACQUIRE_ENABLE = auto()
    RELEASE_ID = auto()
    RELEASE_VALUE = auto()
    PACKET_ENABLE = auto()
    PACKET_ID = auto()
    PACKET_TYPE = auto()
    BEFORE0 = auto()
    BEFORE1 = auto()
    BEFORE2 = auto()
    AFTER0 = auto()
    AFTER1 = auto()
    AFTER2 = auto()
    UNSUPPORTED = auto()  # Compression, which the simulator lacks.


# Each field as (word, highest bit, lowest bit) in a core tile, a memtile and a shim.
_Bits = tuple[int, int, int]
_FIELDS: dict[Field, tuple[_Bits | None, _Bits | None, _Bits | None]] = {
    Field.LENGTH: ((0, 13, 0), (0, 16, 0), (0, 31, 0)),
    Field.ADDRESS: ((0, 27, 14), (1, 18, 0), (1, 31, 2)),
    Field.STRIDE0: ((2, 12, 0), (2, 16, 0), (3, 19, 0)),
    Field.STRIDE1: ((2, 25, 13), (3, 16, 0), (4, 19, 0)),
    Field.STRIDE2: ((3, 12, 0), (4, 16, 0), (5, 19, 0)),
    Field.STRIDE3: (None, (5, 16, 0), None),
    Field.WRAP0: ((3, 20, 13), (2, 26, 17), (3, 29, 20)),
    Field.WRAP1: ((3, 28, 21), (3, 26, 17), (4, 29, 20)),
    Field.WRAP2: (None, (4, 26, 17), None),
    Field.ITERATION_STRIDE: ((4, 12, 0), (6, 16, 0), (6, 19, 0)),
    Field.ITERATION_WRAP: ((4, 18, 13), (6, 22, 17), (6, 25, 20)),
    Field.ITERATION_CURRENT: ((4, 24, 19), (6, 28, 23), (6, 31, 26)),
    Field.NEXT: ((5, 30, 27), (1, 25, 20), (7, 30, 27)),
    Field.USE_NEXT: ((5, 26, 26), (1, 19, 19), (7, 26, 26)),
    Field.VALID: ((5, 25, 25), (7, 31, 31), (7, 25, 25)),
    Field.ACQUIRE_ID: ((5, 3, 0), (7, 7, 0), (7, 3, 0)),
    Field.ACQUIRE_VALUE: ((5, 11, 5), (7, 14, 8), (7, 11, 5)),
    Field.ACQUIRE_ENABLE: ((5, 12, 12), (7, 15, 15), (7, 12, 12)),
    Field.RELEASE_ID: ((5, 16, 13), (7, 23, 16), (7, 16, 13)),
    Field.RELEASE_VALUE: ((5, 24, 18), (7, 30, 24), (7, 24, 18)),
    Field.PACKET_ENABLE: ((1, 30, 30), (0, 31, 31), (2, 30, 30)),
    Field.PACKET_ID: ((1, 23, 19), (0, 27, 23), (2, 23, 19)),
    Field.PACKET_TYPE: ((1, 18, 16), (0, 30, 28), (2, 18, 16)),
    Field.BEFORE0: (None, (1, 31, 26), None),
    Field.BEFORE1: (None, (3, 31, 27), None),
    Field.BEFORE2: (None, (4, 30, 27), None),
    Field.AFTER0: (None, (5, 22, 17), None),
    Field.AFTER1: (None, (5, 27, 23), None),
    Field.AFTER2: (None, (5, 31, 28), None),
    Field.UNSUPPORTED: ((1, 31, 31), (4, 31, 31), None),
}


@dataclass(frozen=True)
class Layout:
    """Where one kind of tile has its registers, in bytes from the tile's address."""

    descriptors: int
    descriptor_words: int
    channels: tuple[int, int]  # The first control register, by `Direction`. Its queue follows.
    locks: int
    own_memory: int  # In words, where the DMA sees its own tile's memory,
    own_locks: int  # and the id at which it sees its own tile's locks.
    fields: dict[Field, _Bits]


def _fields(which: int) -> dict[Field, _Bits]:
    return {name: bits for name, places in _FIELDS.items() if (bits := places[which])}


LAYOUTS = {
    CORE: Layout(0x1D000, 6, (0x1DE00, 0x1DE10), 0x1F000, 0, 0, _fields(0)),
    MEMTILE: Layout(
        0xA0000,
        8,
        (0xA0600, 0xA0630),
        0xC0000,
        MEMTILE.memory_bytes // WORD,
        MEMTILE.locks,
        _fields(1),
    ),
    SHIM: Layout(0x1D000, 8, (0x1D200, 0x1D210), 0x14000, 0, 0, _fields(2)),
}
LOCK_VALUE_BITS = 7  # Signed, in a descriptor.
NEIGHBOUR_CHANNELS = 4  # A memtile's channels below this reach the memtiles beside it.


def pack_descriptor(descriptor: Descriptor, kind: TileKind) -> list[int]:
    """The register words. Raises ValueError, naming the field, if a value does not fit."""
    values = {
        Field.VALID: 1,
        Field.LENGTH: descriptor.length,
        Field.ADDRESS: descriptor.address,
        Field.ITERATION_WRAP: descriptor.iteration[0] - 1,
        Field.ITERATION_STRIDE: descriptor.iteration[1] - 1,
        Field.ITERATION_CURRENT: descriptor.iteration_start,
    }
    if len(descriptor.dimensions) > kind.dimensions:
        raise ValueError(f"a {kind.name} has only {kind.dimensions} dimensions")
    for axis, (wrap, stride) in enumerate(descriptor.dimensions):
        values |= {Field(Field.WRAP0 + axis): wrap, Field(Field.STRIDE0 + axis): stride - 1}
    for axis, (before, after) in enumerate(descriptor.padding):
        values |= {Field(Field.BEFORE0 + axis): before, Field(Field.AFTER0 + axis): after}
    if descriptor.next is not None:
        values |= {Field.USE_NEXT: 1, Field.NEXT: descriptor.next}
    if descriptor.acquire:
        values |= {Field.ACQUIRE_ENABLE: 1, Field.ACQUIRE_ID: descriptor.acquire[0]}
        values[Field.ACQUIRE_VALUE] = _lock_bits(descriptor.acquire[1])
    if descriptor.release:
        values[Field.RELEASE_ID] = descriptor.release[0]
        values[Field.RELEASE_VALUE] = _lock_bits(descriptor.release[1])
    if descriptor.packet:
        values[Field.PACKET_ENABLE] = 1
        values[Field.PACKET_ID], values[Field.PACKET_TYPE] = descriptor.packet

    layout = LAYOUTS[kind]
    words = [0] * layout.descriptor_words
    for name, value in values.items():
        word, high, low = layout.fields.get(name, (0, -1, 0))
        if not 0 <= value < 1 << high - low + 1:
            raise ValueError(f"{value} does not fit a {kind.name}'s field {name.name.lower()}")
        words[word] |= value << low
    return words


def unpack_descriptor(words: Sequence[int], kind: TileKind) -> Descriptor:
    values = dict.fromkeys(Field, 0)
    for name, (word, high, low) in LAYOUTS[kind].fields.items():
        values[name] = words[word] >> low & (1 << high - low + 1) - 1
    dimensions = []
    for axis in range(kind.dimensions):
        wrap = values[Field(Field.WRAP0 + axis)]
        dimensions.append((wrap, values[Field(Field.STRIDE0 + axis)] + 1))
        if wrap == 0:
            break
    padding = tuple(
        (values[Field(Field.BEFORE0 + axis)], values[Field(Field.AFTER0 + axis)])
        for axis in range(3)
    )
    acquire = (values[Field.ACQUIRE_ID], _lock_value(values[Field.ACQUIRE_VALUE]))
    release = (values[Field.RELEASE_ID], _lock_value(values[Field.RELEASE_VALUE]))
    packet = (values[Field.PACKET_ID], values[Field.PACKET_TYPE])
    return Descriptor(
        length=values[Field.LENGTH],
        address=values[Field.ADDRESS],
        dimensions=tuple(dimensions),
        iteration=(values[Field.ITERATION_WRAP] + 1, values[Field.ITERATION_STRIDE] + 1),
        iteration_start=values[Field.ITERATION_CURRENT],
        next=values[Field.NEXT] if values[Field.USE_NEXT] else None,
        acquire=acquire if values[Field.ACQUIRE_ENABLE] else None,
        release=release if release[1] else None,
        packet=packet if values[Field.PACKET_ENABLE] else None,
        padding=padding if any(map(any, padding)) else (),
    )


def _lock_bits(value: int) -> int:
    half = 1 << LOCK_VALUE_BITS - 1
    if not -half <= value < half:
        raise ValueError(f"a descriptor cannot change a lock by {abs(value)}")
    return value % (2 * half)


def _lock_value(bits: int) -> int:
    return bits - (bits >> LOCK_VALUE_BITS - 1 << LOCK_VALUE_BITS)
