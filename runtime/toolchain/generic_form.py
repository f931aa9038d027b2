"""Has the user's `aie-opt` print a design in the form that the simulator reads."""

import shutil

from npuc.dialect.errors import NpuError
from npuc.runtime.installed.tools import GET_AIECC, find_aiecc
from npuc.runtime.toolchain.running import DESIGN, run_tool, workspace

_OUTPUT = "generic.mlir"
_FLAGS = (
    "--aie-canonicalize-device",
    "--aie-place-tiles",
    "--lower-affine",
    "--aie-materialize-bd-chains",
    "--mlir-print-op-generic",
    "--mlir-print-debuginfo",
    "--mlir-print-local-scope",
)


def to_generic_form(design: str, reason: str) -> str:
    """Each op keeps its line in `design` as its location. `reason` says why this is needed."""
    program = shutil.which("aie-opt")
    if program is None and (aiecc := find_aiecc().path):
        program = shutil.which("aie-opt", path=aiecc.parent)
    if program is None:
        raise NpuError(f"{reason}, and aie-opt was not found: {GET_AIECC}")
    with workspace(design) as folder:
        run_tool([program, *_FLAGS, DESIGN, "-o", _OUTPUT], folder)
        return (folder / _OUTPUT).read_text(encoding="utf-8")
