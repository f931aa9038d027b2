"""`Simulation` and `npuc sim`: sequences, object FIFOs, stand-ins and bad input."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npuc as npu
from npuc.cli import main
from npuc.dialect.dtypes import Array
from npuc.dialect.target import MEMTILE_ROW
from npuc.simulator import stream
from npuc.simulator.errors import DesignError, SimulatorFault
from npuc.simulator.reader import read_design
from npuc.simulator.registers import unpack_descriptor
from simulator.handmade import (
    ADD_ONE,
    CORE,
    HOST,
    MEMTILE,
    SHIM,
    WORDS,
    Design,
    forever,
    fresh,
    one_core,
)
from simulator.test_samples import SAMPLES, sample

Place = tuple[int, int]
DECLARED = f"func.func private @work({WORDS}, {WORDS})"
needs_aie_opt = pytest.mark.skipif(not shutil.which("aie-opt"), reason="aie-opt is not on PATH")


def run(design: Design, **options: object) -> Array:
    result = np.zeros(256, np.int32)
    npu.Simulation(str(design), **options)(np.arange(256, dtype=np.int32), result)  # type: ignore[arg-type]
    return result


def meaning(instructions: bytes) -> list[object]:
    """The commands, without the fields that only tune a real NPU's bursts or name its tokens."""
    result: list[object] = []
    for command in stream.decode(instructions):
        if isinstance(command, stream.Write) and command.register.kind == "descriptor":
            result.append(
                (command.register, unpack_descriptor(command.values, command.register.tile.kind))
            )
        elif not isinstance(command, stream.Write) or command.register.kind != "control":
            result.append(repr(command).partition(", ")[2])
    return result


@pytest.mark.parametrize("name", ["add_one", "matmul_2col", "rtp_select"])
def test_a_sequence_means_what_aiecc_made_of_it(name: str) -> None:
    text, real = sample(name)
    assert meaning(npu.Simulation(text).instructions()) == meaning(real)


def fifo(
    design: Design, name: str, size: int, *places: Place, shape: str = "", extra: str = ""
) -> None:
    tiles, types = ", ".join(map(design.tile, places)), ", ".join(["index"] * len(places))
    consumers = ", ".join(["[]"] * (len(places) - 1))
    design.body += (
        f'"aie.objectfifo"({tiles}) <{{elemNumber = 2 : i32, sym_name = "{name}", {extra}'
        f"dimensionsFromStreamPerConsumer = #aie<bd_dim_layout_array_array[{consumers}]>, "
        f"dimensionsToStream = #aie<bd_dim_layout_array[{shape}]>, "
        f"elemType = !aie.objectfifo<memref<{size}xi32>>}}> : ({types}) -> ()\n"
    )


def link(design: Design, ins: str, outs: str, joined: str = "", split: str = "") -> None:
    design.body += (
        f'"aie.objectfifo.link"() <{{dst_offsets = [{split}], fifoIns = [{ins}], '
        f"fifoOuts = [{outs}], src_offsets = [{joined}]}}> : () -> ()\n"
    )


def take(design: Design, name: str, port: int, size: int = 1) -> tuple[str, list[str]]:
    view, kind = fresh(), f"!aie.objectfifosubview<{WORDS}>"
    properties = f"objFifo_name = @{name}, port = {port} : i32, size = {size} : i32"
    text = f'{view} = "aie.objectfifo.acquire"() <{{{properties}}}> : () -> {kind}\n'
    names = [fresh()[1:] for _ in range(size)]
    for index, each in enumerate(names):
        design.types[each] = WORDS
        text += (
            f'%{each} = "aie.objectfifo.subview.access"({view}) <{{index = {index} : i32}}>'
            f" : ({kind}) -> {WORDS}\n"
        )
    return text, names


def give(name: str, port: int) -> str:
    properties = f"objFifo_name = @{name}, port = {port} : i32, size = 1 : i32"
    return f'"aie.objectfifo.release"() <{{{properties}}}> : () -> ()\n'


def worker(design: Design, place: Place, source: str, sink: str, window: int = 1) -> None:
    """Adds one to the newest object of a sliding window."""
    (first, inputs), (second, outputs) = take(design, source, 1, window), take(design, sink, 0)
    work = design.call("work", inputs[-1], outputs[0])
    design.core(place, forever(first, second, work, give(source, 1), give(sink, 0)))


def copy_nd(design: Design, argument: int, name: str, words: int) -> None:
    design.sequence += (
        f'"aiex.npu.dma_memcpy_nd"(%arg{argument}) <{{id = {argument} : i64, metadata = @{name}, '
        "operandSegmentSizes = array<i32: 1, 0, 0, 0>, static_offsets = array<i64: 0, 0, 0, 0>, "
        f"static_sizes = array<i64: {words // 64}, 1, 1, 64>, "
        f"static_strides = array<i64: 64, 0, 0, 1>}}> : ({HOST}) -> ()\n"
    )


def finish(design: Design, received: int = 256) -> Design:
    design.functions(ADD_ONE)
    copy_nd(design, 0, "in", 256)
    copy_nd(design, 1, "out", received)
    design.sequence += '"aiex.npu.dma_wait"() <{symbol = @out}> : () -> ()\n'
    return design


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_object_fifos_split_and_join_in_a_memtile(seed: int | None) -> None:
    design = Design(HOST, HOST)
    fifo(design, "in", 128, SHIM, MEMTILE)
    fifo(design, "out", 128, MEMTILE, SHIM)
    for number, shape in enumerate(("", "<size = 8, stride = 1>, <size = 8, stride = 8>")):
        fifo(design, f"a{number}", 64, MEMTILE, (0, 2 + number), shape=shape)
        fifo(design, f"b{number}", 64, (0, 2 + number), MEMTILE)
        worker(design, (0, 2 + number), f"a{number}", f"b{number}")
    link(design, "@in", "@a0, @a1", split="0, 64")
    link(design, "@b0, @b1", "@out", joined="0, 64")
    expected = np.arange(1, 257).reshape(2, 2, 8, 8)
    expected[:, 1] = expected[:, 1].swapaxes(1, 2).copy()
    assert np.array_equal(run(finish(design), seed=seed), expected.ravel())


@pytest.mark.parametrize(("second", "flows"), [((0, 3), 2), ((2, 4), 3)], ids=["shared", "dma"])
def test_a_sliding_window_between_two_cores(second: Place, flows: int) -> None:
    design = Design(HOST, HOST)
    fifo(design, "in", 64, SHIM, CORE)
    fifo(design, "mid", 64, CORE, second)
    fifo(design, "out", 64, second, SHIM)
    worker(design, CORE, "in", "mid")
    worker(design, second, "mid", "out", window=2)
    assert np.array_equal(run(finish(design, 192))[:192], np.arange(64, 256) + 2)
    read = read_design(str(design))
    assert len(read.flows) == flows and all(b.tile.row > MEMTILE_ROW for b in read.buffers)


def test_initial_objects_are_repeated_and_broadcast() -> None:
    design = Design(HOST, HOST)
    objects = ", ".join(f"dense<{value}> : {WORDS}" for value in (5, 6))
    extra = f"initValues = [{objects}], repeat_count = 2 : i32, "
    fifo(design, "table", 64, MEMTILE, CORE, (1, 2), extra=extra)
    for column, name in enumerate(("in", "out")):
        fifo(design, name, 64, (column, 2), (column, 0))
        worker(design, (column, 2), "table", name)
    design = finish(design)
    design.sequence += '"aiex.npu.dma_wait"() <{symbol = @in}> : () -> ()\n'
    first, second = np.zeros((2, 256), np.int32)
    npu.Simulation(str(design))(first, second)
    assert first.tolist() == second.tolist() == [6] * 128 + [7] * 128


def test_a_second_device_is_loaded_within_the_stream() -> None:
    first, second = one_core(), one_core(ADD_ONE.replace("constant 1 : i32", "constant 10 : i32"))
    first.exchange(256, 256)
    second.exchange(64, 64)
    first.sequence += (
        '"aiex.configure"() <{symbol = @tens}> ({\n"aiex.run"(%arg1, %arg1) '
        f"<{{runtime_sequence_symbol = @run}}> : ({HOST}, {HOST}) -> ()\n}}) : () -> ()\n"
    )
    text = str(first) + str(second).replace("<{device", '<{sym_name = "tens", device')
    x, y = np.arange(256, dtype=np.int32), np.zeros(256, np.int32)
    with npu.profile() as counts:
        npu.Simulation(text)(x, y)
    assert np.array_equal(y, x + 1 + 10 * (x < 64)) and counts.configurations == 2


def declared(**options: str) -> Design:
    design = one_core(DECLARED, **options)  # type: ignore[arg-type]
    design.exchange(256, 256)
    return design


def triple(source: Array, target: Array) -> None:
    target[:] = 3 * source


def test_a_python_function_stands_in_for_a_kernel() -> None:
    assert np.array_equal(run(declared(), kernels={"work": triple}), 3 * np.arange(256))
    with pytest.raises(DesignError, match="work has no body; supply a Python function"):
        run(declared())
    with pytest.raises(npu.NpuError, match="stand-in for work raised ZeroDivisionError"):
        run(declared(), kernels={"work": lambda *_: 1 // 0})
    with pytest.raises(SimulatorFault, match=r"race(.|\n)*buffer dst"):
        run(declared(omit="dst_free"), kernels={"work": triple})


def test_what_a_kernel_leaves_unwritten_is_reported() -> None:
    def most(source: Array, target: Array) -> None:
        target[:60] = source[:60]

    with pytest.raises(SimulatorFault, match="64 bytes of argument 1, from offset 240 on"):
        run(declared(), kernels={"work": most})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"aie.flow"', '"aie.cascade_flow"', "does not support aie.cascade_flow"),
        ("dest_bundle = 1", "dest_bundle = 0", "flows at a Core port"),
        ("dma_start_task", "control_packet", "does not support aiex.control_packet"),
        ("device = 8", "device = 1", "neither npu1 nor npu2"),
        ("init = 1", "init = 64", "cannot start at 64"),
        ("address = 1024", "address = 1.5", "malformed"),
        ("address = 16384", "address = 1100", "buffer dst overlaps buffer src"),
        ("address = 1024", "address = 512", "buffer src overlaps the stack"),
        ("channel_index = 0", "channel_index = 2", r"there is no core \(0, 2\) S2MM 2"),
        ("(%src_full,", "(%nowhere,", "%nowhere is never defined"),
    ],
)
def test_a_bad_design_is_refused_by_name(old: str, new: str, message: str) -> None:
    design = one_core()
    design.exchange(64, 64)
    with pytest.raises(DesignError, match=message):
        npu.Simulation(str(design).replace(old, new))(*np.zeros((2, 256), np.int32))


simulation_of = cache(npu.Simulation)


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_stream_runs_or_is_an_error(data: st.DataObject) -> None:
    text, real = sample("matmul_2col")
    words = np.frombuffer(real, np.uint32).copy()
    words[data.draw(st.integers(0, words.size - 1))] ^= 1 << data.draw(st.integers(0, 31))
    simulation = simulation_of(text)
    arguments = [simulation.zeros(position) for position in range(3)]
    try:
        simulation(*arguments, instructions=words.tobytes())
    except npu.NpuError as error:
        assert isinstance(error, SimulatorFault) and error.details
    else:
        assert not arguments[2].any()


def test_the_command_reads_and_saves_arguments(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    x, out, insts = tmp_path / "x.npy", tmp_path / "out.npy", tmp_path / "insts.bin"
    np.save(x, np.arange(1024, dtype=np.int32))
    insts.write_bytes(sample("add_one")[1])
    command = [
        "sim",
        str(SAMPLES / "add_one.generic.mlir"),
        "--arg",
        f"0={x}",
        "--save",
        f"1={out}",
    ]
    for more in ([], ["--insts", str(insts), "--shuffle", "3"]):
        assert main(command + more) == 0
        assert np.array_equal(np.load(out), np.arange(1, 1025))
        out.unlink()
    assert "DDR bytes" in capsys.readouterr().out

    np.save(x, np.arange(1000, dtype=np.int32))
    for more, message in (
        ([], "argument 0 is memref<1024xi32>"),
        (["--arg", "2=a.npy"], "no argument 2"),
    ):
        assert main(command + more) == 1
        assert message in capsys.readouterr().err and not out.exists()


def test_the_command_takes_stand_ins_from_a_file(tmp_path: Path) -> None:
    design, kernels, out = (tmp_path / name for name in ("aie.mlir", "kernels.py", "out.npy"))
    design.write_text(str(declared()))
    kernels.write_text("def work(source, target):\n    target[:] = 7\n")
    assert main(["sim", str(design), "--kernels", str(kernels), "--save", f"1={out}"]) == 0
    assert (np.load(out) == 7).all()


CUSTOM = """aie.device(npu2) {
  %shim = aie.tile(0, 0)
  %core = aie.tile(0, 2)
  aie.objectfifo @out(%core, {%shim}, 1 : i32) : !aie.objectfifo<memref<4xi32>>
  aie.core(%core) {
    %view = aie.objectfifo.acquire @out(Produce, 1) : !aie.objectfifosubview<memref<4xi32>>
    %words = aie.objectfifo.subview.access %view[0]
        : !aie.objectfifosubview<memref<4xi32>> -> memref<4xi32>
    affine.for %i = 0 to 4 {
      %value = arith.index_cast %i : index to i32
      memref.store %value, %words[%i] : memref<4xi32>
    }
    aie.objectfifo.release @out(Produce, 1)
    aie.end
  }
  aie.runtime_sequence(%out: memref<8xi32>, %wanted: i1) {
    scf.if %wanted {
      aiex.npu.dma_memcpy_nd(%out[0, 0, 0, 0][1, 1, 1, 4][0, 0, 0, 1])
          {id = 0 : i64, metadata = @out} : memref<8xi32>
      aiex.npu.dma_wait {symbol = @out}
    }
  }
}"""


@needs_aie_opt
def test_custom_syntax_goes_through_aie_opt_and_keeps_its_lines() -> None:
    simulation, out = npu.Simulation(CUSTOM), np.zeros(8, np.int32)
    simulation(out, 1)
    assert out.tolist() == [0, 1, 2, 3, 0, 0, 0, 0]
    with pytest.raises(SimulatorFault, match=r"core \(0, 2\) has ended\n.* aie.mlir line 20"):
        simulation(out, 1)


def test_custom_syntax_without_aie_opt(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(
        npu.NpuError, match=r"`aie\.device` is not in MLIR's generic form, and aie-opt"
    ):
        npu.Simulation(CUSTOM)
