"""Executes statements. `if`, `while` and loops over compile-time values leave nothing behind."""

import ast
import enum
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from npuc.compiler import limits
from npuc.compiler.elaborate.expressions import Expressions, dict_key, unsupported
from npuc.compiler.language.python_builtins import items_of
from npuc.compiler.language.tiles import LoopRange
from npuc.compiler.symbolic import arithmetic, gathers, indexing, operators
from npuc.compiler.symbolic.builder import Text
from npuc.compiler.symbolic.integers import Condition, negation
from npuc.compiler.symbolic.scalars import describe
from npuc.compiler.symbolic.tensor import Tensor
from npuc.dialect.errors import NpuError
from npuc.dialect.structures import refill


class Jump(enum.Enum):
    BREAK = "break"
    CONTINUE = "continue"


@dataclass(frozen=True)
class Returned:
    value: object


Exit = Jump | Returned | None
"""How a statement ended, or None if the next one follows."""


class Statements(Expressions):
    _copies = 1  # How often the unrolled loops around this point repeat it.

    @abstractmethod
    def run_time_loop(self, node: ast.For, bounds: LoopRange) -> None: ...

    def execute(self, body: Sequence[ast.stmt]) -> Exit:
        for node in body:
            with self.at(node):
                outcome = self._execute(node)
            if outcome is not None:
                return outcome
        return None

    def _execute(self, node: ast.stmt) -> Exit:
        match node:
            case ast.Assign(targets=targets, value=source):
                value = self.evaluate(source)
                for target in targets:
                    self.bind(target, value)
            case ast.AnnAssign(target=target, value=source):
                if source is not None:
                    self.bind(target, self.evaluate(source))
            case ast.AugAssign():
                self._augment(node)
            case ast.Expr(value=source):
                self.evaluate(source)
            case ast.Return(value=source):
                return Returned(source and self.evaluate(source))
            case ast.If():
                return self._branch(node)
            case ast.For(iter=source):
                items = self.evaluate(source)
                if not isinstance(items, LoopRange):
                    return self._unroll_over(node, items)
                self.run_time_loop(node, items)
                return self.execute(node.orelse)
            case ast.While():
                return self._unroll(node, self._repetitions(node))
            case ast.Assert(test=test, msg=message):
                truth = self.truth(test)
                if truth is not True:
                    failed = f"the assertion `{ast.unparse(test)}` failed"
                    self.b.require(truth, "{}", self.evaluate(message) if message else failed)
            case ast.Raise():
                raise NpuError(str(self._message(node)))
            case ast.FunctionDef(name=name, decorator_list=[]):
                self.environment.variables[name] = self.define(name, node)
            case ast.FunctionDef():
                raise NpuError("a function inside a kernel cannot have a decorator")
            case ast.Break():
                return Jump.BREAK
            case ast.Continue():
                return Jump.CONTINUE
            case ast.Pass():
                pass
            case _:
                raise unsupported(node)
        return None

    def bind(self, target: ast.expr, value: object) -> None:
        with self.at(target):
            match target:
                case ast.Name(id=name):
                    self.environment.variables[name] = value
                case ast.Tuple(elts=targets) | ast.List(elts=targets):
                    self._unpack(targets, value)
                case ast.Subscript(value=owner, slice=key):
                    self._set_item(self.evaluate(owner), self.evaluate(key), value)
                case _:
                    raise NpuError(
                        "a kernel cannot rebind an attribute; write into its tensor with [...] ="
                    )

    def _unpack(self, targets: Sequence[ast.expr], value: object) -> None:
        items = items_of(self.b, value)
        stars = [n for n, target in enumerate(targets) if isinstance(target, ast.Starred)]
        count = len(items)
        if stars and count >= len(targets) - 1:
            rest = slice(stars[0], stars[0] + count - len(targets) + 1)
            items[rest] = [self.made(items[rest])]
        if len(items) != len(targets):
            raise NpuError(f"cannot unpack {count} values into {len(targets)} names")
        for target, item in zip(targets, items, strict=True):
            self.bind(target.value if isinstance(target, ast.Starred) else target, item)

    def _set_item(self, owner: Any, key: object, value: object) -> None:
        if isinstance(owner, Tensor):
            gathers.assign(self.b, owner, key, value)
        elif isinstance(owner, dict):
            self.b.check_changeable(owner)
            owner[dict_key(key)] = value
        elif isinstance(owner, list) and isinstance(key, int):
            self.b.check_changeable(owner)
            self.item(owner, key)
            owner[key] = value
        else:
            raise NpuError(f"cannot assign to {describe(owner)} at {describe(key)}")

    def _augment(self, node: ast.AugAssign) -> None:
        target, kind = node.target, type(node.op)
        if isinstance(target, ast.Subscript):
            owner, key = self.evaluate(target.value), self.evaluate(target.slice)
            old = self.item(owner, key)
        else:
            old = self.evaluate(target)
        new = operators.binary(self.b, kind, old, self.evaluate(node.value))
        if isinstance(target, ast.Subscript) and isinstance(owner, Tensor):
            if isinstance(new, Tensor) and new.rank and new.dtype.kind != owner.dtype.kind:
                self.b.warn(
                    f"the {new.dtype} result is cut to the {owner.dtype} of the tensor that it is "
                    f"written into, where NumPy would refuse; assign it with .astype({owner.dtype})"
                )
            gathers.assign(self.b, owner, key, new)
            return
        if isinstance(old, list | dict):
            self.b.check_changeable(old)
            refill(old, new)
            new = old
        elif isinstance(old, Tensor) and isinstance(new, Tensor):
            new = self._update(old, new)
        if isinstance(target, ast.Subscript):
            self._set_item(owner, key, new)
        elif isinstance(target, ast.Name) or new is not old:
            self.bind(target, self.made(new))

    def _update(self, old: Tensor, new: Tensor) -> Tensor:
        """The result of `old += ...`, which is written in place as in NumPy."""
        if not old.rank and old.storage.buffer is None:
            return new  # NumPy's scalars are immutable.
        if new.dtype.kind != old.dtype.kind:
            raise NpuError(f"cannot write the {new.dtype} result in place into {describe(old)}")
        is_value = old.is_whole and old.storage.buffer is None
        if is_value and (old.storage.read_only or new.valid != old.valid):
            return arithmetic.cast(self.b, new, old.dtype)
        indexing.assign(self.b, old, ..., new)
        return old

    def _branch(self, node: ast.If) -> Exit:
        truth = self.truth(node.test)
        if isinstance(truth, Condition) and len(node.body) == 1:
            guard = node.body[0]
            if isinstance(guard, ast.Raise):
                with self.at(guard):
                    self.b.require(negation(truth), "{}", self._message(guard))
                return self.execute(node.orelse)
        return self.execute(node.body if self.static(truth, node.test) else node.orelse)

    def _message(self, node: ast.Raise) -> str | Text:
        """The text of an exception. Whatever its class, it reaches the user as an NpuError."""
        if isinstance(node.exc, ast.Call) and node.exc.args:
            return Text.format("{}", self.evaluate(node.exc.args[0]))
        return ast.unparse(node)

    def _unroll_over(self, node: ast.For, values: object) -> Exit:
        outer = self._copies
        with self.at(node.iter):
            items = items_of(self.b, values)
            self._copies *= len(items)
            if self._copies > limits.MAX_ITEMS:
                raise NpuError(
                    f"cannot unroll more than {limits.MAX_ITEMS} iterations, counting those of the "
                    "loops around; use npu.loop"
                )
        outcome = self._unroll(node, map(partial(self.bind, node.target), self.unrolled(items)))
        self._copies = outer
        return outcome

    def _repetitions(self, node: ast.While) -> Iterator[None]:
        for _ in range(limits.MAX_ITEMS):
            if not self.decide(node.test):
                return
            yield
        raise NpuError(f"cannot unroll more than {limits.MAX_ITEMS} iterations; use npu.loop")

    def _unroll(self, node: ast.For | ast.While, iterations: Iterable[None]) -> Exit:
        for _ in iterations:
            outcome = self.execute(node.body)
            if outcome is Jump.BREAK:
                return None
            if isinstance(outcome, Returned):
                return outcome
        return self.execute(node.orelse)
