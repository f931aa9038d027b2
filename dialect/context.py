"""MLIR contexts that know the `npu` dialect, IR as text, and MLIR's locations and diagnostics."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

# Importing a module of ops adds them to the dialect.
import npuc.dialect.ops.dma
import npuc.dialect.ops.steps
import npuc.dialect.ops.tiles  # noqa: F401
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.locks import Lock
from npuc.dialect.mlir import ir
from npuc.dialect.records import Invalid
from npuc.dialect.types import Npu

_LOAD_LOCK = Lock()  # Loading a dialect from two threads at once crashes MLIR.
_RECENT, _USES = threading.local(), 64


def new_context() -> ir.Context:
    """A context with the `npu` dialect, which also takes ops of unregistered dialects."""
    with _LOAD_LOCK:
        context = ir.Context()
        context.allow_unregistered_dialects = True
        with context, ir.Location.unknown():
            Npu.load()
    return context


def recent_context() -> ir.Context:
    """For IR that is dropped soon. A context takes 20 ms to make, but frees no attribute."""
    uses = _RECENT.uses = getattr(_RECENT, "uses", -1) + 1
    if uses % _USES == 0 or not hasattr(_RECENT, "context"):
        _RECENT.context = new_context()
    return _RECENT.context


def parse_module(text: str, context: ir.Context | None = None) -> ir.Module:
    """Parse and verify a module, by default in a new context."""
    with diagnostics_as_errors():
        return ir.Module.parse(text, context or new_context())


def print_module(module: ir.Module, locations: bool = True) -> str:
    """The text of a valid module. With `locations`, parsing it again loses nothing."""
    return str(module.operation.get_asm(enable_debug_info=locations, assume_verified=True))


def verify(module: ir.Module) -> None:
    with diagnostics_as_errors():
        module.operation.verify()


@contextmanager
def diagnostics_as_errors() -> Iterator[None]:
    """Turn a failure of MLIR's parser, verifier or passes into an NpuError at its location."""
    try:
        yield
    except ir.MLIRError as error:
        if not error.error_diagnostics:
            raise NpuError(str(error)) from None
        first = error.error_diagnostics[0]
        # Unlike an op's, a diagnostic's location does not come as its own subclass.
        location = ir.Location.from_attr(first.location.attr, first.location.context)
        raise NpuError(first.message, source_location(location)) from None


def source_location(location: ir.Location) -> SourceLocation | None:
    """The first place in a source file that an MLIR location names."""
    if isinstance(location, ir.FileLineColLoc):
        return SourceLocation(location.filename, location.start_line, location.start_col)
    if isinstance(location, ir.CallSiteLoc):
        inner = [location.callee, location.caller]
    elif isinstance(location, ir.FusedLoc):
        inner = list(location.locations)
    elif isinstance(location, ir.NameLoc):
        place = source_location(location.child_loc)
        return place and replace(place, module=location.name_str)
    else:
        inner = []
    return next(filter(None, map(source_location, inner)), None)


def error_at(op: ir.OpView | ir.Operation, message: str) -> NpuError:
    """An error that points at the source line of an op."""
    return NpuError(message, source_location(op.location))


@contextmanager
def reported_at(op: ir.OpView | ir.Operation, subject: str) -> Iterator[None]:
    """Turns a broken rule into an error at an op. The message goes on from `subject`."""
    try:
        yield
    except Invalid as error:
        raise error_at(op, f"{subject} {error}") from None


def location_of(place: SourceLocation | None) -> ir.Location:
    if place is None:
        return ir.Location.unknown()
    line = ir.Location.file(place.file, place.line, place.column)
    return ir.Location.name(place.module, line) if place.module else line


@contextmanager
def blamed(op: ir.OpView | ir.Operation) -> Iterator[None]:
    """Notes on any exception where in the source the op at hand is. `blame_of` reads that."""
    location = source_location(op.location)
    try:
        yield
    except Exception as error:
        vars(error).setdefault("blame", location)
        raise


def blame_of(error: Exception) -> SourceLocation | None:
    return vars(error).get("blame")
