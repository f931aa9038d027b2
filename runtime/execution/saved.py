"""An executable as files, from which it runs at any size without its source."""

import importlib.metadata
import json
from pathlib import Path
from typing import NamedTuple

from npuc.dialect.errors import NpuError
from npuc.runtime.arguments import signature_json
from npuc.runtime.arguments.signature import Signature
from npuc.runtime.cache import digest
from npuc.runtime.options import Options

# The format covers what the planner assumes of a stored module: `dialect.isa`, `dialect.skeleton`
# and the routines' ops. Adding to those keeps it. Changing them needs a new one, and a migration.
VERSION = 1
MANIFEST, MODULE = "executable.json", "executable.mlir"


class Saved(NamedTuple):
    text: str  # The lowered module.
    signature: Signature
    options: Options


def files_of(saved: Saved) -> dict[str, bytes]:
    """The device and `check` are left out: they are for whoever runs it to choose."""
    manifest = {
        "version": VERSION,
        "npuc": importlib.metadata.version("npuc"),
        "target": saved.options.target,
        "precision": saved.options.precision,
        "signature": signature_json.to_json(saved.signature),
        "module": digest([saved.text]),
    }
    try:
        listing = json.dumps(manifest, indent=1)
    except TypeError as error:
        raise NpuError(f"{saved.signature.kernel}'s signature cannot be saved: {error}") from None
    return {MANIFEST: listing.encode() + b"\n", MODULE: saved.text.encode()}


def read_saved(folder: Path) -> Saved:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] != VERSION:
            raise NpuError(
                f"it is in format {manifest['version']} of npuc {manifest['npuc']}, and this npuc "
                f"reads format {VERSION}; upgrade npuc, or compile it again"
            )
        text = (folder / MODULE).read_bytes().decode()
        if digest([text]) != manifest["module"]:
            raise NpuError(f"{MODULE} has changed since it was saved")
        options = Options(target=manifest["target"], precision=manifest["precision"])
        return Saved(text, signature_json.from_json(manifest["signature"]), options)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}"
    except NpuError as error:
        reason = error.message
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it is damaged ({error!r})"
    raise NpuError(f"cannot load an executable from {folder}: {reason}")
