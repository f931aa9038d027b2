"""Refuses a kernel that spells out too many tensor operations, before it is parsed or run.

Lark and the elaborator need most of a minute to reach the limit. Python's parser and a count of
the operations that are sure to be on tensors need a second.
"""

import ast
import re
from collections.abc import Iterable

from npuc.compiler import limits
from npuc.dialect.elementwise import FUNCTIONS
from npuc.dialect.errors import NpuError, SourceLocation

_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.MatMult)


def check_text(text: str, file: str) -> None:
    """In a `.npu` file, a parameter is taken for a tensor unless its type or default says not."""
    if len(text) < 2 * limits.MAX_TENSORS:
        return
    python = re.sub(r"^dim ", "", re.sub(r"^kernel ", "async def ", text, flags=re.M), flags=re.M)
    try:
        declarations = ast.parse(python.replace("?", "_")).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # The real parser names the cause.
    for node in declarations:
        if isinstance(node, ast.AsyncFunctionDef):
            required = node.args.args[: len(node.args.args) - len(node.args.defaults)]
            names = [p.arg for p in required if isinstance(p.annotation, ast.Subscript | None)]
            check_body(node.body, names, file)


def check_body(body: Iterable[ast.stmt], tensors: Iterable[str], file: str) -> None:
    """Counts along the assignments that the body starts with. `tensors` are names of tensors."""
    known, count = set(tensors), 0
    for node in body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                found, is_tensor = _operations(value, known)
            case ast.AugAssign(target=ast.Name(id=name) as target, op=op, value=value):
                found, is_tensor = _operations(ast.BinOp(target, op, value), known)
            case ast.Expr() | ast.Assert() | ast.Assign(targets=[ast.Subscript()]):
                continue
            case _:
                return
        count += found
        (known.add if is_tensor else known.discard)(name)
        if count > limits.MAX_TENSORS:
            message = f"the kernel spells out more than {limits.MAX_TENSORS} tensor operations"
            raise NpuError(f"{message}; use npu.loop", SourceLocation(file, node.lineno, 1))


def _operations(node: ast.expr, known: set[str], depth: int = 0) -> tuple[int, bool]:
    """How many tensor operations it has at least, and whether it is sure to be a tensor."""
    match node:
        case ast.BinOp(left=left, op=op, right=right) if isinstance(op, _ARITHMETIC):
            operands = [left, right]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in FUNCTIONS:
            operands = node.args
        case _:
            return 0, isinstance(node, ast.Name) and node.id in known
    inner = [_operations(each, known, depth + 1) for each in operands if depth < limits.MAX_NESTING]
    is_tensor = any(each for _, each in inner)
    return sum(found for found, _ in inner) + is_tensor, is_tensor
