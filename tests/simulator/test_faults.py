"""Designs that mlir-aie accepts and that hardware would answer with a hang or with wrong data."""

import signal
import threading
from collections.abc import Callable

import numpy as np
import pytest

from npuc.dialect.dtypes import Array
from npuc.dialect.target import NPU2
from npuc.runtime.device import Configuration
from npuc.runtime.devices import SimDevice
from npuc.runtime.execution.simulation import Simulation
from npuc.simulator import array as array_module
from npuc.simulator import stream
from npuc.simulator.errors import DesignError, SimulatorFault
from simulator.handmade import (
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
    loop,
    one_core,
    release,
    through_memtile,
)
from simulator.running import SEEDS, arrays, fault_of, run

NORTH = (0, 3)


def accessing(operation: str, index: int) -> str:
    return f"""func.func @work(%in: {WORDS}, %out: {WORDS}) {{
      %at = arith.constant {index} : index
      %x = {operation}
      return
    }}"""


def test_the_design_that_the_others_break_is_right() -> None:
    design = one_core()
    design.exchange(256, 256)
    for seed in SEEDS:
        x, y = arrays()
        Simulation(str(design), seed=seed)(x, y)
        assert np.array_equal(y, x + 1)


def test_two_cores_that_wait_for_each_other() -> None:
    design = one_core(first=acquire("mine") + release("theirs"))
    design.locks(CORE, mine=0)
    design.locks(NORTH, theirs=0)
    design.core(NORTH, acquire("theirs"), release("mine"))
    design.exchange(64, 64)
    fault_of(
        design,
        "deadlock",
        "(mine) of core (0, 2) to reach 1; it holds 0, and core (0, 3) would release it",
        "(theirs) of core (0, 3) to reach 1; it holds 0, and core (0, 2) would release it",
    )


def test_a_consumer_that_never_releases_its_buffer() -> None:
    design = one_core(omit="src_free")
    design.exchange(256, 256)
    fault = fault_of(design, "deadlock", "(src_free) of core (0, 2)", "nothing else releases it")
    instructions = Simulation(str(design)).instructions()
    assert isinstance(next(stream.decode(instructions, fault.stream_offset or 0)), stream.Sync)


def test_too_few_words_name_who_starves() -> None:
    design = one_core()
    design.exchange(250, 256)
    fault_of(
        design,
        "deadlock",
        "core (0, 2) S2MM 0 (descriptor 0, static) starves: it lacks 6 of its 64 words",
        "shim (0, 0) MM2S 0 has finished all its tasks",
    )


@pytest.mark.parametrize(
    ("sent", "left"),
    [(70, "S2MM 0 (descriptor 0, static) starves: it lacks 58"), (128, "core (0, 2) MM2S 0")],
)
def test_too_many_words_are_left_in_flight(sent: int, left: str) -> None:
    design = one_core()
    design.exchange(sent, 64)
    fault_of(design, "data left in flight", left)


def test_a_result_that_no_sync_waits_for() -> None:
    design = one_core()
    design.start(MM2S, design.move("arg0", 64))
    design.start(S2MM, design.move("arg1", 64), token=False)
    fault_of(design, "data left in flight", "no sync waits for shim (0, 0) S2MM 0")


def test_a_channel_without_a_flow() -> None:
    design = one_core()
    design.wait(design.start(S2MM, design.move("arg1", 64), channel=1))
    fault_of(design, "deadlock", "shim (0, 0) S2MM 1", "no flow")


@pytest.mark.parametrize(
    ("omit", "phrases"),
    [
        ("src_full", ("buffer src", "core (0, 2) reads it", "core (0, 2) S2MM 0 writes it")),
        ("dst_free", ("buffer dst", "core (0, 2) writes it", "core (0, 2) MM2S 0 reads it")),
    ],
)
def test_a_core_that_skips_a_lock_races(omit: str, phrases: tuple[str, ...]) -> None:
    design = one_core(omit=omit)
    design.exchange(256, 256)
    fault_of(design, "race", *phrases)


def test_two_cores_race_in_shared_memory() -> None:
    design = one_core()
    design.buffer(NORTH, "own", WORDS)
    design.core(NORTH, design.call("work", "dst", "own"))
    design.exchange(64, 64)
    fault_of(design, "race", "buffer dst", "core (0, 2) writes it", "core (0, 3) reads it")


def broadcasting(*north: str) -> Design:
    """A second core gets the same words as the first, and runs `north` for each chunk."""
    design = one_core()
    for name in ("copy", "own"):
        design.buffer(NORTH, name, WORDS)
    design.locks(NORTH, free=1, full=0)
    design.flow(SHIM, NORTH)
    design.ring(NORTH, S2MM, acquire("free") + design.move("copy", 64) + release("full"))
    steps = {
        "take": acquire("full"),
        "use": design.call("work", "copy", "own"),
        "give": release("free"),
    }
    design.core(NORTH, forever(*(steps[name] for name in north)))
    design.exchange(256, 256)
    return design


def test_each_receiver_of_a_broadcast_is_checked() -> None:
    for seed in SEEDS:
        assert np.array_equal(run(broadcasting("take", "use", "give"), seed), np.arange(256) + 1)
    fault_of(broadcasting("take", "give", "use"), "race", "buffer copy", "core (0, 3) reads it")
    fault_of(broadcasting("take", "use"), "deadlock", "to send, and waits for core (0, 3) S2MM 0")


def test_a_ring_with_too_much_room_races_in_the_memtile() -> None:
    design = through_memtile(free=2)
    design.exchange(256, 256)
    fault_of(design, "race", "buffer stage", "S2MM 0 writes it", "MM2S 0 reads it")


def two_columns(second: Callable[[Design], None]) -> Design:
    """Two shims that each loop data back to the host. The first writes even rows of 8 words."""
    design = Design(HOST, HOST)
    for column in (0, 1):
        design.flow((column, 0), (column, 0))
    design.start(MM2S, design.move("arg0", 128))
    first = design.start(S2MM, design.move("arg1", 128, sizes=(16, 8), strides=(16, 1)))
    second(design)
    design.wait(first)
    return design


def rows_from(source: str, start: int) -> Callable[[Design], None]:
    def second(design: Design) -> None:
        rows = {"sizes": (15, 8), "strides": (16, 1)}
        design.start(MM2S, design.move(source, 120, 8 * (source == "arg0"), **rows), place=(1, 0))
        design.wait(design.start(S2MM, design.move("arg1", 120, start, **rows), place=(1, 0)))

    return second


def test_shims_may_write_interleaved_rows() -> None:
    x, y = arrays()
    Simulation(str(two_columns(rows_from("arg0", 8))))(x, y)
    assert np.array_equal(y.reshape(16, 16)[:, :8].ravel(), x[:128])
    assert np.array_equal(y.reshape(16, 16)[:15, 8:], x.reshape(16, 16)[:15, 8:])


def test_shims_that_write_one_word_in_common_race() -> None:
    phrases = ("of argument 1", "shim (0, 0) S2MM 0 writes it", "shim (1, 0) S2MM 0 writes it")
    fault_of(two_columns(rows_from("arg0", 9)), "race", *phrases)


def test_reading_a_result_before_its_sync_races() -> None:
    phrases = ("shim (0, 0) S2MM 0 writes it", "shim (1, 0) MM2S 0 reads it")
    fault_of(two_columns(rows_from("arg1", 8)), "race", *phrases)


def test_work_in_place_is_no_race() -> None:
    design = one_core()
    design.start(MM2S, design.move("arg0", 256))
    design.wait(design.start(S2MM, design.move("arg0", 256)))
    for seed in SEEDS:
        x, y = arrays()
        Simulation(str(design), seed=seed)(x, y)
        assert np.array_equal(x, np.arange(1, 257))


def pushing(tasks: int) -> Design:
    design = one_core(hosts=(HOST, HOST))
    for _ in range(tasks):
        design.start(MM2S, design.move("arg0", 64))
    design.wait(design.start(S2MM, design.move("arg1", 64), repeats=tasks - 1))
    return design


def test_a_fifth_task_overflows_the_queue() -> None:
    Simulation(str(pushing(4)))(*arrays())
    fault = fault_of(pushing(5), "queue overflow", "shim (0, 0) MM2S 0", "from descriptor 0")
    command = next(
        stream.decode(Simulation(str(pushing(5))).instructions(), fault.stream_offset or 0)
    )
    assert isinstance(command, stream.Push) and command.descriptor == 4


def test_a_lenient_run_lets_the_queue_drain_between_commands() -> None:
    x, y = arrays()
    design = one_core()
    result = design.start(S2MM, design.move("arg1", 64), repeats=7)
    for _ in range(8):
        design.start(MM2S, design.move("arg0", 64))
    design.wait(result)
    Simulation(str(design), strict=False)(x, y)
    assert np.array_equal(y[:64], x[:64] + 1)


def test_a_descriptor_rewritten_while_queued() -> None:
    design = one_core()
    design.then("dma_free_task", design.start(MM2S, design.move("arg0", 64)))
    design.exchange(64, 128)
    fault_of(
        design,
        "descriptor rewritten in flight",
        "writes descriptor 0 of shim (0, 0)",
        "(pushed at stream byte 112) on shim (0, 0) MM2S 0",
    )


def test_a_descriptor_rewritten_after_an_unrelated_sync() -> None:
    """The first task may well have ended by then, but nothing says so."""
    design = Design(HOST, HOST)
    design.flow(SHIM, SHIM)
    design.flow((1, 0), (1, 0))
    early = design.start(MM2S, design.move("arg0", 8), place=(1, 0))
    design.start(S2MM, design.move("arg1", 16, 128), place=(1, 0))
    design.exchange(64, 64)
    design.then("dma_free_task", early)
    design.start(MM2S, design.move("arg0", 8), place=(1, 0))
    fault_of(design, "descriptor rewritten in flight", "descriptor 0 of shim (1, 0)")


@pytest.mark.parametrize(
    ("offset", "shape", "end"),
    [(200, {}, 1056), (0, {"sizes": (8, 8), "strides": (36, 1)}, 1040)],
)
def test_a_transfer_past_a_host_buffer(
    offset: int, shape: dict[str, tuple[int, ...]], end: int
) -> None:
    design = one_core()
    design.start(MM2S, design.move("arg0", 64))
    design.wait(design.start(S2MM, design.move("arg1", 64, offset, **shape)))
    fault_of(
        design, "out of bounds", f"offset {4 * offset} up to {end} of argument 1, which has 1024"
    )


def test_a_lock_released_past_63() -> None:
    design = one_core(first=loop(64, release("spare")))
    design.locks(CORE, spare=0)
    design.exchange(64, 64)
    fault_of(design, "lock overflow", "core (0, 2)", "(spare)", "to 64")


def test_a_wide_load_needs_64_bytes_on_npu2_and_32_on_npu1() -> None:
    work = accessing(f"vector.load %in[%at] : {WORDS}, vector<16xi32>", 8)
    design = one_core(work)
    design.exchange(64, 64)
    fault_of(design, "misaligned access", "core (0, 2)", "reads 64 bytes", "byte 32 of buffer src")
    design.device = 4
    fault_of(design, "unwritten memory in a result", "256 bytes of argument 1")


@pytest.mark.parametrize("index", [-1, 64])
def test_a_load_outside_its_buffer(index: int) -> None:
    design = one_core(accessing(f"memref.load %in[%at] : {WORDS}", index))
    design.exchange(64, 64)
    fault_of(design, "out of bounds", "memref.load", "in work", f"{1024 + 4 * index:#x}")


def test_an_alloca_larger_than_the_stack() -> None:
    design = one_core(accessing("memref.alloca() : memref<4096xi32>", 0))
    design.exchange(64, 64)
    fault_of(design, "stack overflow", "16384 bytes of a stack of 1024")


def test_a_division_by_zero() -> None:
    design = one_core(accessing("arith.divui %at, %at : index", 0))
    design.exchange(64, 64)
    fault_of(design, "invalid division", "arith.divui")


def test_a_run_time_task_on_the_wrong_half_of_a_memtile() -> None:
    design = Design(HOST, HOST)
    design.buffer(MEMTILE, "stage", WORDS)
    design.flow(MEMTILE, SHIM, out=1)
    design.start(MM2S, design.move("stage", 64), place=MEMTILE, channel=1)
    design.wait(design.start(S2MM, design.move("arg1", 64)))
    fault_of(design, "invalid descriptor", "memtile (0, 1) MM2S 1", "parity")


def test_a_static_descriptor_past_its_buffer() -> None:
    design = through_memtile(send={"sizes": (8, 8), "strides": (9, 1)})
    with pytest.raises(DesignError, match="reaches byte 284 of buffer stage in memtile"):
        Simulation(str(design))


def run_on(device: SimDevice, design: Design) -> Array:
    buffers = [device.allocate(1024) for _ in range(2)]
    buffers[0].write(0, arrays()[0].view(np.uint8))
    instructions = Simulation(str(design)).instructions()
    device.run(Configuration(NPU2, str(design), ()), instructions, buffers)
    return buffers[1].read(0, 1024).view(np.int32)


def working() -> Design:
    design = one_core()
    design.exchange(256, 256)
    return design


def test_a_failed_run_leaves_the_next_one_working() -> None:
    design, device = working(), SimDevice()
    good = Simulation(str(design)).instructions()
    starved = one_core()
    starved.exchange(100, 256)
    configuration = Configuration(NPU2, str(design), ())
    x, y = (device.allocate(1024) for _ in range(2))
    x.write(0, arrays()[0].view(np.uint8))
    for bad in (
        Simulation(str(starved)).instructions(),
        good[:-4],
        good[:12] + b"\x14\0\0\0\x55\0\0\0",
    ):
        with pytest.raises(SimulatorFault):
            device.run(configuration, bad, [x, y])
        y.forget(0, 1024)
        device.run(configuration, good, [x, y])
        assert np.array_equal(y.read(0, 1024).view(np.int32), np.arange(1, 257))


def test_a_token_that_nobody_takes_is_a_fault_of_our_own_streams() -> None:
    design = one_core()
    design.start(MM2S, design.move("arg0", 256), token=True)
    design.wait(design.start(S2MM, design.move("arg1", 256)))
    with pytest.raises(SimulatorFault, match=r"no sync takes the token of shim \(0, 0\) MM2S 0"):
        run_on(SimDevice(), design)
    with pytest.warns(RuntimeWarning, match="no sync takes the token"):
        Simulation(str(design))(*arrays())


def test_races_are_still_found_after_the_clocks_restart(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(array_module, "_MAX_EPOCH", 0)
    simulation, (x, y) = Simulation(str(working())), arrays()
    for _ in range(3):
        simulation(x, y)
        assert np.array_equal(y, x + 1)
    overlapping = one_core()
    overlapping.start(MM2S, overlapping.move("arg0", 128))
    overlapping.wait(overlapping.start(S2MM, overlapping.move("arg0", 128, 64)))
    with pytest.raises(SimulatorFault, match="race"):
        simulation(x, y, instructions=Simulation(str(overlapping)).instructions())


def test_a_core_that_spins_for_ever_neither_hangs_nor_hides_a_deadlock() -> None:
    design = working()
    design.core(NORTH, forever())
    assert np.array_equal(run_on(SimDevice(), design), np.arange(1, 257))
    design = one_core(first=forever())
    design.exchange(64, 64)
    with pytest.raises(SimulatorFault, match=r"core \(0, 2\) loops without end"):
        Simulation(str(design))(*arrays())


ENDLESS = f"""func.func @work(%in: {WORDS}, %out: {WORDS}) {{
  %true = arith.constant true
  scf.while : () -> () {{ scf.condition(%true) }} do {{ scf.yield }}
  return
}}
func.func private @started()"""


def test_ctrl_c_stops_a_core_that_never_returns() -> None:
    design = one_core(ENDLESS)
    design.core(NORTH, design.call("started"))
    design.exchange(64, 64)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    simulation = Simulation(str(design), kernels={"started": timer.start})
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            simulation(*arrays())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert np.float32(1e-38) / 4 > 0  # The host has its subnormals back.


def test_threads_share_one_device() -> None:
    device, results = SimDevice(), {}
    designs = [working(), through_memtile()]
    designs[1].exchange(256, 256)

    def work(number: int) -> None:
        results[number] = [run_on(device, designs[number % 2]) for _ in range(3)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(4):
        assert all(np.array_equal(y, np.arange(256) + 1 - number % 2) for y in results[number])
