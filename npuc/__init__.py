"""A tensor compiler for the AMD XDNA NPU.

The public names are listed in `npuc.api`. They load at first use, as do `kernels` and `models`, so
that importing one part of the package, such as the simulator, does not import the others.
"""

import importlib
import os
from typing import TYPE_CHECKING

# In a checkout the other parts lie beside this folder. Python started there finds this file before
# an installed npuc, and would otherwise miss them.
if not os.path.isdir(os.path.join(__path__[0], "dialect")):
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from npuc import kernels as kernels
    from npuc import models as models
    from npuc.api import *  # noqa: F403
else:
    _LIBRARIES = ("kernels", "models")

    def _load(name: str) -> object:
        with importlib.import_module("npuc.interrupts").deferred():
            return importlib.import_module(f"npuc.{name}")

    def __getattr__(name: str) -> object:
        if name in _LIBRARIES:
            return _load(name)
        if name == "__all__" or not name.startswith("_"):
            api = _load("api")
            if name in ("__all__", *api.__all__):
                return globals().setdefault(name, getattr(api, name))
        from npuc.compiler.language.foreign_names import FOR_FUNCTIONS

        hint = f"; use {FOR_FUNCTIONS[name]}" if name in FOR_FUNCTIONS else ""
        raise AttributeError(f"module 'npuc' has no attribute {name!r}{hint}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *_LIBRARIES]


if os.environ.keys() & {"PMI_SIZE", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE"}:
    # Under mpiexec, a rank may fail before it makes its mesh, and the others would wait for ever.
    importlib.import_module("npuc.runtime.mesh.ranks").end_job_on_failure()
