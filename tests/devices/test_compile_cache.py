"""What compiles again and what does not, within a process and between processes."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

import npuc as npu
from npuc import lowering

X = np.arange(8, dtype=np.int32)
HELPER = "def offset(x):\n    return x + {}\n"
PROGRAM = """
import numpy as np, npuc as npu, helper
from npuc.simulator.native import jit

native, compile_module = [], jit.compile_module
jit.compile_module = lambda module: native.append(1) or compile_module(module)

@npu.jit(target="npu1", device="sim")
def kernel(x):
    return helper.offset(x)

with npu.profile() as counts:
    print(kernel(np.zeros(8, np.int32))[0], counts.compilations, bool(native))
"""


def test_a_second_process_compiles_only_after_an_edit(tmp_path: Path) -> None:
    helper, program = tmp_path / "helper.py", tmp_path / "program.py"
    program.write_text(PROGRAM)

    def run(constant: int) -> list[str]:
        helper.write_text(HELPER.format(constant))
        os.utime(helper, (1e9, 1e9))
        environment = os.environ | {"NPUC_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", program]  # Python's own cache trusts timestamps.
        return subprocess.check_output(command, env=environment, text=True).split()

    assert run(3) == ["3", "1", "True"]
    assert run(3) == ["3", "0", "False"]
    assert run(4)[:2] == ["4", "1"]


def test_the_key_covers_constants_target_precision_and_npuc(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("NPUC_CACHE_DIR", str(tmp_path))

    def compilations(constant: int = 1, **options: str) -> int:
        @npu.jit
        def kernel(x):
            return x + constant

        with npu.profile() as counts:
            kernel.compile(X, **{"device": "sim", "target": "npu1"} | options)
        return counts.compilations

    for change in ({}, {"constant": 2}, {"target": "npu2"}, {"precision": "fast"}):
        assert (compilations(**change), compilations(**change)) == (1, 0)
    assert compilations(check=True) == 0
    for entry in (tmp_path / "entries").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert (compilations(), compilations()) == (1, 0)
    monkeypatch.setattr(lowering, "build_identity", lambda: "another npuc")
    assert compilations() == 1


@npu.jit(target="npu1")
def double(x: npu.Tensor[[npu.DYNAMIC], npu.i32]):
    return x + x


def edit_manifest(**changes: object) -> Callable[[Path], object]:
    def edit(folder: Path) -> None:
        path = folder / "executable.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "executable.json").unlink(), "executable.json: No such file"),
        (lambda folder: (folder / "executable.json").write_text("[]"), "it is damaged"),
        (lambda folder: (folder / "program.mlir").write_text("module {}"), "has changed"),
        (edit_manifest(version=3), "in format 3 .* compile it again"),
        (edit_manifest(signature={"version": 1}), "signature is damaged"),
    ],
)
def test_a_damaged_executable_is_refused(
    tmp_path: Path, damage: Callable[[Path], object], message: str
) -> None:
    double.compile(X).save(tmp_path, X)
    damage(tmp_path)
    with pytest.raises(npu.NpuError, match=f"cannot load an executable from .*{message}"):
        npu.load_executable(tmp_path)


@pytest.mark.parametrize("rows", [3, 600])
def test_an_executable_in_the_first_format_still_runs(tmp_path: Path, rows: int) -> None:
    """The stored kernel is `softmax(x @ (x @ w.T).T) @ x`. It must never be saved anew."""
    stored = Path(__file__).with_name("saved_format_1")
    shutil.copy(stored / "executable.json", tmp_path)
    module = gzip.decompress((stored / "executable.mlir.gz").read_bytes())
    (tmp_path / "executable.mlir").write_bytes(module)
    edit_manifest(npuc="0.0.1")(tmp_path)

    x = np.random.default_rng(0).normal(size=(rows, 64)).astype(npu.bf16)
    got = npu.load_executable(tmp_path, check=True)(x, (np.eye(64) / 16).astype(npu.bf16))
    wide = x.astype(np.float64)
    weights = np.exp(wide @ wide.T / 16)
    expected = weights @ wide / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(got.astype(np.float64), expected, atol=0.03)


def test_only_another_build_lowers_a_saved_executable_again(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    made = double.compile(X)
    made.save(tmp_path / "saved", X)
    monkeypatch.setenv("NPUC_CACHE_DIR", str(tmp_path / "cache"))
    for edit, compilations in ((edit_manifest(), 0), (edit_manifest(build="another"), 1)):
        edit(tmp_path / "saved")
        with npu.profile() as counts:
            loaded = npu.load_executable(tmp_path / "saved")
        assert counts.compilations == compilations
        assert loaded.configurations == made.configurations
        np.testing.assert_array_equal(loaded(X), X + X)


def test_a_saved_executable_keeps_its_target_and_checks_its_arguments(tmp_path: Path) -> None:
    double.compile(X).save(tmp_path, X)
    with pytest.raises(npu.NpuError, match="compiled with the target npu1"):
        npu.load_executable(tmp_path, target="npu2")
    with pytest.raises(npu.NpuError, match="argument x"):
        npu.load_executable(tmp_path)(X.astype(np.float32))


@pytest.fixture(scope="module")
def released(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Executables that the first release saved, with their source. They must never be saved
    anew.
    """
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("saved_format_1") / "released.tar.xz") as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.mark.parametrize("name", ["product", "attention", "tile_loop", "packed"])
def test_what_the_first_release_saved_still_runs(released: Path, name: str, target: str) -> None:
    def drawn(*shape: int) -> np.ndarray:
        return np.random.default_rng(shape).integers(-2, 3, shape).astype(npu.bf16)

    run = npu.load_executable(released / f"{name}.{target}", check=True)
    if name == "product":
        a, b = drawn(70, 33), drawn(33, 50)
        got, expected = run(a, b), a.astype(float) @ b.astype(float)
    elif name == "attention":
        q, (k, v) = drawn(4, 37, 32), drawn(2, 2, 90, 32)
        got, (k, v) = run(q, k, v), (np.repeat(x.astype(float), 2, 0) for x in (k, v))
        weights = np.tril(np.exp(q.astype(float) @ k.swapaxes(1, 2)))
        expected = weights @ v / weights.sum(-1, keepdims=True)
    elif name == "tile_loop":
        x, got = drawn(77, 64), np.zeros((77, 64), npu.bf16)
        run(x, got)
        expected = 2 * x.astype(float)
    else:
        x, w = drawn(5, 64), npu.quantize(drawn(96, 64), "q4_0")
        got, expected = run(x, w), x.astype(float) @ w.numpy().T
    np.testing.assert_allclose(got.astype(float), expected, rtol=2**-7, atol=0.02)


def test_a_migrated_executable_is_saved_in_the_present_format(
    released: Path, tmp_path: Path
) -> None:
    x = np.eye(8, dtype=npu.bf16)
    npu.load_executable(released / "product.npu2").save(tmp_path, x, x)
    assert json.loads((tmp_path / "executable.json").read_text())["version"] == 2
    (tmp_path / "executable.mlir").unlink()
    np.testing.assert_array_equal(npu.load_executable(tmp_path)(x, x + x), x + x)


def test_the_lowered_module_is_only_a_cache(tmp_path: Path) -> None:
    double.compile(X).save(tmp_path, X)
    (tmp_path / "executable.mlir").write_text("module {}")
    np.testing.assert_array_equal(npu.load_executable(tmp_path)(X), X + X)
