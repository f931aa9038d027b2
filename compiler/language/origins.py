"""For kernels that translate another program. This is no part of the language."""

from typing import Any

from npuc.compiler.language.registry import Builtin
from npuc.compiler.symbolic.builder import Builder


@Builtin
def written_at(b: Builder, place: Any) -> None:
    """Gives the ops that follow this file, line and module, or with None their own."""
    b.origin = place
