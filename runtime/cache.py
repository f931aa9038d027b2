"""The disk cache, as the runtime and the simulator use it.

Entries are checksummed and renamed into place. Their keys:

- A kernel's lowered module: its IR, with its helpers and captured constants in it; the target and
  precision; npuc's sources; the MLIR wheel's version.
- A step's plan: the lowered module, and the step's sizes and strides.
- A tile function's size and cycles: its name, the target, and the generators' sources.
- An xclbin, with its real sizes: the configuration's text, the flags, and the tools' versions.
- Packed weights, modelled times and the verdicts on torch's calls: their inputs, and the sources.
- The simulator's machine code: the cores' code, the simulator's sources, and the host CPU.
"""

from npuc.dialect.disk_cache import (
    DiskCache,
    Key,
    build_identity,
    cache_folder,
    default_cache,
    digest,
    remembered,
)

__all__ = [
    "DiskCache",
    "DiskCodeCache",
    "Key",
    "build_identity",
    "cache_folder",
    "default_cache",
    "digest",
    "remembered",
]


class DiskCodeCache:
    """Keeps the simulator's machine code in npuc's disk cache."""

    def get(self, key: str) -> bytes | None:
        return default_cache().get("native", [key])

    def put(self, key: str, data: bytes) -> None:
        default_cache().put("native", [key], data)
