"""The order in which a core works through a routine's graph.

Each reduction takes one pass over the sequential loop, and a value that needs its result waits for
a later pass. Between the passes stands what does not vary along the loop.
"""

from functools import lru_cache
from typing import NamedTuple

from npuc.dialect.routine import Node, Routine, ancestry


class Phase(NamedTuple):
    """Nodes in order. Those of a `looped` phase run for each tile of the sequential loop."""

    nodes: tuple[Node, ...]
    looped: bool


@lru_cache(maxsize=1024)
def phases_of(routine: Routine, keep: bool) -> tuple[tuple[Phase, ...], frozenset[Node]]:
    """The phases, and the varying values that one pass leaves in the core for another.

    Unless they may `keep` such values, later passes read and compute them again.
    """
    stage: dict[Node, int] = {}
    for node in routine.nodes:
        stage[node] = max((stage[operand] for operand in node.operands), default=0)
        stage[node] += node.accumulates
    passes: dict[int, list[Node]] = {}
    for node in routine.nodes:
        if node.accumulates or (node.op == "store" and node in routine.varying):
            passes.setdefault(stage[node] - node.accumulates, []).append(node)

    phases: list[Phase] = []
    done: set[Node] = set()
    kept: set[Node] = set()
    for _, sinks in sorted(passes.items()):
        needed = ancestry(sinks, stop=done.__contains__)
        looped = [node for node in needed if node in routine.varying or node in sinks]
        looped.sort(key=lambda node: node.op in ("update", "store"))
        kept.update(o for node in looped for o in node.operands if o in done & routine.varying)
        phases.append(Phase(tuple(node for node in needed if node not in looped), False))
        phases.append(Phase(tuple(looped), True))
        done.update(node for node in needed if keep or node not in routine.varying)
        done.update(sinks)
    for store in routine.stores:
        if store not in done:
            phases.append(Phase(ancestry([store], stop=done.__contains__), False))
            done.update(phases[-1].nodes)
    return tuple(phases), frozenset(kept)
