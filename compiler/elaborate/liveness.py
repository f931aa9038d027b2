"""Which variables a run-time loop has to carry: those that it assigns and that are read later."""

import ast
from collections.abc import Iterable, Sequence

Names = frozenset[str]


def live_at_loops(body: Sequence[ast.stmt]) -> dict[ast.AST, Names]:
    """For each loop, the variables that may be read after an iteration before they are set."""
    loops: dict[ast.AST, Names] = {}
    nested = [n for s in body for n in ast.walk(s) if isinstance(n, ast.FunctionDef | ast.Lambda)]
    always = _reads(nested)  # An inner function reads its variables whenever it is called.
    _block(body, frozenset(), loops)
    return {loop: names | always for loop, names in loops.items()}


def assigned(body: Sequence[ast.stmt]) -> dict[str, set[str]]:
    """The variables that statements assign, and how: "name", "augmented" or "item"."""
    ways: dict[str, set[str]] = {}
    pending: list[ast.AST] = list(reversed(body))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            ways.setdefault(node.target.id, set()).add("augmented")
        elif isinstance(node, ast.FunctionDef):
            ways.setdefault(node.name, set()).add("name")
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ways.setdefault(node.id, set()).add("name")
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            if isinstance(node.value, ast.Name):
                ways.setdefault(node.value.id, set()).add("item")
        elif not isinstance(node, ast.comprehension):
            pending += reversed(list(ast.iter_child_nodes(node)))
    return ways


def _names(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> Names:
    found = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return frozenset(name.id for name in found if isinstance(name.ctx, context))


def _reads(nodes: Iterable[ast.AST]) -> Names:
    return frozenset().union(*map(_free, nodes))


def _free(node: ast.AST) -> Names:
    if isinstance(node, ast.Name):
        return frozenset([node.id] if isinstance(node.ctx, ast.Load) else [])
    names = _reads(ast.iter_child_nodes(node))
    if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.DictComp):
        bound = _names((each.target for each in node.generators), ast.Store)
        return (names - bound) | _free(node.generators[0].iter)
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        bound = _names([node], ast.Store) | {a.arg for a in node.args.args}
        return (names - bound) | _free(node.args)
    return names


def _block(body: Sequence[ast.stmt], live: Names, loops: dict[ast.AST, Names] | None) -> Names:
    """The variables live before the statements, given those live after. May fill `loops`."""
    for node in reversed(body):
        match node:
            case ast.Assign(targets=targets):
                live = (live - _names(targets, ast.Store)) | _free(node)
            case ast.AugAssign(target=target):
                live = live | _names([target], ast.Store) | _free(node)
            case ast.If(test=test, body=then, orelse=otherwise):
                live = _free(test) | _block(then, live, loops) | _block(otherwise, live, loops)
            case ast.For() | ast.While():
                bound = _names([node.target], ast.Store) if isinstance(node, ast.For) else Names()
                head = _free(node.iter if isinstance(node, ast.For) else node.test)
                live = live | _reads(node.orelse) | (_block(node.body, Names(), None) - bound)
                if loops is not None:
                    loops[node] = live
                    _block(node.body, live | head, loops)
                live = live | head
            case _:
                live = live | _free(node)
    return live
