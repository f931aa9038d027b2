"""Evaluates expressions. Compile-time values are Python's own; the others leave IR behind."""

import ast
import inspect
import operator
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from npuc.compiler import limits
from npuc.compiler.elaborate.environment import (
    Environment,
    Function,
    Unavailable,
    unknown_name,
)
from npuc.compiler.language.namespace import FUNCTIONS
from npuc.compiler.language.python_builtins import items_of
from npuc.compiler.symbolic import gathers, operators, scalars
from npuc.compiler.symbolic.builder import Builder, Text
from npuc.compiler.symbolic.captures import MISSING
from npuc.compiler.symbolic.integers import Condition, Polynomial, Truth, all_of, any_of
from npuc.compiler.symbolic.scalars import describe
from npuc.compiler.symbolic.tensor import Tensor
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.mlir import ir

T = TypeVar("T")
Located = ast.expr | ast.stmt

_CONSTRUCTS = {
    "AsyncFor": "async for",
    "AsyncFunctionDef": "async def",
    "AsyncWith": "async with",
    "ClassDef": "class",
    "Delete": "del",
    "ImportFrom": "import",
    "NamedExpr": ":=",
    "SetComp": "set",
    "Starred": "*",
    "YieldFrom": "yield",
}


_ALIKE = 3  # So many iterations as large as the one before, with no branch, foretell the rest.


def unsupported(node: ast.AST) -> NpuError:
    name = type(node).__name__
    return NpuError(f"the language has no `{_CONSTRUCTS.get(name, name.lower())}`")


class Expressions(ABC):
    """After a failure, `location` is where it happened, and `callers` the calls that led there."""

    def __init__(self, environment: Environment) -> None:
        self.b = Builder()
        self.captures = self.b.captures
        self.environment = environment
        self.location: SourceLocation | None = None
        self.callers: list[SourceLocation] = []
        self.steps = 0  # Expressions and statements so far.
        self.decisions = 0  # Branches taken so far.

    @abstractmethod
    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def attribute(self, owner: Any, name: str) -> Any: ...

    @abstractmethod
    def bind(self, target: ast.expr, value: object) -> None: ...

    def at(self, node: Located) -> "_At":
        """Errors and ops inside point at the node."""
        self.steps += 1
        return _At(self, node)

    def unrolled(self, items: Sequence[T]) -> Iterator[T]:
        """The items of a loop. One that repeats itself on its way past a limit is refused early."""
        before, alike, last = self._progress(), 0, None
        for left in range(len(items) - 1, -1, -1):
            yield items[-1 - left]
            now = self._progress()
            added = steps, tensors, decisions = tuple(map(operator.sub, now, before))
            before, alike, last = now, alike + 1 if added == last else 0, added
            if alike >= _ALIKE and not decisions:
                limits.check_unrolled(now[0] + left * steps, now[1] + left * tensors)

    def _progress(self) -> tuple[int, int, int]:
        return self.steps, self.b.tensor_count, self.decisions

    @contextmanager
    def within(self, environment: Environment) -> Iterator[None]:
        outer, self.environment = self.environment, environment
        try:
            yield
        finally:
            self.environment = outer

    def made(self, value: T) -> T:
        if isinstance(value, list | dict) and len(value) > limits.MAX_ITEMS:
            raise NpuError(f"a compile-time list has at most {limits.MAX_ITEMS} items")
        if isinstance(value, list | dict | set | deque | Iterator):
            self.b.made_here(value)
        return value

    def evaluate(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):  # It can neither fail nor build anything.
            self.steps += 1
            return node.value
        with self.at(node):
            return operators.plain(self._evaluate(node))

    def truth(self, node: ast.expr) -> Truth:
        value = self.evaluate(node)
        if isinstance(value, bool):
            return value
        with self.at(node):
            return operators.truth(self.b, value)

    def decide(self, node: ast.expr) -> bool:
        return self.static(self.truth(node), node)

    def static(self, truth: Truth, node: ast.expr) -> bool:
        self.decisions += 1
        if not isinstance(truth, Condition):
            return truth
        with self.at(node):
            raise NpuError(
                f"`{ast.unparse(node)}` is known only at run time, and a branch is chosen at "
                "compile time; use npu.where, min and max, or an assert"
            )

    def _evaluate(self, node: ast.expr) -> Any:
        b = self.b
        match node:
            case ast.Name(id=name):
                return self.lookup(name)
            case ast.Attribute(value=owner, attr=name):
                return _not_an_array(self.attribute(self.evaluate(owner), name), name)
            case ast.BinOp(left=left, op=op, right=right):
                operands = self.evaluate(left), self.evaluate(right)
                return self.made(operators.binary(b, type(op), *operands))
            case ast.UnaryOp(op=op, operand=operand):
                return operators.unary(b, type(op), self.evaluate(operand))
            case ast.Call():
                return self._call(node)
            case ast.Subscript(value=owner, slice=key):
                return self.item(self.evaluate(owner), self.evaluate(key))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(part and self.evaluate(part) for part in (lower, upper, step)))
            case ast.Tuple(elts=items):
                return tuple(self._items(items))
            case ast.List(elts=items):
                return self.made(self._items(items))
            case ast.Dict():
                return self.made(self._dict(node))
            case ast.Compare():
                return self._compare(node)
            case ast.BoolOp():
                return self._short_circuit(node)
            case ast.IfExp():
                return self._choose(node)
            case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item):
                return self.made(self._comprehend(node.generators, item))
            case ast.DictComp(key=key, value=item):
                pair = ast.copy_location(ast.Tuple([key, item], ast.Load()), node)
                return self.made(
                    {dict_key(k): v for k, v in self._comprehend(node.generators, pair)}
                )
            case ast.Lambda():
                return self.define("lambda", node)
            case ast.JoinedStr(values=parts):
                return self._format(parts)
        raise unsupported(node)

    def lookup(self, name: str) -> Any:
        value = self.environment.lookup(name, self.captures)
        if isinstance(value, Unavailable):
            raise NpuError(f"{name} {value.reason}")
        if value is not MISSING:
            return _not_an_array(value, name)
        if self.environment.is_python and name in FUNCTIONS:
            raise NpuError(f"unknown name {name!r}; in Python it is npu.{name}")
        if not self.environment.is_python and name in ("npu", "np", "torch"):
            raise NpuError(f"unknown name {name!r}; a .npu file has the functions unqualified")
        raise unknown_name("unknown name", name, self.environment.names(), of_language=True)

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Tensor):
            return gathers.subscript(self.b, owner, key)
        parts = (key.start, key.stop, key.step) if isinstance(key, slice) else (key,)
        if any(isinstance(part, operators.RUN_TIME) for part in parts):
            raise NpuError(
                f"a {type(owner).__name__} needs a compile-time index; unroll the loop with range"
            )
        is_foreign = type(owner) not in (list, tuple, dict)
        try:
            item = self.captures.call(operator.getitem, owner, key) if is_foreign else owner[key]
        except IndexError:
            raise NpuError(f"index {key} is out of range for {describe(owner)}") from None
        except KeyError:
            raise unknown_name("the dict has no key", str(key), map(str, owner)) from None
        except (TypeError, ValueError):
            raise NpuError(f"cannot index {describe(owner)} with {describe(key)}") from None
        return self.made(item) if isinstance(key, slice) else item

    def define(self, name: str, node: ast.FunctionDef | ast.Lambda) -> Function:
        """A function whose defaults are evaluated here, and which sees these variables."""
        kind, given = inspect.Parameter, node.args
        leading: list[tuple[ast.arg, Any]] = [
            (each, kind.POSITIONAL_ONLY) for each in given.posonlyargs
        ]
        leading += [(each, kind.POSITIONAL_OR_KEYWORD) for each in given.args]
        defaults = [None] * (len(leading) - len(given.defaults)) + list(given.defaults)
        listed: list[tuple[ast.arg | None, Any, ast.expr | None]] = [
            *((*pair, default) for pair, default in zip(leading, defaults, strict=True)),
            (given.vararg, kind.VAR_POSITIONAL, None),
            *(
                (a, kind.KEYWORD_ONLY, d)
                for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True)
            ),
            (given.kwarg, kind.VAR_KEYWORD, None),
        ]
        parameters = [
            kind(each.arg, how, default=self.evaluate(default) if default else kind.empty)
            for each, how, default in listed
            if each is not None
        ]
        return Function(name, node, inspect.Signature(parameters), self.environment)

    def _call(self, node: ast.Call) -> Any:
        function, args = self.evaluate(node.func), self._items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            added = {keyword.arg: value} if keyword.arg else _mapping(value)
            for name in added.keys() & kwargs.keys():
                raise NpuError(f"the argument {name!r} is given twice")
            kwargs |= added
        return self.call(function, args, kwargs)

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += items_of(self.b, self.evaluate(node.value))
            else:
                items.append(self.evaluate(node))
        return items

    def _dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, item in zip(node.keys, node.values, strict=True):
            if key is None:
                result |= _mapping(self.evaluate(item))
            else:
                result[dict_key(self.evaluate(key))] = self.evaluate(item)
        return result

    def _compare(self, node: ast.Compare) -> Any:
        left, results = self.evaluate(node.left), []
        for op, comparator in zip(node.ops, node.comparators, strict=True):
            right = self.evaluate(comparator)
            results.append(operators.binary(self.b, type(op), left, right))
            if results[-1] is False:
                return False
            left = right
        if len(results) == 1:
            return results[0]
        return all_of(*(operators.truth(self.b, result) for result in results))

    def _short_circuit(self, node: ast.BoolOp) -> Any:
        decisive, self.decisions = isinstance(node.op, ast.Or), self.decisions + 1
        unknown: list[Truth] = []
        for operand in node.values:
            value = self.evaluate(operand)
            if operand is node.values[-1] and not unknown:
                return value
            truth = operators.truth(self.b, value)
            if truth is decisive and not unknown:
                return value
            if not isinstance(value, Truth) and (unknown or isinstance(truth, Condition)):
                raise NpuError("at run time, `and` and `or` join only comparisons")
            if unknown or isinstance(truth, Condition):
                unknown.append(truth)
            if truth is decisive:
                break
        return (any_of if decisive else all_of)(*unknown)

    def _choose(self, node: ast.IfExp) -> Any:
        truth = self.truth(node.test)
        if isinstance(truth, Condition):
            choices = [self.evaluate(node.body), self.evaluate(node.orelse)]
            if all(map(scalars.is_integer, choices)):
                return self.b.select(truth, *scalars.integers(self.b, choices, "the choices"))
        return self.evaluate(node.body if self.static(truth, node.test) else node.orelse)

    def _comprehend(self, clauses: Sequence[ast.comprehension], item: ast.expr) -> list[Any]:
        if not clauses:
            return [self.evaluate(item)]
        clause, results = clauses[0], []
        for value in self.unrolled(items_of(self.b, self.evaluate(clause.iter))):
            with self.within(Environment(self.environment.file, {}, self.environment)):
                self.bind(clause.target, value)
                if all(self.decide(test) for test in clause.ifs):
                    results += self._comprehend(clauses[1:], item)
            if len(results) > limits.MAX_ITEMS:
                raise NpuError(f"a compile-time list has at most {limits.MAX_ITEMS} items")
        return results

    def _format(self, parts: Sequence[ast.expr]) -> str | Text:
        values = []
        for part in parts:
            value = self.evaluate(part.value if isinstance(part, ast.FormattedValue) else part)
            if isinstance(value, Tensor) and value.integer is not None:
                value = value.integer
            elif isinstance(part, ast.FormattedValue) and isinstance(value, int | float | str):
                shown = repr(value) if part.conversion == ord("r") else value
                spec = self.evaluate(part.format_spec) if part.format_spec else ""
                if re.search(r"\d{5}", str(spec)):
                    raise NpuError("a format's width and precision have at most four digits")
                value = self.call(format, [shown, spec], {})
            values.append(value)
        text = Text.format("{}" * len(values), *values)
        return text if any(isinstance(piece, Polynomial) for piece in text.pieces) else str(text)


class _At:
    """A context in which a node is the location. After an error it stays so, for the message."""

    __slots__ = ("_inner", "_outer", "_owner")

    def __init__(self, owner: Expressions, node: Located) -> None:
        self._owner, self._outer, file = owner, owner.location, owner.environment.file
        owner.location = SourceLocation(file, node.lineno, node.col_offset + 1)
        limits.check_unrolled(owner.steps, 0)
        self._inner = None
        if not isinstance(node, ast.Name):
            file, line, module = owner.b.origin or (file, node.lineno, "")
            name = file.encode(errors="backslashreplace").decode()
            self._inner = ir.Location.file(name, line, 1 if owner.b.origin else node.col_offset + 1)
            if module:
                self._inner = ir.Location.name(module, self._inner)

    def __enter__(self) -> None:
        if self._inner is not None:
            self._inner.__enter__()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._inner is not None:
            self._inner.__exit__(None, None, None)
        if kind is None:
            self._owner.location = self._outer


def _not_an_array(value: T, name: str) -> T:
    if isinstance(value, np.ndarray) or (hasattr(type(value), "numpy") and hasattr(value, "shape")):
        raise NpuError(f"a kernel cannot capture the array {name}; pass it as an argument")
    return value


def _mapping(value: object) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise NpuError(f"** needs a dict, not {describe(value)}")
    return value


def dict_key(value: T) -> T:
    for part in value if isinstance(value, tuple) else ():
        dict_key(part)
    if isinstance(value, operators.RUN_TIME) or not isinstance(value, Hashable):
        raise NpuError(f"{describe(value)} cannot be a dict's key")
    return value
