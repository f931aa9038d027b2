"""`npuc run` and `npuc compile`, on files as users save them."""

import shlex
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import npuc as npu
from npuc.cli import main

SOURCE = """dim B

kernel scale(x: bf16[B, 6], y: bf16[B, 6], factor: float = 2.0):
    return x * factor + y

kernel copy(x: bf16[B, 6], out: bf16[B, 6]):
    out[:] = x
"""
X = (np.arange(30).reshape(5, 6) / 4).astype(npu.bf16)
BITS = X.view(np.uint16)

FILES: dict[str, Callable[[str], object]] = {
    "opaque.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "bits.npy": lambda path: np.save(path, BITS),
    "big_endian_bits.npy": lambda path: np.save(path, BITS.astype(">u2")),
    "big_endian.npy": lambda path: np.save(path, np.asfortranarray(X.astype(">f4"))),
    "big_endian_opaque.npy": lambda path: np.save(path, X.astype(X.dtype.newbyteorder(">"))),
    "raw.bin": lambda path: BITS.astype("<u2").tofile(path),
    "one.safetensors": lambda path: safetensors.numpy.save_file({"weight": X}, path),
    "named.safetensors": lambda path: safetensors.numpy.save_file({"a": -X, "x": X}, path),
}


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("k.npu").write_text(SOURCE)
    np.save("x.npy", X)


def npuc(line: str) -> int:
    return main(shlex.split(line))


@pytest.mark.parametrize("file", FILES)
def test_each_kind_of_file_gives_the_same_result(file: str) -> None:
    FILES[file](file)
    assert npuc(f"run k.npu --kernel copy --input x={file} --output out=out.bin") == 0
    assert Path("out.bin").read_bytes() == BITS.astype("<u2").tobytes()


def test_the_shape_that_a_raw_file_is_given_is_shown(capsys: pytest.CaptureFixture[str]) -> None:
    X.astype("<f4").tofile("wide.bin")
    assert npuc("compile k.npu --kernel copy --input x=wide.bin -o built") == 0
    assert "wide.bin is read as bf16[10, 6]" in capsys.readouterr().err


def test_a_checked_run(capsys: pytest.CaptureFixture[str]) -> None:
    safetensors.numpy.save_file({"a": -X, "b": X}, "both.safetensors")
    inputs = "--input x=x.npy --input y=both.safetensors:a --input factor=3"
    assert npuc(f"run k.npu --kernel scale {inputs} --output out.npy --check") == 0
    np.testing.assert_array_equal(np.load("out.npy"), 2 * X.astype(np.float32))
    printed = capsys.readouterr().out
    assert "result: bf16[5, 6]" in printed
    assert "dispatches" in printed


def test_missing_inputs_are_drawn_from_the_seed() -> None:
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert npuc(f"run k.npu --kernel copy --dim B=37 --seed {seed} --output {name}.npy") == 0
    a, b, c = (np.load(f"{name}.npy") for name in "abc")
    assert a.shape == (37, 6)
    assert 0.8 < a.std() < 1.2
    assert (a == b).all()
    assert (a != c).any()


def test_rounding_must_be_asked_for(capsys: pytest.CaptureFixture[str]) -> None:
    np.save("wide.npy", np.full((1, 6), 1 + 3 / 512))
    line = "run k.npu --kernel copy --input x=wide.npy --output out.npy"
    assert npuc(line) == 1
    assert "--round-inputs" in capsys.readouterr().err
    assert npuc(f"{line} --round-inputs") == 0
    assert (np.load("out.npy") == 1.0078125).all()


def test_compile_writes_a_stream_for_the_sizes(target: str) -> None:
    for size in (3, 3000):
        assert npuc(f"compile k.npu --kernel copy --dim B={size} --target {target} -o b{size}") == 0
    assert "aie.runtime_sequence" in Path("b3/aie.mlir").read_text()
    small, large = (Path(name, "insts.bin").read_bytes() for name in ("b3", "b3000"))
    assert small != large
    assert small[2] == {"npu1": 3, "npu2": 4}[target]  # The generation, in the header.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kernel other", "has no kernel 'other'"),
        ("--dim C=3", "has no 'C'; it has B"),
        ("--dim B=-3", "whole number"),
        ("--dim B=99999999999", "too large"),
        ("--dim B=4 --input x=x.npy", "B = 5 in x.npy, but B is 4"),
        ("--input x", "NAME=VALUE"),
        ("--input x=x.npy --input x=x.npy", "twice"),
        ("--input factor=much", "factor needs a value of type float"),
        ("--input x=absent.npy", "no such file"),
        ("--input x=k.npu", "must end in one of"),
        ("--input x=short.npy", "not a whole .npy file"),
        ("--input x=objects.npy", "not a whole .npy file"),
        ("--input x=integers.npy", "expected bf16[B, 6]"),
        ("--input x=narrow.npy", "expected bf16[B, 6]"),
        ("--input x=odd.bin", "has 13 bytes"),
        ("--input x=renamed.bin", ".npy file under another name"),
        ("--input x=two.bin", ".safetensors file under another name"),
        ("--input x=zipped.bin", "a zip archive"),
        ("--input x=odd.safetensors", "not a whole safetensors file"),
        ("--input x=two.safetensors", "no tensor 'x'"),
        ("--dim B=1 --output second.npy", "no more outputs"),
        ("--dim B=1 --output result=absent/out.npy", "no folder absent"),
        ("--target npu3", "invalid choice"),
    ],
)
def test_bad_input(flags: str, message: str, capsys: pytest.CaptureFixture[str]) -> None:
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-2])
    Path("renamed.bin").write_bytes(Path("x.npy").read_bytes())
    for name in ("odd.bin", "odd.safetensors"):
        Path(name).write_bytes(bytes(13))
    np.save("objects.npy", np.array([{}]))
    np.save("integers.npy", np.zeros((5, 6), np.int32))
    np.save("narrow.npy", X[:, :5])
    safetensors.numpy.save_file({"a": X, "b": X}, "two.safetensors")
    Path("two.bin").write_bytes(Path("two.safetensors").read_bytes())
    with open("zipped.bin", "wb") as archive:
        np.savez(archive, X)
    assert npuc(f"run k.npu --kernel scale --output out.npy {flags}") == 1
    output = capsys.readouterr()
    assert message in output.err
    assert len(output.err.splitlines()) <= 4
    assert output.out == ""
    assert not Path("out.npy").exists()


def test_an_argument_in_a_block_format_is_quantised() -> None:
    Path("q.npu").write_text("kernel values(w: q8_0[5, 6]):\n    return w.astype(f32)\n")
    X.astype("<f4").tofile("w.bin")
    assert npuc("run q.npu --check") == npuc("run q.npu --input w=w.bin --output y.npy") == 0
    np.testing.assert_array_equal(np.load("y.npy"), npu.quantize(X, "q8_0").numpy())


def test_a_string_can_be_given_and_packed_weights_left_out() -> None:
    Path("s.npu").write_text(
        'kernel k(x: bf16[5, 6], w: q8_0[32, 32] = None, how="add"):\n'
        '    return x + x if how == "add" else x * 4\n'
    )
    assert npuc("run s.npu --input x=x.npy --input how=mul --output out.npy") == 0
    np.testing.assert_array_equal(np.load("out.npy"), 4 * X.astype(np.float32))
