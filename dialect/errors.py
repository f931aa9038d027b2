"""The errors that users see, and the places in their source that those point at."""

import linecache
from dataclasses import dataclass


@dataclass(frozen=True)
class SourceLocation:
    """A place in a kernel's source. Lines and columns count from 1."""

    file: str
    line: int
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The source line with a caret under the column, or "" if the source is not at hand."""
        text = linecache.getline(self.file, self.line).rstrip()
        if not text:
            return ""
        indent = "".join(c if c == "\t" else " " for c in text[: self.column - 1])
        return f"{text}\n{indent}^"


class NpuError(Exception):
    """Any error that a user can cause. It names the cause and, in a kernel, the line."""

    def __init__(self, message: str, location: SourceLocation | None = None) -> None:
        self.message = message
        self.location = location
        if location is not None:
            message = f"{location}: {message}\n{location.excerpt()}".rstrip()
        super().__init__(message)

    def __reduce__(self) -> tuple[object, ...]:
        """Lets an error leave a worker process, whatever its subclass's constructor takes."""
        return _restored, (type(self), self.args), vars(self)

    def at(self, location: SourceLocation | None) -> "NpuError":
        """This error, now pointing at `location` if there is one."""
        if location is not None:
            NpuError.__init__(self, self.message, location)
        return self


def _restored(kind: type[NpuError], args: tuple[object, ...]) -> NpuError:
    return kind.__new__(kind, *args)
