"""Takes the work that depends only on weights and static shapes out of a graph.

torch does it once, and again when one of those weights changes. The results are further weights.
"""

import operator
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from npuc.dialect.locks import Lock
from npuc.torch.nodes import is_view, tensors_of
from npuc.torch.support import LARGE
from npuc.torch.weights import FORMAT, state_of

LARGEST_TABLE = 2**22  # Elements. A larger result is kept only if no larger than its operands.


def constant_nodes(graph: Graph, weights: Collection[Node]) -> set[Node]:
    found = set(weights)
    for node in graph.nodes:
        tags = getattr(node.target, "tags", ())
        if node.op not in ("call_function", "get_attr") or not tensors_of(node):
            continue
        repeats = torch.Tag.nondeterministic_seeded not in tags and not node.is_impure()
        known = (
            node.op == "get_attr" or node.target is operator.getitem or "aten." in str(node.target)
        )
        static = all(isinstance(size, int) for each in tensors_of(node) for size in each.shape)
        if known and repeats and static and found.issuperset(node.all_input_nodes):
            found.update([node] * (is_view(node) or not _grows(node)))
    return found


def _grows(node: Node) -> bool:
    given = sum(each.numel() for source in node.all_input_nodes for each in tensors_of(source))
    return bool(sum(each.numel() for each in tensors_of(node)) > max(given, LARGEST_TABLE))


class _Entry(NamedTuple):
    states: list[tuple[object, ...]]
    values: list[Any]
    watchers: Sequence[object]


class Folded:
    """Gives the values of the arguments that it has added to the module.

    What comes from shapes alone is folded only if it is among `unwanted`. The array makes such a
    value for nothing, and a mask that it can see through lets it skip tiles.
    """

    def __init__(
        self, module: GraphModule, weights: Collection[Node], unwanted: Collection[Node]
    ) -> None:
        graph, arguments = module.graph, module.graph.find_nodes(op="placeholder")
        constant, weighed, folded = constant_nodes(graph, weights), set(weights), set[Node]()
        for node in (each for each in graph.nodes if each in constant and each.op != "placeholder"):
            if node.op == "get_attr" or not weighed.isdisjoint(node.all_input_nodes):
                weighed.add(node)
            if node in unwanted or (
                node in weighed and not is_view(node) and node.op != "get_attr"
            ):
                weighed.add(node)
                folded.add(node)
        folded -= _returned(graph)  # A caller may write into those.
        ends = [node for node in graph.nodes if node in folded and _leaves(node, folded)]
        needed = set(ends)
        for node in reversed(graph.nodes):
            needed.update(node.all_input_nodes * (node in needed))
        own, copies = Graph(), dict[Node, Node]()
        for node in (each for each in graph.nodes if each in needed):
            copies[node] = own.node_copy(node, copies.__getitem__)
        own.output([copies[node] for node in ends])
        self._sources = [position for position, node in enumerate(arguments) if node in needed]
        self._compute = GraphModule(module, own)
        self.nodes: list[Node] = []
        first = next(node for node in graph.nodes if node.op != "placeholder")
        for node in ends:
            with graph.inserting_before(first):
                self.nodes.append(graph.placeholder(f"folded_{node.name}"))
            self.nodes[-1].meta = {
                key: node.meta[key] for key in ("val", FORMAT, LARGE) if key in node.meta
            }
        for node, new in zip(ends, self.nodes, strict=True):
            node.replace_all_uses_with(new)
        graph.eliminate_dead_code()
        # Several modules of one class share a graph. An entry goes when any of its sources does.
        self._known: dict[tuple[int, ...], _Entry] = {}
        self._lock = Lock()

    def __call__(self, args: Sequence[Any], trust_versions: bool) -> list[Any]:
        sources = [args[position] for position in self._sources]
        states = [state_of(each, trust_versions) for each in sources]
        key, known = tuple(map(id, sources)), self._known
        with self._lock:
            entry = known.get(key)
            if entry is None or entry.states != states:
                with torch.inference_mode(False), torch.no_grad():
                    values = [each.detach().clone() for each in self._compute(*sources)]
                watchers = [weakref.ref(each, lambda _: known.pop(key, None)) for each in sources]
                entry = known[key] = _Entry(states, values, watchers)
            return entry.values


def _leaves(node: Node, folded: set[Node]) -> bool:
    """Whether something that is not folded uses it, perhaps through views."""
    if not isinstance(node.meta["val"], torch.Tensor) and node in folded:
        return False
    return any(
        user not in folded and (not is_view(user) or _leaves(user, folded)) for user in node.users
    )


def _returned(graph: Graph) -> set[Node]:
    """The results, and what they are views or items of."""
    found, pending = set(), list(graph.output_node().all_input_nodes)
    while pending:
        found.add(node := pending.pop())
        if is_view(node) or node.target is operator.getitem:
            pending += node.all_input_nodes[:1]
    return found
