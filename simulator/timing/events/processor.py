"""The instruction processor. A command takes effect when its time has passed."""

from npuc.dialect.target import WORD
from npuc.simulator.engine import decoding
from npuc.simulator.native.records import U32
from npuc.simulator.registers import CHANNEL_PITCH, DESCRIPTOR_PITCH, Opcode
from npuc.simulator.timing.events import control_data, ddr
from npuc.simulator.timing.events.agenda import acquire, change, schedule, work
from npuc.simulator.timing.events.state import Descriptor, Model, Stop, TileState, halt
from npuc.simulator.timing.events.tasks import push


def step_processor(model: Model) -> None:
    while not model.stop:
        if model.position >= model.mark:
            schedule(model, model.now)
            halt(model, Stop.MARK)
            return
        words = U32(model.stream.address + model.position)
        size = decoding.command_size(words, model.end - model.position)
        if size == 0:
            halt(model, Stop.MALFORMED)
            return
        if not model.paid:
            duration = _duration(model, words)
            model.paid = True
            ddr.fetch(model, size)
            work(model, duration, model.now + duration)
            schedule(model, model.now + duration)
            return
        if not _execute(model, words) or model.stop:
            return
        model.position += size
        model.paid = False
        model.progress += 1


def _duration(model: Model, words: U32) -> int:
    if decoding.opcode_of(words) == Opcode.ADDRESS_PATCH:
        return model.patch_time
    return model.write_time + max(decoding.value_count(words) - 1, 0) * model.block_word_time


def _execute(model: Model, words: U32) -> bool:
    """False while a sync has to wait."""
    opcode = decoding.opcode_of(words)
    if opcode == Opcode.SYNC:
        return _sync(model, words)
    if opcode == Opcode.ADDRESS_PATCH:
        address = decoding.address_of(words)
        descriptor = _descriptor_at(_tile_of(model, address), decoding.offset_of(address))
        if descriptor:
            descriptor.offset = decoding.patch_offset(words)
    elif opcode == Opcode.LOAD_PDI:
        halt(model, Stop.MALFORMED)
    elif opcode != Opcode.PREEMPT:
        address = decoding.address_of(words)
        mask = decoding.mask_of(words)
        for i in range(decoding.value_count(words)):
            _write(model, address + i * WORD, decoding.values_of(words)[i] & mask, mask)
    return True


def _tile_at(model: Model, column: int, row: int) -> TileState:
    if column >= model.columns or row >= model.rows:
        halt(model, Stop.MALFORMED)
        return model.tiles[0]
    return model.tiles[column * model.rows + row]


def _tile_of(model: Model, address: int) -> TileState:
    return _tile_at(model, decoding.column_of(address), decoding.row_of(address))


def _descriptor_at(tile: TileState, offset: int) -> Descriptor:
    number = decoding.descriptor_at(tile.layout, offset)
    return tile.descriptors[number] if number >= 0 else Descriptor(0)


def _write(model: Model, address: int, value: int, mask: int) -> None:
    tile = _tile_of(model, address)
    offset = decoding.offset_of(address)
    descriptor = _descriptor_at(tile, offset)
    if descriptor:
        word = offset % DESCRIPTOR_PITCH // WORD
        descriptor.words[word] = descriptor.words[word] & ~mask | value
        descriptor.decoded = False
    elif offset // WORD < tile.words:
        model.staging[0] = tile.data[offset // WORD] & ~mask | value
        control_data.write(tile, offset // WORD, model.staging, 1)
    elif decoding.channel_at(tile.layout, offset) >= 0:
        if offset % CHANNEL_PITCH:
            push(tile.channels[decoding.channel_at(tile.layout, offset)], value)
        elif value & ~decoding.CONTROLLER_ID:  # Such as a reset.
            halt(model, Stop.MALFORMED)
    elif decoding.lock_at(tile.layout, offset) >= 0:
        lock = tile.locks[decoding.lock_at(tile.layout, offset)]
        change(model, lock, (lock.value & ~mask | value) - lock.value)
    else:
        halt(model, Stop.MALFORMED)


def _sync(model: Model, words: U32) -> bool:
    while model.synced < decoding.sync_tiles(words):
        column = decoding.sync_column(words, model.synced)
        tile = _tile_at(model, column, decoding.sync_row(words, model.synced))
        channel = decoding.synced_channel(words, tile.layout)
        if channel < 0:
            halt(model, Stop.MALFORMED)
            return False
        if not acquire(model, tile.channels[channel].tokens, -1):
            return False
        model.synced += 1
    model.synced = 0
    return True
