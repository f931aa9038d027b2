"""What is raised for the text of a design."""

from npuc.dialect.errors import NpuError


class DesignError(NpuError):
    """The design's text is malformed, breaks a limit, or uses what the simulator lacks."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message if line is None else f"aie.mlir line {line}: {message}")


class UnloweredError(DesignError):
    """The text needs `aie-opt` first: it is in custom syntax, or its tiles are not placed."""
