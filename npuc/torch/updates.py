"""Keeps a buffer that a model writes a few rows of, such as a KV cache, on the device.

The kernel writes the rows into the device's copy, and gives them to torch, which writes them into
its own. Neither copy moves whole.
"""

import torch
from torch.fx import Graph, Node

from npuc.torch.nodes import call_before, is_view

IN_PLACE = "npuc.in_place"  # In a node's `meta`: it may overwrite its first operand.
_aten = torch.ops.aten
_WRITES = {
    _aten.index_copy.default: _aten.index_copy_.default,
    _aten.index_put.default: _aten.index_put_.default,
}


def written_arguments(graph: Graph) -> set[Node]:
    return {
        node.args[0] for node in graph.find_nodes(op="call_function", target=_aten.copy_.default)
    }


def update_in_place(graph: Graph) -> set[Node]:
    """Gives the arguments that are to stay on the device."""
    written, kept = written_arguments(graph), set()
    for copy in graph.find_nodes(op="call_function", target=_aten.copy_.default):
        buffer, new = copy.args[:2]
        if buffer.op != "placeholder" or new.target not in _WRITES or new.args[0] is not buffer:
            continue
        accumulates = new.target is _aten.index_put.default and any(new.args[3:])
        changing = any(_base(each) in written for each in new.all_input_nodes if each is not buffer)
        if (
            buffer.users.keys() != {copy, new}
            or accumulates
            or changing
            or not buffer.meta["val"].is_floating_point()
        ):
            continue
        new.meta[IN_PLACE] = True
        # A view that torch used would stay there, and cut the kernel in two.
        rows = new.args[3 if new.target is _aten.index_copy.default else 2]
        own = call_before(copy, _aten.clone.default, rows)
        given = [own if each is rows else each for each in new.args]
        copy.replace_all_uses_with(call_before(copy, _WRITES[new.target], *given))
        graph.erase_node(copy)
        kept.add(buffer)
    return kept


def _base(node: Node) -> Node:
    return _base(node.args[0]) if is_view(node) else node
