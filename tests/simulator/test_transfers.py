"""Descriptors, routes and host memory."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuc.dialect.dtypes import Array
from npuc.dialect.errors import NpuError
from npuc.dialect.target import CORE as CORE_KIND
from npuc.dialect.target import MEMTILE as MEMTILE_KIND
from npuc.dialect.target import NPU1, WORD, Direction, Tile
from npuc.simulator.array import Array as SimulatedArray
from npuc.simulator.design import Descriptor, Port
from npuc.simulator.engine.state import POISON
from npuc.simulator.errors import SimulatorFault
from npuc.simulator.foreign.records import Records, descriptor_address
from npuc.simulator.host import HostBuffer
from npuc.simulator.registers import pack_descriptor, unpack_descriptor
from simulator.handmade import (
    ADD_ONE,
    CORE,
    HOST,
    MEMTILE,
    MM2S,
    S2MM,
    SHIM,
    WORDS,
    Design,
    acquire,
    forever,
    packet,
    release,
    through_memtile,
)
from simulator.running import run


def order(descriptor: Descriptor, runs: int) -> list[int]:
    """The words of a task, as the documentation defines them."""
    places = []
    for number in range(runs):
        start = number % descriptor.iteration[0] * descriptor.iteration[1]
        for position in range(descriptor.length):
            place = start
            for wrap, stride in descriptor.dimensions:
                position, step = divmod(position, wrap) if wrap else (0, position)
                place += step * stride
            places.append(place)
    return places


@st.composite
def descriptors(draw: st.DrawFn) -> Descriptor:
    strides = st.sampled_from([1, 2, 4, 5, 16, 40, 300])
    inner = draw(
        st.lists(st.tuples(st.sampled_from([1, 2, 3, 4, 8, 16, 32, 33]), strides), max_size=2)
    )
    return Descriptor(
        length=draw(st.integers(1, 80) | st.integers(2040, 2200)),
        dimensions=(*inner, (0, draw(strides))),
        iteration=(draw(st.integers(1, 3)), draw(strides)),
    )


LOOPBACK = Design(HOST, device=5)
LOOPBACK.flow(SHIM, SHIM)
ARRAY = SimulatedArray()


def loop_back(tasks: list[tuple[Descriptor, int]], buffers: list[HostBuffer]) -> None:
    records, shim = Records(), Tile(*SHIM)
    for number, (descriptor, runs) in enumerate(tasks):
        address = descriptor_address(shim, number)
        records.write_block(address, pack_descriptor(descriptor, shim.kind))
        records.patch(address + WORD, number, 0)
        records.push(Port(shim, Direction(1 - number), 0), number, runs, token=number == 1)
    records.sync(Port(shim, Direction.S2MM, 0))
    ARRAY.run(str(LOOPBACK), records.finish(NPU1, 1), buffers)


def words_of(buffer: HostBuffer) -> Array:
    return buffer.read(0, buffer.size).view(np.uint32)


@settings(max_examples=120)
@given(descriptors(), st.integers(1, 4), st.booleans(), st.integers(0, 70))
def test_any_descriptor_moves_its_words_and_their_shadow(
    descriptor: Descriptor, runs: int, gathers: bool, hole: int
) -> None:
    places = order(descriptor, runs)
    sizes = [max(places) + 1, len(places)]
    tasks = [(descriptor, runs), (Descriptor(len(places)), 1)]
    if not gathers:
        sizes, tasks = sizes[::-1], tasks[::-1]
    source, target = (HostBuffer(WORD * size) for size in sizes)
    source.write(0, np.arange(sizes[0], dtype=np.uint32).view(np.uint8))
    if hole < sizes[0]:
        source.forget(WORD * hole, WORD)
    expected = np.full(sizes[1], POISON, np.uint32)
    if gathers:
        expected[:] = words_of(source)[places]
    else:
        expected[places] = words_of(source)
    loop_back(tasks, [source, target])
    assert np.array_equal(words_of(target), expected)
    marks = target.unwritten(0, target.size)
    assert np.array_equal(
        np.zeros(sizes[1]) if marks is None else marks[::WORD], expected == POISON
    )

    buffers = [source, target]
    buffers[not gathers] = HostBuffer(WORD * max(places))  # One word short.
    with pytest.raises(SimulatorFault, match="out of bounds"):
        loop_back(tasks, buffers)


TWO_LOOPS = Design(HOST, device=6)
for column in (0, 1):
    TWO_LOOPS.flow((column, 0), (column, 0))


@settings(max_examples=200)
@given(descriptors(), descriptors(), st.integers(0, 40))
def test_two_writers_race_exactly_if_they_share_a_word(
    a: Descriptor, b: Descriptor, shift: int
) -> None:
    places = [set(order(a, 1)), {place + shift for place in order(b, 1)}]
    source, target = HostBuffer(WORD * 2200), HostBuffer(WORD * (max(map(max, places)) + 1))
    records = Records()
    for column, (descriptor, start) in enumerate(((a, 0), (b, shift))):
        shim = Tile(column, 0)
        for number, (each, offset) in enumerate(
            ((Descriptor(descriptor.length), 0), (descriptor, start))
        ):
            records.write_block(descriptor_address(shim, number), pack_descriptor(each, shim.kind))
            records.patch(descriptor_address(shim, number) + WORD, number, WORD * offset)
            records.push(Port(shim, Direction(1 - number), 0), number, 1, token=number == 1)
    records.sync(Port(Tile(0, 0), Direction.S2MM, 0), columns=2)
    with pytest.raises(SimulatorFault, match="race") if places[0] & places[1] else nullcontext():
        ARRAY.run(str(TWO_LOOPS), records.finish(NPU1, 2), [source, target])


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 150), st.integers(0, 150)), max_size=6))
def test_host_bytes_are_unwritten_only_if_their_whole_word_is(
    steps: list[tuple[bool, int, int]],
) -> None:
    buffer, known = HostBuffer(300), np.zeros(300, bool)
    for writes, offset, size in steps:
        if writes:
            buffer.write(offset, np.full(size, 7, np.uint8))
        else:
            buffer.forget(offset, size)
        known[offset : offset + size] = writes
    marks = buffer.unwritten(1, 299)
    assert (buffer.read(0, 300)[known] == 7).all()
    assert marks is None or not (marks & known[1:]).any()
    if not any(writes for writes, _, _ in steps):
        assert marks is not None and marks.all()
        assert np.isnan(buffer.read(0, 300).view(np.float16)).all()


def test_a_buffer_of_4_gib_is_usable_at_its_far_end() -> None:
    buffer = HostBuffer(2**32)
    buffer.write(2**32 - 8, np.arange(8, dtype=np.uint8))
    assert buffer.read(2**32 - 8, 8).tolist() == list(range(8))
    with pytest.raises(NpuError, match="do not fit"):
        buffer.read(2**32 - 4, 8)
    with pytest.raises(NpuError, match="at most"):
        HostBuffer(2**32 + 1)


def test_descriptors_survive_their_registers() -> None:
    descriptor = Descriptor(
        96, 131072, ((4, 1), (3, 8), (2, 64), (0, 9)), (5, 7), 2, 30, (65, -3), (64, 2), (9, 1),
        ((1, 2), (3, 0), (0, 4)),
    )  # fmt: skip
    assert unpack_descriptor(pack_descriptor(descriptor, MEMTILE_KIND), MEMTILE_KIND) == descriptor
    with pytest.raises(ValueError, match="256 does not fit a core's field wrap0"):
        pack_descriptor(Descriptor(512, dimensions=((256, 1), (0, 300))), CORE_KIND)


def test_four_dimensions_in_a_memtile() -> None:
    sizes, strides = (2, 4, 4, 2), (1, 16, 2, 8)
    design = through_memtile(send={"sizes": sizes, "strides": strides})
    design.exchange(64, 64)
    expected = [np.dot(index, strides) for index in np.ndindex(sizes)]
    assert run(design)[: math.prod(sizes)].tolist() == expected


def test_padding() -> None:
    design = Design(HOST, HOST)
    design.buffer(MEMTILE, "stage", WORDS)
    design.locks(MEMTILE, free=1, full=0)
    design.flow(SHIM, MEMTILE)
    design.flow(MEMTILE, SHIM)
    pads = ", ".join(
        f"<const_pad_before = {b}, const_pad_after = {a}>" for b, a in ((1, 2), (3, 1))
    )
    padded = design.move(
        "stage",
        96,
        extra=f"pad_dimensions = #aie<bd_pad_layout_array[{pads}]>",
        sizes=(5, 8),
        strides=(8, 1),
    )
    design.ring(MEMTILE, S2MM, acquire("free") + design.move("stage", 40) + release("full"))
    design.ring(
        MEMTILE, MM2S, acquire("full") + padded + release("free"), extra=", pad_value = 9 : i32"
    )
    design.exchange(40, 96)
    expected = np.pad(np.arange(40).reshape(5, 8), ((1, 2), (3, 1)), constant_values=9)
    assert np.array_equal(run(design)[:96], expected.ravel())


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
def test_packets_fan_out_by_id_and_merge_whole(seed: int | None) -> None:
    design = Design(HOST, HOST)
    for number in (1, 2):
        tile, name = (0, 1 + number), f"part{number}"
        design.buffer(tile, name, WORDS)
        design.locks(tile, **{f"free{number}": 1, f"full{number}": 0})
        design.packet_flow(number, SHIM, tile)
        design.packet_flow(4 + number, tile, SHIM, keep=True)
        taken, given_ = (acquire(f"free{number}"), release(f"full{number}"))
        design.ring(tile, S2MM, taken + design.move(name, 64) + given_)
        back = design.move(name, 64, extra=packet(4 + number))
        design.ring(tile, MM2S, acquire(f"full{number}") + back + release(f"free{number}"))
    design.start(MM2S, *(design.move("arg0", 64, 64 * n, packet(n)) for n in (1, 2)))
    design.wait(design.start(S2MM, design.move("arg1", 130)))
    packets = {int(row[0]) & 31: row for row in run(design, seed)[:130].reshape(2, 65)}
    for number in (1, 2):
        header, *payload = packets[4 + number].view(np.uint32).tolist()
        assert payload == list(range(64 * number, 64 * number + 64))
        assert header >> 16 & 31 == 1 + number and header.bit_count() % 2 == 1


def test_a_packet_that_no_flow_carries() -> None:
    design = Design(HOST, HOST)
    design.packet_flow(1, SHIM, SHIM)
    design.start(MM2S, design.move("arg0", 8, extra=packet(2)))
    with pytest.raises(SimulatorFault, match="sends packet 2, which no flow carries"):
        run(design)


@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize("second", [(0, 3), (1, 2)], ids=["north", "east"])
def test_a_core_works_in_its_neighbours_memory(second: tuple[int, int], seed: int | None) -> None:
    design = Design(HOST, HOST)
    for tile, name in ((CORE, "src"), (CORE, "mid"), (second, "dst")):
        design.buffer(tile, name, WORDS)
        design.locks(tile, **{f"{name}_free": 1, f"{name}_full": 0})
    design.flow(SHIM, CORE)
    design.flow(second, SHIM)
    design.ring(CORE, S2MM, acquire("src_free") + design.move("src", 64) + release("src_full"))
    design.ring(second, MM2S, acquire("dst_full") + design.move("dst", 64) + release("dst_free"))
    design.functions(ADD_ONE)
    for tile, a, b in ((CORE, "src", "mid"), (second, "mid", "dst")):
        work = acquire(f"{a}_full") + acquire(f"{b}_free") + design.call("work", a, b)
        design.core(tile, forever(work, release(f"{a}_free"), release(f"{b}_full")))
    design.exchange(256, 256)
    assert np.array_equal(run(design, seed), np.arange(256) + 2)


def test_a_memtile_sends_from_its_neighbours_memory() -> None:
    design, east = Design(HOST, HOST), (1, 1)
    design.buffer(east, "stage", WORDS)
    design.locks(east, free=1, full=0)
    design.flow(SHIM, east)
    design.flow(MEMTILE, SHIM)
    design.ring(east, S2MM, acquire("free") + design.move("stage", 64) + release("full"))
    design.ring(MEMTILE, MM2S, acquire("full") + design.move("stage", 64) + release("free"))
    design.exchange(256, 256)
    assert np.array_equal(run(design), np.arange(256))


def test_a_route_holds_a_few_words_but_not_many() -> None:
    def send_before_receiving(words: int) -> Design:
        design = Design(HOST, HOST)
        design.flow(SHIM, SHIM)
        design.wait(design.start(MM2S, design.move("arg0", words), token=True))
        design.wait(design.start(S2MM, design.move("arg1", words)))
        return design

    assert run(send_before_receiving(16))[:16].tolist() == list(range(16))
    with pytest.raises(SimulatorFault, match="deadlock"):
        run(send_before_receiving(100))


def test_a_reset_drops_a_channels_tasks() -> None:
    design = Design(HOST, HOST)
    design.flow(SHIM, SHIM)
    design.start(S2MM, design.move("arg1", 64, 128))
    design.then("dma_channel_reset", design.tile(SHIM), "channel = 0 : i32, direction = 0 : i32")
    design.exchange(64, 64)
    assert run(design).tolist() == [*range(64), *[0] * 192]
