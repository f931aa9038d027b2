"""The simulator as a device."""

from collections.abc import Sequence

from npuc.dialect.errors import NpuError
from npuc.runtime.cache import DiskCodeCache
from npuc.runtime.device import Buffer, Configuration
from npuc.runtime.profiling.profile import host_time, record
from npuc.simulator.array import Array, Counts
from npuc.simulator.host import HostBuffer
from npuc.simulator.native.jit import CodeCache


class SimDevice:
    """One simulated NPU, which takes configurations of both targets.

    With a `seed`, cores and DMAs act in a shuffled order. Machine code is kept in `cache`, or by
    default on disk.
    """

    name = "sim"
    dispatch_seconds: float | None = None

    def __init__(self, seed: int | None = None, cache: CodeCache | None = None) -> None:
        self._array = Array(seed, DiskCodeCache() if cache is None else cache)

    def allocate(self, size: int) -> HostBuffer:
        return HostBuffer(size)

    def run(self, configuration: Configuration, stream: bytes, buffers: Sequence[Buffer]) -> None:
        own = [buffer for buffer in buffers if isinstance(buffer, HostBuffer)]
        if len(own) != len(buffers):
            raise NpuError("the simulator was given a buffer of another device")
        with host_time(counted=False):
            counts = self._array.run(configuration.text, stream, own)
        if counts.warnings:
            self._array.unload()
            raise counts.warnings[0]
        record_dispatch(counts)


def record_dispatch(counts: Counts) -> None:
    record(
        dispatches=1,
        configurations=counts.loads,
        cores=counts.cores,
        macs=counts.macs,
        vector_elements=counts.vector_elements,
        scalar_elements=counts.scalar_elements,
        ddr_bytes_by_column=counts.ddr_bytes,
    )
