"""A built wheel holds all of npuc, and its commands work away from the checkout."""

import configparser
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]
CACHES = shutil.ignore_patterns("__pycache__", ".*")


@pytest.fixture(scope="module")
def built(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A copy of the sources, with their wheel unpacked in `installed`."""
    copy = tmp_path_factory.mktemp("wheel")
    for folder in FOLDERS.values():
        shutil.copytree(ROOT / folder, copy / "source" / folder, ignore=CACHES)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy / "source")
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=copy / "source", check=True)
    (wheel,) = copy.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(copy / "installed")
    return copy


def test_the_wheel_has_every_file_and_runs_alone(built: Path) -> None:
    installed = built / "installed"
    wanted = {
        Path(*package.split("."), path.relative_to(built / "source" / folder))
        for package, folder in FOLDERS.items()
        for path in (built / "source" / folder).rglob("*.*")
    }
    assert {path.relative_to(installed) for path in (installed / "npuc").rglob("*.*")} == wanted

    entries = configparser.ConfigParser()
    entries.read(installed.glob("*.dist-info/entry_points.txt"))
    assert set(entries["console_scripts"]) == {"npuc", "npu-opt"}
    assert set(entries["torch_dynamo_backends"]) == {"npuc"}

    (built / "add.npu").write_text("kernel add(x: f32[8]):\n    return x + x\n")
    module, function = entries["console_scripts"]["npu-opt"].split(":")
    program = f"import {module} as m; print(m.__file__); raise SystemExit(m.{function}())"
    ran = subprocess.run(
        [sys.executable, "-c", program, "add.npu", "--npu-pipeline"],
        cwd=built,
        env=os.environ | {"PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.startswith(str(installed)) and "aie.core" in ran.stdout


def test_a_checkout_imports_whole_without_an_editable_install() -> None:
    """As after `pip install .`, when Python starts in the checkout. -S leaves out the mapping."""
    program = "import npuc.dialect.errors as errors; print(errors.__file__)"
    found = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=ROOT, text=True)
    assert Path(found.strip()).samefile(ROOT / "dialect" / "errors.py")


def test_the_lowest_constraints_are_the_lower_bounds() -> None:
    bounds = [each for each in PROJECT["project"]["dependencies"] if "torch-mlir" not in each]
    bounds += PROJECT["project"]["optional-dependencies"]["serve"]
    lowest = (ROOT / "constraints" / "lowest.txt").read_text(encoding="utf-8").splitlines()[1:]
    assert [each.replace("==", ">=") for each in lowest] == bounds


def test_help_loads_neither_mlir_nor_llvm() -> None:
    line = [sys.executable, "-X", "importtime", "-m", "npuc", "--help"]
    imports = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert "npuc.cli" in imports and "torch_mlir" not in imports and "llvmlite" not in imports
