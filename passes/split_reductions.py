"""Lets a reduction run on many cores: each takes a piece, and a second routine merges the states.

The call decides whether that pays. Both new routines have one more loop, over the pieces.
"""

from dataclasses import replace

from npuc.dialect.dtypes import DType, f32, i32
from npuc.dialect.mlir import ir
from npuc.dialect.routine import Loop, Node, Routine, along, ancestry
from npuc.dialect.routine_ir import rewrite_routines
from npuc.passes.base import Pass
from npuc.passes.expand_softmax import apply

SHORTEST = 128  # A static loop shorter than this is never worth splitting.


class SplitReductions(Pass):
    """Give reductions and attention a partial routine and a merge routine."""

    name = "npu-split-reductions"

    def run(self, module: ir.Module) -> None:
        rewrite_routines(module, _split)


def _split(routine: Routine) -> list[Routine]:
    sums = [node for node in routine.nodes if node.accumulates]
    if routine.split or not sums or any(loop.kind == "split" for loop in routine.loops):
        return [routine]
    loop = routine.loops[routine.sequential]
    inner = ancestry(operand for node in sums for operand in node.operands)
    one_pass = not any(n.accumulates for n in inner) and routine.varying.isdisjoint(routine.stores)
    long = loop.kind == "sequential" and (loop.argument is not None or loop.size >= SHORTEST)
    if not (one_pass and long and "k" in loop.roles) or any(n.op == "contract" for n in sums):
        return [routine]
    names = (f"{routine.name}_partial", f"{routine.name}_merge")
    partial = _partial(routine, names[0])
    return [replace(routine, split=names), partial, _merge(routine, partial, names[1])]


def _states(routine: Routine) -> list[Node]:
    return [
        state
        for node in routine.nodes
        if node.accumulates
        for state in (
            [
                Node("final", f32, c.frame, (node,), argument=i)
                for i, c in enumerate(node.operands[::2])
            ]
            if node.op == "update"
            else [node]
        )
    ]


def _partial(routine: Routine, name: str) -> Routine:
    pieces, sequential = len(routine.loops), routine.sequential

    def counted_from_piece(old: Node, node: Node) -> Node:
        if node.op == "iota" and node.loop == sequential:
            return apply("add", node, replace(node, loop=pieces), dtype=i32)
        return node

    parallel = [i for i, loop in enumerate(routine.loops) if loop.kind == "parallel"]
    stores = []
    for number, state in enumerate(_states(routine), routine.stores[0].argument + 1):
        axes = [i for i in parallel if "n" in state.frame or "n" not in routine.loops[i].roles]
        dtype = f32 if state.dtype.kind == "float" else i32
        stores.append(
            Node(
                "store",
                dtype,
                state.frame,
                (state,),
                number,
                along((pieces, *axes)),
                location=state.location or state.operands[0].location,
            )
        )
    bands = tuple(replace(b, loops=(*b.loops, b.loops[sequential])) for b in routine.bands)
    loops = (*routine.loops, Loop("split"))
    return Routine(name, loops, tuple(stores), bands, schedule=routine.schedule).rewritten(
        counted_from_piece
    )


def _merge(routine: Routine, partial: Routine, name: str) -> Routine:
    states = [
        Node(
            "load",
            store.dtype,
            "mn",
            argument=store.argument,
            indexing=store.indexing,
            location=store.location,
        )
        for store in partial.stores
    ]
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
