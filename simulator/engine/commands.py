"""The instruction processor: decodes the stream and writes the array's registers."""

from npuc.dialect.target import MAX_HOST_BUFFERS, SHIM_ROW, WORD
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
    Tile,
    fail,
    wake,
)
from npuc.simulator.native.primitives import copy_bytes
from npuc.simulator.native.records import U32
from npuc.simulator.registers import (
    CHANNEL_PITCH,
    COLUMN_SHIFT,
    CORE_CONTROL,
    DESCRIPTOR_PITCH,
    ENABLE,
    LOCK_PITCH,
    RESET,
    ROW_SHIFT,
    TRANSLATED_OFFSET,
    Opcode,
)

_OFFSET_MASK = (1 << ROW_SHIFT) - 1
_ROW_MASK = (1 << COLUMN_SHIFT - ROW_SHIFT) - 1
_WHOLE_WORD = 0xFFFFFFFF
_CONTROLLER_ID = 0xFF00  # In a channel's control register.


def step_stream(machine: Machine) -> None:
    """Runs commands until a sync has to wait, or if the machine is not strict, just one."""
    while machine.position < machine.end:
        words = U32(machine.stream.address + machine.position)
        size = command_size(words, machine.end - machine.position)
        if size == 0:
            fail(machine, Fault.MALFORMED_COMMAND, 0, 0, 0)
            return
        opcode = words[0] & 0xFF
        if opcode == Opcode.BLOCK_WRITE:
            _write_block(machine, words[2], words.at(4), size // WORD - 4)
        elif opcode == Opcode.WRITE:
            _write_register(machine, words[2], words[4], _WHOLE_WORD)
        elif opcode == Opcode.MASKED_WRITE:
            _write_register(machine, words[2], words[4], words[5])
        elif opcode == Opcode.ADDRESS_PATCH:
            _patch(machine, words[6], words[8], words[10] | words[11] << 32)
        elif opcode == Opcode.LOAD_PDI:
            fail(machine, Fault.LOAD_CONFIGURATION, words[0] >> 16, size, 0)
        elif opcode == Opcode.SYNC and not _sync(machine, words[2], words[3]):
            return
        if machine.fault:
            return
        machine.position += size
        machine.idle_rounds = 0
        if not machine.strict:
            return


def command_size(words: U32, room: int) -> int:
    """The command's bytes, or 0 if it is unknown, cut short or gives a wrong size."""
    opcode = words[0] & 0xFF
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


def _tile_at(machine: Machine, column: int, row: int) -> Tile:
    if column >= machine.columns or row >= machine.rows:
        return Tile(0)
    return machine.tiles[column * machine.rows + row]


def _tile_of(machine: Machine, address: int) -> Tile:
    tile = _tile_at(machine, address >> COLUMN_SHIFT, address >> ROW_SHIFT & _ROW_MASK)
    if not tile or address % WORD:
        fail(machine, Fault.UNKNOWN_REGISTER, address, 0, 0)
        return Tile(0)
    return tile


def _index(offset: int, base: int, pitch: int, count: int) -> int:
    """Which of `count` registers or groups the offset falls in, or -1."""
    return (offset - base) // pitch if offset >= base and offset < base + pitch * count else -1


def _descriptor_to_change(machine: Machine, tile: Tile, offset: int) -> Descriptor:
    """Null if no descriptor lies at that offset."""
    layout = tile.layout
    number = _index(offset, layout.descriptors, DESCRIPTOR_PITCH, layout.descriptor_count)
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
    offset = address & _OFFSET_MASK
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
        _write_register(machine, address + i * WORD, values[i], _WHOLE_WORD)


def _write_memory(machine: Machine, tile: Tile, first: int, values: U32, count: int) -> None:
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
    offset = address & _OFFSET_MASK
    value &= mask
    receiver = _index(offset, layout.receivers, CHANNEL_PITCH, layout.channel_count)
    sender = _index(offset, layout.senders, CHANNEL_PITCH, layout.channel_count)
    lock = _index(offset, layout.locks, LOCK_PITCH, layout.lock_count)
    descriptor = _descriptor_to_change(machine, tile, offset)
    if receiver >= 0:
        _write_channel(tile.channels[receiver], address, value, mask)
    elif sender >= 0:
        _write_channel(tile.channels[layout.channel_count + sender], address, value, mask)
    elif descriptor:
        word = offset % DESCRIPTOR_PITCH // WORD
        descriptor.words[word] = descriptor.words[word] & ~mask | value
        forget(descriptor)
        if word == 1:
            descriptor.buffer = 0
    elif lock >= 0 and offset % LOCK_PITCH == 0:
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
        ids = 0x3F if channel.tile.layout.own_memory else 0xF
        push(channel, value & ids, (value >> 16 & 0xFF) + 1, value >> 31 != 0, machine.position)
        return
    channel.control = channel.control & ~mask | value
    if channel.control & ~(_CONTROLLER_ID | RESET):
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


def _patch(machine: Machine, address: int, buffer: int, offset: int) -> None:
    tile = _tile_of(machine, address)
    if not tile:
        return
    descriptor = _descriptor_to_change(machine, tile, address & _OFFSET_MASK)
    if buffer >= MAX_HOST_BUFFERS and offset >= TRANSLATED_OFFSET:
        offset -= TRANSLATED_OFFSET
    if tile.row != SHIM_ROW or not descriptor or address % DESCRIPTOR_PITCH != WORD:
        fail(machine, Fault.UNKNOWN_REGISTER, address, 0, 0)
    elif offset % WORD or offset < 0:
        fail(machine, Fault.MALFORMED_COMMAND, 0, 0, 0)
    elif buffer >= machine.buffer_count:
        fail(machine, Fault.MISSING_BUFFER, buffer, 0, 0)
    else:
        descriptor.buffer = buffer + 1
        descriptor.offset = offset


def _sync(machine: Machine, place: int, extent: int) -> bool:
    """Takes a token from one channel in each tile of a rectangle."""
    rows = extent >> 8 & 0xFF
    number = extent >> 24
    while machine.synced < rows * (extent >> 16 & 0xFF):
        column = (place >> 16 & 0xFF) + machine.synced // rows
        tile = _tile_at(machine, column, (place >> 8 & 0xFF) + machine.synced % rows)
        if not tile or number >= tile.layout.channel_count or place & 0xFF > 1:
            fail(machine, Fault.MALFORMED_COMMAND, 0, 0, 0)
            return False
        channel = tile.channels[(place & 1) * tile.layout.channel_count + number]
        if not acquire(machine, channel.tokens, -1):
            return False
        machine.synced += 1
    machine.synced = 0
    return True
