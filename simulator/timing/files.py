"""Writes the model's reports."""

import os
from pathlib import Path

from npuc.dialect.errors import NpuError


def write_text(path: str | os.PathLike[str], text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise NpuError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
