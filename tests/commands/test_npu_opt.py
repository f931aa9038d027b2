"""`npu-opt` turns bad input into a message, also where MLIR itself would crash."""

from pathlib import Path

import pytest

import npuc as npu
from npuc.compiler.opt import main

DESIGN = Path(__file__).parents[2] / "examples/tutorials/06_deadlock.mlir"
ALIASES = "#a0 = [1]\n" + "".join(f"#a{n + 1} = [#a{n}]\n" for n in range(300))
CYCLE = '%0 = "npu.reshape"(%0) : (tensor<2xf32>) -> tensor<2xf32>'
NO_SIZES = """func.func @f(%x: tensor<?xf32>, %n: index) {
  %0 = "npu.elementwise"(%x, %n) {fn = "silu"} : (tensor<?xf32>, index) -> tensor<?xf32>
  return
}"""

BAD_INPUTS = {
    "syntax": ("module {\n  what\n}", [], "input.mlir:2:3"),
    "brackets": ("#a = " + "[" * 100_000, [], "nested more than"),
    "aliases": (ALIASES, [], "nested more than"),
    "affine": ("#m = affine_map<(i) -> (" + "-" * 100_000 + "i)>", [], "has no place"),
    "bytecode": ("ML\udcefR", [], "not UTF-8"),
    "cycle": (CYCLE, ["--npu-simplify"], "used before it is defined"),
    "sizes": (NO_SIZES, ["--npu-decompose"], "needs its sizes"),
    "pass": ("", ["--pass-pipeline=cse,npu-nothing"], "unknown pass 'npu-nothing'"),
    "flag": ("", ["--npu-nothing"], "unrecognized arguments: --npu-nothing\nSee `npu-opt --help`"),
    "no error": ("// expected-error {{gone}}", ["--verify-diagnostics"], "there was none"),
    "other error": ("what // expected-error {{gone}}", ["--verify-diagnostics"], "there was: "),
    "other line": (
        f"// expected-error {{{{before}}}}\n{CYCLE}",
        ["--verify-diagnostics"],
        "line 1",
    ),
    "unexpected": (CYCLE, ["--verify-diagnostics"], "unexpected error"),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input(case: str, tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    text, flags, message = BAD_INPUTS[case]
    path = tmp_path / "input.mlir"
    path.write_bytes(text.encode(errors="surrogateescape"))
    assert main([str(path), *flags]) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert message in output.err


def test_expected_errors_keep_their_lines_in_a_split_file(tmp_path: Path) -> None:
    path = tmp_path / "input.mlir"
    path.write_text(f"module {{}}\n// -----\n// expected-error @+1 {{{{before it is}}}}\n{CYCLE}")
    assert main([str(path), "--split-input-file", "--verify-diagnostics"]) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_ir_and_designs_as_windows_saves_them(encoding: str, tmp_path: Path) -> None:
    path, out = tmp_path / "größe.mlir", tmp_path / "out.mlir"
    path.write_text("// größe\nmodule @kept {}", encoding, newline="\r\n")
    assert main([str(path), "-o", str(out)]) == 0
    assert "module @kept" in out.read_text()
    design = DESIGN.read_text()
    path.write_text(design, encoding, newline="\r\n")
    assert npu.Simulation(path).text == design
