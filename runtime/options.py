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
    """Sets options for the calls inside, in this thread. `@jit` and `compile` take them too.

    - `target`: "npu1" or "npu2". By default the NPU that is present, or else npu2.
    - `device`: "sim" or "xrt". By default XRT where an NPU and its tools are present.
    - `check`: whether each step of the device's work is checked. False by default.
    - `precision`: "exact", or "fast" for npu2's lossy BFP16 products and cheaper functions.
    - `prefetch`: whether a step's reads may start while the step before computes. It changes no
      result.

    Those given to `compile` win over those of `@jit`, which win over this block. But a block
    can always turn `check` on and `prefetch` off.
    """
    token = _active.set({**_active.get(), **validate(settings)})
    try:
        yield
    finally:
        _active.reset(token)
