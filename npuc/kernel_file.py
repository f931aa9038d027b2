"""`npu.load`: the kernels of a `.npu` file."""

import os

from npuc.compiler.source_file import SourceFile
from npuc.dialect.errors import NpuError
from npuc.kernel import Kernel


class KernelFile:
    """The kernels of a `.npu` file, as attributes. `vars(file)` has them by name."""

    __slots__ = ("__dict__", "_path")

    def __init__(self, source: SourceFile) -> None:
        self._path = source.file
        vars(self).update({name: Kernel(each, {}) for name, each in source.kernels.items()})

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("_"):
            raise AttributeError(name)
        known = ", ".join(vars(self)) or "none"
        raise _NoSuchKernel(f"{self._path} has no kernel {name!r}; it has {known}")


class _NoSuchKernel(NpuError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


def load(path: str | os.PathLike[str]) -> KernelFile:
    """The kernels of a `.npu` file, as attributes. Loading runs no Python from the file."""
    return KernelFile(SourceFile.read(path))
