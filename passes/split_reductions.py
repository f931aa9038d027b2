"""Lets a reduction run on many cores: each takes a piece, and a later routine merges the states.

The call decides whether that pays. The new routines have one more loop, over the pieces. Where a
routine makes several passes, each becomes a routine that first merges the states of those before.
"""

from dataclasses import replace

from npuc.dialect.dtypes import DType, f32, i32, widest
from npuc.dialect.mlir import ir
from npuc.dialect.routine import Loop, Node, Routine, along, ancestry
from npuc.dialect.routine_ir import rewrite_routines
from npuc.dialect.tensors import with_size
from npuc.passes.base import Pass
from npuc.passes.expand_softmax import apply

SHORTEST = 128  # A static loop shorter than this is never worth splitting.


class SplitReductions(Pass):
    """Give reductions, selections and attention routines that work on pieces of their loop."""

    name = "npu-split-reductions"

    def run(self, module: ir.Module) -> None:
        rewrite_routines(module, _split)


def _split(routine: Routine) -> list[Routine]:
    sums = [node for node in routine.nodes if node.accumulates]
    if routine.split or not sums or any(loop.kind == "split" for loop in routine.loops):
        return [routine]
    loop = routine.loops[routine.sequential]
    long = loop.kind == "sequential" and (loop.argument is not None or loop.size >= SHORTEST)
    mergeable = all(node.op in ("reduce", "update", "select") for node in sums)
    skips = any(
        node.argument != routine.loops_with("d")[0].size for node in routine.of_kind("select")
    )
    if not (long and mergeable and "k" in loop.roles) or skips or routine.of_kind("cumulate"):
        return [routine]
    inner = ancestry(operand for node in sums for operand in node.operands)
    if any(node.accumulates for node in inner) or not routine.varying.isdisjoint(routine.stores):
        parts = _passes(routine)
    else:
        partial = _partial(routine, f"{routine.name}_partial")
        merge = _merge_selection if sums[0].op == "select" else _merge
        parts = [partial, merge(routine, partial, f"{routine.name}_merge")]
    return [replace(routine, split=tuple(part.name for part in parts)), *parts]


def _passes(routine: Routine) -> list[Routine]:
    """After the loop over the pieces comes a whole one, for a tile of all their states."""
    pieces, stage = len(routine.loops), dict[Node, int]()
    for node in routine.nodes:
        stage[node] = max(map(stage.__getitem__, node.operands), default=0) + node.accumulates
    sums = [node for node in routine.nodes if node.accumulates]
    loops = (*routine.loops, Loop("split"), Loop("whole", roles="d"))
    states = dict(zip(sums, _state_stores(routine, sums), strict=True))

    def part(name: str, stores: list[Node], number: int) -> Routine:
        def rewrite(old: Node, node: Node) -> Node:
            if not old.accumulates or stage[old] >= number:
                return _counted_from_piece(routine, node)
            state, frame = states[old], old.frame.replace("k", "d")
            indexing = along(pieces + 1 if a == pieces else a for a in state.axes)
            load = Node("load", state.dtype, frame, argument=state.argument, indexing=indexing)
            return Node("reduce", old.dtype, frame, (load,), fn=old.fn, local=True)

        return Routine(name, loops, tuple(stores), schedule=routine.schedule).rewritten(rewrite)

    last = max(stage[node] for node in sums)
    parts = [
        part(f"{routine.name}_pass{n}", [states[node] for node in sums if stage[node] == n], n)
        for n in range(1, last + 1)
    ]
    final = part(f"{routine.name}_last", list(routine.stores), last + 1)
    if routine.varying.isdisjoint(routine.stores):
        final = replace(final, loops=with_size(loops, pieces, Loop("parallel", 1)), schedule=None)
    return [*parts, final]


def _states(node: Node) -> list[Node]:
    if node.op == "update":
        carries = enumerate(node.operands[::2])
        return [Node("final", f32, carry.frame, (node,), argument=i) for i, carry in carries]
    if node.op == "select":
        return [Node("final", i32, node.frame, (node,), argument=i) for i in range(2)]
    return [node]


def _counted_from_piece(routine: Routine, node: Node) -> Node:
    if node.op == "iota" and node.loop == routine.sequential:
        return apply("add", node, replace(node, loop=len(routine.loops)), dtype=i32)
    return node


def _state_stores(routine: Routine, states: list[Node]) -> list[Node]:
    stores = []
    for number, state in enumerate(states, routine.stores[-1].argument + 1):
        axes = [
            i
            for i, loop in enumerate(routine.loops)
            if loop.kind == "parallel" and ("n" in state.frame or "n" not in loop.roles)
        ]
        axes += [
            i for i, loop in enumerate(routine.loops) if "d" in set(loop.roles) & set(state.frame)
        ]
        dtype = widest(state.dtype)
        indexing, location = (
            along((len(routine.loops), *axes)),
            state.location or state.operands[0].location,
        )
        stores.append(
            Node("store", dtype, state.frame, (state,), number, indexing, location=location)
        )
    return stores


def _partial(routine: Routine, name: str) -> Routine:
    sequential = routine.sequential
    stores = _state_stores(routine, [s for n in routine.nodes if n.accumulates for s in _states(n)])
    bands = tuple(replace(b, loops=(*b.loops, b.loops[sequential])) for b in routine.bands)
    loops = (*routine.loops, Loop("split"))
    return Routine(name, loops, tuple(stores), bands, schedule=routine.schedule).rewritten(
        lambda old, node: _counted_from_piece(routine, node)
    )


def _loaded(partial: Routine, frame: str) -> list[Node]:
    return [replace(store, op="load", frame=frame, operands=()) for store in partial.stores]


def _merge_selection(routine: Routine, partial: Routine, name: str) -> Routine:
    """A tile's rows are pieces, and all its elements compete for one row of results."""
    loops = [
        Loop("whole", 1)
        if loop.kind == "sequential"
        else replace(loop, roles=loop.roles.strip("m"))
        for loop in routine.loops
    ]
    candidates = tuple(_loaded(partial, "kd"))
    merged = routine.rewritten(
        lambda old, node: replace(node, operands=candidates) if old.op == "select" else node
    )
    return Routine(name, (*loops, Loop("sequential", roles="k")), merged.stores)


def _merge(routine: Routine, partial: Routine, name: str) -> Routine:
    states = _loaded(partial, "mn")
    reductions = [node for node in routine.nodes if node.accumulates]

    def total(fn: str, value: Node) -> Node:
        return Node("reduce", value.dtype, "mn", (value,), fn=fn)

    if reductions[0].op == "update":  # Each piece's sums are relative to its own maximum.
        peaks = states[0]
        decay = apply(
            "exp", apply("sub", peaks, total("peak", peaks)), dtype=_weights_type(routine)
        )
        states = [total("add", apply("rescale", state, decay)) for state in states]

    def merged(old: Node, node: Node) -> Node:
        if old.op == "final":
            return states[old.argument]
        if old.op == "reduce" and old.accumulates:
            return replace(total(old.fn, states[reductions.index(old)]), dtype=old.dtype)
        return replace(node, frame="mn")

    loops = [
        replace(loop, roles="mn") if loop.kind == "parallel" else Loop("whole", 1)
        for loop in routine.loops
    ]
    stores = routine.rewritten(merged).stores
    return Routine(name, (*loops, Loop("sequential")), stores)


def _weights_type(routine: Routine) -> DType:
    return routine.of_kind("contract")[-1].operands[0].dtype
