"""Corners of MLIR's meaning that npuc's own designs do not reach."""

import numpy as np
import pytest

import npuc as npu
from npuc.simulator.errors import SimulatorFault
from npuc.simulator.timing import Timing, TimingModel, write_trace
from simulator.handmade import (
    CORE,
    HOST,
    MM2S,
    S2MM,
    WORDS,
    Design,
    acquire,
    constant,
    forever,
    fresh,
    one_core,
    release,
)


def run(design, **options):
    x, y = np.arange(256, dtype=np.int32) + 100, np.zeros(256, np.int32)
    npu.Simulation(str(design), **options)(x, y)
    return y


def exchanging(*code, **options):
    design = one_core(*code, **options)
    design.exchange(64, 64)
    return design


@pytest.mark.parametrize("seconds", [(1, 5), (5, 1)])
def test_cores_that_differ_only_in_an_index_read_their_own(seconds):
    design, tasks = Design(HOST, HOST), []
    for c, second in enumerate(seconds):
        core, shim, source, target = (c, 2), (c, 0), f"s{c}", f"o{c}"
        design.buffer(core, source, WORDS)
        design.buffer(core, target, "memref<1xi32>")
        design.locks(core, **{f"a{c}": 1, f"b{c}": 0, f"c{c}": 1, f"d{c}": 0})
        design.flow(shim, core)
        design.flow(core, shim)
        design.ring(core, S2MM, acquire(f"a{c}") + design.move(source, 64) + release(f"b{c}"))
        design.ring(core, MM2S, acquire(f"d{c}") + design.move(target, 1) + release(f"c{c}"))
        (zero, first_line), (other, second_line) = constant(0, "index"), constant(second, "index")
        x, y, total = fresh(), fresh(), fresh()
        body = f"""{first_line}{second_line}
            {x} = "memref.load"(%{source}, {zero}) : ({WORDS}, index) -> i32
            {y} = "memref.load"(%{source}, {other}) : ({WORDS}, index) -> i32
            {total} = "arith.addi"({x}, {y}) : (i32, i32) -> i32
            "memref.store"({total}, %{target}, {zero}) : (i32, memref<1xi32>, index) -> ()
        """
        locked = acquire(f"b{c}"), acquire(f"c{c}"), body, release(f"a{c}"), release(f"d{c}")
        design.core(core, forever(*locked))
        design.start(MM2S, design.move("arg0", 64), place=shim)
        tasks.append(design.start(S2MM, design.move("arg1", 1, c), place=shim))
    for task in tasks:
        design.wait(task)
    assert run(design)[:2].tolist() == [200 + second for second in seconds]


def test_a_cast_counts_from_the_start_of_a_view():
    code = f"""func.func @work(%in: memref<256xi8>, %out: {WORDS}) {{
        %c0 = arith.constant 0 : index
        %c64 = arith.constant 64 : index
        %v = memref.view %in[%c64][] : memref<256xi8> to memref<16xi32>
        %r = memref.reinterpret_cast %v to offset: [0], sizes: [4, 4], strides: [4, 1]
            : memref<16xi32> to memref<4x4xi32>
        %x = memref.load %r[%c0, %c0] : memref<4x4xi32>
        %b = vector.broadcast %x : i32 to vector<64xi32>
        vector.store %b, %out[%c0] : {WORDS}, vector<64xi32>
        return }}"""
    assert run(exchanging(code, types=("memref<256xi8>", WORDS)))[0] == 116


def test_words_between_those_that_a_stand_in_changes_stay_unwritten():
    def work(source, target):
        target[0], target[63] = 1, 2

    with pytest.raises(SimulatorFault, match="248 bytes of argument 1"):
        run(exchanging(f"func.func private @work({WORDS}, {WORDS})"), kernels={"work": work})


def test_a_false_assumption_is_named():
    code = f"""func.func private @llvm.assume(i1)
        func.func @work(%in: {WORDS}, %out: {WORDS}) {{
        %f = arith.constant false
        func.call @llvm.assume(%f) : (i1) -> ()
        return }}"""
    with pytest.raises(SimulatorFault, match="finds its condition false"):
        run(exchanging(code))


@pytest.mark.parametrize(("widen", "word"), [("extui", 255), ("extsi", 2**32 - 1)])
def test_a_sequence_computes_in_its_types(widen, word):
    design, (address, line) = Design("i32"), constant(0x21F000)
    design.tile(CORE)
    design.sequence = f"""{line}
        %n = "arith.trunci"(%arg0) : (i32) -> i8
        %w = "arith.{widen}"(%n) : (i8) -> i32
        "aiex.npu.write32"({address}, %w) : (i32, i32) -> ()
    """
    assert np.frombuffer(npu.Simulation(str(design)).instructions(511), np.uint32)[8] == word


@pytest.mark.parametrize(
    ("op", "attributes"),
    [("core_reset", ()), ("dma_channel_reset", ("channel = 0 : i32, direction = 0 : i32",))],
)
def test_the_timing_model_refuses_a_reset_by_name(op, attributes):
    design = one_core()
    design.then(op, design.tile(CORE), *attributes)
    design.exchange(64, 64)
    with pytest.raises(npu.NpuError, match=r"cannot run a reset.*core \(0, 2\)"):
        TimingModel(str(design)).run(npu.Simulation(str(design)).instructions())


def test_a_trace_needs_a_timeline(tmp_path):
    text = str(exchanging())
    timing = Timing((TimingModel(text).run(npu.Simulation(text).instructions()),))
    with pytest.raises(npu.NpuError, match="timeline=True"):
        write_trace(timing, tmp_path / "trace.json")


def test_a_path_may_be_a_string_and_instructions_an_array(tmp_path):
    (path := tmp_path / "aie.mlir").write_text(str(design := exchanging()))
    simulation, x, y = npu.Simulation(str(path)), np.arange(256, dtype=np.int32) + 100, run(design)
    again = np.zeros_like(y)
    simulation(x, again, instructions=np.frombuffer(simulation.instructions(), np.uint32))
    assert again.any() and (again == y).all()
    with pytest.raises(npu.NpuError, match="must be bytes"):
        simulation(x, y, instructions=path)
    with pytest.raises(npu.NpuError, match="2 arguments, and no 9"):
        simulation.zeros(9)
