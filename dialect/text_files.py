"""Text as users save it: kernels, IR and designs."""

import codecs
import os

from npuc.dialect.errors import NpuError


def read_text(path: str | os.PathLike[str], most: int | None = None) -> str:
    """A file's text. One of more than `most` bytes is refused before it is read whole."""
    try:
        with open(path, "rb") as file:
            data = file.read(None if most is None else most + 1)
    except (OSError, ValueError) as error:
        raise NpuError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if most is not None and len(data) > most:
        raise NpuError(f"{path} is larger than the limit of {most} bytes")
    return decode_text(data, os.fspath(path))


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 after its byte-order mark, as PowerShell's `>` writes. Lines end in LF."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise NpuError(f"{name}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:  # As UTF-16 without its mark has, which is valid UTF-8 too.
        line = text.partition("\0")[0].count("\n") + 1
        raise NpuError(
            f"{name}:{line}: this is not UTF-8 text, since it holds NUL; save it as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")
