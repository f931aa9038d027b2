"""Gives a design to the real aiecc, as far as that goes without Peano, and judges what comes back.

A design is *accepted* if it routes, every core reaches LLVM IR with nothing in it but the forms
that Peano has a rule for, and the instruction stream is npuc's own, byte for byte.
"""

import json
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from npuc.dialect.target import WORD, Target
from npuc.runtime.cache import default_cache
from npuc.runtime.installed.tools import Tool
from npuc.runtime.stream.sequence import SEQUENCE_NAME
from npuc.runtime.toolchain.forms import refused_forms
from npuc.runtime.toolchain.running import DESIGN, read_output, run_tool, workspace
from npuc.runtime.toolchain.sizes import function_bodies
from npuc.runtime.toolchain.spelling import spelt_for
from npuc.runtime.toolchain.xclbin import core_names, rounding_problems

FLAGS = (
    "--no-progress",
    "--unified",
    "--get=peano-compat_{0}.ll",
    "--output-dir=out",
    "--tmpdir=work",
)
_PEANO_LAYOUT = (
    "e-m:e-p:20:32-i1:8:32-i8:8:32-i16:16:32-i32:32:32-f32:32:32-i64:32-f64:32-a:0:32-n32"
)


def real_outputs(design: str, aiecc: Tool) -> tuple[str, bytes]:
    """The LLVM IR of all cores as Peano's `opt` gets it, and the design's stream if it has one."""

    def build() -> bytes:
        has_sequence = '"aie.runtime_sequence"' in design
        with workspace(spelt_for(design, aiecc)) as folder:
            run_tool([aiecc.require(), *FLAGS, *["--get-npu-insts"] * has_sequence, DESIGN], folder)
            insts = folder / "out" / f"insts_main_{SEQUENCE_NAME}.bin"
            llvm_ir = read_output(folder / "out" / "peano-compat_main.ll")
            return zlib.compress(llvm_ir + b"\0" + (read_output(insts) if has_sequence else b""))

    entry = default_cache().fetch("accept", (design, aiecc.identity, *FLAGS), build)
    llvm_ir, _, stream = zlib.decompress(entry).partition(b"\0")
    return llvm_ir.decode(), stream


def find_opt() -> Path | None:
    """Any LLVM's `opt` that is recent enough to read the IR."""
    names = (f"opt-{version}" for version in range(24, 20, -1))
    return next((Path(path) for name in names if (path := shutil.which(name))), None)


def optimised(llvm_ir: str, opt: Path) -> str:
    """The IR after the optimiser that aiecc runs before Peano's code generator.

    That can bring back what the design avoided: `x + x` becomes a shift.
    """
    with workspace("") as folder:
        layout = f"target datalayout = {json.dumps(_PEANO_LAYOUT)}"
        (folder / "in.ll").write_text(re.sub("(?m)^target triple.*", layout, llvm_ir))
        flags = ("--passes=default<O1>", "-inline-threshold=10", "-S")
        run_tool([opt, *flags, "in.ll", "-o", "out.ll"], folder)
        return read_output(folder / "out.ll").decode()


def core_problems(llvm_ir: str, target: Target) -> Iterator[str]:
    """Of the optimised IR."""
    bodies = function_bodies(llvm_ir)
    yield from (f"{core} is missing" for core in core_names(target) if core not in bodies)
    yield from refused_forms(llvm_ir, target)
    yield from rounding_problems(llvm_ir, target)


def stream_difference(ours: bytes, real: bytes) -> str | None:
    if ours == real:
        return None
    a, b = (np.frombuffer(data, np.uint32, len(data) // WORD) for data in (ours, real))
    if len(a) != len(b):
        return f"npuc's stream has {len(a)} words, and aiecc's {len(b)}"
    word = int(np.argmax(a != b))
    return f"word {word} is {a[word]:#010x} in npuc's stream, and {b[word]:#010x} in aiecc's"
