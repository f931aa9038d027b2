"""How a function of the language is declared."""

import inspect
from collections.abc import Callable
from typing import Any

from npuc.compiler.language.foreign_names import FOR_KEYWORDS, SAME_KEYWORDS
from npuc.compiler.symbolic.builder import Builder
from npuc.dialect.errors import NpuError
from npuc.dialect.structures import Opaque


class Builtin(Opaque):
    """A function that has a meaning only inside a kernel. Use the class as a decorator.

    The decorated function takes the builder, and then the user's arguments.
    """

    def __init__(self, build: Callable[..., Any], name: str | None = None) -> None:
        self._build = build
        self.__name__ = name or build.__name__.rstrip("_")
        self.__doc__ = build.__doc__
        _, *parameters = inspect.signature(build).parameters.values()
        self.__signature__ = inspect.Signature(
            [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        )

    def build(self, b: Builder, /, *args: Any, **kwargs: Any) -> Any:
        for foreign, own in SAME_KEYWORDS.items() if kwargs else ():
            is_taken = own in self.__signature__.parameters and own not in kwargs
            if foreign in kwargs and is_taken and self.__name__ not in ("max", "min"):
                kwargs[own] = kwargs.pop(foreign)
        try:
            self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            unknown = [name for name in kwargs if name not in self.__signature__.parameters]
            reason = f"it has no parameter {unknown[0]!r}" if unknown else error
            if unknown and (instead := (FOR_KEYWORDS | SAME_KEYWORDS).get(unknown[0])):
                reason = f"{reason}; use {instead}"
            raise NpuError(f"bad call of {self.__name__}{self.__signature__}: {reason}") from None
        return self._build(b, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NpuError(
            f"npu.{self.__name__} works only inside a kernel; decorate the function with @npu.jit"
        )

    def __repr__(self) -> str:
        return f"npu.{self.__name__}"
