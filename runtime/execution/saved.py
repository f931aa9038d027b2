"""An executable as files, from which it runs at any size without its source."""

import importlib.metadata
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from npuc.dialect.errors import NpuError
from npuc.dialect.mlir import ir
from npuc.runtime.arguments import signature_json
from npuc.runtime.arguments.signature import Signature
from npuc.runtime.cache import build_identity, digest
from npuc.runtime.options import Options

# What lasts is the signature and the PROGRAM. The lowered MODULE is a cache, which serves only the
# build that made it. Format 1 has no PROGRAM, so its MODULE is cut back to the level of steps.
VERSION = 2
MANIFEST, PROGRAM, MODULE = "executable.json", "program.mlir", "executable.mlir"


class Saved(NamedTuple):
    program: str  # At the level of tensors, or of steps.
    text: str | None  # The lowered module, if this build of npuc made it.
    signature: Signature
    options: Options


def files_of(saved: Saved) -> dict[str, bytes]:
    """The device and `check` are left out: they are for whoever runs it to choose."""
    manifest = {
        "version": VERSION,
        "npuc": importlib.metadata.version("npuc"),
        "build": build_identity(),
        "target": saved.options.target,
        "precision": saved.options.precision,
        "signature": signature_json.to_json(saved.signature),
        "program": digest([saved.program]),
        "module": digest([saved.text or ""]),
    }
    try:
        listing = json.dumps(manifest, indent=1)
    except TypeError as error:
        raise NpuError(f"{saved.signature.kernel}'s signature cannot be saved: {error}") from None
    texts = {MANIFEST: listing + "\n", PROGRAM: saved.program, MODULE: saved.text or ""}
    return {name: text.encode() for name, text in texts.items()}


def read_saved(folder: Path) -> Saved:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] not in range(1, VERSION + 1):
            raise NpuError(
                f"it is in format {manifest['version']} of npuc {manifest['npuc']}, and this npuc "
                f"reads formats up to {VERSION}; upgrade npuc, or compile it again"
            )
        text = None
        if "program" in manifest:
            program = _unchanged(folder / PROGRAM, manifest["program"])
            with suppress(OSError, ValueError, NpuError):
                if manifest["build"] == build_identity():
                    text = _unchanged(folder / MODULE, manifest["module"])
        else:
            program = steps_of(_unchanged(folder / MODULE, manifest["module"]))
        options = Options(target=manifest["target"], precision=manifest["precision"])
        signature = signature_json.from_json(manifest["signature"])
        return Saved(program, text, signature, options)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}"
    except NpuError as error:
        reason = error.message
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it is damaged ({error!r})"
    raise NpuError(f"cannot load an executable from {folder}: {reason}")


def _unchanged(path: Path, expected: str) -> str:
    text = path.read_bytes().decode()
    if digest([text]) != expected:
        raise NpuError(f"{path.name} has changed since it was saved")
    return text


def steps_of(lowered: str) -> str:
    """The stream program and the steps of a lowered module, whatever form its routines have."""
    with ir.Context() as context:  # Without the dialect, whose verifiers are those of today.
        context.allow_unregistered_dialects = True
        try:
            module = ir.Module.parse(lowered)
        except ir.MLIRError:
            raise NpuError(f"{MODULE} is not MLIR") from None
        for op in list(module.body.operations):
            if op.operation.name != "func.func":
                op.erase()
        return str(module.operation.get_asm(enable_debug_info=True))
