"""Parses `.npu` text."""

import ast
import functools
import linecache
import unicodedata
from collections.abc import Iterator
from importlib import resources
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken
from lark.indenter import DedentError, Indenter

from npuc.compiler import limits, spelt_out
from npuc.compiler.frontend.text_tree import Declaration, TreeBuilder
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.locks import Lock

_PARSE_LOCK = Lock()  # The parser's indenter has state.
_STACK_FOR_A_LEVEL = 12  # The parser holds no more entries for one level of the syntax tree.
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_PYTHON_ONLY = ("import", "from", "class", "with", "try", "raise", "del", "global", "yield")
_TERMINALS = {
    "NAME": "a name",
    "_NEWLINE": "the end of the line",
    "_INDENT": "an indented block",
    "_DEDENT": "the end of the block",
    "$END": "the end of the file",
}


def parse(text: str, file: str) -> list[Declaration]:
    """The declarations of a file. Errors from now on can show its lines."""
    if len(text) > limits.MAX_SOURCE_BYTES:
        raise NpuError(f"{file} is larger than the limit of {limits.MAX_SOURCE_BYTES} bytes")
    lines = [f"{line}\n" for line in text.split("\n")]
    linecache.cache[file] = (len(text), None, lines, file)
    spelt_out.check_text(text, file)
    with _PARSE_LOCK:
        parser, blocks = _parser()
        try:
            tree = _parse_shallow(parser, text + "\n", file)
        except UnexpectedCharacters as error:
            message = _unexpected(error.char)
            raise NpuError(message, SourceLocation(file, error.line, error.column)) from None
        except UnexpectedToken as error:
            message, token = _explain(error, parser, blocks, lines)
            raise NpuError(message, SourceLocation(file, *token)) from None
        except DedentError:
            message = "this line's indentation matches no block above it"
            raise NpuError(message, SourceLocation(file, *blocks.line_start)) from None
    declarations = TreeBuilder(file).transform(tree)
    for declaration in declarations:
        _check_tree(declaration.node, file)
    return declarations


def _parse_shallow(parser: Lark, text: str, file: str) -> Any:
    """Stops as soon as the text is sure to nest too deeply, since a long one takes seconds."""
    parsing: Any = parser.parse_interactive(text)
    stack, token = parsing.parser_state.value_stack, None
    try:
        for token in parsing.iter_parse():
            depth = max((getattr(value, "depth", 0) for value in stack[-2:]), default=0)
            if len(stack) > _STACK_FOR_A_LEVEL * limits.MAX_NESTING or depth > limits.MAX_NESTING:
                raise _too_deep(SourceLocation(file, token.line or 1, token.column or 1))
        return parsing.feed_eof(token)
    except UnexpectedToken as error:
        error.interactive_parser = parsing  # It knows which tokens would have been taken.
        raise


def _too_deep(location: SourceLocation) -> NpuError:
    return NpuError(f"this is nested more than {limits.MAX_NESTING} deep", location)


class _Tree(Tree[Token]):
    """Knows how long a chain such as `a + b + c` is."""

    def __init__(self, data: str, children: list[Any], meta: Any = None) -> None:
        super().__init__(data, children, meta)
        chained = data in ("binary", "attribute", "call", "subscript")
        self.depth = 1 + getattr(children[0], "depth", 0) if chained else 0


class _Blocks(Indenter):
    """Finds the blocks by indentation, and remembers what a syntax error needs."""

    NL_type, INDENT_type, DEDENT_type, tab_len = "_NEWLINE", "_INDENT", "_DEDENT", 8
    OPEN_PAREN_types = ["LPAR", "LSQB", "LBRACE"]  # noqa: RUF012
    CLOSE_PAREN_types = ["RPAR", "RSQB", "RBRACE"]  # noqa: RUF012
    always_accept = ("_NEWLINE", "NAME")  # Or else `x order` would be read as `x or der`.

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        self.open: list[Token] = []
        self.line_start = (1, 1)
        self._indents = [""]
        for token in super().process(stream):  # type: ignore[no-untyped-call]
            if token.type in ("DIM", "KERNEL") and len(self.indent_level) > 1:
                token = token.update("NAME")  # They are keywords only at the top of a file.
            yield token
            if token.type in self.OPEN_PAREN_types:
                self.open.append(token)
            elif token.type in self.CLOSE_PAREN_types:
                self.open.pop()

    def handle_NL(self, token: Token) -> Iterator[Token]:
        if self.paren_level == 0:
            self.line_start = (token.end_line or 1, token.end_column or 1)
            indent = token.rpartition("\n")[2]
            while not indent.startswith(self._indents[-1]):
                if not self._indents.pop().startswith(indent):
                    raise DedentError  # Tabs against spaces: the depth would be a guess.
            self._indents += [indent] * (indent != self._indents[-1])
        return super().handle_NL(token)


@functools.cache
def _parser() -> tuple[Lark, _Blocks]:
    grammar = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    blocks = _Blocks()
    return Lark(
        grammar, parser="lalr", postlex=blocks, propagate_positions=True, tree_class=_Tree
    ), blocks


def _unexpected(character: str) -> str:
    """Text that was pasted from a page may hold characters that only their name gives away."""
    if character in "'\"":
        return "the string has no end"
    name = "" if character.isascii() else unicodedata.name(character, "")
    return f"unexpected character {character!r}" + f", a {name}" * bool(name)


def _explain(
    error: UnexpectedToken, parser: Lark, blocks: _Blocks, lines: list[str]
) -> tuple[str, tuple[int, int]]:
    """A syntax error's message, and its line and column."""
    token, place = error.token, (max(error.line, 1), max(error.column, 1))
    first_word = "".join(lines[place[0] - 1].replace(":", " ").split()[:1])
    if token.type == "_INDENT":
        return "unexpected indentation", blocks.line_start
    if blocks.open and (token.type == "$END" or token.line > blocks.open[-1].line):
        bracket = blocks.open[-1]
        rest = "".join(lines[(bracket.line or 1) - 1 :])
        if rest.count(bracket) > rest.count(_BRACKETS[bracket]):
            return f"this `{bracket}` is never closed", (bracket.line or 1, bracket.column or 1)
    if first_word in _PYTHON_ONLY:
        column = lines[place[0] - 1].index(first_word) + 1
        return f"the language has no `{first_word}`", (place[0], column)
    accepted = set(error.accepts or error.expected)
    if (
        not blocks.open
        and blocks.indent_level == [0]
        and ("KERNEL" in accepted or (accepted == {"EQUAL"}))
    ):
        expected = "`dim`, `kernel`, `def` or a constant's `name = value`"
    elif "NUMBER" in accepted:
        expected = "an expression"
    else:
        names = sorted(accepted & {*_TERMINALS, "COLON", "COMMA", "RPAR", "RSQB", "RBRACE", "IN"})
        names = [n for n in names if n != "IN" or "PLUS" not in accepted] or sorted(accepted)
        expected = " or ".join(
            _TERMINALS.get(name) or f"`{parser.get_terminal(name).pattern.value}`" for name in names
        )
    found = f"`{token[:40]}`" if token.type == "NAME" else _TERMINALS.get(token.type)
    return f"syntax error: expected {expected}, but found {found or f'`{token[:40]}`'}", place


def _check_tree(root: ast.AST, file: str) -> None:
    """Refuse deep nesting, and `break` or `continue` outside a loop."""
    pending = [(root, 0, False)]
    while pending:
        node, depth, in_loop = pending.pop()
        if isinstance(node, ast.expr | ast.stmt):
            location = SourceLocation(file, node.lineno, node.col_offset + 1)
            if depth > limits.MAX_NESTING:
                raise _too_deep(location)
            if isinstance(node, ast.Break | ast.Continue) and not in_loop:
                raise NpuError(f"`{ast.unparse(node)}` is outside any loop", location)
        in_loop = isinstance(node, ast.For | ast.While) or (
            in_loop and not isinstance(node, ast.FunctionDef)
        )
        pending += [(child, depth + 1, in_loop) for child in ast.iter_child_nodes(node)]
