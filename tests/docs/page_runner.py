"""Runs a page's blocks in order, as a reader would: in one folder and one Python session."""

import contextlib
import doctest
import importlib.util
import io
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

from code_blocks import Block

import npuc as npu
from npuc.compiler.ir_text import parse_ir

ROOT = Path(__file__).parents[2]
_PROSE = "text"  # A diagram or a table, unless it is marked as output.


class PageRunner:
    def __init__(self, folder: Path) -> None:
        self._folder, self._sources = folder / "reader", folder / "sources"
        self._folder.mkdir()
        for name in ("examples", "benchmarks", "tests"):
            (self._folder / name).symlink_to(ROOT / name)
        self._names: dict[str, Any] = {"__name__": "page"}
        self._printed: str | None = None  # By the last block that was code, if it ran.

    def run(self, block: Block) -> None:
        if "skip" in block.marks:
            assert block.marks["skip"], "a block that is skipped needs a reason"
            self._printed = None
        elif "needs" in block.marks and not _is_installed(block.marks["needs"]):
            self._printed = None
        elif "output" in block.marks:
            self._compare(block.text)
        elif "from" in block.marks:
            source = (ROOT / block.marks["from"]).read_text(encoding="utf-8")
            assert _matches(f"...{block.text.strip()}...", source), "the file no longer says this"
        elif block.language == "diff":
            self._patch(block.marks["file"], block.text)
        elif "file" in block.marks or block.language in ("npu", "mlir"):
            self._save(block)
        elif block.language == "python":
            self._printed = self._python(block)
        elif block.language == "sh":
            self._printed = self._shell(block.text)
        else:
            assert block.language == _PROSE, f"nothing runs the language {block.language!r}"

    def _compare(self, shown: str) -> None:
        if self._printed is not None:
            assert _matches(shown, self._printed), f"the output is:\n{self._printed}"

    def _save(self, block: Block) -> None:
        path = self._folder / block.marks.get("file", f"line{block.line}.{block.language}")
        path.write_text(block.text, encoding="utf-8")
        if block.language == "npu":
            assert vars(npu.load(path)), "it has no kernel"
        elif block.language == "mlir" and "file" not in block.marks:
            parse_ir(block.text)

    def _python(self, block: Block) -> str:
        """From a file, where a kernel's source can be read, and with the page's line numbers."""
        path = self._folder / f"{block.page.stem}_{block.line}.py"
        path.write_text(source := "\n" * block.line + block.text, encoding="utf-8")
        with contextlib.chdir(self._folder), contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(source, str(path), "exec"), self._names)
        return printed.getvalue()

    def _shell(self, commands: str) -> str:
        paths = {"PATH": Path(sys.executable).parent, "PYTHONPATH": self._sources}
        environment = os.environ | {
            name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
            for name, path in paths.items()
        }
        ran = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", commands],
            cwd=self._folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stdout[-2000:] + ran.stderr[-2000:]
        return ran.stdout

    def _patch(self, name: str, diff: str) -> None:
        """Changes a copy of npuc, which the page's later commands then run."""
        if not self._sources.exists():
            project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
            for package, folder in project["tool"]["setuptools"]["package-dir"].items():
                shutil.copytree(ROOT / folder, self._sources.joinpath(*package.split(".")))
        path = self._sources / "npuc" / name.removeprefix("npuc/")
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        for hunk in re.split(r"^@@.*\n", diff, flags=re.MULTILINE):
            lines = hunk.splitlines()
            old, new = ("".join(f"{x[1:]}\n" for x in lines if x[:1] != sign) for sign in "+-")
            assert text.count(old) == 1, f"{name} does not have this exactly once:\n{old}"
            text = text.replace(old, new)
        path.write_text(text, encoding="utf-8")


def _is_installed(name: str) -> bool:
    return bool(shutil.which(name) or (name.isidentifier() and importlib.util.find_spec(name)))


def _matches(pattern: str, text: str) -> bool:
    """`...` stands for any text, and all white space is alike."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(pattern, text, flags)
