"""The driver of aiecc, against stand-ins, and against the real aiecc with a stand-in for Peano."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import pytest
from designs.configurations import configuration_of
from devices import stand_in_tools

from npuc.dialect.aie.size import STARTUP_FRAME
from npuc.dialect.errors import NpuError
from npuc.dialect.target import NPU1
from npuc.runtime.toolchain import (
    ProgramTooLarge,
    StackTooSmall,
    Toolchain,
    build_xclbin,
    find_toolchain,
    sizes,
)
from npuc.runtime.toolchain.acceptance import core_problems, stream_difference
from npuc.runtime.toolchain.running import KEPT_FAILURES
from npuc.runtime.toolchain.xclbin import core_names

REAL_AIECC = shutil.which("aiecc")
FILL = configuration_of(("fill.word",), NPU1)

Install = Callable[..., Toolchain]


@pytest.fixture
def install(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Install:
    """Installs stand-ins with the given settings. The cache starts empty."""
    monkeypatch.setenv("NPUC_CACHE_DIR", str(tmp_path / "cache"))

    def installed(**settings: object) -> Toolchain:
        for name, value in stand_in_tools.install(tmp_path, **settings).items():
            monkeypatch.setenv(name, value)
        return find_toolchain()

    return installed


def test_a_build_reports_each_cores_sizes_and_is_cached(install: Install, tmp_path: Path) -> None:
    toolchain = install(program=16384, frame=96)
    assert not toolchain.missing + toolchain.mismatches
    built = build_xclbin(FILL, toolchain)
    assert built.data == stand_in_tools.MARK + FILL.text.encode()
    assert [size.core for size in built.cores] == core_names(NPU1)
    assert {(size.program_bytes, size.stack_bytes) for size in built.cores} == {
        (16384, STARTUP_FRAME + 2 * 96)
    }
    assert build_xclbin(FILL, toolchain) == built
    assert stand_in_tools.builds(tmp_path) == 1


def test_other_versions_warn_and_build_again(install: Install, tmp_path: Path) -> None:
    build_xclbin(FILL, install())
    with pytest.warns(UserWarning, match="version 40bc3cc9; npuc is written against c84915b"):
        build_xclbin(FILL, install(commit="40bc3cc9"))
    with pytest.warns(UserWarning, match=r"Peano is .* written against 21\.0\.0\.2026080301"):
        build_xclbin(FILL, install(peano="clang version 19.0.0"))
    assert stand_in_tools.builds(tmp_path) == 3


def test_peanos_version_comes_from_its_wheel(install: Install, tmp_path: Path) -> None:
    (wheel := tmp_path / "llvm_aie-21.0.0.2026080301+c9c5ecb7.dist-info").mkdir()
    (wheel / "METADATA").write_text("Name: llvm-aie\nVersion: 21.0.0.2026080301+c9c5ecb7\n")
    peano = install(peano="clang version 21.0.0git").peano
    assert (peano.version, peano.as_pinned) == ("21.0.0.2026080301+c9c5ecb7", True)


def test_a_peano_that_miscompiles_is_refused(install: Install, tmp_path: Path) -> None:
    (wheel := tmp_path / "llvm_aie-21.0.0.2026082301+0123abcd.dist-info").mkdir()
    (wheel / "METADATA").write_text("Name: llvm-aie\nVersion: 21.0.0.2026082301+0123abcd\n")
    with pytest.raises(NpuError, match=r"2026082301\+0123abcd, which miscompiles loops: install"):
        build_xclbin(FILL, install())


@pytest.mark.filterwarnings("ignore:aiecc is")
@pytest.mark.parametrize("needs", [", channel = ", "array<i32: 1, 0, 0, 0, 0, 0>", "channel_index"])
def test_another_aiecc_gets_the_spelling_that_it_takes(install: Install, needs: str) -> None:
    built = build_xclbin(FILL, install(commit="40bc3cc9", needs=needs)).data.decode()
    assert needs in built
    assert built.endswith(FILL.text) == (needs == "channel_index")


def test_another_rounding_mode_is_refused(install: Install) -> None:
    with pytest.raises(NpuError, match=r"rounding mode of core_\d_\d to 9, but .* needs 12"):
        build_xclbin(FILL, install(rounding=9))


def test_every_missing_tool_is_named(install: Install, tmp_path: Path) -> None:
    install(aiecc=False)
    (tmp_path / "peano" / "bin" / "llc").unlink()
    toolchain = find_toolchain()
    if toolchain.aiecc.path:
        pytest.skip("mlir-aie's wheel is installed, so aiecc is found without PATH")
    with pytest.raises(
        NpuError, match=r"aiecc was not found: install the wheel mlir_aie==.*\n.*Peano was not"
    ):
        build_xclbin(FILL, toolchain)


def test_a_failure_quotes_the_error_and_keeps_the_log(install: Install, tmp_path: Path) -> None:
    toolchain = install(error="no route")
    for _ in range(KEPT_FAILURES + 2):
        with pytest.raises(NpuError, match=r"aiecc failed \(exit status 1\)\n.*no route") as caught:
            build_xclbin(FILL, toolchain)
    kept = Path(caught.value.message.rpartition("kept in ")[2])
    assert re.search(
        r"(?s)\$ .*aiecc .*--get-xclbin.*some progress", (kept / "log.txt").read_text()
    )
    assert (kept / "aie.mlir").read_text() == FILL.text
    assert len(list(kept.parent.iterdir())) == KEPT_FAILURES


def test_too_large_a_program_asks_for_a_split_once(install: Install, tmp_path: Path) -> None:
    toolchain = install(program=16400)
    for _ in range(2):
        with pytest.raises(ProgramTooLarge, match="core_0_2 takes 16400 bytes"):
            build_xclbin(FILL, toolchain)
    assert stand_in_tools.builds(tmp_path) == 1


def test_too_deep_a_stack_asks_for_a_larger_one(install: Install) -> None:
    with pytest.raises(StackTooSmall, match="needs 1088 bytes of stack, and has 1024"):
        build_xclbin(FILL, install(frame=512))


@pytest.mark.parametrize("data", [b"", b"MZ" * 100, stand_in_tools.elf(16)[:60]])
def test_what_is_no_elf_is_refused(data: bytes) -> None:
    with pytest.raises(NpuError, match="not a 32-bit ELF"):
        sizes.program_bytes(data)


def test_a_function_with_no_reported_frame_is_not_taken_for_empty() -> None:
    llvm_ir = "define void @core() {\n  call void @f.g()\n}\ndefine void @f.g() {\n}\n"
    with pytest.raises(NpuError, match=r"no stack size for f\.g"):
        sizes.stack_bytes("core", llvm_ir, "remark: 32 stack bytes in function 'core'")


@pytest.mark.skipif(not REAL_AIECC, reason="aiecc is not on PATH")
def test_the_real_aiecc_takes_the_flags_and_configures_the_array(
    install: Install, monkeypatch: pytest.MonkeyPatch
) -> None:
    """aiecc itself routes, lowers each core, and has aie-rt write every descriptor and lock."""
    path = os.environ["PATH"]
    install(aiecc=False, program=4096)
    monkeypatch.setenv("PATH", os.pathsep.join([os.environ["PATH"], path]))
    built = build_xclbin(FILL, find_toolchain())
    chain = ("core", "sequencer.resume", "fill.word")
    assert {(size.program_bytes, size.stack_bytes) for size in built.cores} == {
        (4096, STARTUP_FRAME + 64 * len(chain))
    }


@pytest.mark.parametrize(
    ("line", "form"),
    [
        ("%1 = shl nuw <16 x i32> %0, %0", "shl 16xi32"),
        ("%1 = xor <16 x i32> %0, %0", "xor 16xi32"),
        ("%1 = and <8 x i64> %0, %0", "and 8xi64"),
        ("%1 = fmul <16 x float> %0, %0", "fmul 16xfloat"),
        ("%1 = call float @llvm.exp.f32(float %0)", "llvm.exp.f32"),
        ("%1 = call <8 x i32> @llvm.smin.v8i32(<8 x i32> %0)", "llvm.smin.v8i32"),
        ("%1 = call i32 @llvm.aie2p.vshuffle(i32 %0)", "llvm.aie2p.vshuffle"),
        ("%1 = call <8 x i64> @llvm.aie2.add.accfloat(<8 x i64> %0, i32 7)", "add.accfloat 7"),
        ("%1 = load <16 x half>, ptr %0", "load 16xhalf"),
        ("store <8 x i64> splat (i64 5), ptr %0", "constant 8xi64"),
    ],
)
def test_acceptance_names_a_lost_core_and_a_form_without_a_rule(line: str, form: str) -> None:
    fine = """
  %1 = add <16 x i32> %0, splat (i32 1)
  %2 = shl i32 %3, 1
  call void @llvm.aie2.set.ctrl.reg(i32 6, i32 12)
"""
    cores = "".join(f"define void @{core}() {{{fine}}}\n" for core in core_names(NPU1)[1:])
    lost, raw = core_problems(f"{cores}define void @f() {{\n  {line}\n}}\n", NPU1)
    assert lost == "core_0_2 is missing"
    assert raw.startswith(f"f has `{form}`")


def test_acceptance_names_the_first_word_that_differs() -> None:
    assert stream_difference(bytes(8), bytes(8)) is None
    assert "word 1 is 0x00000000" in str(stream_difference(bytes(8), bytes(7) + b"\1"))
    assert "2 words, and aiecc's 3" in str(stream_difference(bytes(8), bytes(12)))
