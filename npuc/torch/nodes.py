"""Questions about the nodes of an ATen graph, and the making of new ones."""

import re
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves


def name_of(node: Node) -> str:
    """The operator without its overload, such as "add"."""
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


def tensors_of(node: Node) -> list[Any]:
    return [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]


def has_floats(node: Node) -> bool:
    return any(each.is_floating_point() for each in tensors_of(node))


def is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def writes(node: Node) -> bool:
    """Such calls end a graph, and put results into its arguments."""
    return name_of(node) in ("copy_", "index_copy_", "index_put_")


def place_of(node: Node) -> tuple[str, int, str] | None:
    """The model's file, line and module that make the call. Numbered layers count as one."""
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    # A path is such as L['self'].layers[slice(None, 2, None)]._modules['0'].up
    stack: dict[str, tuple[str, Any]] = node.meta.get("nn_module_stack") or {}
    path = next((name for name, _ in reversed(stack.values())), "")
    names = re.findall(r"\w+", re.sub(r"slice\(.*?\)|\b_modules\b", "", path))[2:]
    module = ".".join("*" if name.isdigit() else name for name in names)
    return (own[-1][0], int(own[-1][1]), module) if own else None


def call_before(node: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new call, which counts as made by the same line."""
    with node.graph.inserting_before(node):
        made = node.graph.call_function(target, args, kwargs)
    made.meta |= {key: node.meta.get(key) for key in ("stack_trace", "nn_module_stack")}
    retrace(made)
    return made


def retrace(node: Node) -> None:
    """Works out a call's shape and dtype from those of its arguments."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    with detect_fake_mode(tree_leaves(args)), torch._dispatch.python.enable_python_dispatcher():
        node.meta["val"] = node.target(*args, **kwargs)


def calls_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]
