"""The instruction processor: runs the stream's commands on the array's registers."""

from npuc.dialect.target import SHIM_ROW, WORD
from npuc.simulator.engine import decoding
from npuc.simulator.engine.channels import in_flight, push, reset
from npuc.simulator.engine.clocks import learn
from npuc.simulator.engine.core_races import check_transfers
from npuc.simulator.engine.descriptors import forget
from npuc.simulator.engine.locks import acquire, overwrite, stop_waiting
from npuc.simulator.engine.moving import copy_bits
from npuc.simulator.engine.patterns import add_dimension, start_pattern
from npuc.simulator.engine.races import compare, open_access
from npuc.simulator.engine.state import (
    Channel,
    Core,
    Descriptor,
    Fault,
    Machine,
    Pattern,
    Pause,
    TileState,
    fail,
    wake,
)
from npuc.simulator.native.primitives import copy_bytes
from npuc.simulator.native.records import U32
from npuc.simulator.registers import (
    CHANNEL_PITCH,
    CORE_CONTROL,
    DESCRIPTOR_PITCH,
    ENABLE,
    RESET,
    Opcode,
)


def step_stream(machine: Machine) -> None:
    """Runs commands until a sync has to wait, or if the machine is not strict, just one."""
    while machine.position < machine.end:
        words = U32(machine.stream.address + machine.position)
        size = decoding.command_size(words, machine.end - machine.position)
        if size == 0:
            fail(machine, Fault.MALFORMED_COMMAND, 0, 0, 0)
            return
        opcode = decoding.opcode_of(words)
        values = decoding.values_of(words)
        if opcode == Opcode.BLOCK_WRITE:
            _write_block(machine, decoding.address_of(words), values, decoding.value_count(words))
        elif opcode == Opcode.WRITE or opcode == Opcode.MASKED_WRITE:
            _write_register(machine, decoding.address_of(words), values[0], decoding.mask_of(words))
        elif opcode == Opcode.ADDRESS_PATCH:
            _patch(machine, words)
        elif opcode == Opcode.LOAD_PDI:
            fail(machine, Fault.LOAD_CONFIGURATION, decoding.loaded_number(words), size, 0)
        elif opcode == Opcode.SYNC and not _sync(machine, words):
            return
        if machine.fault:
            return
        machine.position += size
        machine.idle_rounds = 0
        if not machine.strict:
            return


def _tile_at(machine: Machine, column: int, row: int) -> TileState:
    if column >= machine.columns or row >= machine.rows:
        return TileState(0)
    return machine.tiles[column * machine.rows + row]


def _tile_of(machine: Machine, address: int) -> TileState:
    tile = _tile_at(machine, decoding.column_of(address), decoding.row_of(address))
    if not tile or address % WORD:
        fail(machine, Fault.UNKNOWN_REGISTER, address, 0, 0)
        return TileState(0)
    return tile


def _descriptor_to_change(machine: Machine, tile: TileState, offset: int) -> Descriptor:
    """Null if no descriptor lies at that offset."""
    number = decoding.descriptor_at(tile.layout, offset)
    if number < 0:
        return Descriptor(0)
    descriptor = tile.descriptors[number]
    if in_flight(descriptor):
        fail(machine, Fault.REWRITTEN, descriptor.address, 0, 0)
    return descriptor


def _write_block(machine: Machine, address: int, values: U32, count: int) -> None:
    tile = _tile_of(machine, address)
    if not tile or count == 0:
        return
    offset = decoding.offset_of(address)
    if offset // WORD + count <= tile.words:
        _write_memory(machine, tile, offset // WORD, values, count)
        return
    if count == tile.layout.descriptor_words and offset % DESCRIPTOR_PITCH == 0:
        descriptor = _descriptor_to_change(machine, tile, offset)
        if descriptor:
            copy_bytes(descriptor.words, values, count * WORD)
            forget(descriptor)
            descriptor.buffer = 0
            return
    for i in range(count):
        _write_register(machine, address + i * WORD, values[i], decoding.WHOLE_WORD)


def _write_memory(machine: Machine, tile: TileState, first: int, values: U32, count: int) -> None:
    pattern = Pattern(machine.staging_written.address)
    start_pattern(pattern, count)
    add_dimension(pattern, 0, 1)
    access = open_access(tile, tile.stream_log, pattern, tile, first, True)
    access.stream_offset = machine.position
    if access.suspect:
        compare(tile, access, count)
    copy_bytes(tile.data.at(first), values, count * WORD)
    for done in range(0, count, 64):
        copy_bits(tile.written, first + done, machine.all_written, 0, min(count - done, 64))
    access.done = count
    machine.clock[machine.index] += count


def _write_register(machine: Machine, address: int, value: int, mask: int) -> None:
    tile = _tile_of(machine, address)
    if not tile:
        return
    layout = tile.layout
    offset = decoding.offset_of(address)
    value &= mask
    channel = decoding.channel_at(layout, offset)
    lock = decoding.lock_at(layout, offset)
    descriptor = _descriptor_to_change(machine, tile, offset)
    if channel >= 0:
        _write_channel(tile.channels[channel], address, value, mask)
    elif descriptor:
        word = offset % DESCRIPTOR_PITCH // WORD
        descriptor.words[word] = descriptor.words[word] & ~mask | value
        forget(descriptor)
        if word == 1:
            descriptor.buffer = 0
    elif lock >= 0:
        overwrite(machine, tile.locks[lock], tile.locks[lock].value & ~mask | value)
    elif offset == CORE_CONTROL and tile.core:
        _control_core(tile.core, tile.core.control & ~mask | value)
    elif offset // WORD < tile.words:
        machine.staging[0] = tile.data[offset // WORD] & ~mask | value
        _write_memory(machine, tile, offset // WORD, machine.staging, 1)
    else:
        fail(machine, Fault.UNKNOWN_REGISTER, address, 0, 0)


def _write_channel(channel: Channel, address: int, value: int, mask: int) -> None:
    machine = channel.machine
    if address % CHANNEL_PITCH:
        first = decoding.task_descriptor(value, channel.tile.layout.own_memory)
        token = decoding.task_token(value) != 0
        push(channel, first, decoding.task_runs(value), token, machine.position)
        return
    channel.control = channel.control & ~mask | value
    if channel.control & ~(decoding.CONTROLLER_ID | RESET):
        fail(machine, Fault.UNKNOWN_REGISTER, address, 0, 0)
    elif channel.control & RESET:
        reset(channel)


def _control_core(core: Core, value: int) -> None:
    core.control = value & (ENABLE | RESET)
    if core.control & RESET:
        stop_waiting(core)
        core.resume_at = 0
        core.pause = Pause.BLOCKED
    elif core.control:
        learn(core, core.machine.clock)
        check_transfers(core, False)
        wake(core)


def _patch(machine: Machine, words: U32) -> None:
    address = decoding.address_of(words)
    tile = _tile_of(machine, address)
    if not tile:
        return
    descriptor = _descriptor_to_change(machine, tile, decoding.offset_of(address))
    buffer = decoding.patch_buffer(words)
    offset = decoding.patch_offset(words)
    if tile.row != SHIM_ROW or not descriptor or address % DESCRIPTOR_PITCH != WORD:
        fail(machine, Fault.UNKNOWN_REGISTER, address, 0, 0)
    elif offset % WORD or offset < 0:
        fail(machine, Fault.MALFORMED_COMMAND, 0, 0, 0)
    elif buffer >= machine.buffer_count:
        fail(machine, Fault.MISSING_BUFFER, buffer, 0, 0)
    else:
        descriptor.buffer = buffer + 1
        descriptor.offset = offset


def _sync(machine: Machine, words: U32) -> bool:
    while machine.synced < decoding.sync_tiles(words):
        column = decoding.sync_column(words, machine.synced)
        tile = _tile_at(machine, column, decoding.sync_row(words, machine.synced))
        if not tile or decoding.synced_channel(words, tile.layout) < 0:
            fail(machine, Fault.MALFORMED_COMMAND, 0, 0, 0)
            return False
        channel = tile.channels[decoding.synced_channel(words, tile.layout)]
        if not acquire(machine, channel.tokens, -1):
            return False
        machine.synced += 1
    machine.synced = 0
    return True
