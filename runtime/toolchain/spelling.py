"""Writes a design as the installed mlir-aie spells it, which it finds out by asking aiecc.

Since August 2026 `aie.dma_bd` has a sixth group of operands, and `aie.dma_start` names its
`channel` without `_index`. The two changes came apart.
"""

from itertools import product

from npuc.runtime.cache import default_cache
from npuc.runtime.installed.tools import Tool
from npuc.runtime.toolchain.running import DESIGN, ToolError, run_tool, workspace

_CHANGES = (
    ("array<i32: 1, 0, 0, 0, 0>, static_len", "array<i32: 1, 0, 0, 0, 0, 0>, static_len"),
    (", channel_index = ", ", channel = "),
)
_FLAGS = ("--no-progress", "--get=input_with_addresses.mlir", "--output-dir=out", "--tmpdir=work")
_PROBE = """"aie.device"() ({
  %tile = "aie.tile"() {col = 0 : i32, row = 2 : i32} : () -> index
  %buffer = "aie.buffer"(%tile) {sym_name = "probe"} : (index) -> memref<64xi8>
  %dma = "aie.mem"(%tile) ({
    %0 = "aie.dma_start"()[^bd, ^end] {channel_dir = 0 : i32, channel_index = 0 : i32} : () -> i1
  ^bd:
    "aie.dma_bd"(%buffer) {operandSegmentSizes = array<i32: 1, 0, 0, 0, 0>, static_len = 64 : i32}
      : (memref<64xi8>) -> ()
    "aie.next_bd"()[^bd] : () -> ()
  ^end:
    "aie.end"() : () -> ()
  }) : (index) -> index
  "aie.end"() : () -> ()
}) {device = 8 : i32, sym_name = "main"} : () -> ()
"""


def spelt_for(design: str, aiecc: Tool) -> str:
    """A tool that takes no known spelling gets the pinned one, and so says itself what is wrong."""

    def ask() -> bytes:
        forms = map(bytes, product((0, 1), repeat=len(_CHANGES)))
        return next((form for form in forms if _takes(aiecc, _spelt(_PROBE, form))), b"")

    if aiecc.as_pinned:
        return design
    return _spelt(design, default_cache().fetch("spelling", (str(aiecc.path), aiecc.version), ask))


def _spelt(design: str, changed: bytes) -> str:
    for (old, new), is_changed in zip(_CHANGES, changed, strict=False):
        design = design.replace(old, new) if is_changed else design
    return design


def _takes(aiecc: Tool, design: str) -> bool:
    with workspace(design) as folder:
        try:
            run_tool([aiecc.require(), *_FLAGS, DESIGN], folder)
        except ToolError:
            return False
    return True
