"""Finds the tools where their makers' installers put them, and compares their versions."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from npuc.dialect.errors import NpuError
from npuc.dialect.target import (
    BROKEN_PEANO_DAYS,
    MLIR_AIE_COMMIT,
    MLIR_AIE_PARENT,
    MLIR_AIE_VERSION,
    PEANO_VERSION,
)

VERSION_SECONDS = 30
_SHORT_COMMIT = 7

GET_AIECC = f"install the wheel mlir_aie=={MLIR_AIE_VERSION}, as npuc's docs/guide/npu.md shows"
GET_PEANO = (
    f"install the wheel llvm-aie=={PEANO_VERSION}, as npuc's docs/guide/npu.md shows; "
    "or set PEANO_INSTALL_DIR"
)
GET_XRT = "install XRT and the amdxdna driver as mlir-aie's README says"


@dataclass(frozen=True)
class Tool:
    """One program, or for Peano its folder. `path` is None if it was not found."""

    name: str
    remedy: str
    path: Path | None = None
    version: str = ""
    pinned: str = ""  # The version that npuc is written against, if one matters.
    as_pinned: bool = True

    @property
    def identity(self) -> str:
        """For cache keys. A build that tells no version is known by its file."""
        if self.version != "unknown" or self.path is None:
            return self.version
        return f"{self.path} {self.path.stat().st_mtime_ns}"

    def require(self) -> Path:
        if self.path is None:
            raise NpuError(self.describe())
        return self.path

    def describe(self) -> str:
        if self.path is None:
            return f"{self.name} was not found: {self.remedy}"
        version = f", version {self.version}" if self.version else ""
        mismatch = "" if self.as_pinned else f"; npuc is written against {self.pinned}"
        return f"{self.name} is {self.path}{version}{mismatch}"


@dataclass(frozen=True)
class Toolchain:
    aiecc: Tool
    peano: Tool
    xclbinutil: Tool

    @property
    def tools(self) -> tuple[Tool, ...]:
        return self.aiecc, self.peano, self.xclbinutil

    @property
    def missing(self) -> list[str]:
        """For each tool that is absent, its name and how to get it."""
        return [tool.describe() for tool in self.tools if tool.path is None]

    @property
    def mismatches(self) -> list[str]:
        return [tool.describe() for tool in self.tools if not tool.as_pinned]


def find_toolchain() -> Toolchain:
    aiecc = find_aiecc()
    return Toolchain(aiecc, _find_peano(aiecc.path), _find_xclbinutil())


def find_aiecc() -> Tool:
    path = _program("aiecc", *_in_package("mlir_aie", "mlir_aie/bin"))
    if path is None:
        return Tool("aiecc", GET_AIECC)
    commit = re.search(r"git SHA:\s*([0-9a-f]{7,})", _version_text(path))
    version = commit[1] if commit else "unknown"
    as_pinned = _same(version, MLIR_AIE_COMMIT) or _same(version, MLIR_AIE_PARENT)
    return Tool("aiecc", GET_AIECC, path, version, MLIR_AIE_COMMIT, as_pinned)


def _find_peano(aiecc: Path | None) -> Tool:
    """Never by PATH: the `opt` and `llc` there are some other LLVM's, which has no AIE target."""
    if chosen := os.environ.get("PEANO_INSTALL_DIR"):
        folders = [Path(chosen)]
    else:
        beside = [parent / "peano" for parent in aiecc.resolve().parents[1:3]] if aiecc else []
        folders = [*_in_package("llvm-aie", "llvm-aie"), *beside]
    for folder in folders:
        if all(peano_program(folder, name) for name in ("opt", "llc", "clang")):
            version = _peano_version(folder)
            if (day := re.search(r"\.(20\d{6})\d*\+", version)) and int(
                day[1]
            ) in BROKEN_PEANO_DAYS:
                return Tool(
                    "Peano", f"{folder} has {version}, which miscompiles loops: {GET_PEANO}"
                )
            commit = PEANO_VERSION.rpartition("+")[2]
            as_pinned = any(_same(word, commit) for word in re.findall("[0-9a-f]{7,}", version))
            return Tool("Peano", GET_PEANO, folder.absolute(), version, PEANO_VERSION, as_pinned)
    return Tool("Peano", f"{chosen} has no bin/opt, bin/llc and bin/clang" if chosen else GET_PEANO)


def peano_program(folder: Path, name: str) -> str | None:
    return shutil.which(name, path=folder / "bin")


def _peano_version(folder: Path) -> str:
    """The wheel's version if it is one, or else what its clang says, which names the commit."""
    for wheel in importlib.metadata.distributions(name="llvm-aie", path=[str(folder.parent)]):
        return wheel.version
    clang = peano_program(folder, "clang")
    return (_version_text(Path(clang)).partition("\n")[0] if clang else "") or "unknown"


def _find_xclbinutil() -> Tool:
    xrt = Path(os.environ.get("XILINX_XRT") or "/opt/xilinx/xrt")
    path = _program(os.environ.get("AIE_XCLBINUTIL") or "xclbinutil", xrt / "bin")
    if path is None:
        return Tool("xclbinutil", GET_XRT)
    version = re.search(r"\d+\.\d+\.\d+", _version_text(path))
    return Tool("xclbinutil", GET_XRT, path, version[0] if version else "unknown")


def _program(name: str, *folders: Path) -> Path | None:
    found = [shutil.which(name), *(shutil.which(name, path=folder) for folder in folders)]
    return next((Path(path).absolute() for path in found if path), None)


def _in_package(package: str, folder: str) -> Iterator[Path]:
    with suppress(importlib.metadata.PackageNotFoundError):
        yield Path(str(importlib.metadata.distribution(package).locate_file(folder)))


def _same(commit: str, other: str) -> bool:
    """Whether two commits, each perhaps shortened, are one."""
    length = min(len(commit), len(other))
    return length >= _SHORT_COMMIT and commit[:length] == other[:length]


def _version_text(program: Path) -> str:
    try:
        return subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=VERSION_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
