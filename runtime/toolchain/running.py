"""Runs a tool in a folder of its own, which is kept, with the log, only if something fails."""

import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from npuc.dialect.errors import NpuError
from npuc.runtime.cache import cache_folder

DESIGN, LOG = "aie.mlir", "log.txt"
TOOL_SECONDS = 1800
KEPT_FAILURES = 5
_QUOTED_LINES, _QUOTED_COLUMNS = 4, 300


class ToolError(NpuError):
    """One of AMD's tools failed, or did not make what it should have."""


@contextmanager
def workspace(design: str, notes: Sequence[str] = ()) -> Iterator[Path]:
    """A folder that holds the design. A ToolError inside gains the notes and the log's path."""
    with tempfile.TemporaryDirectory(prefix="npuc-") as name:
        folder = Path(name)
        (folder / DESIGN).write_text(design, encoding="utf-8")
        try:
            yield folder
        except ToolError as error:
            raise ToolError("\n".join([error.message, *notes, _keep(folder)])) from None


def run_tool(command: Sequence[str | Path], folder: Path) -> str:
    """Runs the command in the folder, adds its output to the log there, and gives that output."""
    words, tool = [str(word) for word in command], Path(command[0]).name
    try:
        result = subprocess.run(
            words,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=TOOL_SECONDS,
        )
        output, failure = result.stdout, result.returncode and f"exit status {result.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        output, failure = "", str(error)
    with (folder / LOG).open("a", encoding="utf-8") as log:
        log.write(f"$ {shlex.join(words)}\n{output}\n")
    if failure:
        raise ToolError("\n  ".join([f"{tool} failed ({failure})", *_telling_lines(output)]))
    return output


def read_output(path: Path) -> bytes:
    if not path.is_file():
        raise ToolError(f"aiecc reported success, but wrote no {path.name}")
    return path.read_bytes()


def _telling_lines(output: str) -> list[str]:
    lines = [line.strip()[:_QUOTED_COLUMNS] for line in output.splitlines() if line.strip()]
    errors = list(dict.fromkeys(line for line in lines if "error" in line.lower()))
    return errors[:_QUOTED_LINES] or lines[-_QUOTED_LINES:]


def _keep(folder: Path) -> str:
    failures = cache_folder() / "failures"
    try:
        failures.mkdir(parents=True, exist_ok=True)
        earlier = sorted(failures.glob("npuc-*"), key=lambda path: -path.stat().st_mtime_ns)
        for old in earlier[KEPT_FAILURES - 1 :]:
            shutil.rmtree(old, ignore_errors=True)
        kept = failures / folder.name
        kept.mkdir()
    except OSError:
        kept = Path(tempfile.mkdtemp(prefix="npuc-failure-"))
    for name in (DESIGN, LOG):
        shutil.copy(folder / name, kept)
    return f"The log and the design are kept in {kept}"
