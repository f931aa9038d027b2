"""Names and their values, the functions that can be inlined, and what a kernel has captured."""

import ast
import builtins
import inspect
import types
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from npuc.compiler.frontend import python_source
from npuc.compiler.language.foreign_names import FOR_FUNCTIONS, misspelt
from npuc.compiler.symbolic.captures import MISSING, Captures
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.structures import Opaque


@dataclass(frozen=True)
class Unavailable(Opaque):
    """Stands for a variable whose value did not outlive a run-time loop."""

    reason: str


@dataclass(eq=False)
class Environment:
    """The variables of one call, inside those of the function or the file around it."""

    file: str
    variables: dict[str, Any] = field(default_factory=dict)
    parent: "Environment | None" = None

    def lookup(self, name: str, captures: Captures) -> Any:
        if name in self.variables:
            return self.variables[name]
        return self.parent.lookup(name, captures) if self.parent else MISSING

    def names(self) -> Iterable[str]:
        return [*self.variables, *(self.parent.names() if self.parent else ())]

    @property
    def is_python(self) -> bool:
        return self.parent is not None and self.parent.is_python


class _PythonEnvironment(Environment):
    """A Python function's closure, its module and the builtins."""

    def __init__(self, function: types.FunctionType) -> None:
        super().__init__(function.__code__.co_filename)
        self._globals = function.__globals__
        cells = function.__closure__ or ()
        self._cells = dict(zip(function.__code__.co_freevars, cells, strict=True))

    def lookup(self, name: str, captures: Captures) -> Any:
        if name in self._cells:
            cell = self._cells[name]
            return captures.read(id(cell), partial(_contents, cell))
        value = captures.read((id(self._globals), name), partial(self._globals.get, name, MISSING))
        return getattr(builtins, name, MISSING) if value is MISSING else value

    def names(self) -> Iterable[str]:
        return [*self._cells, *self._globals]

    @property
    def is_python(self) -> bool:
        return True


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@dataclass(frozen=True, eq=False, repr=False)
class Function(Opaque):
    """A kernel or a helper, from either front end. `signature` holds its defaults."""

    name: str
    node: ast.FunctionDef | ast.Lambda
    signature: inspect.Signature
    environment: Environment

    @staticmethod
    def from_python(function: types.FunctionType, captures: Captures) -> "Function":
        for name in ("__code__", "__defaults__", "__kwdefaults__"):  # Autoreload replaces these.
            captures.read((id(function), name), partial(getattr, function, name))
        signature = inspect.signature(function, follow_wrapped=False)
        node = python_source.syntax_tree(function)
        return Function(function.__name__, node, signature, _PythonEnvironment(function))

    @property
    def location(self) -> SourceLocation:
        return SourceLocation(self.environment.file, self.node.lineno, self.node.col_offset + 1)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        """The elaborator inlines it, so only a library gets here, as with `sorted(key=...)`."""
        raise NpuError(f"Python's libraries cannot call the kernel's {self.name}; write a loop")

    def __repr__(self) -> str:
        return f"<function {self.name} at {id(self):#x}>"


class Inlinable(ABC):
    """A kernel, which another kernel may call as it calls a helper."""

    def __init__(self, definition: Function | types.FunctionType) -> None:
        self.definition = definition

    @property
    @abstractmethod
    def parameters(self) -> inspect.Signature:
        """The kernel's parameters, with their annotations evaluated."""


def unknown_name(what: str, name: str, known: Iterable[str], of_language: bool = False) -> NpuError:
    """`of_language` says that a function or a dtype of the language was looked for."""
    if name in FOR_FUNCTIONS and of_language:
        return NpuError(f"{what} {name!r}; use {FOR_FUNCTIONS[name]}")
    close = misspelt(name, known)
    return NpuError(f"{what} {name!r}" + (f"; did you mean {close!r}?" if close else ""))
