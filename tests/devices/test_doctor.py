"""`npuc doctor`, and the xclbin of `npuc compile`."""

import re
import subprocess
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from devices.pyxrt_double import State
from devices.stand_in_tools import MARK

import npuc as npu
from npuc import self_test
from npuc.cli import main
from npuc.dialect.target import NPU1

Capture = pytest.CaptureFixture[str]
KERNEL = "dim N\n\nkernel twice(x: i32[N]):\n    return x + x\n"


def test_it_says_what_is_missing_and_how_to_get_it(
    machine: Callable, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: Capture
) -> None:
    machine(commit="40bc3cc9")
    (tmp_path / "peano" / "bin" / "llc").unlink()
    monkeypatch.setitem(sys.modules, "pyxrt", None)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "missing    pyxrt cannot be imported" in report
    assert "missing    Peano was not found: ~/peano has no bin/opt" in report
    assert "warning    aiecc is ~/bin/aiecc, version 40bc3cc9; npuc is written against" in report
    assert "calls use  the simulator (npu2)" in report
    assert main(["doctor", "--test"]) == 1
    assert 'device="xrt" cannot be used' in capsys.readouterr().err


def test_the_ladder_stops_if_a_copy_fails(
    plug_in: Callable, machine: Callable, monkeypatch: pytest.MonkeyPatch, capsys: Capture
) -> None:
    rungs = list(self_test.ladder())
    monkeypatch.setattr("npuc.self_test.ladder", lambda: [*islice(rungs, 2), rungs[-1]])
    hardware = plug_in(NPU1)
    machine()
    assert main(["doctor", "--test"]) == 0
    report = capsys.readouterr().out
    assert "calls use  the NPU (npu1)" in report
    assert report.endswith("ok         copy\nok         add i32\nok         two shapes\n")
    hardware.failures.append(State.ERT_CMD_STATE_TIMEOUT)
    assert main(["doctor", "--test"]) == 1
    report = capsys.readouterr().out
    assert "FAILED     copy: suspect routes" in report
    assert "ERT_CMD_STATE_TIMEOUT" in report
    assert "add i32" not in report


def test_build_gives_each_functions_size_and_finds_the_one_that_fails(
    machine: Callable, monkeypatch: pytest.MonkeyPatch, capsys: Capture
) -> None:
    names = ["fill.word", "move.1", "move.2"]
    monkeypatch.setattr("npuc.passes.core.library.every_version", lambda _: names)
    monkeypatch.setattr("npuc.commands.doctor.TARGETS", {"npu1": NPU1})
    machine(error="unable to legalize", refused="move.2")
    assert main(["doctor", "--build"]) == 1
    report, error = capsys.readouterr()
    assert re.search(r"ok +fill\.word: 144 bytes, estimated \d+\n", report)
    assert re.search(r"with the sequencer: 9000 bytes, estimated \d+; stack 192", report)
    assert re.search(r"FAILED +move\.2: .*\n.*unable to legalize", report)
    assert "1 tile functions do not build, such as move.2 on npu1" in error


def test_sums_special_values_and_weights_pass_on_the_simulator() -> None:
    with npu.options(device="sim", check=True), npu.profile() as counts:
        for rung in self_test.ladder():
            if rung.name in ("sums f32", "special values", "weights q4_0"):
                rung.run()
    assert counts.dispatches == 8


def test_compile_writes_an_xclbin_only_with_the_toolchain(
    machine: Callable, tmp_path: Path, capsys: Capture
) -> None:
    source, out = tmp_path / "twice.npu", tmp_path / "out"
    source.write_text(KERNEL)
    command = ["compile", str(source), "--dim", "N=8", "--target", "npu1", "-o", str(out)]
    machine()
    assert main(command) == 0
    assert (out / "aie.xclbin").read_bytes().startswith(MARK)
    (tmp_path / "peano" / "bin" / "llc").unlink()
    assert main(command) == 0
    assert "no xclbin, since\n  Peano was not found" in capsys.readouterr().err
    assert not (out / "aie.xclbin").exists()
    source.unlink()
    x = np.arange(1000, dtype=np.int32)
    np.testing.assert_array_equal(npu.load_executable(out, device="sim")(x), 2 * x)


def test_it_starts_without_mlir_or_llvm() -> None:
    code = "import sys, npuc.cli; npuc.cli.main(['doctor']); print(*sys.modules, file=sys.stderr)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "calls use" in result.stdout
    assert not {"torch_mlir", "llvmlite"} & set(result.stderr.split())
