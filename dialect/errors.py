"""The errors that users see, and the places in their source that those point at."""

import linecache
from dataclasses import dataclass

_EXCERPT, _LINE = 200, 1000  # The most characters shown of a line of source, and of a message.


@dataclass(frozen=True)
class SourceLocation:
    """A place in a kernel's source. Lines and columns count from 1."""

    file: str
    line: int
    column: int = 1
    module: str = ""  # Of a torch model, whose modules share their lines.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}{self.in_module}"

    @property
    def in_module(self) -> str:
        return f" in {self.module}" * bool(self.module)

    def excerpt(self) -> str:
        """The source line with a caret under the column, or "" if the source is not at hand."""
        text = linecache.getline(self.file, self.line).rstrip()
        if not text:
            return ""
        start, column = max(0, self.column - 1 - _EXCERPT // 2), self.column - 1
        if len(text) > _EXCERPT:
            before, after = "..." * (start > 0), "..." * (start + _EXCERPT < len(text))
            text, column = f"{before}{text[start:][:_EXCERPT]}{after}", column - start + len(before)
        indent = "".join(c if c == "\t" else " " for c in text[:column])
        return f"{text}\n{indent}^"


class NpuError(Exception):
    """Any error that a user can cause. It names the cause and, in a kernel, the line."""

    def __init__(self, message: str, location: SourceLocation | None = None) -> None:
        self.message = message = "\n".join(map(_shortened, message.split("\n")))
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


def _shortened(line: str) -> str:
    """A message may quote a name, a value or an expression of any length."""
    return line if len(line) <= _LINE else f"{line[: _LINE // 2]} ... {line[5 - _LINE // 2 :]}"


def _restored(kind: type[NpuError], args: tuple[object, ...]) -> NpuError:
    return kind.__new__(kind, *args)


class HintWarning(UserWarning):
    """A `tile_hint` could not be followed."""
