"""Finds the NPU, or says which link on the way to it is missing."""

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npuc.dialect.errors import NpuError
from npuc.dialect.target import TARGETS, Target
from npuc.runtime.toolchain.tools import GET_XRT

DEVICE_NODES = Path("/dev/accel")
GET_PYXRT = f"{GET_XRT}, and put the folder that holds pyxrt on PYTHONPATH"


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


def open_npu() -> Npu:
    try:
        pyxrt = import_pyxrt()
    except NpuError as error:
        raise NpuError("\n  ".join(filter(None, [error.message, driver_problem()]))) from None
    try:
        handle = pyxrt.device(0)
        name = str(handle.get_info(pyxrt.xrt_info_device.name))
    except RuntimeError as error:
        lines = [f"XRT cannot open an NPU ({error})", driver_problem()]
        raise NpuError("\n  ".join(filter(None, lines))) from None
    for target in TARGETS.values():
        if any(part in name for part in target.xrt_names):
            return Npu(pyxrt, handle, name, target)
    raise NpuError(f"XRT's first device, {name!r}, is neither an {' nor an '.join(TARGETS)}")
