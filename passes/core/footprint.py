"""How much of a core's memory a set of tile functions would take, without lowering anything."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from npuc.dialect.aie import ops
from npuc.dialect.aie.size import Body, Estimate, measure, measure_functions, total
from npuc.dialect.isa import family_of, plain
from npuc.dialect.mlir import ir
from npuc.dialect.skeleton import DATA_BYTES, MEMORY_BYTES, RINGS, STACK_BYTES
from npuc.dialect.target import PROGRAM_BYTES, Target
from npuc.passes.core.library import emit_functions
from npuc.passes.core.sequencer import RingLocks, TileFunction, emit_core_body, emit_sequencer


def program_bytes(function_names: Iterable[str], target: Target) -> int:
    """The estimated program of a core with these functions, the sequencer included."""
    return footprint(function_names, target).program_bytes


def fits(function_names: Iterable[str], target: Target, room: int = PROGRAM_BYTES) -> bool:
    """Whether one configuration can hold these functions, in `room` bytes of program memory."""
    need = footprint(function_names, target)
    return (
        need.program_bytes <= room
        and need.data_bytes <= DATA_BYTES
        and need.stack_bytes <= STACK_BYTES
    )


def footprint(function_names: Iterable[str], target: Target) -> Estimate:
    """The same figures that the verifier finds in the lowered configuration."""
    return _footprint(frozenset(function_names), target)


@cache
def _footprint(names: frozenset[str], target: Target) -> Estimate:
    versions = {plain(name)[0]: name for name in names}
    functions = {
        symbol: replace(body, callees=frozenset(versions.get(c, c) for c in body.callees))
        for symbol, body in _sequencer(frozenset(versions), target).items()
    }
    for name in names:
        functions |= _with_subroutines(name, target)
    return total(_core(target), functions)


@cache
def _sequencer(names: frozenset[str], target: Target) -> dict[str, Body]:
    with _scratch() as module:
        index = ir.IndexType.get()
        emit_sequencer([TileFunction(n, (index,) * len(family_of(n).parameters)) for n in names])
        return measure_functions(module, target)


@cache
def _with_subroutines(name: str, target: Target) -> dict[str, Body]:
    with _scratch() as module:
        emit_functions([name], target)
        return measure_functions(module, target)


@cache
def _core(target: Target) -> Body:
    with _scratch() as module:
        tile = ops.tile(0, 0)
        memory, lock = ops.buffer(tile, "memory", STACK_BYTES, MEMORY_BYTES), ops.lock(tile, 0, 0)
        with ops.core(tile, STACK_BYTES):
            emit_core_body(memory, [RingLocks(lock, lock)] * len(RINGS), 0, 0)
        return measure(ops.children(module)[-1], target)


@contextmanager
def _scratch() -> Iterator[ir.Operation]:
    with ir.Context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            yield module.operation
