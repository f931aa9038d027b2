"""Whether a kernel may be given one array both to read and to write."""

from collections.abc import Sequence

from npuc.compiler.elaborate.builder import Scope
from npuc.compiler.elaborate.integers import Polynomial
from npuc.compiler.elaborate.solver import Solver
from npuc.compiler.elaborate.tensor import Access, Window


def in_place_pairs(solver: Solver, accesses: Sequence[Access]) -> frozenset[tuple[int, int]]:
    """The pairs (read, written) of arguments for which no read could see one of the writes."""
    writes: dict[int, list[tuple[int, Access]]] = {}
    for time, access in enumerate(accesses):
        if access.writes:
            writes.setdefault(access.argument, []).append((time, access))
    pairs, races = set(), set()
    for now, read in enumerate(accesses):
        for written, made in writes.items() if read.argument not in writes else ():
            pairs.add((read.argument, written))
            if any(time < now or not _apart(solver, read, write) for time, write in made):
                races.add((read.argument, written))
    return frozenset(pairs - races)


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
