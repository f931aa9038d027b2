"""The syntax tree of a Python function, from a file, a notebook's cell or `python -c`."""

import ast
import functools
import linecache
import os
import sys
import types
import warnings
import weakref

from npuc.dialect.errors import NpuError

_Definition = ast.FunctionDef | ast.Lambda

_sources: weakref.WeakKeyDictionary[types.FunctionType, tuple[types.CodeType, str]]
_sources = weakref.WeakKeyDictionary()


def source_of(function: types.FunctionType) -> str:
    """The text of the file that defines the function, as it was when first asked for."""
    code = function.__code__
    known = _sources.get(function)
    if known is None or known[0] is not code:
        file = code.co_filename
        if os.path.isfile(file):
            linecache.cache.pop(file, None)  # An edit may keep the size and the timestamp.
        text = "".join(linecache.getlines(file, function.__globals__))
        if not text and file == "<string>" and sys.argv[:1] == ["-c"]:
            text = sys.orig_argv[-len(sys.argv)]
        known = _sources[function] = code, text
    return known[1]


def syntax_tree(function: types.FunctionType) -> _Definition:
    """The function's definition, with the lines of its file, and columns that count characters."""
    code, text = function.__code__, source_of(function)
    candidates = _definitions(text).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:  # Several lambdas on a line: take the innermost that holds the code.
        spans = [p for p in code.co_positions() if p[2] is not None and (p[2], p[3]) != (0, 0)]
        candidates = [c for c in candidates if all(c[1] <= (p[0], p[2]) < c[2] for p in spans)]
    if candidates:
        return candidates[-1][0]
    reason = "it is not a plain `def`, or its file has changed since it was imported"
    if not text:
        reason = "define it in a file or a notebook, and not by exec, %time or a plain prompt"
    raise NpuError(f"cannot read the source of {code.co_name} in {code.co_filename}: {reason}")


_Span = tuple[_Definition, tuple[int, int], tuple[int, int]]


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], list[_Span]]:
    """A file's functions by name and first line, outer ones first, with their bodies' bytes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    found: dict[tuple[str, int], list[_Span]] = {}
    for node in ast.walk(tree):
        if isinstance(node, _Definition):
            body = node.body if isinstance(node, ast.Lambda) else node
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
            end = body.end_lineno or 0, body.end_col_offset or 0
            span = node, (body.lineno, body.col_offset), end
            found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(span)
    _mangle_private_names(tree)
    if not text.isascii():
        lines = [line.encode() for line in text.split("\n")]
        for node in ast.walk(tree):
            if isinstance(node, ast.expr | ast.stmt):
                before = lines[node.lineno - 1][: node.col_offset]
                node.col_offset = len(before.decode(errors="ignore"))
    return found


def _mangle_private_names(tree: ast.AST) -> None:
    """In a class `Head`, Python stores `self.__scale` as `_Head__scale`. The innermost counts."""
    for owner in reversed([each for each in ast.walk(tree) if isinstance(each, ast.ClassDef)]):
        for node in ast.walk(owner):
            if isinstance(node, ast.Attribute) and node.attr[:2] == "__" != node.attr[-2:]:
                node.attr = f"_{owner.name.lstrip('_')}{node.attr}"
