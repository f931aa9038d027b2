"""An executable as files, from which it runs at any size without its source."""

import importlib.metadata
import json
from pathlib import Path
from typing import NamedTuple

from npuc.dialect.errors import NpuError
from npuc.runtime.arguments import signature_json
from npuc.runtime.arguments.signature import Signature
from npuc.runtime.cache import build_identity, digest
from npuc.runtime.options import Options

# What lasts is the signature, the stream program and the steps' tensor ops. Routines and
# configurations serve only the build that made them, which format 1 does not name.
VERSION = 2
MANIFEST, MODULE = "executable.json", "executable.mlir"


class Saved(NamedTuple):
    text: str  # The lowered module.
    signature: Signature
    options: Options
    stale: bool = False  # Another build of npuc lowered the steps.


def files_of(saved: Saved) -> dict[str, bytes]:
    """The device and `check` are left out: they are for whoever runs it to choose."""
    manifest = {
        "version": VERSION,
        "npuc": importlib.metadata.version("npuc"),
        "build": build_identity(),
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
        if manifest["version"] not in range(1, VERSION + 1):
            raise NpuError(
                f"it is in format {manifest['version']} of npuc {manifest['npuc']}, and this npuc "
                f"reads formats up to {VERSION}; upgrade npuc, or compile it again"
            )
        text = (folder / MODULE).read_bytes().decode()
        if digest([text]) != manifest["module"]:
            raise NpuError(f"{MODULE} has changed since it was saved")
        options = Options(target=manifest["target"], precision=manifest["precision"])
        signature = signature_json.from_json(manifest["signature"])
        return Saved(text, signature, options, manifest.get("build") != build_identity())
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}"
    except NpuError as error:
        reason = error.message
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it is damaged ({error!r})"
    raise NpuError(f"cannot load an executable from {folder}: {reason}")
