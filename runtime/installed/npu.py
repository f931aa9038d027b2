"""Finds the NPU, or says which link on the way to it is missing."""

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npuc.dialect.errors import NpuError
from npuc.dialect.target import DEFAULT_TARGET, MAX_STREAM_BYTES, TARGETS, Target
from npuc.runtime.installed.tools import GET_XRT

DEVICE_NODES, NODE_FACTS = Path("/dev/accel"), Path("/sys/class/accel")
_AMD = "0x1022"
GET_PYXRT = f"{GET_XRT}, and put the folder that holds pyxrt on PYTHONPATH"


class UnusableNpu(NpuError):
    """There is an NPU, but something stands in the way."""


class UnknownNpu(UnusableNpu):
    """Nothing stands in the way but its name."""


@dataclass(frozen=True)
class Npu:
    """An open `pyxrt.device`. pyxrt has no type information."""

    pyxrt: Any
    handle: Any
    name: str
    target: Target


def import_pyxrt() -> Any:
    try:
        return importlib.import_module("pyxrt")
    except ImportError as error:
        raise NpuError(f"pyxrt cannot be imported ({error}): {GET_PYXRT}") from None


def driver_problem() -> str | None:
    """What the device nodes show to be wrong. Only Linux has them."""
    if sys.platform != "linux":
        return None
    nodes = sorted(DEVICE_NODES.glob("accel*"))
    if not nodes:
        return f"there is no {DEVICE_NODES}/accel*, so no NPU or no amdxdna driver: {GET_XRT}"
    if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return f"{nodes[0]} may not be opened: join the group `render`, and log in again"
    return None


def locked_memory_limit() -> int | None:
    """`ulimit -l` in bytes, if there is a limit."""
    if sys.platform != "linux":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if limit == resource.RLIM_INFINITY else limit


def _locking_problem() -> str | None:
    limit = locked_memory_limit()
    if limit is None or limit > MAX_STREAM_BYTES:
        return None
    return (
        f"opening an NPU locks {MAX_STREAM_BYTES >> 20} MiB, and `ulimit -l` allows {limit >> 20}: "
        "add `* - memlock unlimited` to /etc/security/limits.conf, and log in again"
    )


def _has_node() -> bool:
    """Other makers' accelerators have such nodes too."""
    vendors = (NODE_FACTS / node.name / "device/vendor" for node in DEVICE_NODES.glob("accel*"))
    return any(not path.exists() or path.read_text().strip() == _AMD for path in vendors)


def open_npu(assumed: Target | None = None) -> Npu:
    """An NPU of a name that npuc does not know is taken for the `assumed` target."""
    try:
        pyxrt = import_pyxrt()
    except NpuError as error:
        kind = UnusableNpu if _has_node() else NpuError
        raise kind("\n  ".join(filter(None, [error.message, driver_problem()]))) from None
    try:
        handle = pyxrt.device(0)
        name = str(handle.get_info(pyxrt.xrt_info_device.name))
    except RuntimeError as error:
        is_there = _has_node() or "No such device" not in str(error)
        causes = [driver_problem(), _locking_problem() if is_there else None]
        lines = filter(None, [f"XRT cannot open an NPU ({error})", *causes])
        raise (UnusableNpu if is_there else NpuError)("\n  ".join(lines)) from None
    known = (each for each in TARGETS.values() if any(part in name for part in each.xrt_names))
    if (target := next(known, assumed)) is None:
        raise UnknownNpu(
            f"XRT's first device, {name!r}, is neither an {' nor an '.join(TARGETS)} by its name; "
            f'if it is one, name it, as in npu.options(target="{DEFAULT_TARGET.name}")'
        )
    return Npu(pyxrt, handle, name, target)
