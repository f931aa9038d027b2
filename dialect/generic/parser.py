"""Parses MLIR's generic form."""

import re
from functools import lru_cache

from npuc.dialect.generic.attributes import parse_entries, split_list
from npuc.dialect.generic.errors import DesignError, UnloweredError
from npuc.dialect.generic.tree import Block, Operation, Region, Type, Value, parse_type


def _balanced(opening: str, closing: str, depth: int = 8) -> str:
    """A pattern for text between a pair of brackets, which may hold strings and more pairs."""
    inner = "" if depth == 0 else "|" + _balanced(opening, closing, depth - 1)
    plain = rf'[^\{opening}\{closing}"]++|"(?:[^"\\]|\\.)*+"'
    return rf"\{opening}(?:{plain}{inner})*+\{closing}"


_BRACES, _PARENTHESES, _ANGLES = _balanced("{", "}"), _balanced("(", ")"), _balanced("<", ">")
_GAP = r"(?:\s++|//[^\n]*+)*+"
_SPACE = re.compile(_GAP)
_HEAD = re.compile(
    rf'(?:(%[^="]*)=\s*)?"([\w.$]+)"\s*\(([^)]*)\)\s*(?:\[([^\]]*)\]\s*)?(?:<({_BRACES})>\s*)?'
)
_TAIL = re.compile(
    rf"\s*({_BRACES})?\s*:\s*({_PARENTHESES})\s*->\s*({_PARENTHESES}|[!\w.]+(?:{_ANGLES})?)"
    rf"(?:\s*loc({_PARENTHESES}))?{_GAP}"
)
_LABEL = re.compile(rf"(\^[\w.$-]+)\s*({_PARENTHESES})?\s*:{_GAP}")
_ALIAS = re.compile(r"^(#[\w.$-]+) = (.*)$", re.M)
_ALIAS_USE = re.compile(r"#[\w.$-]+")
_LOCATION = re.compile(rf"\s*loc{_PARENTHESES}")
# A design that went through aie-opt keeps the lines that it had before.
_FORMER_LINE = re.compile(r'"aie\.mlir":(\d+)')
_CUSTOM = re.compile(r"(?:%[^=\n]*=\s*)?([a-z_][\w.]*)")


@lru_cache(maxsize=4096)
def _types(text: str) -> tuple[Type, ...]:
    return tuple(map(parse_type, split_list(text[1:-1] if text[0] == "(" else text)))


def _names(text: str | None) -> list[str]:
    return text.replace(",", " ").split() if text else []


class _Parser:
    def __init__(self, text: str) -> None:
        self.aliases = dict(_ALIAS.findall(text))
        self.text = _ALIAS.sub("", text)
        self.position = 0
        self.line, self.counted = 1, 0
        self.values: dict[str, Value] = {}
        self.defined: list[str] = []  # In order, so that a region can drop its own.
        self.awaited: dict[str, tuple[Value, int]] = {}  # Used before their definitions.

    def current_line(self) -> int:
        self.line += self.text.count("\n", self.counted, self.position)
        self.counted = self.position
        return self.line

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.text, self.position)
        if match:
            self.position = match.end()
        return match

    def accept(self, mark: str) -> bool:
        if not self.text.startswith(mark, self.position):
            return False
        self.position += len(mark)
        self.take(_SPACE)
        return True

    def error(self, expected: str) -> DesignError:
        found = self.text[self.position : self.position + 40].partition("\n")[0]
        found = repr(found) if found else "the end of the text"
        return DesignError(f"expected {expected}, found {found}", self.current_line())

    def define(self, name: str, type_: Type, owner: Operation | None) -> Value:
        value = self.awaited.pop(name)[0] if name in self.awaited else Value(type_)
        value.owner = owner
        self.values[name] = value
        self.defined.append(name)
        return value

    def use(self, name: str, type_: Type, line: int) -> Value:
        name = name.removesuffix("#0")
        value = self.values.get(name) or self.awaited.setdefault(name, (Value(type_), line))[0]
        if value.type is not type_ and value.type != type_:
            raise DesignError(f"{name} is {value.type}, but is used as {type_}", line)
        return value

    def operation(self, labels: dict[str, Block]) -> Operation:
        line = self.current_line()
        head = self.take(_HEAD)
        if head is None:
            if custom := _CUSTOM.match(self.text, self.position):
                raise UnloweredError(f"`{custom[1]}` is not in MLIR's generic form", line)
            raise self.error("an operation")
        results, name, operands, successors, properties = head.groups()
        regions = self.regions() if self.accept("(") else []
        tail = self.take(_TAIL)
        if tail is None:
            raise self.error(f"the type of {name}")
        if tail[4] and (former := _FORMER_LINE.search(tail[4])):
            line = int(former[1])
        text = ", ".join(part[1:-1] for part in (properties, tail[1]) if part and part != "{}")
        if self.aliases and "#" in text:
            text = _ALIAS_USE.sub(lambda use: self.aliases.get(use[0], use[0]), text)
        try:
            typed = zip(_names(operands), _types(tail[2]), strict=True)
            used = [self.use(operand, type_, line) for operand, type_ in typed]
            targets = [labels.setdefault(label, Block()) for label in _names(successors)]
            op = Operation(name, line, used, [], parse_entries(text), text, regions, targets)
            if results:
                typed = zip(self.result_names(results), _types(tail[3]), strict=True)
                op.results = [self.define(result, type_, op) for result, type_ in typed]
        except (ValueError, TypeError) as error:
            raise DesignError(f"{name} is malformed: {error}", line) from None
        return op

    @staticmethod
    def result_names(text: str) -> list[str]:
        names = []
        for group in _names(text):
            name, _, count = group.partition(":")
            names += [name, *(f"{name}#{i}" for i in range(1, int(count or 1)))]
        return names

    def regions(self) -> list[Region]:
        regions = [self.region()]
        while self.accept(","):
            regions.append(self.region())
        if not self.accept(")"):
            raise self.error("`)` after a region")
        return regions

    def region(self) -> Region:
        if not self.accept("{"):
            raise self.error("`{`")
        outer = len(self.defined)
        blocks: Region = []
        labels: dict[str, Block] = {}
        while not self.accept("}"):
            if label := self.take(_LABEL):
                blocks.append(labels.setdefault(label[1], Block()))
                for argument in split_list(_LOCATION.sub("", label[2] or "()")[1:-1]):
                    name, _, type_ = argument.partition(":")
                    value = self.define(name.strip(), parse_type(type_.strip()), None)
                    blocks[-1].arguments.append(value)
                continue
            if not blocks:
                blocks.append(Block())
            blocks[-1].operations.append(self.operation(labels))
        for name, block in labels.items():
            if block not in blocks:
                raise DesignError(f"block {name} is never defined", self.current_line())
        for name in self.defined[outer:]:
            self.values.pop(name, None)
        del self.defined[outer:]
        return blocks


def parse(text: str, outside: Operation | None = None) -> list[Operation]:
    """The top-level ops of `text`. If `outside` is given, it owns the values that none defines."""
    parser = _Parser(text)
    parser.take(_SPACE)
    operations = []
    while parser.position < len(parser.text):
        operations.append(parser.operation({}))
    for name, (value, line) in parser.awaited.items():
        if outside is None:
            raise DesignError(f"{name} is never defined", line)
        value.owner = outside
    return operations
