"""Rules for locks: their fields, who can reach them, and waits that can never end."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from npuc.dialect.aie import ops
from npuc.dialect.aie.ops import LockAction
from npuc.dialect.aie.verify.descriptors import dma_reaches
from npuc.dialect.aie.verify.design import Design, Lock, integer
from npuc.dialect.mlir import ir
from npuc.dialect.target import CORE, MAX_LOCK_VALUE, Tile

_LOOPS = ("scf.for", "scf.while")
_BRANCHES = ("scf.if", "scf.index_switch")


@dataclass(frozen=True)
class _Use:
    lock: Lock
    releases: bool
    amount: int | None
    reachable: bool
    repeated: bool
    conditional: bool = False


def core_reaches(core: Tile, other: Tile) -> bool:
    """A core sees the memory and locks of its own tile and of the cores north, south and west."""
    step = (other.column - core.column, other.row - core.row)
    return other.kind is CORE and step in ((0, 0), (0, 1), (0, -1), (-1, 0))


def check_locks(design: Design) -> Iterator[str]:
    locks = design.locks.values()
    for lock in locks:
        if lock.number is None or not 0 <= lock.number < lock.tile.kind.locks:
            yield f"{lock} needs a number from 0 to {lock.tile.kind.locks - 1}"
        if not 0 <= lock.initial <= MAX_LOCK_VALUE:
            yield f"{lock} starts at {lock.initial}, outside 0 to {MAX_LOCK_VALUE}"
    for (tile, number), count in Counter((lock.tile, lock.number) for lock in locks).items():
        if count > 1:
            yield f"lock {number} of {tile} is declared {count} times"

    agents = _agents(design)
    for agent, uses in agents.items():
        for use in uses:
            if not use.reachable:
                yield f"{agent} cannot reach {use.lock}"
            if use.amount is not None and not 0 <= use.amount <= MAX_LOCK_VALUE:
                yield f"{agent} uses {use.lock} with {use.amount}, outside 0 to {MAX_LOCK_VALUE}"
    yield from _check_progress(agents, _outside_help(design))


def _agents(design: Design) -> dict[str, list[_Use]]:
    """What each core and each static channel does with locks, in order."""

    def use(op: ir.Operation, reachable: bool, repeated: bool, conditional: bool = False) -> _Use:
        releases = integer(op, "action") == LockAction.RELEASE
        amount = ops.constant_value(op.operands[1])
        return _Use(lock_of(op), releases, amount, reachable, repeated, conditional)

    def lock_of(op: ir.Operation) -> Lock:
        return design.locks[op.operands[0]]

    agents: dict[str, list[_Use]] = {}
    for chain in design.chains:
        steps = [op for block in chain.blocks for op in block if op.name == "aie.use_lock"]
        agents[str(chain.port)] = [
            use(op, dma_reaches(chain.port, lock_of(op).tile), chain.circular) for op in steps
        ]
    for core in design.cores:
        uses = agents[str(core.tile)] = []
        for op in (op for op in core.body if op.name == "aie.use_lock"):
            around = _enclosing(op)
            repeated, conditional = (not around.isdisjoint(kind) for kind in (_LOOPS, _BRANCHES))
            uses.append(use(op, core_reaches(core.tile, lock_of(op).tile), repeated, conditional))
    return agents


def _enclosing(op: ir.Operation) -> set[str]:
    names = set()
    while (op := op.parent).name != "aie.core":
        names.add(op.name)
    return names


def _outside_help(design: Design) -> set[Lock]:
    """The locks that an instruction stream may give: any outside the cores, and those it names."""
    helped = {lock for lock in design.locks.values() if lock.tile.kind is not CORE}
    for sequence in design.named("aie.runtime_sequence"):
        for op in ops.walk(sequence):
            if op.name in ("aiex.set_lock", "aie.use_lock"):
                helped.add(design.locks[op.operands[0]])
    return helped


def _check_progress(agents: dict[str, list[_Use]], helped: set[Lock]) -> Iterator[str]:
    """Lets every agent run as far as it possibly could. What is still waiting then always will."""
    released = helped | {use.lock for uses in agents.values() for use in uses if use.releases}
    for agent, uses in agents.items():
        for use in uses:
            if use.repeated and use.lock not in released:
                yield f"{agent} keeps acquiring {use.lock}, which nothing releases"

    given, waiting = set(helped), {agent: list(uses) for agent, uses in agents.items()}

    def passes(use: _Use) -> bool:
        enough = use.amount is None or use.lock.initial >= use.amount
        return use.releases or use.conditional or enough or use.lock in given

    while movable := [uses for uses in waiting.values() if uses and passes(uses[0])]:
        for uses in movable:
            if (use := uses.pop(0)).releases:
                given.add(use.lock)
    if stuck := [f"{agent} waits for {uses[0].lock}" for agent, uses in waiting.items() if uses]:
        yield f"deadlock: {'; '.join(stuck)}"
