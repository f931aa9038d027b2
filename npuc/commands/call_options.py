"""The flags that stand for `npu.options`, which the commands share."""

import argparse
from typing import Any

from npuc.dialect.target import DEFAULT_TARGET, PRECISIONS, TARGETS
from npuc.runtime.options import DEVICES

CHECK_PASSED = "check passed: every step is within its error bound"


def configure(parser: argparse.ArgumentParser, runs: bool = True) -> None:
    """A command that only compiles has no `--device` or `--check`, and plans on the simulator."""
    add, default = parser.add_argument, DEFAULT_TARGET.name
    add("--target", choices=list(TARGETS), help=f"default: the NPU present, or {default}")
    add("--precision", choices=PRECISIONS, default="exact", help="of products (default: exact)")
    if runs:
        add("--device", choices=DEVICES, help="default: the NPU present, or sim")
        add("--check", action="store_true", help="check each step of the device's work")
    else:  # The simulator takes either target, whichever NPU is here.
        parser.set_defaults(device="sim", check=False)


def settings(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `npu.options`."""
    return {name: getattr(options, name) for name in ("target", "precision", "device", "check")}
