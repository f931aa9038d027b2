"""What the words of an instruction stream mean: the one decoder of simulator and timing model.

It is native code in both, and plain Python in `simulator.stream`. `words` starts at a command.
"""

from npuc.dialect.target import MAX_HOST_BUFFERS, WORD
from npuc.simulator.engine.state import Layout
from npuc.simulator.native.records import U32
from npuc.simulator.registers import (
    CHANNEL_PITCH,
    COLUMN_SHIFT,
    DESCRIPTOR_PITCH,
    LOCK_PITCH,
    ROW_SHIFT,
    TRANSLATED_OFFSET,
    Opcode,
)

WHOLE_WORD = 0xFFFFFFFF
CONTROLLER_ID = 0xFF00  # In a channel's control register.
RUNS_SHIFT, TOKEN_SHIFT = 16, 31  # In a task: the word that is written to a channel's queue.
_FIRST_VALUE = 4  # Word of a write.


def opcode_of(words: U32) -> int:
    return words[0] & 0xFF


def command_size(words: U32, room: int) -> int:
    """The command's bytes, or 0 if it is unknown, cut short or gives a wrong size."""
    opcode = opcode_of(words)
    if opcode == Opcode.PREEMPT:
        return WORD
    if room < 16:
        return 0
    if opcode == Opcode.BLOCK_WRITE:
        return words[3] if words[3] >= 16 and words[3] <= room and words[3] % WORD == 0 else 0
    if opcode == Opcode.WRITE:
        return 24 if room >= 24 and words[5] == 24 else 0
    if opcode == Opcode.MASKED_WRITE:
        return 28 if room >= 28 and words[6] == 28 else 0
    if opcode == Opcode.ADDRESS_PATCH:
        return 48 if room >= 48 and words[1] == 48 else 0
    if opcode == Opcode.SYNC:
        return 16 if words[1] == 16 else 0
    return 16 if opcode == Opcode.LOAD_PDI else 0


def address_of(words: U32) -> int:
    """The register that a write starts at, or that a patch changes."""
    return words[6] if opcode_of(words) == Opcode.ADDRESS_PATCH else words[2]


def values_of(words: U32) -> U32:
    return words.at(_FIRST_VALUE)


def value_count(words: U32) -> int:
    return words[3] // WORD - _FIRST_VALUE if opcode_of(words) == Opcode.BLOCK_WRITE else 1


def mask_of(words: U32) -> int:
    return words[5] if opcode_of(words) == Opcode.MASKED_WRITE else WHOLE_WORD


def loaded_number(words: U32) -> int:
    return words[0] >> 16


def patch_buffer(words: U32) -> int:
    return words[8]


def patch_offset(words: U32) -> int:
    """Bytes into the host buffer."""
    offset = words[10] | words[11] << 32
    translated = patch_buffer(words) >= MAX_HOST_BUFFERS and offset >= TRANSLATED_OFFSET
    return offset - TRANSLATED_OFFSET if translated else offset


def sync_tiles(words: U32) -> int:
    """A sync takes a token from one channel in each tile of a rectangle, column by column."""
    return _sync_rows(words) * (words[3] >> 16 & 0xFF)


def _sync_rows(words: U32) -> int:
    return words[3] >> 8 & 0xFF


def sync_column(words: U32, tile: int) -> int:
    return (words[2] >> 16 & 0xFF) + tile // _sync_rows(words)


def sync_row(words: U32, tile: int) -> int:
    return (words[2] >> 8 & 0xFF) + tile % _sync_rows(words)


def sync_direction(words: U32) -> int:
    return words[2] & 0xFF


def sync_channel(words: U32) -> int:
    return words[3] >> 24


def synced_channel(words: U32, layout: Layout) -> int:
    """Its place among a tile's receivers and then senders, or -1."""
    known = sync_direction(words) <= 1 and sync_channel(words) < layout.channel_count
    return sync_direction(words) * layout.channel_count + sync_channel(words) if known else -1


def column_of(address: int) -> int:
    return address >> COLUMN_SHIFT


def row_of(address: int) -> int:
    return address % (1 << COLUMN_SHIFT) >> ROW_SHIFT


def offset_of(address: int) -> int:
    return address % (1 << ROW_SHIFT)


def index_in(offset: int, base: int, pitch: int, count: int) -> int:
    """Which of `count` registers or groups the offset falls in, or -1."""
    return (offset - base) // pitch if offset >= base and offset < base + pitch * count else -1


def descriptor_at(layout: Layout, offset: int) -> int:
    return index_in(offset, layout.descriptors, DESCRIPTOR_PITCH, layout.descriptor_count)


def channel_at(layout: Layout, offset: int) -> int:
    """As `synced_channel`, for a control register or the queue after it."""
    sender = index_in(offset, layout.senders, CHANNEL_PITCH, layout.channel_count)
    receiver = index_in(offset, layout.receivers, CHANNEL_PITCH, layout.channel_count)
    return layout.channel_count + sender if sender >= 0 else receiver


def lock_at(layout: Layout, offset: int) -> int:
    number = index_in(offset, layout.locks, LOCK_PITCH, layout.lock_count)
    return number if offset % LOCK_PITCH == 0 else -1


def task_descriptor(task: int, own_memory: int) -> int:
    """A memtile, the only kind with `own_memory`, has more descriptors."""
    return task & (0x3F if own_memory else 0xF)


def task_runs(task: int) -> int:
    return (task >> RUNS_SHIFT & 0xFF) + 1


def task_token(task: int) -> int:
    return task >> TOKEN_SHIFT
