"""The `npu-opt` command: the compiler's driver, with the runtime's cost function for the search."""

from collections.abc import Sequence

from npuc.compiler import opt
from npuc.dialect.configurations import Configuration
from npuc.dialect.plans import Part


def _cost(part: Part, configuration: Configuration) -> float:
    from npuc.runtime.linking.cost import modelled_seconds  # It loads LLVM, which few runs need.

    return modelled_seconds(part, configuration)


def main(arguments: Sequence[str] | None = None) -> int:
    return opt.main(arguments, _cost)
