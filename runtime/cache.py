"""The disk cache, as the runtime and the simulator use it."""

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
