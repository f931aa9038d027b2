"""The instruction processor. A command takes effect when its time has passed."""

from npuc.dialect.target import WORD
from npuc.simulator.engine.commands import command_size
from npuc.simulator.native.records import U32
from npuc.simulator.registers import (
    CHANNEL_PITCH,
    COLUMN_SHIFT,
    DESCRIPTOR_PITCH,
    LOCK_PITCH,
    ROW_SHIFT,
    Opcode,
)
from npuc.simulator.timing.events import control_data
from npuc.simulator.timing.events.agenda import acquire, change, schedule, work
from npuc.simulator.timing.events.state import Descriptor, Model, Stop, Tile, halt
from npuc.simulator.timing.events.tasks import push

_OFFSET_MASK = (1 << ROW_SHIFT) - 1
_ROW_MASK = (1 << COLUMN_SHIFT - ROW_SHIFT) - 1
_WHOLE_WORD = 0xFFFFFFFF
_BLOCK_HEAD_WORDS = 4
_CONTROLLER_ID = (
    0xFF00  # The other bits of a channel's control register, such as reset, are refused.
)


def step_processor(model: Model) -> None:
    while not model.stop:
        if model.position >= model.mark:
            schedule(model, model.now)
            halt(model, Stop.MARK)
            return
        words = U32(model.stream.address + model.position)
        size = command_size(words, model.end - model.position)
        if size == 0:
            halt(model, Stop.MALFORMED)
            return
        if not model.paid:
            duration = _duration(model, words[0] & 0xFF, size)
            model.paid = True
            work(model, duration, model.now + duration)
            schedule(model, model.now + duration)
            return
        if not _execute(model, words, size) or model.stop:
            return
        model.position += size
        model.paid = False
        model.progress += 1


def _duration(model: Model, opcode: int, size: int) -> int:
    if opcode == Opcode.ADDRESS_PATCH:
        return model.patch_time
    further = max(size // WORD - _BLOCK_HEAD_WORDS - 1, 0) if opcode == Opcode.BLOCK_WRITE else 0
    return model.write_time + further * model.block_word_time


def _execute(model: Model, words: U32, size: int) -> bool:
    """False while a sync has to wait."""
    opcode = words[0] & 0xFF
    if opcode == Opcode.SYNC:
        return _sync(model, words[2], words[3])
    if opcode == Opcode.BLOCK_WRITE:
        for i in range(size // WORD - _BLOCK_HEAD_WORDS):
            _write(model, words[2] + i * WORD, words[_BLOCK_HEAD_WORDS + i], _WHOLE_WORD)
    elif opcode == Opcode.WRITE:
        _write(model, words[2], words[4], _WHOLE_WORD)
    elif opcode == Opcode.MASKED_WRITE:
        _write(model, words[2], words[4] & words[5], words[5])
    elif opcode == Opcode.ADDRESS_PATCH:
        descriptor = _descriptor_at(_tile_of(model, words[6]), words[6] & _OFFSET_MASK)
        if descriptor:
            descriptor.offset = words[10]
    elif opcode == Opcode.LOAD_PDI:
        halt(model, Stop.MALFORMED)
    return True


def _tile_at(model: Model, column: int, row: int) -> Tile:
    if column >= model.columns or row >= model.rows:
        halt(model, Stop.MALFORMED)
        return model.tiles[0]
    return model.tiles[column * model.rows + row]


def _tile_of(model: Model, address: int) -> Tile:
    return _tile_at(model, address >> COLUMN_SHIFT, address >> ROW_SHIFT & _ROW_MASK)


def _within(offset: int, base: int, size: int) -> bool:
    return offset >= base and offset < base + size


def _descriptor_at(tile: Tile, offset: int) -> Descriptor:
    layout = tile.layout
    if _within(offset, layout.descriptors, layout.descriptor_count * DESCRIPTOR_PITCH):
        return tile.descriptors[(offset - layout.descriptors) // DESCRIPTOR_PITCH]
    return Descriptor(0)


def _write(model: Model, address: int, value: int, mask: int) -> None:
    tile = _tile_of(model, address)
    layout = tile.layout
    offset = address & _OFFSET_MASK
    descriptor = _descriptor_at(tile, offset)
    if descriptor:
        word = offset % DESCRIPTOR_PITCH // WORD
        descriptor.words[word] = descriptor.words[word] & ~mask | value
        descriptor.decoded = False
    elif offset // WORD < tile.words:
        model.staging[0] = tile.data[offset // WORD] & ~mask | value
        control_data.write(tile, offset // WORD, model.staging, 1)
    elif _within(offset, layout.receivers, 2 * layout.channel_count * CHANNEL_PITCH):
        if offset % CHANNEL_PITCH:  # The senders' registers follow the receivers'.
            push(tile.channels[(offset - layout.receivers) // CHANNEL_PITCH], value)
        elif value & ~_CONTROLLER_ID:
            halt(model, Stop.MALFORMED)
    elif _within(offset, layout.locks, layout.lock_count * LOCK_PITCH):
        lock = tile.locks[(offset - layout.locks) // LOCK_PITCH]
        change(model, lock, (lock.value & ~mask | value) - lock.value)
    else:
        halt(model, Stop.MALFORMED)


def _sync(model: Model, place: int, extent: int) -> bool:
    """Takes a token from one channel in each tile of a rectangle."""
    rows = extent >> 8 & 0xFF
    while model.synced < rows * (extent >> 16 & 0xFF):
        column = (place >> 16 & 0xFF) + model.synced // rows
        tile = _tile_at(model, column, (place >> 8 & 0xFF) + model.synced % rows)
        count = tile.layout.channel_count
        if extent >> 24 >= count:
            halt(model, Stop.MALFORMED)
            return False
        if not acquire(model, tile.channels[(place & 1) * count + (extent >> 24)].tokens, -1):
            return False
        model.synced += 1
    model.synced = 0
    return True
