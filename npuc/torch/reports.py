"""Which parts of a compiled model ran on the NPU, which stayed in torch, and why."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple


class FallbackWarning(UserWarning):
    """Some of a compiled graph stays in torch."""


class Fallback(NamedTuple):
    """A call that stays in torch. `place` is the file and line of the model that makes it."""

    operator: str
    reason: str
    place: str

    def __str__(self) -> str:
        return f"{self.operator}{f' at {self.place}' if self.place else ''}: {self.reason}"


@dataclass(frozen=True, eq=False)
class Split:
    """How one graph is divided. Each of `kernels` lists the operators that it holds."""

    kernels: tuple[tuple[str, ...], ...]
    in_torch: tuple[Fallback, ...]


@dataclass
class Report:
    """The graphs that ran, each counted once."""

    graphs: list[Split] = field(default_factory=list)
    uploaded_bytes: int = 0  # Of weights that were sent to the device.

    @property
    def kernels(self) -> list[tuple[str, ...]]:
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    @property
    def in_torch(self) -> list[Fallback]:
        return [fallback for graph in self.graphs for fallback in graph.in_torch]

    def __str__(self) -> str:
        rows = {
            "graphs": len(self.graphs),
            "kernels": len(self.kernels),
            "operators on the NPU": sum(map(len, self.kernels)),
            "operators in torch": len(self.in_torch),
            "weight bytes sent": self.uploaded_bytes,
        }
        table = [f"{name:<22}{value:>10,}" for name, value in rows.items()]
        return "\n".join([*table, *listed(self.in_torch)])


def listed(fallbacks: list[Fallback] | tuple[Fallback, ...]) -> list[str]:
    counts = Counter(fallbacks)
    return [f"  {each}{f' ({n} times)' if n > 1 else ''}" for each, n in counts.items()]


_open: ContextVar[tuple[Report, ...]] = ContextVar("npuc.torch.reports", default=())


@contextmanager
def report() -> Iterator[Report]:
    """Describes the compiled graphs that run inside, in this thread."""
    made = Report()
    token = _open.set((*_open.get(), made))
    try:
        yield made
    finally:
        _open.reset(token)


def record_run(split: Split) -> None:
    for each in _open.get():
        if split not in each.graphs:
            each.graphs.append(split)


def record_upload(size: int) -> None:
    for each in _open.get():
        each.uploaded_bytes += size
