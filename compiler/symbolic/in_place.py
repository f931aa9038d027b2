"""Whether a kernel may be given one array both to read and to write."""

from collections.abc import Sequence
from typing import Any

from npuc.compiler.symbolic.builder import Scope
from npuc.compiler.symbolic.integers import Polynomial
from npuc.compiler.symbolic.solver import Solver
from npuc.compiler.symbolic.tensor import Access, Storage, Window


def in_place_pairs(solver: Solver, accesses: Sequence[Access]) -> frozenset[tuple[int, int]]:
    """The pairs (read, written) of arguments for which no read could see one of the writes."""
    writes: dict[Storage, list[tuple[int, Access]]] = {}
    for time, access in enumerate(accesses):
        if access.writes:
            writes.setdefault(access.storage, []).append((time, access))
    safe: dict[tuple[Any, Any], bool] = {}
    for now, read in enumerate(accesses):
        for written, made in writes.items():
            if not read.storage.written and _alike(read.storage, written):
                pair = read.storage.argument, written.argument
                apart = all(time > now and _apart(solver, read, write) for time, write in made)
                safe[pair] = safe.get(pair, True) and apart
    return frozenset(pair for pair in safe if safe[pair])


def _alike(first: Storage, second: Storage) -> bool:
    """Whether one array can have the types of both."""
    if first.dtype.name != second.dtype.name or len(first.shape) != len(second.shape):
        return False
    pairs = zip(first.shape, second.shape, strict=True)
    return all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def _apart(solver: Solver, read: Access, write: Access) -> bool:
    """Whether no iteration of the loops around both reads what an earlier one wrote."""
    shared = [loop for loop in read.loops if loop in write.loops]
    if not shared:
        return True
    same = read.window[:3] == write.window[:3]
    return same and all(_advances(solver, read.window, loop) for loop in shared)


def _advances(solver: Solver, window: Window, loop: Scope) -> bool:
    """Whether each iteration moves the window by its whole size along some axis."""
    assert loop.induction is not None
    atom = loop.induction.latest
    for offset, size, step in zip(window.offsets, window.sizes, window.steps, strict=True):
        if isinstance(offset, Polynomial) and offset.latest is atom:
            slope, _ = offset.linear_in(atom) or (0, 0)
            if solver.proves_le(size * step, slope * loop.step):
                return True
    return False
