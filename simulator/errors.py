"""What the simulator raises."""

from npuc.dialect.errors import NpuError
from npuc.dialect.generic.errors import DesignError, UnloweredError

__all__ = ["DesignError", "SimulatorFault", "UnloweredError"]


class SimulatorFault(NpuError):
    """A run did something that hardware would answer with a hang or with wrong data.

    `kind` is a short fixed phrase such as "deadlock" or "race". `stream_offset` is the byte offset
    of the stream command that started the task concerned, or else the one the stream had reached.
    """

    def __init__(self, kind: str, details: str, stream_offset: int | None = None) -> None:
        super().__init__(f"{kind}: {details}")
        self.kind = kind
        self.details = details
        self.stream_offset = stream_offset
