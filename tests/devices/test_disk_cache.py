"""The disk cache under damage, crowding and races."""

import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from npuc.runtime.cache import DiskCache, digest


def entries(folder: Path) -> list[Path]:
    return sorted((folder / "entries").iterdir())


def test_an_entry_is_built_once_for_its_kind_and_key(tmp_path: Path) -> None:
    cache = DiskCache(tmp_path)
    assert cache.fetch("a", ["key"], lambda: b"first") == b"first"
    assert DiskCache(tmp_path).fetch("a", iter(["key"]), lambda: b"second") == b"first"
    assert cache.fetch("b", ["key"], lambda: b"") == b""
    assert cache.get("b", ["key"]) == b""
    assert cache.get("a", ["k", "ey"]) is None
    assert digest(["ab", "c"]) != digest(["a", "bc"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: b"",
        lambda stored: stored[:-1],
        lambda stored: stored + b"x",
        lambda stored: stored[:-1] + b"X",
        lambda stored: stored.replace(b"cache 1", b"cache 2"),
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path: Path, damage: Callable[[bytes], bytes]) -> None:
    cache = DiskCache(tmp_path)
    cache.put("a", ["key"], b"payload")
    (path,) = entries(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.fetch("a", ["key"], lambda: b"rebuilt") == b"rebuilt"
    assert cache.get("a", ["key"]) == b"rebuilt"


def test_an_entry_cannot_pass_for_another(tmp_path: Path) -> None:
    cache = DiskCache(tmp_path)
    cache.put("a", ["one"], b"1")
    cache.put("a", ["two"], b"2")
    first, second = entries(tmp_path)
    second.write_bytes(first.read_bytes())
    assert [cache.get("a", [key]) for key in ("one", "two")] in ([b"1", None], [None, b"2"])


def test_the_entries_unused_for_longest_go_first(tmp_path: Path) -> None:
    cache = DiskCache(tmp_path, max_bytes=3500)
    for key in "abc":
        cache.put("k", [key], bytes(1000))
        for path in entries(tmp_path):  # File times are too coarse to order these by themselves.
            os.utime(path, (0, path.stat().st_mtime - 10))
    cache.get("k", ["a"])
    cache.put("k", ["d"], bytes(1000))
    assert [key for key in "abcd" if cache.get("k", [key])] == ["a", "c", "d"]
    assert cache.size() <= 3500


def test_only_abandoned_partial_files_are_removed(tmp_path: Path) -> None:
    (tmp_path / "entries").mkdir()
    old, fresh = (tmp_path / "entries" / f"{name}.partial" for name in ("old", "fresh"))
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    DiskCache(tmp_path, max_bytes=3500).put("k", ["a"], bytes(1000))
    assert (old.exists(), fresh.exists()) == (False, True)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    assert DiskCache(tmp_path / "file").fetch("a", ["key"], lambda: b"built") == b"built"


def test_a_failed_build_stores_nothing(tmp_path: Path) -> None:
    with pytest.raises(ZeroDivisionError):
        DiskCache(tmp_path).fetch("a", ["key"], lambda: bytes(1 // 0))
    assert DiskCache(tmp_path).get("a", ["key"]) is None


WRITER = """
import sys, pathlib
from npuc.runtime.cache import DiskCache
for n in range(150):
    DiskCache(pathlib.Path(sys.argv[1])).put("k", ["shared"], bytes([n]) * 200_000)
"""


def test_readers_see_whole_entries_while_threads_and_processes_write(tmp_path: Path) -> None:
    cache = DiskCache(tmp_path)
    cache.put("k", ["shared"], bytes(200_000))

    def write_and_read(n: int) -> bytes | None:
        cache.put("k", ["shared"], bytes([n]) * 200_000)
        return cache.get("k", ["shared"])

    with (
        subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) as writer,
        ThreadPoolExecutor(4) as pool,
    ):
        while writer.poll() is None:
            for data in pool.map(write_and_read, range(8)):
                assert data is not None
                assert data == data[:1] * 200_000
    assert writer.returncode == 0
    assert len(entries(tmp_path)) == 1
