"""The disk cache: lowered modules, plans, sizes of code, xclbins and the simulator's machine code.

An entry is one file that starts with a format version and a digest of the rest. It is written
under another name and then renamed, so a reader sees all of it or none, and neither threads nor
processes need a lock. The cache only saves time: if it cannot be used, the work is done again.
"""

import hashlib
import importlib.metadata
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

MAGIC = b"npuc cache 1\n"
MAX_BYTES = 2**30
TRIMS_PER_FILL = 64  # So the cache overshoots by about that part of its size.
ABANDONED_SECONDS = 3600  # A partial file this old has lost its writer.
_DIGEST_BYTES = hashlib.sha256().digest_size
_PARTIAL = ".partial"

Key = Iterable[str | bytes]
_Value = TypeVar("_Value")


def cache_folder() -> Path:
    if chosen := os.environ.get("NPUC_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return (Path(base) if base else Path(os.path.expanduser("~/.cache"))) / "npuc"


def digest(parts: Key) -> str:
    """A hash of the parts in which their boundaries count."""
    state = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def build_identity() -> str:
    """Stands for this npuc and its MLIR. It covers the sources, which change without a release."""
    return identity_of("dialect", "passes", "compiler", "simulator", "runtime")


@cache
def identity_of(*packages: str) -> str:
    """Of the sources in these folders or files."""
    root = Path(__file__).parent.parent
    named = [root / name for name in packages]
    files = sorted(path for each in named for path in (each, *each.rglob("*.*")))
    sources = [path.read_bytes() for path in files if path.suffix in (".py", ".mlir", ".lark")]
    return digest([importlib.metadata.version("torch-mlir"), *sources])


@dataclass(frozen=True)
class DiskCache:
    """Bytes by kind and key. Past `max_bytes`, the entries unused for longest go."""

    folder: Path
    max_bytes: int = MAX_BYTES
    marks_use: bool = True  # Otherwise a hit writes nothing, and the oldest entries go first.

    def fetch(self, kind: str, key: Key, build: Callable[[], bytes]) -> bytes:
        """The entry, built and stored first if it is absent or damaged."""
        key = list(key)
        data = self.get(kind, key)
        if data is None:
            data = build()
            self.put(kind, key, data)
        return data

    def get(self, kind: str, key: Key) -> bytes | None:
        path = self._path(kind, key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        data = stored[len(MAGIC) + _DIGEST_BYTES :]
        if not stored.startswith(_seal(path, data)):
            return None
        if self.marks_use:
            with suppress(OSError):
                os.utime(path)
        return data

    def put(self, kind: str, key: Key, data: bytes) -> None:
        path = self._path(kind, key)
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # It holds native code.
            path.parent.mkdir(exist_ok=True, mode=0o700)
            handle, partial = tempfile.mkstemp(_PARTIAL, dir=path.parent)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_seal(path, data) + data)
                os.replace(partial, path)
            finally:
                Path(partial).unlink(missing_ok=True)
            # Trimming looks at every entry, so it is done by lot, as often as the bytes call for.
            if int(path.stem, 16) % max(self.max_bytes, 1) < len(data) * TRIMS_PER_FILL:
                self._trim()

    def size(self) -> int:
        return sum(status.st_size for _, status in self._files())

    def _path(self, kind: str, key: Key) -> Path:
        return self.folder / "entries" / f"{digest(key)}.{kind}"

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        files = []
        for path in (self.folder / "entries").glob("*"):
            with suppress(OSError):  # Another process may have removed it.
                files.append((path, path.stat()))
        return files

    def _trim(self) -> None:
        kept = 0
        for path, status in sorted(self._files(), key=lambda file: -file[1].st_mtime_ns):
            if path.suffix == _PARTIAL:
                remove = time.time() - status.st_mtime > ABANDONED_SECONDS
            else:
                kept += status.st_size
                remove = kept > self.max_bytes
            if remove:
                with suppress(OSError):
                    path.unlink()


def default_cache() -> DiskCache:
    return DiskCache(cache_folder())


def remembered(kind: str, key: Key, build: Callable[[], _Value]) -> _Value:
    """A Python value through the cache. The key has to cover the code that defines its class."""
    value: _Value = pickle.loads(default_cache().fetch(kind, key, lambda: pickle.dumps(build())))
    return value


def _seal(path: Path, data: bytes) -> bytes:
    """What an entry starts with. It covers the name too, so no entry can pass for another."""
    return MAGIC + bytes.fromhex(digest([path.name, data]))
