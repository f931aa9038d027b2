"""What tile functions would take of a core's memory and time, without lowering anything."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from npuc.dialect.aie import ops
from npuc.dialect.aie.size import (
    MARGIN,
    PROGRAM_ROOM,
    Estimate,
    Scheduled,
    Size,
    function_sizes,
    scheduled_functions,
    size_of,
    total,
)
from npuc.dialect.configurations import COST_VECTORS, DEPTHS
from npuc.dialect.core.cycles import call_cycles
from npuc.dialect.core.schedule import Turn
from npuc.dialect.disk_cache import identity_of, remembered
from npuc.dialect.isa import COPY, MERGED_FAMILIES, family_of, merged, parameters_of, plain
from npuc.dialect.mlir import ir
from npuc.dialect.skeleton import DATA_BYTES, STANDARD, Ring, stack_for
from npuc.dialect.target import Target
from npuc.passes.core.library import emit_functions
from npuc.passes.core.sequencer import (
    RESUME,
    RingLocks,
    TileFunction,
    emit_core_body,
    emit_sequencer,
)

# The parameter of each family that its innermost loop follows, and the vectors of 16 elements that
# go with 4 of it. For `gemv` they are the weights.
_PROBES = {
    **dict.fromkeys(("unary", "binary", "ternary"), ("vectors", 4)),
    **dict.fromkeys(("across", "fill", "iota", "splat"), ("count", 4)),
    **dict.fromkeys(("load", "store"), ("groups", 8)),
    "move": ("columns", 0.25),
    "transpose": ("columns", 64),
    "shift": ("vectors", 4),
    "window": ("taps", 16),  # For one tap. `_costs` gives it four vectors.
    "gather": ("columns", 0.25),
    "scatter": ("count", 8),
    "select": ("vectors", 4),  # For one pick, and the first pass.
    "panels": ("rows", 8),
    "arrange": ("inner", 16),
    "unblock": ("count", 32),
    **dict.fromkeys(("unpack", "decode"), ("depth", 64)),
    "expand": ("depth", 256),
    "gemv": ("k", 64),
}
_PIECES = 8  # In each direction, of the product that gives a piece's cost.
_SOURCES = ("dialect", "passes/core")
_Value = TypeVar("_Value")


def program_bytes(function_names: Iterable[str], target: Target) -> int:
    """The estimated program of a core with these functions, the sequencer included."""
    return footprint(function_names, target).program_bytes


def own_bytes(name: str, target: Target) -> int:
    """Of one function, without what it calls."""
    return _sizes(name, target)[name].program_bytes


def loops_of(name: str, target: Target) -> list[Turn]:
    """The innermost loops of one function."""
    return list(_with_subroutines(name, target)[name][1].turns.values())


def stack_bytes(function_names: Iterable[str], target: Target) -> int:
    """The stack to give a core with these functions."""
    return stack_for(round(footprint(function_names, target).stack_bytes * (1 + MARGIN)))


def fits(function_names: Iterable[str], target: Target, room: int = PROGRAM_ROOM) -> bool:
    """Whether one configuration can hold these functions, in `room` bytes of program memory."""
    need = footprint(function_names, target)
    return need.program_bytes <= room and need.data_bytes <= DATA_BYTES


def smallest(plain_names: Iterable[str]) -> list[str]:
    """The functions, merged wherever their families allow."""
    groups: dict[str, list[str]] = {}
    for name in sorted(plain_names):
        family = family_of(name).name
        groups.setdefault(family if family in MERGED_FAMILIES else name, []).append(name)
    return [merged(group) for group in groups.values()]


def footprint(function_names: Iterable[str], target: Target) -> Estimate:
    """The same figures that the verifier finds in the lowered configuration."""
    return _footprint(frozenset(function_names), target)


@cache
def costs(name: str, target: Target, variant: int = 0) -> tuple[int, ...]:
    """A tile function's cycles, as `configurations.Costs` defines them."""
    return _kept(f"cycles of {name}, {variant}", target, lambda: _costs(name, target, variant))


def _costs(name: str, target: Target, variant: int) -> tuple[int, ...]:
    family, functions = family_of(name), _with_subroutines(name, target)

    def cycles(**counts: int) -> int:
        numbers = {
            "vectors": 4 if family.name == "window" else 1,
            "variant": variant,
            "panels": 4,
            "factors": 2,
        }
        numbers |= counts
        return call_cycles(name, [0, *(numbers.get(p, 1) for p in parameters_of(name))], functions)

    if family.name == "mma":
        return tuple(cycles(m=_PIECES, n=_PIECES, k=k) // _PIECES**2 for k in range(1, DEPTHS + 1))
    count, vectors = _PROBES[family.name]
    each = round((cycles(**{count: 24}) - cycles(**{count: 8})) * COST_VECTORS / (4 * vectors))
    return (each, plain(name)[1]) if family.name == "gemv" else (each,)


@cache
def call_cost(target: Target) -> int:
    """Cycles for the sequencer to decode an instruction, and for a function to start and return."""
    return _kept("cycles of a call", target, lambda: _call_cost(target))


def _call_cost(target: Target) -> int:
    name = COPY
    with _sequencer([name]) as module:
        function, schedule = scheduled_functions(module, target)[RESUME]
    loop = next(op for op in function.body if op.name == "scf.while")
    switch = next(op for op in loop.body if op.regions)
    path = (*loop.body, *switch.regions[-1][0].operations)
    own = sum(schedule.before[op].cycles for op in path if op in schedule.before)
    return own + call_cycles(name, [0, 0, 0, 1, 1], _with_subroutines(name, target))


@cache
def _footprint(names: frozenset[str], target: Target) -> Estimate:
    versions = {plain(name)[0]: name for name in names}
    functions = {
        symbol: body._replace(callees=frozenset(versions.get(c, c) for c in body.callees))
        for symbol, body in _sequencer_sizes(frozenset(versions), target).items()
    }
    for name in names:
        functions |= _sizes(name, target)
    return total(_core(target), functions)


def _kept(what: str, target: Target, build: Callable[[], _Value]) -> _Value:
    return remembered("size", (identity_of(*_SOURCES), repr(target), what), build)


@cache
def _sequencer_sizes(names: frozenset[str], target: Target) -> dict[str, Size]:
    def measure() -> dict[str, Size]:
        with _sequencer(sorted(names)) as module:
            return function_sizes(module, target)

    return _kept(f"sequencer of {sorted(names)}", target, measure)


@contextmanager
def _sequencer(names: Iterable[str]) -> Iterator[ir.Operation]:
    with _scratch() as module:
        index = ir.IndexType.get()
        emit_sequencer([TileFunction(n, (index,) * len(parameters_of(n))) for n in names])
        yield module


@cache
def _sizes(name: str, target: Target) -> dict[str, Size]:
    def measure() -> dict[str, Size]:
        with _scratch() as module:
            emit_functions([name], target)
            return function_sizes(module, target)

    return _kept(f"sizes of {name}", target, measure)


@cache
def _with_subroutines(name: str, target: Target) -> dict[str, Scheduled]:
    with _scratch() as module:
        emit_functions([name], target)
        return scheduled_functions(module, target)


@cache
def _core(target: Target) -> Size:
    with _scratch() as module:
        tile = ops.tile(0, 0)
        memory = ops.buffer(tile, "memory", STANDARD.stack_bytes, STANDARD.memory_bytes)
        lock = ops.lock(tile, 0, 0)
        with ops.core(tile, STANDARD.stack_bytes):
            emit_core_body(memory, [RingLocks(lock, lock)] * len(Ring), 0, 0)
        return size_of(ops.children(module)[-1], target)


@contextmanager
def _scratch() -> Iterator[ir.Operation]:
    with ir.Context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            yield module.operation
