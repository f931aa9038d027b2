"""Counts what the calls inside a `with profile()` do."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import zip_longest


@dataclass
class Profile:
    """Device figures are counted by the simulator as it runs. A real NPU gives none of them."""

    compilations: int = 0
    dispatches: int = 0
    configurations: int = 0  # Loads of the array.
    cores: int = 0  # The most that computed in one dispatch.
    macs: int = 0
    vector_elements: int = 0  # Of floating-point and tensor-integer arithmetic.
    scalar_elements: int = 0
    ddr_bytes_by_column: list[int] = field(default_factory=list)
    modelled_seconds: float | None = None

    @property
    def ddr_bytes(self) -> int:
        """Moved by the shim DMAs, in both directions."""
        return sum(self.ddr_bytes_by_column)

    @property
    def vector_share(self) -> float:
        """The part of the cores' arithmetic that ran on vectors, or 0 if there was none."""
        return self.vector_elements / (self.vector_elements + self.scalar_elements or 1)

    def __str__(self) -> str:
        rows = {
            "compilations": f"{self.compilations:,}",
            "dispatches": f"{self.dispatches:,}",
            "configurations": f"{self.configurations:,}",
            "cores": f"{self.cores}",
            "DDR bytes": f"{self.ddr_bytes:,}",
            "MACs": f"{self.macs:,}",
            "vector share": f"{self.vector_share:.2%}",
        }
        if self.modelled_seconds is not None:
            rows["modelled time"] = f"{self.modelled_seconds * 1e3:,.3f} ms"
        width = max(map(len, rows.values()))
        return "\n".join(f"{name:<16}{value:>{width}}" for name, value in rows.items())


_open: ContextVar[tuple[Profile, ...]] = ContextVar("npuc.profiles", default=())
_adding = threading.Lock()  # Threads that run in copies of one context share its profiles.


@contextmanager
def profile() -> Iterator[Profile]:
    """Counts the calls inside, in this thread. Profiles may nest, and each sees all its calls."""
    counts = Profile()
    token = _open.set((*_open.get(), counts))
    try:
        yield counts
    finally:
        _open.reset(token)


def open_profiles() -> tuple[Profile, ...]:
    return _open.get()


def record(
    *,
    compilations: int = 0,
    dispatches: int = 0,
    configurations: int = 0,
    cores: int = 0,
    macs: int = 0,
    vector_elements: int = 0,
    scalar_elements: int = 0,
    ddr_bytes_by_column: Sequence[int] = (),
    modelled_seconds: float | None = None,
) -> None:
    """Adds to every open profile. Of `cores`, each keeps the largest."""
    with _adding:
        for counts in _open.get():
            counts.compilations += compilations
            counts.dispatches += dispatches
            counts.configurations += configurations
            counts.cores = max(counts.cores, cores)
            counts.macs += macs
            counts.vector_elements += vector_elements
            counts.scalar_elements += scalar_elements
            columns = zip_longest(counts.ddr_bytes_by_column, ddr_bytes_by_column, fillvalue=0)
            counts.ddr_bytes_by_column = [sum(pair) for pair in columns]
            if modelled_seconds is not None:
                counts.modelled_seconds = (counts.modelled_seconds or 0.0) + modelled_seconds
