"""Where a routine may use the rough functions, for `npu-legalize-types`."""

from npuc.dialect.dtypes import bf16
from npuc.dialect.routine import Node, Routine, ancestry

RELATIVE = ("mul", "div", "reciprocal", "rsqrt", "sqrt")  # They do not magnify a relative error.


def sums_roughly(routine: Routine, fast: bool) -> bool:
    """Then so do the routines that sum its pieces, though they store f32."""
    sums = {node for node in routine.nodes if node.accumulates}
    return all(map(_is_positive, sums)) and sums <= rough_nodes(routine, fast)


def rough_nodes(routine: Routine, fast: bool, rough_sums: bool = False) -> set[Node]:
    """Where an error far below bf16's own does no harm: in bf16 values and their factors.

    At fast precision their terms count too, though those may cancel.
    """
    passing = (*RELATIVE, "add", "sub") if fast else RELATIVE
    rough: set[Node] = set()
    final = {store.operands[0] for store in routine.stores if store.dtype == bf16}
    for node in reversed(routine.nodes):
        factor = all(
            user in rough
            and (user.fn in passing or _is_positive(user) or (user in final and user.op == "cast"))
            for user in routine.users(node)
        )
        if node.op in ("map", "cast", "reduce") and (
            node.dtype == bf16 or factor or (rough_sums and node.accumulates)
        ):
            rough |= set() if is_generated(node) else {node}
    return rough


def ends_narrow(routine: Routine) -> bool:
    online = bool(routine.of_kind("update")) and not routine.is_ordered
    return online or any(store.dtype == bf16 for store in routine.stores)


def is_generated(node: Node) -> bool:
    """Other steps may compute such a value again, and have to get the same."""
    return not any(source.op in ("load", "carry", "final") for source in ancestry([node]))


def _is_positive(node: Node) -> bool:
    """Whether a value is made of squares and positive constants, so that nothing in it cancels."""
    if node.op == "constant":
        return node.value >= 0
    if node.op not in ("map", "reduce"):
        return False
    if node.op == "map" and node.fn == "mul" and node.operands[0] is node.operands[1]:
        return True
    return node.fn in ("add", "mul", "div") and all(map(_is_positive, node.operands))
