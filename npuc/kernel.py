"""`@npu.jit`, and the kernels that it gives."""

import functools
import inspect
import re
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Optional, cast, overload

from npuc.compiler.elaborate.environment import Function, Inlinable
from npuc.compiler.elaborate.program import elaborate
from npuc.compiler.frontend import python_source
from npuc.compiler.symbolic.captures import Captures
from npuc.dialect.context import parse_module, print_module
from npuc.dialect.errors import NpuError, SourceLocation
from npuc.dialect.locks import Lock
from npuc.dialect.mlir import ir as mlir
from npuc.executable import Executable
from npuc.lowering import executable, lowered
from npuc.runtime.arguments import annotations, patterns
from npuc.runtime.arguments.signature import Binding, Signature, by_parameter
from npuc.runtime.cache import build_identity, remembered
from npuc.runtime.devices.choice import settled
from npuc.runtime.interpreter import interpret
from npuc.runtime.options import OPTION_NAMES, Options, current_options, validate
from npuc.runtime.profiling.profile import host_time, open_profiles

_MAX_SPECIALISATIONS = 256  # Of one kernel. The one made longest ago is dropped first.


@dataclass(eq=False)
class _Specialisation:
    """A kernel for one set of compile-time values, and what has been compiled from it."""

    text: str
    signature: Signature
    captures: Captures
    lowered: dict[tuple[str, str], str] = field(default_factory=dict)  # By target and precision.
    executables: dict[Options, Executable] = field(default_factory=dict)
    lock: Lock = field(default_factory=Lock)

    @functools.cached_property
    def module(self) -> mlir.Module:
        return parse_module(self.text)

    def executable(self, options: Options) -> Executable:
        """`options` names the target."""
        assert options.target is not None
        with self.lock:
            key = options.target, options.precision
            if key not in self.lowered:
                self.lowered[key] = lowered(self.text, *key)
            if options not in self.executables:
                self.executables[options] = executable(
                    self.text, self.lowered[key], self.signature, options
                )
            return self.executables[options]


class Kernel(Inlinable):
    """A function that runs on the NPU. It is compiled once for each set of compile-time values."""

    __name__: str

    def __init__(
        self,
        definition: Function | types.FunctionType,
        settings: Mapping[str, Any],
        local_names: Mapping[str, Any] | None = None,
        identity: str | None = None,
    ) -> None:
        """`local_names` are those around the definition, which string annotations may use.

        An `identity` stands for all that the function does, in any process and for any arguments
        that its annotations allow. The disk cache then spares elaborating it.
        """
        if isinstance(definition, Function):
            self.__name__, self.location = definition.name, definition.location
        else:
            functools.update_wrapper(self, definition, updated=())
            code = definition.__code__
            self.location = SourceLocation(code.co_filename, code.co_firstlineno)
            python_source.source_of(definition)  # The file may be edited before the first call.
        super().__init__(definition)
        self._settings, self._local_names = validate(settings), local_names or {}
        self._specialisations: dict[tuple[patterns.Pattern, ...], _Specialisation] = {}
        self._latest: _Specialisation | None = None
        self._lock = Lock()
        self._identity = identity

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compile if needed, and run on the device."""
        with host_time() if open_profiles() else nullcontext():
            specialisation, bound = self._specialise(args, kwargs)
            options = self._options({})
            return bound.finish(specialisation.executable(options).run(bound.arguments, options))

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the interpreter, which defines what the kernel means."""
        specialisation, bound = self._specialise(args, kwargs)
        return bound.finish(interpret(specialisation.module, bound.arguments))

    def compile(self, /, *args: Any, **kwargs: Any) -> Executable:
        """An executable for arguments like these. Keywords that name no parameter are options."""
        return self._compiled(args, kwargs)[0]

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """How such a call is fused and scheduled, step by step. Keywords are as for `compile`."""
        executable, bound = self._compiled(args, kwargs)
        return executable.explained(bound.arguments)

    def _compiled(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Executable, Binding]:
        settings = {n: v for n, v in kwargs.items() if self._is_option(n)}
        options = self._options(settings)
        kwargs = {name: value for name, value in kwargs.items() if name not in settings}
        specialisation, bound = self._specialise(args, kwargs)
        return specialisation.executable(options), bound

    def ir(self, /, *args: Any, **kwargs: Any) -> str:
        """The tensor-level IR for arguments like these, as `npu-opt` reads it."""
        return print_module(self._specialise(args, kwargs)[0].module, locations=False)

    def signature_for(self, /, *args: Any, **kwargs: Any) -> Signature:
        """What the kernel takes, writes and gives for arguments like these."""
        return self._specialise(args, kwargs)[0].signature

    @functools.cached_property
    def parameters(self) -> inspect.Signature:
        """The kernel's parameters, with their annotations evaluated."""
        if isinstance(self.definition, Function):
            return self.definition.signature
        signature = inspect.signature(self.definition)
        names = {**inspect.unwrap(self.definition).__globals__, **self._local_names}
        return inspect.Signature(
            [
                each.replace(annotation=annotations.evaluate(each.annotation, names, each.name))
                for each in signature.parameters.values()
            ]
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else BoundKernel(self, instance)

    def __reduce__(self) -> str:
        """Like a function, a kernel is its own copy, and is pickled by its name."""
        return getattr(self, "__qualname__", self.__name__)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__} at {self.location.file}:{self.location.line}>"

    def _is_option(self, name: str) -> bool:
        declared = self.parameters.parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in declared.values())
        return name not in declared and (name in OPTION_NAMES or not takes_any)

    def _options(self, overrides: Mapping[str, Any]) -> Options:
        """A kernel's own options win over an `npu.options` block, as the nearer ones."""
        return settled(current_options(**{**self._settings, **overrides}))

    def _specialise(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[_Specialisation, Binding]:
        try:
            values = by_parameter(self.__name__, self.parameters, args, kwargs)
            latest = self._latest
            if latest is not None and latest.captures.unchanged():
                try:
                    return latest, Binding(latest.signature, values)
                except NpuError:
                    pass  # Other compile-time values; or a mistake, which shows again below.
            latest = self._latest = self._look_up(values)
            return latest, Binding(latest.signature, values)
        except NpuError as error:
            if error.location is not None:
                raise
            raise NpuError(error.message, self._place_of(error.message)) from None

    def _look_up(self, values: Sequence[Any]) -> _Specialisation:
        declared = self.parameters.parameters.values()
        key = tuple(
            patterns.describe(each.name, _whole_annotation(each), value)
            for each, value in zip(declared, values, strict=True)
        )
        with self._lock:
            known = self._specialisations.get(key)
            if known is not None and known.captures.unchanged():
                return known
            captures = Captures()

            def elaborated() -> tuple[Any, ...]:
                nonlocal captures
                arguments = zip(declared, key, values, strict=True)
                stand_ins = {each.name: patterns.stand_in(*pair) for each, *pair in arguments}
                program = elaborate(self.definition, self.parameters, stand_ins)
                captures = program.captures
                return (
                    print_module(program.module),
                    program.results,
                    program.written,
                    program.in_place,
                )

            if self._identity is None:
                text, *effects = elaborated()
            else:
                text, *effects = remembered(
                    "kernel", (build_identity(), self._identity), elaborated
                )
            signature = Signature(self.__name__, self.parameters, key, *effects)
            made = _Specialisation(text, signature, captures)
            self._specialisations[key] = made
            if len(self._specialisations) > _MAX_SPECIALISATIONS:
                del self._specialisations[next(iter(self._specialisations))]
            return made

    def _place_of(self, message: str) -> SourceLocation:
        """The parameter that an error about an argument names, or else the definition."""
        try:
            function = self.definition
            node = (
                function.node
                if isinstance(function, Function)
                else python_source.syntax_tree(function)
            )
        except NpuError:
            return self.location
        named = re.search(r"argument (\w+)", message)
        listed = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
        at = next((each for each in listed if named and each.arg == named[1]), node)
        return SourceLocation(self.location.file, at.lineno, at.col_offset + 1)


def _whole_annotation(parameter: inspect.Parameter) -> Any:
    """That of `*args` or `**kwargs` is meant for each member, and a default of None is allowed."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return annotation
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return types.GenericAlias(list, (annotation,))
    return Optional[annotation] if parameter.default is None else annotation  # noqa: UP045


class BoundKernel(functools.partial[Any]):
    """A kernel that is a method, with its `self`."""

    def _kernel(self) -> Kernel:
        return cast(Kernel, self.func)

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._kernel().reference(*self.args, *args, **kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> Executable:
        """The executable takes `self` as its first argument."""
        return self._kernel().compile(*self.args, *args, **kwargs)

    def ir(self, /, *args: Any, **kwargs: Any) -> str:
        return self._kernel().ir(*self.args, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self._kernel().explain(*self.args, *args, **kwargs)


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def jit(function: None = None, /, **options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function a kernel, as `@jit` or as `@jit(**options)`."""
    validate(options)

    def decorate(function: Callable[..., Any]) -> Kernel:
        if isinstance(function, Kernel):
            return Kernel(function.definition, function._settings | options, function._local_names)
        if isinstance(function, types.MethodType):
            return BoundKernel(decorate(function.__func__), function.__self__)  # type: ignore[return-value]
        if not isinstance(function, types.FunctionType):
            raise NpuError(
                f"@npu.jit takes a function, not {function!r}; options are given by keyword, and "
                "@staticmethod goes above it"
            )
        return Kernel(function, options, _local_names(function))

    return decorate if function is None else decorate(function)


def _local_names(function: types.FunctionType) -> dict[str, Any]:
    """The variables of the functions and classes around that a string annotation mentions."""
    texts = [each for each in function.__annotations__.values() if isinstance(each, str)]
    wanted = set(re.findall(r"\w+", " ".join(texts)))
    found: dict[str, Any] = {}
    owners = set(function.__qualname__.split("."))
    frame = inspect.currentframe() if wanted else None
    while frame is not None:
        if frame.f_globals is function.__globals__ and frame.f_code.co_name in owners:
            found = {n: v for n, v in frame.f_locals.items() if n in wanted} | found
        frame = frame.f_back
    return found
