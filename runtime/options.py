"""The options of a call: where it runs, whether it is checked, and how exact its products are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import cache
from types import MappingProxyType
from typing import Any

from npuc.dialect.errors import NpuError
from npuc.dialect.target import PRECISIONS, TARGETS, Precision

DEVICES = ("sim", "xrt")
_CHOICES: dict[str, tuple[object, ...]] = {
    "target": (*TARGETS, None),
    "device": (*DEVICES, None),
    "check": (False, True),
    "precision": PRECISIONS,
    "prefetch": (False, True),
}

OPTION_NAMES = frozenset(_CHOICES)
_active: ContextVar[Mapping[str, Any]] = ContextVar("npuc.options", default=MappingProxyType({}))


@dataclass(frozen=True)
class Options:
    """A `target` or `device` of None is decided at the call, by what the machine has."""

    target: str | None = None
    device: str | None = None
    check: bool = False
    precision: Precision = "exact"
    prefetch: bool = True  # Whether a wave's reads may start while the wave before computes.

    def __post_init__(self) -> None:
        for field in fields(self):
            validate({field.name: getattr(self, field.name)})


def validate(settings: Mapping[str, object]) -> dict[str, Any]:
    """The settings, if each names an option and gives it one of its values."""
    for name, value in settings.items():
        if name not in _CHOICES:
            raise NpuError(f"unknown option {name!r}; the options are {', '.join(_CHOICES)}")
        if not isinstance(value, str | int | None) or value not in _CHOICES[name]:
            choices = " or ".join(repr(each) for each in _CHOICES[name] if each is not None)
            raise NpuError(f"the option {name} is {choices}, not {value!r}")
    return dict(settings)


def active_settings() -> Mapping[str, Any]:
    """What the `options` blocks around this point of this thread have set."""
    return _active.get()


_options = cache(Options)  # Every call asks for its options, and there are few to choose from.


@cache
def with_target(options: Options, target: str) -> Options:
    return replace(options, target=target)


def current_options(**overrides: Any) -> Options:
    """The options in force: `overrides`, then the `options` blocks."""
    active = _active.get()
    return _options(**{**active, **validate(overrides)} if overrides else active)


@contextmanager
def options(**settings: Any) -> Iterator[None]:
    """Set any of the fields of `Options` for the calls inside, in this thread."""
    token = _active.set({**_active.get(), **validate(settings)})
    try:
        yield
    finally:
        _active.reset(token)
