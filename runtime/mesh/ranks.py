"""The MPI ranks behind a mesh. Only this module imports mpi4py, and only under `mpiexec`.

By default a rank that fails waits in MPI's shutdown while the others wait for it in a collective.
Here an uncaught exception aborts the job, and so does a rank that leaves while others need it.
"""

import atexit
import importlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from functools import cache
from types import TracebackType
from typing import Any

from npuc.dialect.errors import NpuError

_LAUNCHER_VARIABLES = ("PMI_SIZE", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE")
_LEAVING = "leaving"
_DRAIN_SECONDS = 0.3  # An abort can overtake what the launcher has yet to print.


def launched() -> bool:
    """Whether an MPI launcher started this process."""
    return any(name in os.environ for name in _LAUNCHER_VARIABLES)


class World:
    """All the ranks of the job, on a communicator that the user's own messages cannot meet."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._communicator = mpi, mpi.COMM_WORLD.Dup()
        self.rank: int = self._communicator.Get_rank()
        self.size: int = self._communicator.Get_size()
        end_job_on_failure()
        atexit.register(self._leave)

    def exchange(self, outgoing: Sequence[Any]) -> list[Any]:
        """Sends each rank its entry, and gives what each sent here."""
        incoming: list[Any] = self._communicator.alltoall(outgoing)
        for rank, entry in enumerate(incoming):
            if isinstance(entry, str) and entry == _LEAVING:
                raise NpuError(f"rank {rank} ended while the mesh still needed it")
        return incoming

    def _leave(self) -> None:
        """Meets the others' next exchange, which in a job that went well is their own leaving."""
        if not self._mpi.Is_finalized():
            incoming = self._communicator.alltoall([_LEAVING] * self.size)
            if not all(isinstance(entry, str) for entry in incoming):
                _abort("ended while the mesh still needed it")


@cache
def end_job_on_failure() -> None:
    """From now on an uncaught exception ends every rank, even before there is a mesh."""
    report = sys.excepthook

    def fail(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            report(kind, error, trace)
        finally:
            _abort("failed")

    sys.excepthook = fail


def _abort(what: str) -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized():
        if not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
            _announce(mpi.COMM_WORLD.Get_rank(), what)
            mpi.COMM_WORLD.Abort(1)
    elif os.environ.get("PMI_SIZE", "1") != "1":
        # MPICH's launcher overlooks the exit status of a rank that never joined, but not a signal.
        _announce(os.environ.get("PMI_RANK", "?"), what)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _announce(rank: int | str, what: str) -> None:
    sys.stdout.flush()
    print(f"npuc: rank {rank} {what}, so the job ends", file=sys.stderr, flush=True)
    time.sleep(_DRAIN_SECONDS)


@cache
def world() -> World:
    try:
        return World(importlib.import_module("mpi4py.MPI"))
    except (ImportError, RuntimeError) as error:  # The latter if it finds no MPI library.
        raise NpuError(
            f"a mesh under mpiexec needs mpi4py and an MPI library; install npuc[mpi] ({error})"
        ) from None
