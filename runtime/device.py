"""What the runtime needs from a device. The simulator and XRT both give it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from npuc.dialect.configurations import Costs
from npuc.dialect.dtypes import Array
from npuc.dialect.skeleton import STACK_BYTES
from npuc.dialect.target import Target


@dataclass(frozen=True)
class Configuration:
    """One load of the array: `aie.mlir` without a runtime sequence."""

    target: Target
    text: str
    functions: tuple[str, ...]  # The tile functions, in the order of their opcodes.
    stack_bytes: int = STACK_BYTES
    costs: Costs = field(default_factory=dict, compare=False)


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
    """Runs instruction streams, and adds what it counts to the open profiles."""

    @property
    def name(self) -> str: ...

    @property
    def dispatch_seconds(self) -> float | None:
        """The longest that one dispatch should take, if the device has a watchdog."""

    def allocate(self, size: int) -> Buffer: ...

    def run(self, configuration: Configuration, stream: bytes, buffers: Sequence[Buffer]) -> None:
        """Loads the configuration unless it is loaded, and runs one dispatch to its end."""
