"""npuc inside torch: the backend of `torch.compile`, and kernels as custom ops."""

import npuc.interrupts as interrupts
from npuc.dialect.errors import NpuError

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise NpuError("npuc.torch needs torch; install npuc with its extra, npuc[torch]") from error

with interrupts.deferred():
    from npuc.torch.compiler import backend
    from npuc.torch.custom_ops import custom_op
    from npuc.torch.reports import FallbackWarning, Report, report

__all__ = ["FallbackWarning", "Report", "backend", "custom_op", "report"]
