"""Turns Lark's parse tree of a `.npu` file into the syntax tree."""

import ast
import keyword
import warnings
from dataclasses import dataclass
from typing import Any

from lark import Token, Tree
from lark.visitors import Transformer_NonRecursive

from npuc.dialect.errors import NpuError, SourceLocation

_BINARY = {
    "+": ast.Add,
    "-": ast.Sub,
    "*": ast.Mult,
    "/": ast.Div,
    "//": ast.FloorDiv,
    "%": ast.Mod,
    "**": ast.Pow,
    "@": ast.MatMult,
    "&": ast.BitAnd,
    "|": ast.BitOr,
    "^": ast.BitXor,
    "<<": ast.LShift,
    ">>": ast.RShift,
}
_UNARY = {"+": ast.UAdd, "-": ast.USub, "~": ast.Invert, "not": ast.Not}
_COMPARISONS = {
    "<": ast.Lt,
    ">": ast.Gt,
    "==": ast.Eq,
    ">=": ast.GtE,
    "<=": ast.LtE,
    "!=": ast.NotEq,
    "in": ast.In,
    "not in": ast.NotIn,
    "is": ast.Is,
    "is not": ast.IsNot,
}
_WORDS = {"True": True, "False": False, "None": None, "...": ...}

Children = list[Any]


@dataclass(frozen=True)
class Declaration:
    """A line at the top of a file: "dims", "constant", "kernel" or "function"."""

    kind: str
    node: Any


class TreeBuilder(Transformer_NonRecursive[Token, list[Declaration]]):
    """Each method builds the node for the grammar's rule of its name."""

    def __init__(self, file: str) -> None:
        super().__init__(visit_tokens=False)
        self._file = file

    def _call_userfunc(self, tree: Tree[Token], new_children: Children | None = None) -> Any:
        """Lark's hook for one rule: here it also gives the node its position."""
        node = getattr(self, tree.data)(new_children)
        inner = node.node if isinstance(node, Declaration) else node
        if isinstance(inner, ast.AST) and not hasattr(inner, "lineno") and not tree.meta.empty:
            inner.lineno, inner.col_offset = tree.meta.line, tree.meta.column - 1  # type: ignore[attr-defined]
        return node

    def _error(self, message: str, at: Any) -> NpuError:
        place = (at.line, at.column) if isinstance(at, Token) else (at.lineno, at.col_offset + 1)
        return NpuError(message, SourceLocation(self._file, *place))

    def _identifier(self, token: Token) -> str:
        if keyword.iskeyword(token):
            raise self._error(f"`{token}` is a keyword, which cannot stand here", token)
        if not token.isidentifier():
            raise self._error(f"{str(token)!r} is not a name", token)
        return str(token)

    def _target(self, node: Any) -> Any:
        if not isinstance(node, ast.Name | ast.Subscript | ast.Tuple | ast.List | ast.Starred):
            raise self._error("cannot assign to this; only to names and slices", node)
        node.ctx = ast.Store()
        for inner in [node.value] if isinstance(node, ast.Starred) else getattr(node, "elts", []):
            self._target(inner)
        return node

    def start(self, children: Children) -> list[Declaration]:
        return [c if isinstance(c, Declaration) else Declaration("function", c) for c in children]

    def dims(self, children: Children) -> Declaration:
        return Declaration("dims", ast.Tuple(children, ast.Store()))

    def constant(self, children: Children) -> Declaration:
        return Declaration("constant", self.assign(children))

    def kernel(self, children: Children) -> Declaration:
        return Declaration("kernel", self.function(children))

    def function(self, children: Children) -> ast.FunctionDef:
        name, parameters, _, body = children
        return ast.FunctionDef(self._identifier(name), parameters, body, [])  # type: ignore[call-overload, no-any-return, unused-ignore]

    def parameters(self, children: Children) -> ast.arguments:
        names: list[ast.arg] = []
        defaults: list[ast.expr] = []
        for token, annotation, default in children:
            if token in (each.arg for each in names):
                raise self._error(f"two parameters are named {token}", token)
            if default is None and defaults:
                raise self._error(f"{token} needs a default, as the one before it has", token)
            position = {"lineno": token.line, "col_offset": token.column - 1}
            names.append(ast.arg(self._identifier(token), annotation, **position))
            defaults += [] if default is None else [default]
        return ast.arguments([], names, None, [], [], None, defaults)

    lambda_parameters = parameters

    def lambda_parameter(self, children: Children) -> Children:
        return [children[0], None, None]

    def parameter(self, children: Children) -> Children:
        return children

    block = entry = parameter

    def assign(self, children: Children) -> ast.Assign:
        return ast.Assign([self._target(each) for each in children[:-1]], children[-1])

    def augment(self, children: Children) -> ast.AugAssign:
        target, symbol, value = children
        if not isinstance(target, ast.Name | ast.Subscript | ast.Attribute):
            raise self._error(f"{symbol} needs a name or a slice on its left", target)
        if not isinstance(target, ast.Attribute):
            self._target(target)
        return ast.AugAssign(target, _BINARY[symbol[:-1]](), value)

    def evaluate(self, children: Children) -> ast.Expr:
        return ast.Expr(*children)

    def return_(self, children: Children) -> ast.Return:
        return ast.Return(*children)

    def assert_(self, children: Children) -> ast.Assert:
        return ast.Assert(*children)

    def pass_(self, children: Children) -> ast.Pass:
        return ast.Pass()

    def break_(self, children: Children) -> ast.Break:
        return ast.Break()

    def continue_(self, children: Children) -> ast.Continue:
        return ast.Continue()

    def if_(self, children: Children) -> ast.If:
        test, body, *rest = children
        otherwise = rest[0] if rest else None
        return ast.If(test, body, [otherwise] if isinstance(otherwise, ast.If) else otherwise or [])

    elif_ = if_

    def for_(self, children: Children) -> ast.For:
        target, items, body = children
        return ast.For(self._target(target), items, body, [])

    def while_(self, children: Children) -> ast.While:
        return ast.While(children[0], children[1], [])

    def tuple_(self, children: Children) -> ast.Tuple:
        return ast.Tuple(children, ast.Load())

    def starred(self, children: Children) -> ast.Starred:
        return ast.Starred(children[0], ast.Load())

    def conditional(self, children: Children) -> ast.IfExp:
        return ast.IfExp(children[1], children[0], children[2])

    def lambda_(self, children: Children) -> ast.Lambda:
        return ast.Lambda(*children)

    def or_(self, children: Children) -> ast.BoolOp:
        return ast.BoolOp(ast.Or(), children)

    def and_(self, children: Children) -> ast.BoolOp:
        return ast.BoolOp(ast.And(), children)

    def comparison(self, children: Children) -> ast.Compare:
        return ast.Compare(children[0], children[1::2], children[2::2])

    def comparator(self, children: Children) -> ast.cmpop:
        return _COMPARISONS[" ".join(children)]()

    def unary(self, children: Children) -> ast.UnaryOp:
        return ast.UnaryOp(_UNARY[children[0]](), children[1])

    def binary(self, children: Children) -> ast.BinOp:
        return ast.BinOp(children[0], _BINARY[children[1]](), children[2])

    def attribute(self, children: Children) -> ast.Attribute:
        return ast.Attribute(children[0], str(children[1]), ast.Load())

    def call(self, children: Children) -> ast.Call:
        function, *given = children
        keywords = [each for each in given if isinstance(each, ast.keyword)]
        positional = given[: len(given) - len(keywords)]
        for each in positional:
            if isinstance(each, ast.keyword):
                raise self._error("a keyword argument must come after the positional ones", each)
        return ast.Call(function, positional, keywords)

    def keyword(self, children: Children) -> ast.keyword:
        if not isinstance(children[0], ast.Name):
            raise self._error("only a name can stand before `=` in a call", children[0])
        return ast.keyword(children[0].id, children[1])

    def subscript(self, children: Children) -> ast.Subscript:
        owner, key = children
        return ast.Subscript(owner, key or ast.copy_location(self.tuple_([]), owner), ast.Load())

    def slice(self, children: Children) -> ast.Slice:
        return ast.Slice(*[*children, None][:3])

    def name(self, children: Children) -> ast.Name:
        return ast.Name(self._identifier(children[0]), ast.Load())

    def literal(self, children: Children) -> ast.Constant:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.Constant(ast.literal_eval(children[0]))
        except (SyntaxError, ValueError):
            raise self._error(
                f"this {children[0].type.lower()} is malformed", children[0]
            ) from None

    def formatted(self, children: Children) -> ast.expr:
        """Python reads the string. All that is in it takes the string's own position."""
        (token,) = children
        try:
            with warnings.catch_warnings(action="ignore"):
                root: ast.expr = ast.parse(token, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._error("this f-string is malformed", token) from None
        for node in ast.walk(root):
            if isinstance(node, ast.expr):
                node.lineno, node.col_offset = token.line, token.column - 1
        return root

    def word(self, children: Children) -> ast.expr:
        word = children[0]
        return ast.Name("DYNAMIC", ast.Load()) if word == "?" else ast.Constant(_WORDS[word])

    def group(self, children: Children) -> Any:
        return children[0]

    def dict_(self, children: Children) -> ast.Dict:
        return ast.Dict([key for key, _ in children], [value for _, value in children])

    def comprehension(self, children: Children) -> ast.ListComp:
        return ast.ListComp(children[0], children[1:])

    def clause(self, children: Children) -> ast.comprehension:
        return ast.comprehension(self._target(children[0]), children[1], children[2:], 0)

    def list_(self, children: Children) -> ast.List:
        return ast.List(children, ast.Load())
