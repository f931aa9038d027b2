"""Calls and attributes: helpers and kernels are inlined, and the rest of Python simply runs."""

import ast
import dataclasses
import functools
import inspect
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from npuc.compiler import limits
from npuc.compiler.elaborate import liveness
from npuc.compiler.elaborate.environment import (
    Environment,
    Function,
    Inlinable,
    unknown_name,
)
from npuc.compiler.elaborate.expressions import dict_key
from npuc.compiler.elaborate.loops import RunTimeLoop
from npuc.compiler.elaborate.statements import Returned, Statements
from npuc.compiler.language.methods import NAMES, tensor_attribute
from npuc.compiler.language.namespace import FUNCTIONS
from npuc.compiler.language.python_builtins import MEANINGS, items_of
from npuc.compiler.language.registry import Builtin
from npuc.compiler.language.tiles import LoopRange
from npuc.compiler.symbolic.builder import Text
from npuc.compiler.symbolic.captures import MISSING
from npuc.compiler.symbolic.integers import Integer
from npuc.compiler.symbolic.operators import RUN_TIME, plain
from npuc.compiler.symbolic.scalars import describe
from npuc.compiler.symbolic.tensor import Tensor
from npuc.dialect.arguments import UNNAMED, TensorSpec
from npuc.dialect.errors import NpuError
from npuc.dialect.structures import Opaque, leaves, members

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "ml_dtypes", "torch"}  # Called, never inlined.
_ITERATING = (enumerate, list, reversed, tuple, zip)
_STRUCTURAL = (dataclasses.replace, dict, functools.partial, print, slice, super, type)
_MUTATING = {"append", "clear", "extend", "insert", "pop", "reverse", "setdefault", "update"}
_CHANGING = _MUTATING | {"add", "appendleft", "discard", "popitem", "popleft", "remove", "sort"}
_READING = {"copy", "get", "items", "keys", "values"}


class Elaborator(Statements):
    """Runs functions at the current insertion point."""

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._function: Function | None = None
        self._live: dict[Function, dict[ast.AST, liveness.Names]] = {}
        self._helpers: dict[types.FunctionType, Function] = {}

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Give an error from inside the line at which it happened, and the calls that led there."""
        try:
            yield
        except RecursionError:
            raise NpuError("this is nested too deeply to compile", self.location) from None
        except NpuError as error:
            if error.location is not None and not self.callers:
                raise
            located = NpuError(error.message, error.location or self.location)
            calls = "".join(
                f"\ncalled from {at}"
                for at in dict.fromkeys(reversed(self.callers))
                if at != self.location
            )
            located.args = (f"{located}{calls}",)
            raise located from None

    def function_of(self, definition: Function | types.FunctionType) -> Function:
        if isinstance(definition, Function):
            return definition
        if definition not in self._helpers:
            self._helpers[definition] = Function.from_python(definition, self.captures)
        return self._helpers[definition]

    def run(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What the function returns for these arguments."""
        try:
            bound = function.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise NpuError(f"bad call of {function.name}: {error}") from None
        bound.apply_defaults()
        arguments = {name: plain(value) for name, value in bound.arguments.items()}
        outer, self._function = self._function, function
        with self.within(Environment(function.environment.file, arguments, function.environment)):
            if isinstance(function.node, ast.Lambda):
                result = self.evaluate(function.node.body)
            else:
                outcome = self.execute(function.node.body)
                result = outcome.value if isinstance(outcome, Returned) else None
        self._function = outer
        return result

    def run_time_loop(self, node: ast.For, bounds: LoopRange) -> None:
        function = self._function
        assert function is not None and isinstance(function.node, ast.FunctionDef)
        if function not in self._live:
            self._live[function] = liveness.live_at_loops(function.node.body)
        RunTimeLoop(self, node, bounds, self._live[function][node]).run()

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Builtin):
            return function.build(self.b, *args, **kwargs)
        if isinstance(function, functools.partial):
            return self.call(function.func, [*function.args, *args], function.keywords | kwargs)
        if isinstance(function, types.MethodType) and _is_inlined(function.__func__):
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if isinstance(function, Inlinable):
            self._check_annotations(function.parameters, args, kwargs)
            function = function.definition
        if _is_inlined(function):
            return self._inline(self.function_of(function), args, kwargs)
        if function is super and not args:
            args = self._implicit_arguments_of_super()
        if not callable(function):
            raise NpuError(f"{describe(function)} cannot be called")
        method = inspect.getattr_static(type(function), "__call__")
        if _is_inlined(method):
            return self.call(method, [function, *args], kwargs)
        return self._run_python(function, args, kwargs)

    def attribute(self, owner: Any, name: str) -> Any:
        # Arithmetic on elements gives integers and conditions, or a constant if the unknowns
        # cancel.
        if isinstance(owner, RUN_TIME) or (type(owner) in (int, bool) and name in NAMES):
            return tensor_attribute(self.b, owner, name)
        if isinstance(owner, Opaque) or not (self.environment.is_python or _is_open(owner, name)):
            raise NpuError(f"{describe(owner)} has no attribute {name!r}")
        if isinstance(owner, types.ModuleType):
            getattr(owner, name, None)  # It may load its names at first use.
        stored = self.captures.attribute(owner, name)
        if not isinstance(owner, type):
            if isinstance(stored, property | functools.cached_property):
                getter = stored.fget if isinstance(stored, property) else stored.func
                return self.call(getter, [owner], {})
            if isinstance(stored, Inlinable) and name not in getattr(owner, "__dict__", ()):
                return functools.partial(cast(Any, stored), owner)
        value = self.captures.bound_attribute(owner, name, stored)
        if value is MISSING:
            shown = getattr(owner, "__name__", None) or describe(owner)
            raise unknown_name(f"{shown} has no attribute", name, dir(owner), shown == "npuc")
        return value

    def _implicit_arguments_of_super(self) -> list[Any]:
        """Python takes them from the calling frame, and an inlined method has none."""
        names = list(self._function.signature.parameters) if self._function else []
        if not names or "__class__" not in self.environment.names():
            raise NpuError("super() works only in a method")
        return [self.lookup("__class__"), self.lookup(names[0])]

    def _check_annotations(
        self, parameters: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """An inlined kernel's tensor types hold as they do when Python calls it."""
        sizes: dict[str, Integer] = {}
        given = dict(zip(parameters.parameters, args, strict=False)) | kwargs
        for name, parameter in parameters.parameters.items():
            spec, value = parameter.annotation, given.get(name)
            if (
                not isinstance(spec, TensorSpec)
                or value is None
                or parameter.kind == parameter.VAR_POSITIONAL
            ):
                continue
            wrong = Text.format("argument {}: expected {}, but got {}", name, spec, describe(value))
            fits = isinstance(value, Tensor) and spec.dtype in (None, value.dtype)
            dims = spec.fit(value.shape) if fits else None
            self.b.require(dims is not None, "{}", wrong)
            for dim, size in zip(dims or (), value.shape, strict=True):
                if dim != UNNAMED:
                    wanted = sizes.setdefault(dim, size) if isinstance(dim, str) else dim
                    self.b.require(self.b.eq(wanted, size), "{}: {} is not {}", wrong, size, wanted)

    def _inline(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(self.callers) >= limits.MAX_CALL_DEPTH:
            raise NpuError(
                f"helpers are inlined, and call each other at most {limits.MAX_CALL_DEPTH} deep"
            )
        assert self.location is not None
        self.callers.append(self.location)
        result = self.run(function, args, kwargs)
        self.callers.pop()
        return result

    def _run_python(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function that is not inlined. Few of them may be given a run-time value."""
        name = getattr(function, "__name__", type(function).__name__)
        owner = getattr(function, "__self__", None)
        if function is getattr and len(args) == 2:
            return self.attribute(*args)
        changed: list[Any] = [each for each in (owner, *args) if isinstance(each, Iterator)]
        changed += [owner] * (isinstance(owner, list | dict | set | deque) and name in _CHANGING)
        for each in changed:
            self.b.check_changeable(each)
        run: Callable[..., Any] = self.captures.call
        if function in _ITERATING:
            counts = 1 if function is enumerate else len(args)
            args = [*(items_of(self.b, each) for each in args[:counts]), *args[counts:]]
            run = operator.call
        elif isinstance(owner, list | dict) and name in _MUTATING | _READING:
            if isinstance(owner, dict) and name in ("get", "pop", "setdefault") and args:
                dict_key(args[0])
            run = operator.call
        elif any(isinstance(leaf, RUN_TIME) for leaf in leaves([args, kwargs])):
            if function in MEANINGS:
                return MEANINGS[function].build(self.b, *args, **kwargs)
            if function not in _STRUCTURAL and not _is_container_class(function):
                hint = f"; use npu.{name}" if name in FUNCTIONS else ""
                raise NpuError(f"{name} runs in Python, and cannot take a run-time value{hint}")
            run = operator.call
        try:
            result = run(function, *args, **kwargs)
            result = list(result) if function in (enumerate, reversed, zip) else result
        except NpuError:
            raise
        except Exception as error:
            raise NpuError(f"{name} failed: {error}") from error
        if function is dict:
            dict_key(tuple(result))
        elif isinstance(owner, dict) and name == "update":
            dict_key(tuple(owner))
        if isinstance(owner, list | dict) and name != "copy":
            self.made(owner)
            return result
        return self.made(result)


def _is_inlined(function: object) -> bool:
    if isinstance(function, types.FunctionType):
        return str(function.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES
    return isinstance(function, Function | Inlinable)


def _is_container_class(function: object) -> bool:
    return isinstance(function, type) and (
        dataclasses.is_dataclass(function) or issubclass(function, tuple)
    )


def _is_open(owner: object, name: str) -> bool:
    """Whether a `.npu` file may read this attribute. It must not reach Python through one."""
    if isinstance(owner, list | dict):
        return name in _MUTATING | _READING
    fields = vars(owner) if isinstance(owner, types.ModuleType) else members(owner) or ()
    return name in fields and not name.startswith("_")
