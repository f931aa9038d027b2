"""Links the model's native code: the event engine, and the code made from a design's cores."""

from collections.abc import Callable, Sequence
from typing import Any

from npuc.simulator.native.jit import CodeCache, callable_at, link
from npuc.simulator.native.translate import translate
from npuc.simulator.timing.events import loop


def engine_entry(entry: Callable[..., None], store: CodeCache | None) -> Callable[..., int]:
    """One of `loop.ENTRIES`, to be called with addresses for its records."""
    names = [each.__name__ for each in loop.ENTRIES]
    addresses = link("timing engine", lambda: translate(loop.ENTRIES), names, {}, store)
    return callable_at(addresses[entry.__name__], entry.__code__.co_argcount)


def link_module(module: Any, exports: Sequence[str], store: CodeCache | None) -> dict[str, int]:
    return link(f"timing cores {module}", lambda: module, exports, {}, store)
