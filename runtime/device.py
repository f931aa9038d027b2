"""What the runtime needs from a device. The simulator and XRT both give it."""

from collections.abc import Sequence
from typing import Protocol

from npuc.dialect.configurations import Configuration as Configuration
from npuc.dialect.dtypes import Array


class Buffer(Protocol):
    """Memory that the shim DMAs can reach. Offsets and sizes are in bytes."""

    @property
    def size(self) -> int: ...

    def write(self, offset: int, data: Array) -> None:
        """Copies contiguous uint8 `data` to the device."""

    def read(self, offset: int, size: int) -> Array:
        """A uint8 copy of the device's bytes."""

    def forget(self, offset: int, size: int) -> None:
        """Says that these bytes hold nothing of value. The simulator makes them unwritten."""

    def unwritten(self, offset: int, size: int) -> Array | None:
        """For each byte, whether it came from unwritten memory. None if none did, or if unknown."""


class Device(Protocol):
    """Runs instruction streams, and adds what it counts to the open profiles.

    One with a true `takes_patches` keeps the last stream, and is given the `Stream` and not its
    bytes.
    """

    @property
    def name(self) -> str: ...

    @property
    def dispatch_seconds(self) -> float | None:
        """The longest that one dispatch should take, if the device has a watchdog."""

    def allocate(self, size: int) -> Buffer: ...

    def run(self, configuration: Configuration, stream: bytes, buffers: Sequence[Buffer]) -> None:
        """Loads the configuration unless it is loaded, and runs one dispatch to its end."""
