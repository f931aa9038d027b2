"""Builds a configuration's xclbin with aiecc, and checks the real sizes of its cores."""

import json
import re
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from functools import partial
from os import cpu_count
from pathlib import Path

from npuc.dialect.errors import NpuError
from npuc.dialect.target import FIRST_CORE_ROW, PROGRAM_BYTES, ROWS, Target
from npuc.dialect.vector_unit import NEAREST_EVEN, ROUNDING_REGISTERS
from npuc.runtime.cache import default_cache
from npuc.runtime.device import Configuration
from npuc.runtime.installed.tools import Toolchain, peano_program
from npuc.runtime.toolchain import sizes
from npuc.runtime.toolchain.running import DESIGN, ToolError, read_output, run_tool, workspace
from npuc.runtime.toolchain.sizes import CoreSize, ProgramTooLarge, StackTooSmall
from npuc.runtime.toolchain.spelling import spelt_for

KERNEL_NAME = "MLIR_AIE"
XCLBIN = "aie.xclbin"
FORMAT = "3"  # Of the cache's entry: a line of JSON with the sizes, then the xclbin.

# Each core is compiled alone. With --unified, every core would link the constants of all.
FLAGS = (
    "--no-progress",
    "-O2",
    "--get-xclbin",
    f"--xclbin-name={XCLBIN}",
    f"--xclbin-kernel-name={KERNEL_NAME}",
    "--get=elfs_{0}.elf",
    "--get=opted_{0}.ll",
    "--output-dir=out",
    "--tmpdir=work",
)


@dataclass(frozen=True)
class Xclbin:
    data: bytes
    cores: tuple[CoreSize, ...]


def core_names(target: Target) -> list[str]:
    rows = range(FIRST_CORE_ROW, ROWS)
    return [f"core_{column}_{row}" for column in range(target.columns) for row in rows]


def rounding_problems(llvm_ir: str, target: Target) -> Iterator[str]:
    """mlir-aie chooses a core's rounding by a heuristic, and every conversion depends on it."""
    register = ROUNDING_REGISTERS[target.architecture]
    setting = re.compile(rf"set\.ctrl\.reg\(i32 {register}, i32 ([^)]+)\)")
    for name, body in sizes.function_bodies(llvm_ir).items():
        modes = setting.findall(body)
        if modes != [str(NEAREST_EVEN)] * name.startswith("core_"):
            yield (
                f"mlir-aie sets the rounding mode of {name} to {', '.join(modes) or 'nothing'}, "
                f"but npuc's code needs {NEAREST_EVEN}, to nearest even, set once in each core"
            )


def build_xclbin(configuration: Configuration, toolchain: Toolchain) -> Xclbin:
    """From the cache if it can. ProgramTooLarge and StackTooSmall ask for another configuration."""
    if toolchain.missing:
        raise NpuError("\n  ".join(["an xclbin cannot be built:", *toolchain.missing]))
    key = (FORMAT, configuration.text, *FLAGS, *(tool.identity for tool in toolchain.tools))
    entry = default_cache().fetch("xclbin", key, partial(_build, configuration, toolchain))
    report, _, data = entry.partition(b"\n")
    cores = tuple(CoreSize(*fields) for fields in json.loads(report))
    largest = max(cores, key=lambda size: size.program_bytes)
    if largest.program_bytes > PROGRAM_BYTES:
        raise ProgramTooLarge(configuration, largest)
    deepest = max(cores, key=lambda size: size.stack_bytes)
    if deepest.stack_bytes > configuration.stack_bytes:
        raise StackTooSmall(configuration, deepest)
    return Xclbin(data, cores)


def _build(configuration: Configuration, toolchain: Toolchain) -> bytes:
    for mismatch in toolchain.mismatches:
        warnings.warn(mismatch, stacklevel=1)
    peano, target = toolchain.peano.require(), configuration.target
    paths = (f"--peano={peano}", f"--xclbinutil-path={toolchain.xclbinutil.require()}")
    with workspace(spelt_for(configuration.text, toolchain.aiecc), toolchain.mismatches) as folder:
        try:
            run_tool([toolchain.aiecc.require(), *FLAGS, *paths, DESIGN], folder)
            data = read_output(folder / "out" / XCLBIN)
        except ToolError:
            # The linker allows 128 KiB, so too large a program fails only when it is packed.
            if not _overflows(folder, target):
                raise
            data = b""
        with ThreadPoolExecutor(cpu_count()) as pool:
            cores = list(pool.map(partial(_measure, folder, peano, target), core_names(target)))
    return json.dumps([astuple(size) for size in cores]).encode() + b"\n" + data


def _elf(folder: Path, core: str) -> Path:
    return folder / "out" / f"elfs_main_{core}" / f"elfs_main_{core}.elf"


def _overflows(folder: Path, target: Target) -> bool:
    files = [_elf(folder, core) for core in core_names(target)]
    if not all(file.is_file() for file in files):
        return False
    return any(sizes.program_bytes(file.read_bytes()) > PROGRAM_BYTES for file in files)


def _measure(folder: Path, peano: Path, target: Target, core: str) -> CoreSize:
    source = folder / "out" / f"opted_main_{core}.ll"
    llvm_ir = read_output(source).decode()
    for problem in rounding_problems(llvm_ir, target):
        raise ToolError(problem)
    flags = ("-O2", f"--march={target.architecture}", "--function-sections", "--filetype=obj")
    llc = [peano_program(peano, "llc") or "llc", str(source), *flags, sizes.FRAME_REMARKS]
    remarks = run_tool([*llc, "-o", f"frames_{core}.o"], folder)
    elf, stack = read_output(_elf(folder, core)), sizes.stack_bytes(core, llvm_ir, remarks)
    return CoreSize(core, sizes.program_bytes(elf), stack, sizes.function_bytes(elf))
