"""The encoder refuses what does not fit, and its positions lead to the words that they promise."""

import numpy as np
import pytest
from designs.configurations import every_field

from npuc.dialect.errors import NpuError
from npuc.dialect.target import NPU1, NPU2, Direction
from npuc.runtime.stream import encoder
from npuc.runtime.stream.commands import (
    Command,
    Dimension,
    LockUse,
    PatchAddress,
    PushTask,
    Sync,
    WriteDescriptor,
    WriteMemory,
)
from npuc.runtime.stream.encoder import encode, header

SHIM, MEMTILE = WriteDescriptor(0, 0, 0, 4), WriteDescriptor(0, 1, 0, 4)
TASK = PushTask(0, 0, Direction.MM2S, 0, 0)
STEP = Dimension(2, 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (SHIM._replace(column=4), "the column is 4"),
        (SHIM._replace(row=2), "the row is 2"),
        (SHIM._replace(id=16), "the descriptor is 16"),
        (MEMTILE._replace(id=48), "the descriptor is 48"),
        (SHIM._replace(length=0), "the length is 0"),
        (SHIM._replace(length=2**32), "the length is 4294967296"),
        (MEMTILE._replace(length=2**17), "the length is 131072"),
        (SHIM._replace(address=1), "a shim's address is 1"),
        (MEMTILE._replace(address=2**17), "the address is 131072"),
        (MEMTILE._replace(address=-1), "the address is -1"),
        (MEMTILE._replace(dimensions=(STEP,) * 4), "the number of dimensions is 4"),
        (SHIM._replace(dimensions=(Dimension(1024, 1), STEP)), "a size is 1024"),
        (SHIM._replace(dimensions=(Dimension(0, 1), STEP)), "a size is 0"),
        (SHIM._replace(dimensions=(Dimension(2, 0),)), "a stride is 0"),
        (SHIM._replace(dimensions=(Dimension(1, 0),)), "a stride is 0"),
        (SHIM._replace(dimensions=(Dimension(2, 2**20 + 1),)), "a stride is 1048577"),
        (MEMTILE._replace(dimensions=(Dimension(2, 2**17 + 1),)), "a stride is 131073"),
        (SHIM._replace(iteration=Dimension(65, 1)), "the iteration size is 65"),
        (MEMTILE._replace(iteration=Dimension(2, 2**17 + 1)), "a stride is 131073"),
        (SHIM._replace(next=16), "the next descriptor is 16"),
        (SHIM._replace(acquire=LockUse(16, 1)), "a lock is 16"),
        (MEMTILE._replace(release=LockUse(64, 1)), "a lock is 64"),
        (MEMTILE._replace(acquire=LockUse(0, 100)), "a lock's amount is 100"),
        (MEMTILE._replace(release=LockUse(0, 0)), "a lock's amount is 0"),
        (PatchAddress(0, 16, 0, 0), "the descriptor is 16"),
        (PatchAddress(0, 0, 5, 0), "the buffer is 5"),
        (PatchAddress(0, 0, 0, 2**32), "the offset is 4294967296"),
        (PatchAddress(0, 0, 0, 2), "the offset is 2 bytes but must be whole words"),
        (TASK._replace(channel=2), "the channel is 2"),
        (TASK._replace(id=16), "the descriptor is 16"),
        (TASK._replace(runs=257), "the number of runs is 257"),
        (TASK._replace(runs=0), "the number of runs is 0"),
        (TASK._replace(row=1, token=True), "only a shim's tokens"),
        (WriteMemory(0, 0, 0, bytes(4)), "the row is 0"),
        (WriteMemory(0, 1, 0, b""), "the size is 0"),
        (WriteMemory(0, 1, 0, bytes(6)), "the size is 6 bytes but must be whole words"),
        (WriteMemory(0, 1, 2, bytes(4)), "the address is 2 bytes but must be whole words"),
        (WriteMemory(0, 1, 2**19 - 4, bytes(8)), "the address is 524284"),
        (Sync(0, Direction.S2MM, 2), "the channel is 2"),
    ],
)
def test_a_field_that_does_not_fit_is_refused(command: Command, message: str) -> None:
    with pytest.raises(NpuError, match=message):
        encode([command], NPU1)


def test_the_outermost_size_has_no_field_to_overflow() -> None:
    tall, taller = (SHIM._replace(dimensions=(STEP, Dimension(n, 7))) for n in (2, 2000))
    assert np.array_equal(encode([tall], NPU2).words, encode([taller], NPU2).words)


def test_relocating_words_equals_encoding_again() -> None:
    def commands(buffer: int, offset: int, data: bytes) -> list[Command]:
        token = TASK._replace(token=True)
        return [token, PatchAddress(1, 2, buffer, offset), SHIM, WriteMemory(0, 1, 64, data)]

    encoded = encode(commands(0, 0, bytes(8)), NPU2)
    _, patch, _, memory = encoded.positions
    encoded.words[patch + encoder.PATCH_BUFFER_WORD] = 3
    encoded.words[patch + encoder.PATCH_OFFSET_WORD] = 4096
    encoded.words[memory + encoder.MEMORY_DATA_WORD + 1] = 7
    wanted = encode(commands(3, 4096, bytes([0, 0, 0, 0, 7, 0, 0, 0])), NPU2)
    assert np.array_equal(encoded.words, wanted.words)


def test_fragments_join_into_the_whole_stream() -> None:
    commands = every_field(NPU2)
    parts = [encode(part, NPU2) for part in (commands[:5], [], commands[5:])]
    words = np.concatenate([part.words for part in parts])
    joined = np.concatenate([header(NPU2, sum(part.count for part in parts), len(words)), words])
    assert joined.tobytes() == encoder.stream_bytes(commands, NPU2)


def test_a_stream_too_long_for_its_header_is_refused() -> None:
    with pytest.raises(NpuError, match="does not fit its size field"):
        header(NPU2, 1, 2**30)
