"""Streams, DDR, locks and the instruction stream in the timing model."""

from collections.abc import Callable
from dataclasses import replace

import pytest
from published.builder import building, holding
from published.products import Gemm, gemm
from published.transfers import PROBE_BYTES, probe
from simulator.handmade import MM2S, S2MM, acquire, packet, release

import npuc as npu
from npuc.dialect.aie import ops
from npuc.dialect.machines import (
    DDR_CHANNEL_SHARE,
    FLUSH_BANDWIDTH,
    MACHINES,
    NPU1_GENERATION,
    NPU2_GENERATION,
)
from npuc.dialect.target import NPU1, NPU2, Direction, Tile
from npuc.runtime.execution.simulation import Simulation
from npuc.runtime.stream import encoder
from npuc.runtime.stream.commands import WriteMemory
from npuc.simulator.design import Port
from npuc.simulator.errors import SimulatorFault
from npuc.simulator.timing import Step, Timing, TimingModel
from simulator import handmade

STRIX = MACHINES["strix"]


def probed(columns: int, reads: int) -> Step:
    text, stream, _ = probe(NPU2_GENERATION, columns, reads)
    (step,) = TimingModel(text).run(stream).steps
    assert step.ddr_bytes == columns * reads * PROBE_BYTES
    return step


def rate(step: Step) -> float:
    return step.ddr_bytes / step.seconds


def timing_of(design: handmade.Design) -> Timing:
    simulation = Simulation(str(design))
    with npu.profile(run=False) as profile:
        simulation(*map(simulation.zeros, range(2)))
    return profile.timing


def test_one_channel_is_bound_by_its_stream_and_many_share_ddr() -> None:
    one, all_ = probed(1, 1), probed(8, 2)
    assert (one.limit, all_.limit) == ("streams", "DDR")
    assert rate(one) == pytest.approx(NPU2_GENERATION.stream_bytes * STRIX.clock_hertz, rel=0.02)
    assert rate(all_) == pytest.approx(STRIX.ddr_bandwidth, rel=0.01)
    assert 1 <= all_.roofline_ratio < 1.01


@pytest.mark.parametrize(
    ("rows", "share"),
    [((256, 4096), DDR_CHANNEL_SHARE), ((256, 4096 + 256), 1), ((96, 4096 + 256), 0.75)],
    ids=["one memory channel", "all memory channels", "parts of lines"],
)
def test_ddr_bandwidth_depends_on_runs_and_strides(rows: tuple[int, int], share: float) -> None:
    with building(NPU2) as design:
        reads = [design.shim(column, Direction.MM2S) for column in range(8)]
        for read in reads:
            design.connect(read, design.endless(Tile(read.tile.column, 1), Direction.S2MM, 2**16))
            design.task(read, 0, 0, [(rows[0], 1), (512, rows[1])], (64, 0), token=True)
        design.wait(reads)
    (step,) = TimingModel(design.text).run(design.rebuilt.stream).steps
    assert rate(step) == pytest.approx(share * STRIX.ddr_bandwidth, rel=0.03)


def test_the_slowest_receiver_holds_a_broadcast_back() -> None:
    with building(NPU2) as design:
        rings = [design.ring(Tile(0, row), 1024) for row in (2, 3)]
        for ring, cycles in zip(rings, (100, 5000), strict=True):
            kernel = design.kernel(f"takes_{cycles}", cycles)
            with design.core(ring.tile), holding([ring]):
                ops.call(kernel, [])
        design.connect(read := design.shim(0, Direction.MM2S), *map(design.fill, rings))
        design.task(read, 0, 0, [(202 * 1024, 1)], token=True)
        design.wait([read])
    timing = TimingModel(design.text, design.kernel_cycles).run(design.rebuilt.stream)
    assert timing.steps[0].seconds == pytest.approx(200 * 5000 / STRIX.clock_hertz, rel=0.01)
    assert timing.busy[Tile(0, 2)] < 0.03 * timing.busy[Tile(0, 3)]


def test_a_second_result_buffer_hides_the_wait_for_the_first() -> None:
    spec = Gemm((1024, 256, 1024), (64, 64, 64), (2, 2), 128)
    seconds = []
    for buffers in (1, 2):
        text, stream, cycles = gemm(
            NPU1_GENERATION, replace(spec, c_buffers=buffers, task_per_row=True)
        )
        fast_ddr = replace(MACHINES["phoenix"], ddr_bandwidth=1e12, ddr_combined_bandwidth=1e12)
        seconds.append(TimingModel(text, cycles).run(stream, fast_ddr).steps[0].seconds)
    assert seconds[1] < 0.95 * seconds[0]


def test_commands_take_time_by_their_length() -> None:
    with building(NPU1) as design:
        design.tile(Tile(0, 1))
    stream = encoder.stream_bytes([WriteMemory(0, 1, 0, bytes(400))] * 10, NPU1)
    timing = TimingModel(design.text).run(stream)
    assert timing.steps[0].limit == "commands"
    expected = 10 * (NPU1_GENERATION.write_seconds + 99 * NPU1_GENERATION.word_seconds)
    phoenix, flush = MACHINES["phoenix"], len(stream) / FLUSH_BANDWIDTH
    assert timing.seconds == pytest.approx(expected + flush + phoenix.dispatch_seconds)
    fetch = len(stream) / phoenix.ddr_bandwidth
    assert timing.steps[0].busy["DDR"] == pytest.approx(fetch, rel=0.02)


def test_a_column_that_reads_and_writes_is_bound_by_its_port() -> None:
    text, stream, _ = probe(NPU2_GENERATION, 1, 1, 1)
    (step,) = TimingModel(text).run(stream).steps
    cycles = sum(PROBE_BYTES / each for each in NPU2_GENERATION.column_port_bytes)
    assert step.seconds == pytest.approx(cycles / STRIX.clock_hertz, rel=0.01)


@pytest.mark.parametrize("keep", [False, True])
def test_packets_take_turns_at_a_shared_receiver(keep: bool) -> None:
    design = handmade.Design(handmade.HOST, handmade.HOST)
    for number, place in enumerate([(0, 2), (0, 3)]):
        design.buffer(place, f"data{number}", handmade.WORDS)
        design.locks(place, **{f"go{number}": 1, f"gone{number}": 0})
        design.packet_flow(number, place, handmade.SHIM, keep)
        move = design.move(f"data{number}", 64, extra=packet(number))
        design.ring(place, MM2S, acquire(f"go{number}") + move + release(f"gone{number}"))
    design.wait(design.start(S2MM, design.move("arg1", 128 + 2 * keep)))
    (dispatch,) = timing_of(design).dispatches
    assert dispatch.steps[0].ddr_bytes == 4 * (128 + 2 * keep)
    word = 4 / NPU2_GENERATION.stream_bytes / STRIX.clock_hertz
    shim = Port(Tile(0, 0), Direction.S2MM, 0)
    assert dispatch.busy[shim] == pytest.approx(128 * word, rel=1e-3)


def test_a_route_holds_a_few_words_for_a_receiver_that_starts_later() -> None:
    def sending(words: int) -> handmade.Design:
        design = handmade.Design(handmade.HOST, handmade.HOST)
        design.flow(handmade.SHIM, (1, 0))
        design.wait(design.start(MM2S, design.move("arg0", words), token=True))
        design.wait(design.start(S2MM, design.move("arg1", words), place=(1, 0)))
        return design

    assert [step.ddr_bytes for step in timing_of(sending(8)).steps] == [32, 32]
    with pytest.raises(SimulatorFault, match="deadlock"):
        timing_of(sending(200))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stream: stream[:-4], "malformed stream"),
        (lambda stream: stream[:16] + b"\x55" + stream[17:], "opcode 85"),
        (lambda stream: stream[:27] + b"\x7f" + stream[28:], "cannot run"),
        (lambda stream: stream[:60] + bytes(4) + stream[64:], "invalid descriptor"),
    ],
)
def test_a_damaged_stream_is_refused(damage: Callable[[bytes], bytes], message: str) -> None:
    text, stream, _ = probe(NPU2_GENERATION, 1, 1)
    with pytest.raises(SimulatorFault, match=message):
        TimingModel(text).run(damage(stream))


def test_a_machine_must_exist_fit_the_target_and_make_sense() -> None:
    text, stream, _ = probe(NPU2_GENERATION, 1, 1)
    for machine, message in (
        ("strux", "unknown machine 'strux'"),
        ("phoenix", "phoenix has an npu1"),
        (replace(STRIX, ddr_bandwidth=0), "absurd"),
    ):
        with pytest.raises(npu.NpuError, match=message):
            TimingModel(text).run(stream, machine)
